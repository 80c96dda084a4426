"""cuDNN's attention against the JAX kernel in float32. On a GPU that is the real one, and elsewhere its stand-in."""

import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from exjax.backends.gpu import cache, cudnn
from exjax.backends.gpu.attention import cudnn_attention, cudnn_scaled_dot_product_attention
from exjax_kernels import features
from exjax_kernels.context import Context
from exjax_kernels.xla.nn.attention import attend, attention
from exjax_kernels.xla.nn.cache import cached_attention
from tests.devices.absent import with_cudnn
from tests.devices.cudnn_on_cpu import cudnn_on_cpu

CTX = Context("gpu")
HALF = jnp.bfloat16
LOWEST = jnp.finfo(HALF).min
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def calls():
    """Has an entry for each time that cuDNN's call is traced."""
    if jax.default_backend() != "cpu" and features.compute_capability() < 8:
        pytest.skip("this device has no cuDNN")
    with (
        cudnn_on_cpu() if jax.default_backend() == "cpu" else nullcontext(),
        mock.patch.object(cudnn, "attention", wraps=cudnn.attention) as spy,
    ):
        yield spy.call_args_list


def normal(*shapes, dtype=HALF):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, "f").astype(dtype) for shape in shapes]


def operands(queries=24, keys=24, heads=4, shared=2, width=16, value_width=None, dtype=HALF):
    shapes = (4, heads, queries, width), (4, shared, keys, width), (4, shared, keys, value_width or width)
    return normal(*shapes, dtype=dtype)


def padding(*rows, keys=24):
    """Each row shows the keys in these ranges."""
    shown = [[any(start <= key < stop for start, stop in row) for key in range(keys)] for row in rows]
    return np.array(shown)[:, None, None]


def added(shown, hidden=LOWEST):
    return np.where(shown, 0, hidden).astype(HALF)


