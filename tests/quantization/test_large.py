"""Weights are rounded a block at a time, once for all methods, and the report says what was left."""

import tracemalloc
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import exjax
from exjax._support import spill
from exjax._support.deferred import Deferred
from exjax._support.mapped import file_of
from exjax.quantization import blockwise, parts
from exjax_ir.program import with_methods
from tests.quantization.test_quantize import Tied, error
from tests.selection import slow


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def quantized(program, *args, **options):
    reports = []
    return exjax.quantize(program, *args, report=reports.append, **options), reports[0]


def assert_same_weights(actual, expected):
    assert actual.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        np.testing.assert_array_equal(np.asarray(actual.weights[name], np.float32), np.asarray(weight, np.float32))


@pytest.fixture(scope="module")
def tied():
    return exjax.from_torch(Tied(), (torch.arange(5),))


@pytest.mark.parametrize("scheme", ["int8-weights", "int4-weights"])
def test_half_deferred_weights_in_small_blocks_round_as_whole_ones_do(tied, scheme, monkeypatch):
    halves = {name: np.asarray(weight).astype(jnp.bfloat16) for name, weight in tied.weights.items()}
    expected, _ = quantized(tied.with_weights({n: half.astype(np.float32) for n, half in halves.items()}), None, scheme)
    monkeypatch.setattr(blockwise, "_BLOCK", 1000)
    monkeypatch.setattr(spill, "_IN_MEMORY_BYTES", 0)
    deferred = {n: Deferred(half.shape, half.dtype, lambda a, b, half=half: half[a:b]) for n, half in halves.items()}
    small, _ = quantized(replace(tied, weights=deferred), None, scheme)
    assert_same_weights(small, expected)
    assert small.weights["bias"].dtype == jnp.bfloat16
    assert all(map(file_of, small.weights.values()))


def test_no_whole_weight_is_ever_in_memory(monkeypatch):
    program = exjax.from_torch(nn.Linear(1024, 4096, bias=False), (torch.ones(1, 1024),))
    monkeypatch.setattr(blockwise, "_BLOCK", 2**14)
    tracemalloc.start()
    try:
        exjax.quantize(program, None, "int4-weights", report=None)
        assert tracemalloc.get_traced_memory()[1] < program.weights["weight"].nbytes / 2
    finally:
        tracemalloc.stop()


class Derived(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused, self.gain = nn.Parameter(torch.randn(2, 32, 64)), nn.Parameter(torch.rand(64))

    def forward(self, x):
        first, second = self.fused.flatten(0, 1).chunk(2)
        return x @ first.t() + nn.functional.linear(x, second * self.gain + self.fused[1, :, 1:2])


def test_methods_round_what_they_derive_once():
    model, x = Derived(), torch.randn(3, 64)
    first, other = (exjax.from_torch(model, (rows,)) for rows in (x, x[:1]))
    small, _ = quantized(with_methods(first, [replace(other, name="other")]), None, "int8-weights")
    assert sorted(small.weights) == ["fused_int", "fused_int_1", "fused_scale", "fused_scale_1"]
    assert all(weight is small.weights[name] for name, weight in small.method("other").weights.items())
    assert error(exjax.compile(small)(x), model(x)) < 0.02


@pytest.mark.slow
def test_a_weight_that_samples_leave_in_float_is_so_in_every_method():
    class Cancelling(nn.Linear):
        def forward(self, x):
            return super().forward(x) - 100 * x

    model, x = Cancelling(32, 32), torch.randn(16, 32)
    model.weight.data = 100 * torch.eye(32) + torch.randn(32, 32)
    program = exjax.from_torch(model, (x,))
    small, report = quantized(with_methods(program, [replace(program, name="other")]), [(x,)], "int8-weights")
    assert small.method("other").weights["weight"] is small.weights["weight"]
    assert "spoils the results" in report.floats[0].reason


def test_the_report_names_what_is_left_in_float_and_why(capsys):
    class Partly(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.mixer = nn.Linear(64, 64), nn.Linear(64, 64), nn.Parameter(torch.randn(128, 64))

        def forward(self, x):
            return torch.cdist(self.b(self.a(x)), self.mixer)

    program = exjax.from_torch(Partly(), (torch.ones(2, 64),))
    small = exjax.quantize(program, None, "int8-weights", skip="b")
    assert capsys.readouterr().err.splitlines() == [
        "Layers: 1 int8-weights",
        "Much of the model is left in float, 91% of its bytes:",
        "  61% because cdist reads it, and cannot take integers: mixer",
        "  30% because skip= names it: b.weight",
    ]
    again, report = quantized(small, None, "int4-weights")
    assert report.kept == ("a.weight_int",) and "not rounded again: a.weight_int" in str(report)
    np.testing.assert_array_equal(again.weights["a.weight_int"], small.weights["a.weight_int"])


class Remembering(nn.Module):
    """With a dynamic size, one that depends on data, and a buffer that the last layer writes for the first."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
        self.register_buffer("last", torch.zeros(32))

    def forward(self, x):
        first = self.a(x + self.last)
        rows = self.b(first[x[:, 0] > 0])
        result = self.c(first + rows.sum(0) / x.shape[0])
        self.last.copy_(result[-1])
        return result


@pytest.mark.parametrize("model", [Tied, slow(Remembering)])
def test_a_program_gives_the_same_in_parts(model, monkeypatch):
    samples = [[torch.randint(256, (n,)) if model is Tied else torch.randn(n, 32)] for n in (9, 9, 6)]
    whole = exjax.from_torch(model(), tuple(samples[0]), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    program, run, compiled = parts.returning(whole, whole.graph, whole.user_outputs), exjax.compile(whole), []
    monkeypatch.setattr(parts, "PART_BYTES", 1)
    [(place, arrays)] = parts.run_in_parts(program, samples, lambda p: compiled.append(p) or exjax.compile(p), "")
    assert place == 0 and len(compiled) >= 3
    if model is Tied:
        assert all(sum(weight.ndim == 2 for weight in part.weights.values()) == 1 for part in compiled)
    for array, sample in zip(arrays, samples, strict=True):
        np.testing.assert_allclose(array, run(*sample), rtol=1e-5, atol=1e-5)
