"""`exjax.quantize`."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import exjax
from tests.selection import slow
from tests.support import Fn, ops_of

SCHEMES = {"int8": 0.05, "int8-dynamic": 0.02, "int8-weights": 0.02, "int4-weights": 0.2}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(actual, expected):
    expected = expected.detach().float().numpy()
    return np.linalg.norm(np.asarray(actual, np.float32) - expected) / np.linalg.norm(expected)


def size(program):
    return sum(weight.nbytes for weight in program.weights.values())


def quantized(program, *args, **options):
    reports = []
    small = exjax.quantize(program, *args, report=reports.append, **options)
    return small, {row.name: row for row in reports[0]}


class Tied(nn.Module):
    """A tied table, and a K × N matrix as GPT-2 has."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(256, 128), nn.Linear(128, 256, bias=False)
        self.head.weight = self.table.weight
        self.matrix, self.bias = nn.Parameter(torch.randn(128, 128) / 11), nn.Parameter(torch.randn(128))

    def forward(self, ids):
        return self.head(torch.addmm(self.bias, self.table(ids), self.matrix).tanh())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_small_and_close_at_any_length(scheme):
    model, ids = Tied(), torch.randint(256, (50,))
    program = exjax.from_torch(model, (ids,), dynamic_shapes=({0: torch.export.Dim("n")},))
    text, weights = str(program), {name: weight.copy() for name, weight in program.weights.items()}
    small = exjax.quantize(program, [(ids,)] if scheme == "int8" else None, scheme=scheme)
    run, unseen = exjax.compile(small), torch.randint(256, (7,))
    assert 0 < error(run(unseen), model(unseen)) < SCHEMES[scheme]
    assert max(size(small), size(run.program)) < (0.22 if scheme == "int4-weights" else 0.3) * size(program)
    apply, params, state = exjax.to_jax(small)
    assert error(jax.jit(apply)(params, state, unseen.numpy())[0], model(unseen)) < SCHEMES[scheme]
    assert str(program) == text
    for name, weight in program.weights.items():
        np.testing.assert_array_equal(weight, weights[name])
        assert not any(np.shares_memory(weight, other) for other in small.weights.values())
    with pytest.raises(exjax.ExecutionError, match="256"):
        run(np.full(7, 256))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Linear(32, 10)
        self.norm.running_var.uniform_(0.2, 2)

    def forward(self, x):
        x = (x + self.norm(self.conv(x))).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(x, 2).permute(0, 2, 3, 1))


@pytest.mark.parametrize("decomposed", [slow(False), True])
def test_a_cnn_runs_in_bytes_from_end_to_end(decomposed):
    model, (x, unseen) = Residual().eval(), torch.randn(2, 4, 32, 6, 6)
    exported = torch.export.export(model, (x,))
    program = exjax.from_torch(exported.run_decompositions() if decomposed else exported)
    small, rows = quantized(program, [(x,)])
    run = exjax.compile(small)
    assert error(run(unseen), model(unseen)) < 0.03
    assert all(row.form == "int8" and 0 < row.error < 0.03 for row in rows.values())
    assert {"conv", "head"} <= rows.keys()
    assert size(run.program) < 0.3 * size(program)
    assert not [op for op in ops_of(run.program) if "dequantize" in op or "batch_norm" in op]


def test_a_broadcast_weight_is_not_stored_once_for_each_copy():
    class Shared(nn.Linear):
        def forward(self, x):
            return x @ self.weight.expand(8, 64, 64)

    program = exjax.from_torch(Shared(64, 64), (torch.ones(8, 2, 64),))
    assert size(exjax.quantize(program, None, "int8-weights")) <= size(program)


def test_int4_filters_and_recurrent_weights():
    for model, x, tolerance in (
        (Residual().eval(), torch.randn(1, 32, 4, 4), 0.15),
        (nn.GRU(64, 64), torch.randn(3, 64), 0.2),
    ):
        program = exjax.from_torch(model, (x,))
        run = exjax.compile(exjax.quantize(program, None, "int4-weights"))
        assert error(run(x)[0], model(x)[0]) < tolerance
        assert size(run.program) < 0.22 * size(program)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_int4_filters_use_all_sixteen_steps_of_a_lopsided_range(size, native):
    model, x = nn.Conv2d(32, 8, size), torch.randn(2, 32, 5, 5)
    steps = torch.stack([torch.randperm(32) % 16 for _ in range(8 * size * size)])
    model.weight.data = (steps - torch.randint(16, (len(steps), 1))).view_as(model.weight) / 8
    small = exjax.quantize(exjax.from_torch(model, (x,)), None, "int4-weights", report=None)
    assert error(exjax.compile(small, native=native)(x), model(x)) < 1e-4


def test_the_fill_of_a_pad_is_in_the_range():
    def fn(x):
        padded = nn.functional.pad(x, (2, 1), value=2.3)
        return padded + padded

    x = torch.tensor([[0.5, -1]])
    run = exjax.compile(exjax.quantize(exjax.from_torch(Fn(fn), (x,)), [(x,)]))
    np.testing.assert_allclose(run(x), fn(x), atol=0.03)
    assert {"aten.constant_pad_nd.default", "quantized_decomposed.add.default"} <= set(ops_of(run.program))