def with_gradients(function):
    def both(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, *pull_back(
            jnp.cos(jnp.arange(result.size, dtype="f")).reshape(result.shape).astype(result.dtype)
        )

    return both


def assert_close(ours, reference, *arrays, placed=None, may_be_nan=False):
    """Within some roundings of the largest entry."""
    results = jax.tree.leaves(jax.jit(ours)(*(placed or arrays)))
    expected = jax.tree.leaves(jax.jit(reference)(*(x.astype("f") for x in arrays)))
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.dtype == arrays[0].dtype
        tolerance = 4 * float(jnp.finfo(result.dtype).eps) * np.nanmax(np.abs(wanted), initial=0.1)
        np.testing.assert_allclose(
            result.astype("f"), wanted, atol=tolerance, equal_nan=may_be_nan, err_msg=f"result {index}"
        )


def both_kernels(mask=None, safe=True, **options):
    def of(kernel):
        return lambda q, k, v, mask=mask: kernel(q, k, v, mask, 0.25, safe, CTX, **options)

    return of(cudnn_attention), of(attend)


SIDES = padding([(0, 24)], [(0, 9)], [(5, 20)], [])
HOLES = padding([(0, 24)], [(0, 3), (7, 9)], [(5, 20)], [])
PREFIXES = padding([(0, 24)], [(0, 9)], [(0, 1)], [(0, 23)])
SQUARE = np.random.default_rng(0).random((4, 1, 24, 24)) < np.linspace(0, 0.5, 24)[:, None]
[BIAS] = normal((1, 4, 24, 24))
ONE, TWO = np.zeros((1, 24), "i"), np.arange(24)[None] // 10
CAUSAL = {"right": 0}
CASES = {
    "a window and padding on either side": ({}, {"mask": SIDES, "left": 4, **CAUSAL}),
    "holes": ({}, {"mask": HOLES}),
    "a square mask": ({}, {"mask": SQUARE, "left": 9, **CAUSAL}),
    "causal": ({"queries": 128, "keys": 128, "width": 64}, CAUSAL),
    "no mask": ({"queries": 40, "keys": 128, "shared": 1}, {}),
    "long": ({"queries": 1000, "keys": 1000, "heads": 2, "width": 128}, {"left": 300, **CAUSAL}),
    "float16": ({"dtype": np.float16}, {"mask": SQUARE}),
    "one token": ({"queries": 1, "keys": 1}, CAUSAL),
    "odd sizes": ({"queries": 7, "keys": 13, "width": 20, "value_width": 6}, CAUSAL),
    "more queries than a window reaches": ({"queries": 40, "keys": 13}, {"left": 3, **CAUSAL}),
    "causal from the last key": ({"queries": 16}, {"right": 8, "mask": SIDES}),
    "a window on both sides": ({}, {"left": 3, "right": 3, "mask": SIDES}),
    "only a left bound": ({}, {"left": 3}),
    "causal with padding": ({}, {"mask": SIDES, **CAUSAL}),
    "causal with holes": ({}, {"mask": HOLES, **CAUSAL}),
    "one row's padding for all": ({}, {"mask": SIDES[2:3], **CAUSAL}),
    "added padding": ({}, {"mask": added(PREFIXES), **CAUSAL}),
    "added padding that hides a whole row": ({}, {"mask": added(SIDES)}),
    "an added row that is no padding": ({}, {"mask": added(PREFIXES, -2)}),
    "an added square mask": ({}, {"mask": added(SQUARE, -np.inf)}),
    "an added square mask that is finite": ({}, {"mask": added(SQUARE)}),
    "a bias in float32": ({}, {"mask": BIAS.astype("f") + 500.3}),
    "a bias of odd sizes": ({"queries": 7, "keys": 13}, {"mask": BIAS[..., :7, :13]}),
    "one segment": ({}, {"query_segments": ONE, "key_segments": ONE, **CAUSAL}),
    "several segments": ({}, {"query_segments": TWO, "key_segments": TWO, **CAUSAL}),
}


@pytest.mark.parametrize("name", [name if index < 2 else slow(name) for index, name in enumerate(CASES)])
def test_values_and_gradients(name, calls):
    sizes, options = CASES[name]
    assert_close(*map(with_gradients, both_kernels(**options)), *operands(**sizes))
    assert calls


@pytest.mark.slow
@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("mask", [SIDES, HOLES, SQUARE], ids=["sides", "holes", "square"])
def test_a_query_that_sees_no_key(mask, safe, calls):
    assert_close(*both_kernels(mask, safe, **CAUSAL), *operands(), may_be_nan=not safe)
    assert calls


@pytest.mark.slow
@pytest.mark.parametrize("bias", [BIAS, BIAS[:, :1], BIAS[:, :1, :1]], ids=["by head", "shared", "one row"])
def test_the_gradient_of_a_bias(bias, calls):
    assert_close(*map(with_gradients, both_kernels(**CAUSAL)), *operands(), bias)
    assert calls


@pytest.mark.parametrize("rank", [3, slow(2), slow(4)])
def test_pytorch_s_op(rank, calls):
    kernels = cudnn_scaled_dot_product_attention, attention
    options = {"attn_mask": None, "is_causal": True, "scale": None, "enable_gqa": True, "ctx": CTX}
    assert_close(*(partial(kernel, **options) for kernel in kernels), *(x[(0,) * (4 - rank)] for x in operands()))
    assert calls


@pytest.mark.parametrize(
    ("sizes", "options"),
    [({"width": 264}, {}), ({}, {"right": -1}), ({"queries": 2}, {"right": 9}), ({}, {"mask": BIAS[:, :, :1]})],
)
def test_what_cudnn_lacks_is_left_to_the_jax_kernel(sizes, options, calls):
    jax.jit(both_kernels(**options)[0]).lower(*operands(**sizes))
    assert not calls


def test_one_query_has_no_conditional(calls):
    step = jax.jit(both_kernels(added(PREFIXES))[0])
    assert "stablehlo.case" not in step.lower(*operands(queries=1)).as_text()
    assert "stablehlo.case" in step.lower(*operands()).as_text()


def layers(function):
    return lambda q, k, v: jax.lax.scan(lambda q, _: (function(q, k, v), None), q, length=2)[0]


def gradient(function):
    return lambda *arrays: with_gradients(function)(*arrays)[1]


TRANSFORMS = {
    "jvp": lambda f: lambda *x: jax.jvp(f, x, x),
    "vmap": lambda f: lambda q, k, v: jax.vmap(with_gradients(f), (0, None, None))(jnp.stack([q, -q]), k, v),
    "jacrev": lambda f: jax.jacrev(lambda *x: f(*x)[0, 0, 3, :2]),
    "forward over reverse": lambda f: lambda *x: jax.jvp(gradient(f), x, x),
    "reverse over reverse": lambda f: with_gradients(gradient(f)),
    "remat in scan": lambda f: with_gradients(layers(jax.checkpoint(f))),
    "scan": lambda f: with_gradients(layers(f)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, calls):
    assert_close(*map(TRANSFORMS[name], both_kernels(SIDES, **CAUSAL)), *operands())


def test_an_export_and_other_platforms_get_the_jax_kernel():
    function = jax.jit(with_gradients(both_kernels(**CAUSAL)[0]))
    with with_cudnn():
        traced = function.trace(*operands())
        assert "__cudnn$fmhaSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "fmha" not in traced.lower(lowering_platforms=("tpu",)).as_text()
        assert "fmha" not in jax.export.export(function, platforms=["cuda"])(*operands()).mlir_module()


def test_the_backward_takes_what_the_forward_saved():
    """The forward that is traced beside it must be dead."""
    with with_cudnn():
        q, *_ = arrays = [x.swapaxes(1, 2) for x in operands()]
        backward = partial(cudnn.gradients, cudnn.attention())
        jaxpr = jax.make_jaxpr(backward)(arrays, q, np.zeros((4, 4, 24), "f"), q).jaxpr
    [call] = (equation for equation in jaxpr.eqns if "bwd" in equation.primitive.name)
    assert set(map(id, jaxpr.invars)) <= set(map(id, call.invars))


def on_mesh(arrays, specs):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    return [jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec))) for x, spec in zip(arrays, specs)]


