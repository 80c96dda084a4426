"""Whole programs on the native kernels: switching them off, saving, and many callers. Nothing here needs torch."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import numpy as np
import pytest

import exjax
from exjax import cli
from exjax.ir import InputKind, ProgramBuilder
from exjax_kernels.native.runtime import jit, launch

X = np.random.default_rng(0).standard_normal((2, 16, 24, 24), np.float32)


def network(seed=0):
    b, random = ProgramBuilder(), np.random.default_rng(seed)

    def weight(*shape):
        return b.placeholder(f"weight{shape}", random.standard_normal(shape, np.float32) / 8, InputKind.PARAMETER)

    image = b.call_operator("aten.conv2d", (b.placeholder("x", X), weight(32, 16, 3, 3), weight(32)))
    rows = b.call_operator("aten.permute", (b.call_operator("aten.relu", (image,)), (0, 2, 3, 1)))
    b.output(b.call_operator("aten.linear", (rows, weight(40, 32))))
    return b.get_program()


def on_cpu(program, **options):
    return exjax.compile(program, device="cpu", **options)


def is_native(run):
    return any(node.op == "exjax.linear" for node in run.program.graph.walk())


@pytest.fixture(scope="module")
def expected():
    run = on_cpu(network(), native=False)
    assert not is_native(run)
    return np.asarray(run(X))


def test_they_are_on_by_default(expected):
    run = on_cpu(network())
    assert is_native(run)
    chex.assert_trees_all_close(run(X), expected, atol=1e-4)


def test_where_they_cannot_run_there_is_one_warning(expected, monkeypatch):
    monkeypatch.setattr(launch, "why_unavailable", lambda: "the processor is an abacus")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = [on_cpu(network()) for _ in range(2)]
    assert sum("abacus" in str(warning.message) for warning in caught) == 1
    assert not any(map(is_native, runs))
    np.testing.assert_array_equal(runs[0](X), expected)


@pytest.mark.parametrize("native", [False, True])
def test_a_lowered_program_is_saved_unpacked_and_runs_anywhere(expected, tmp_path, native):
    exjax.save(on_cpu(network()).program, tmp_path / "m.exjax")
    loaded = exjax.load(tmp_path / "m.exjax")
    assert not any(value.tensor.packing for value in loaded.graph.inputs)
    run = on_cpu(loaded, native=native)
    assert is_native(run) == native
    chex.assert_trees_all_close(run(X), expected, atol=1e-4)


def test_a_lowered_program_can_be_lowered_for_training(expected):
    apply, params, state = exjax.to_jax(on_cpu(network()).program)
    chex.assert_trees_all_close(jax.jit(apply)(params, state, X)[0], expected, atol=1e-4)
    assert np.any(jax.jit(jax.grad(lambda x: apply(params, state, x)[0].sum()))(X))


def test_an_inference_function_refuses_a_gradient():
    apply, params, state = exjax.to_jax(network(), trainable=False)
    with pytest.raises(exjax.UnsupportedError, match="has no gradient"):
        jax.grad(lambda x: apply(params, state, x)[0].sum())(X)


@pytest.mark.parametrize("programs", [1, 4])
def test_eight_callers_get_the_bits_of_one(programs):
    runs = [on_cpu(network(seed)) for seed in range(programs)]
    calls = [(runs[index % programs], X + index % 8) for index in range(64)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda call: np.asarray(call[0](call[1])), calls))
    chex.assert_trees_all_equal(together, [np.asarray(run(x)) for run, x in calls])


def test_no_name_of_the_model_reaches_llvm(monkeypatch):
    texts, compile_text = [], jit.compile_text
    monkeypatch.setattr(jit, "compile_text", lambda text, cpu: texts.append(text) or compile_text(text, cpu))
    b = ProgramBuilder()
    x, w = (
        b.placeholder("marker_x", np.ones((3, 101), "f")),
        b.placeholder("marker_w", np.ones((7, 101), "f"), InputKind.PARAMETER),
    )
    b.output(b.call_operator("aten.relu", (b.call_operator("aten.linear", (x, w), name="marker_y"),), name="marker_z"))
    assert on_cpu(b.get_program())(np.ones((3, 101))).tolist() == [[101] * 7] * 3
    assert texts
    assert not any("marker" in text for text in texts)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it shows the kernels of the default device")
@pytest.mark.parametrize(("flags", "native"), [([], True), (["--no-native"], False)])
def test_inspect_shows_the_choice(tmp_path, capsys, flags, native):
    exjax.save(network(), tmp_path / "m.exjax")
    assert not cli.main(["inspect", str(tmp_path / "m.exjax"), *flags])
    assert (
        "exjax.convolution native: aten.convolution.default, aten.relu.default" in capsys.readouterr().out
    ) == native


def test_an_export_of_native_kernels_is_refused():
    apply, params, state = exjax.to_jax(network(), trainable=False, platform="cpu")
    with pytest.raises(exjax.UnsupportedError, match="native=False"):
        jax.export.export(jax.jit(apply), platforms=["cpu"])(params, state, X)


def spelled_attention(b, query, key, value, seen):
    scores = b.call_operator("aten.matmul", (query, b.call_operator("aten.transpose.int", (key, 2, 3))))
    scores = b.call_operator("aten.masked_fill.Scalar", (scores, b.call_operator("aten.logical_not", (seen,)), -np.inf))
    return b.call_operator("aten.matmul", (b.call_operator("aten.softmax.int", (scores, -1)), value))


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("queries", [1, 40])
def test_a_masked_nan_reaches_what_it_does_in_pytorch(native, queries):
    """A value's spoils its column. A key's spoils everything in PyTorch's op, and nothing after `masked_fill`."""
    query, key, value = (np.ones((1, 1, length, 4), np.float32) for length in (queries, 90, 90))
    seen, b = np.arange(90)[None] < 20, ProgramBuilder()
    inputs = [b.placeholder(name, array) for name, array in zip("qkvm", (query, key, value, seen))]
    b.output((b.call_operator("aten.scaled_dot_product_attention", tuple(inputs)), spelled_attention(b, *inputs)))
    run, spoiled = on_cpu(b.get_program(), native=native), value.copy()
    spoiled[0, 0, -1, 0] = np.nan
    np.testing.assert_allclose(run(query, key, spoiled, seen), [query * [np.nan, 1, 1, 1]] * 2, 1e-6)
    np.testing.assert_allclose(run(query, spoiled, value, seen), [query * np.nan, query], 1e-6)