def test_outliers_are_found():
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.token, self.channel = (nn.Linear(32, 32, bias=False) for _ in range(3))
            self.channel.weight.data[:, 0] = 0

        def forward(self, x):
            spike = torch.tensor([300.0] + [1] * 31)
            return self.plain(x), self.token(x * spike[:, None]), self.channel(x * spike)

    model, x = Three(), torch.randn(32, 32)
    small, rows = quantized(exjax.from_torch(model, (x,)), [(x,)])
    assert [row.form for row in rows.values()] == ["int8", "int8-dynamic", "int8-weights"]
    for actual, expected in zip(exjax.compile(small)(x), model(x)):
        assert error(actual[1:], expected[1:]) < 0.02


def test_calibration_carries_state_and_changes_nothing():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16)
            self.register_buffer("total", torch.zeros(16))

        def forward(self, x):
            self.total += x.mul_(2)
            return self.layer(self.total)

    model, x = Running(), torch.rand(16)
    sample = x.clone()
    small, rows = quantized(exjax.from_torch(model, (x.clone(),)), ({"x": sample} for _ in range(4)))
    assert rows["layer"].form == "int8" and torch.equal(sample, x)
    run = exjax.compile(small)
    for _ in range(4):
        assert error(run(x.clone()), model(x.clone())) < 0.03
    np.testing.assert_allclose(run.state["total"], model.total, rtol=1e-6)


@pytest.mark.parametrize("dtype", [slow(torch.float16), torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    model, x = (
        nn.Sequential(nn.Conv1d(16, 4, 1), nn.ReLU(), nn.Linear(32, 8)).to(dtype),
        torch.randn(2, 16, 32, dtype=dtype),
    )
    out = exjax.compile(exjax.quantize(exjax.from_torch(model, (x,)), [(x,)]))(x)
    assert f"torch.{out.dtype}" == str(dtype) and error(out, model(x)) < 0.03


@pytest.fixture(scope="module")
def mlp():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(11)))
    return exjax.from_torch(model, (torch.ones(1, 4),))


def test_skipped_modules_stay_float(mlp, capsys):
    small = exjax.quantize(mlp, None, "int8-weights", skip="1")
    assert [name for name in small.weights if name.endswith("weight")] == ["1.weight"]
    assert "10 int8-weights" in capsys.readouterr().err
    assert str(exjax.quantize(small, None, "int8-weights", skip="1")) == str(small)


def test_gradients_pass_through_integer_weights(mlp):
    def gradient(program):
        apply, params, state = exjax.to_jax(program)
        return jax.jit(jax.grad(lambda params: apply(params, state, np.ones((1, 4), "f"))[0].sum()))(params)["8.bias"]

    np.testing.assert_allclose(gradient(exjax.quantize(mlp, None, "int8-weights")), gradient(mlp), atol=0.01)


ONES = np.ones((1, 4), "f")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": None}, "empty"),
        ({"calibration": iter([])}, "empty"),
        ({"calibration": 3}, "must yield tuples"),
        ({"calibration": [(ONES,), (ONES * np.nan,)]}, "sample 1: `input` is not finite"),
        ({"calibration": [(ONES * np.inf,)], "scheme": "int8-weights"}, "not finite"),
        ({"calibration": [(ONES, ONES)]}, "sample 0: the program takes 1"),
        ({"calibration": [ONES.T]}, "sample 0: dim 0"),
        ({"scheme": "float"}, "int8, int8-dynamic, int8-weights, int4-weights"),
        ({"scheme": "int8-weights", "skip": ["1.weigth"]}, "near names are 1.weight"),
    ],
)
def test_bad_arguments(mlp, arguments, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.quantize(mlp, **arguments)


def test_a_weight_that_is_not_finite_is_named(mlp):
    with pytest.raises(exjax.InputError, match=r"'3\.weight' holds NaN"):
        exjax.quantize(mlp.with_weights({"3.weight": np.full((4, 4), np.nan, "f")}), None, "int8-weights")


@pytest.mark.parametrize("native", [False, True])
def test_a_lowered_program_is_quantized_as_the_original(native):
    model, x = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)), torch.randn(2, 6)
    program = exjax.from_torch(model, (x,))
    programs = program, exjax.compile(program, native=native).program
    expected, actual = (exjax.compile(exjax.quantize(p, None, "int8-weights", report=None))(x) for p in programs)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "bias"), [("linear", True), ("convolution", False), slow("linear", False), slow("convolution", True)]
)
def test_int8_takes_back_the_mean_error_of_rounded_weights(kind, bias):
    model = nn.Linear(64, 32, bias) if kind == "linear" else nn.Conv1d(64, 32, 1, bias=bias)
    seen, unseen = 1 + torch.rand((2, 4096, 64) if kind == "linear" else (2, 4096, 64, 1))
    program, expected = exjax.from_torch(model, (seen,)), model(unseen).detach().numpy()

    def mean_error(scheme):
        small, _ = quantized(program, [(seen,)], scheme)
        return np.linalg.norm((np.asarray(exjax.compile(small)(unseen)) - expected).mean(0))

    assert mean_error("int8") < 0.2 * mean_error("int8-weights")