BOTH, ROWS = ("data", "model"), ("data",)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "specs", "mask"),
    [
        (2, [BOTH] * 3, HOLES),
        (1, [BOTH, ROWS, ROWS], SIDES),
        (2, [(None, BOTH), (), (None, None, "data")], SIDES),
        (4, [BOTH] * 3 + [(None, "model")], BIAS),
    ],
    ids=["rows and heads", "one head of keys", "ill matched", "a bias"],
)
def test_a_mesh(shared, specs, mask, calls):
    arrays = [*operands(shared=shared), mask][: len(specs)]
    functions = list(map(with_gradients, both_kernels(mask, **CAUSAL)))
    placed = on_mesh(arrays, specs)
    assert_close(*functions, *arrays, placed=placed)
    assert calls
    assert specs[0] != BOTH or "all-gather" not in jax.jit(functions[0]).lower(*placed).compile().as_text()


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, SIDES, SIDES[2:3], SQUARE], ids=["none", "sides", "one row", "square"])
def test_shard_map_on_a_mesh(mask, calls):
    (ours, reference), arrays = both_kernels(mask, **CAUSAL), operands()
    placed = on_mesh(arrays, [BOTH] * 3)
    split = PartitionSpec(*BOTH)
    specs = split, split, split, PartitionSpec(*ROWS * (mask is not None and len(mask) > 1))
    on_each = jax.shard_map(ours, mesh=placed[0].sharding.mesh, in_specs=specs, out_specs=split)
    assert_close(with_gradients(lambda *x: on_each(*x, mask)), with_gradients(reference), *arrays, placed=placed)
    assert calls


@pytest.mark.slow
def test_with_four_cpus(on_cpu):
    """The number of devices is fixed when JAX starts."""
    command = sys.executable, "-m", "pytest", "-q", "-m", "slow", "-k", "mesh", __file__
    run = subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout


@pytest.mark.parametrize(
    ("filled", "queries", "capacity", "window", "is_split"),
    [
        ([5, 256, 700, 1024], 1, 1024, 300, False),
        slow([0, 1, 513, 1000], 1, 1000, None, False),
        slow([600], 255, 1024, None, False),
        slow([20, 530], 20, 1024, 40, False),
        slow([5, 256, 700, 1024], 1, 1024, None, True, id="on a mesh"),
    ],
)
def test_a_cache_is_read_only_where_it_is_filled(filled, queries, capacity, window, is_split, calls, monkeypatch):
    monkeypatch.setattr(cache, "_LEAST_SIZE", 0)
    query, key, value, sinks = normal((len(filled), 6, queries, 16), *[(len(filled), 2, capacity, 16)] * 2, 6)
    for row, count in enumerate(filled):
        key[row, :, count:] = value[row, :, count:] = np.nan
    stop = np.array(filled)[:, None] + np.arange(1 - queries, 1)
    first, sinks = (stop - window, sinks) if window else (np.zeros((1, 1), "i"), None)
    options = {"first": first, "stop": stop, "bias": None, "scale": 0.25, "softcap": None, "sinks": sinks}

    def of(kernel):
        return lambda query, key, value: kernel(CTX, query=query, key=key, value=value, **options)

    placed = on_mesh([query, key, value], [(None, "model")] * 3) if is_split else None
    assert_close(of(cache.cudnn_cached_attention), of(cached_attention), query, key, value, placed=placed)
    assert calls
