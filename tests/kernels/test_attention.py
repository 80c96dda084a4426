"""Blockwise attention, with tiny blocks, against attention that is spelled out in PyTorch."""

import math
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from exjax_kernels.context import Context, Effects
from exjax_kernels.xla.nn import attention
from tests.devices import faults
from tests.selection import slow

LOWEST = np.finfo(np.float32).min


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(attention, "block_side", lambda query, ctx: 4)


def attend(query, key, value, attn_mask=None, sinks=None, safe=True, scale=0.5, **options):
    ctx = Context(effects=Effects(jax.random.PRNGKey(0)))
    return attention.attend(query, key, value, attn_mask, scale, safe, ctx, sinks=sinks, **options)


def in_one_block(function):
    def whole(*args, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(attention, "block_side", lambda query, ctx: 10**6)
            return function(*args, **options)

    return whole


def spelled(
    query, key, value, attn_mask=None, sinks=None, scale=0.5, left=None, right=None, softcap=None, kept=1, **segments
):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    ahead = torch.arange(key.shape[2]) - torch.arange(query.shape[2])[:, None]
    seen = (ahead >= (-math.inf if left is None else -left)) & (ahead <= (math.inf if right is None else right))
    if segments:
        seen = seen & torch.tensor(
            segments["query_segments"][:, None, :, None] == segments["key_segments"][:, None, None]
        )
    scores = scores.masked_fill(~seen, -math.inf)
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.masked_fill(~attn_mask, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return torch._safe_softmax(scores, -1)[..., : key.shape[2]] * kept @ value


def normal(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def assert_close(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


def assert_same_with_gradients(function, reference, arrays, dtype=np.float32, tolerance=2e-5):
    """`arrays` are by name. The reference computes in float32, on the same rounded numbers."""
    floats = {name: jnp.asarray(x, dtype) for name, x in arrays.items() if x.dtype == np.float32}
    others = {name: x for name, x in arrays.items() if name not in floats}
    tensors = {name: torch.tensor(np.asarray(x, np.float32), requires_grad=True) for name, x in floats.items()}
    expected = reference(**tensors, **{name: torch.tensor(x) for name, x in others.items()})
    cotangent = jnp.asarray(*normal(expected.shape, seed=1), dtype)
    expected.backward(torch.tensor(np.asarray(cotangent, np.float32)))

    @jax.jit
    def both(floats):
        result, pull_back = jax.vjp(lambda floats: function(**floats, **others), floats)
        return result, pull_back(cotangent)[0]

    assert_close(both(floats), (expected.detach(), {name: x.grad for name, x in tensors.items()}), tolerance)


def some_call(random):
    queries, keys, batch, groups = (
        random.randint(2, 19),
        random.randint(2, 19),
        random.randint(1, 2),
        random.randint(1, 2),
    )
    heads, numbers = groups * random.randint(1, 2), np.random.default_rng(random.getrandbits(32))
    shapes = {"query": (batch, heads, queries, 3), "key": (batch, groups, keys, 3), "value": (batch, groups, keys, 5)}
    if random.random() < 0.3:
        shapes["sinks"] = (heads,)
    arrays = {name: numbers.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    shape = random.choice([(batch, 1, 1, keys), (queries, keys), (batch, heads, queries, keys), (queries, 1), (keys,)])
    seen, bias = numbers.random(shape) < 0.7, numbers.standard_normal(shape, np.float32)
    masks = [seen, bias, np.where(seen, bias, -np.inf), np.where(seen, bias, LOWEST)]
    if random.random() < 0.8:
        arrays["attn_mask"] = random.choice(masks)
    options = {side: random.choice([None, 0, random.randint(-5, 14)]) for side in ("left", "right")}
    if random.random() < 0.3:
        options["query_segments"] = np.sort(numbers.integers(0, 3, (batch, queries), np.int32))
        options["key_segments"] = np.sort(numbers.integers(0, 3, (1, keys), np.int32))
    return arrays, options | {"softcap": random.choice([None, 1.5])}


@pytest.mark.parametrize("count", [2, slow(60)])
def test_random_calls_and_their_gradients(count):
    seeded = settings(phases=[Phase.generate], derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

    @settings(seeded, max_examples=count)
    @given(st.randoms(use_true_random=True))
    def check(random):
        arrays, options = some_call(random)
        note(f"{jax.tree.map(np.shape, arrays)}, {options}")
        assert_same_with_gradients(partial(attend, **options), partial(spelled, **options), arrays)

    check()


def operands(queries=7, keys=11, heads=4, groups=2):
    shapes = (2, heads, queries, 8), (2, groups, keys, 8), (2, groups, keys, 8)
    return dict(zip(("query", "key", "value"), normal(*shapes)))


@pytest.mark.slow
@pytest.mark.parametrize("function", [attend, in_one_block(attend)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 3e-2), (np.float16, 4e-3)])
@pytest.mark.parametrize("scale", [0.5, 0.3])
def test_half_types(scale, dtype, tolerance, function):
    arrays = operands() | dict(zip(("attn_mask", "sinks"), normal((7, 11), (4,))))
    ours, theirs = (partial(f, right=2, scale=scale) for f in (function, spelled))
    assert_same_with_gradients(ours, theirs, arrays, dtype, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("function", [attend, in_one_block(attend)])
def test_float16_keeps_small_gradients(function):
    """Scaled before their products, these cotangents would keep only a few bits."""
    arrays = jax.tree.map(lambda x: (x * 8).astype(np.float16), operands(7, 64))

    def gradients(arrays):
        result, pull_back = jax.vjp(lambda arrays: function(**arrays, scale=2.0**-8), arrays)
        return pull_back(jnp.full_like(result, 2**-11))[0]

    actual, expected = (jax.jit(gradients)(x) for x in (arrays, jax.tree.map(np.float32, arrays)))
    for name, x in expected.items():
        np.testing.assert_allclose(actual[name], x, atol=1e-2 * abs(x).max())


@pytest.mark.parametrize("platform", ["cpu", slow("gpu")])
def test_every_product_of_a_half_gradient_has_half_operands(platform):
    def loss(arrays):
        return attention.attention(**arrays, ctx=Context(platform), is_causal=True).astype(np.float32).sum()

    text = jax.jit(jax.grad(loss)).lower(jax.tree.map(jnp.bfloat16, operands())).as_text()
    assert len(faults.products(text)) >= 7 and faults.product_types(text) == {("bf16", "bf16")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes",
    [
        [(13, 3), (7, 3), (7, 2), (13, 7)],
        [(2, 13, 3), (7, 3), (1, 7, 2), (2, 1, 7)],
        [(2, 1, 3, 13, 3), (1, 2, 1, 7, 3), (2, 2, 3, 7, 2), (13, 7)],
        [(1, 13, 3), (2, 7, 3), (2, 7, 2), (1, 7)],
    ],
)
def test_any_rank_and_broadcast(shapes):
    arrays = dict(zip(("query", "key", "value", "attn_mask"), normal(*shapes)))
    assert_same_with_gradients(partial(attention.attention, ctx=Context()), F.scaled_dot_product_attention, arrays)


@pytest.mark.parametrize("options", [{"right": 0}, slow({"left": 1, "fills": False}), slow({"safe": False})], ids=str)
def test_numbers_that_are_not_finite_spread_as_in_one_block(options):
    arrays, seen = operands(11), np.ones((2, 1, 11, 11), bool)
    seen[0, :, 3], seen[..., 6] = False, False
    arrays["value"][0, 0, 10, 0], arrays["value"][0, 1, 0, 1], arrays["value"][0, 1, 7, 2] = np.nan, np.inf, -np.inf
    arrays["key"][1, 0, 6, 0], arrays["query"][1, 3, 7, 0] = np.nan, np.inf
    expected = jax.jit(partial(in_one_block(attend), **options))(**arrays, attn_mask=seen)
    assert np.isnan(expected).any() and np.isinf(expected).any() and np.isfinite(expected).any()
    assert_close(jax.jit(partial(attend, **options))(**arrays, attn_mask=seen), expected)


@pytest.mark.parametrize("wrap", [jax.checkpoint, slow(lambda function: function)])
def test_dropout_draws_the_same_backward(wrap):
    arrays, dropping = operands(11, 11), partial(attend, dropout_p=0.25)
    weights = jax.jit(dropping)(arrays["query"], arrays["key"], np.tile(np.eye(11, dtype=np.float32), (2, 2, 1, 1)))
    kept = np.asarray(weights) != 0
    assert 0.7 < kept.mean() < 0.8 and len({row.tobytes() for row in kept.reshape(88, 11)}) > 66
    assert_same_with_gradients(wrap(dropping), partial(spelled, kept=torch.tensor(kept) / 0.75), arrays)


def squares(function):
    return lambda *arrays: sum(jnp.sum(x**2) for x in jax.tree.leaves(function(*arrays)))


def in_a_scan(function):
    return lambda query, *rest: jax.lax.scan(lambda x, _: (function(x, *rest), None), query, length=2)[0]


def gradient(function):
    return jax.grad(squares(function), (0, 1, 2, 3, 4))


def tangent(function):
    return lambda *arrays: jax.jvp(function, arrays, jax.tree.map(jnp.cos, arrays))


def over_keys(function):
    return lambda query, key, *rest: jax.vmap(lambda key: function(query, key, *rest), 3)(jnp.stack([key, -key], 3))


TRANSFORMS = {
    "jvp": tangent,
    "vmap of grad": lambda f: over_keys(gradient(f)),
    "grad of vmap": lambda f: gradient(over_keys(f)),
    "jvp of grad": lambda f: tangent(gradient(f)),
    "grad of jvp": lambda f: gradient(tangent(f)),
    "grad of grad": lambda f: gradient(gradient(f)),
    "grad of scan of remat": lambda f: gradient(in_a_scan(jax.checkpoint(f))),
    "grad of grad of scan": lambda f: gradient(gradient(in_a_scan(f))),
    "jacfwd": lambda f: jax.jacfwd(f, 4),
    "jacrev": lambda f: jax.jacrev(lambda *arrays: f(*arrays)[0, 0, 3], (0, 1)),
}


@pytest.mark.parametrize("name", [name if name == "jvp" else slow(name) for name in TRANSFORMS])
def test_transformations(name):
    arrays = [x / 2 for x in (*operands().values(), *normal((7, 11), (4,)))]
    function = partial(attend, left=3, right=1, softcap=2.0)
    actual, expected = (jax.jit(TRANSFORMS[name](f))(*arrays) for f in (function, in_one_block(function)))
    assert_close(actual, expected, 2e-4)


@pytest.mark.slow
def test_without_jit():
    arrays, function = [*operands().values(), *normal((7, 11), (4,))], partial(attend, right=0)
    with jax.disable_jit():
        actual = gradient(function)(*arrays)
    assert_close(actual, gradient(function)(*arrays))


@pytest.mark.slow
@pytest.mark.parametrize("aligned", ["top", "bottom"])
def test_an_export_takes_any_length(aligned):
    def function(query, key, value, mask):
        shift = key.shape[2] - query.shape[2] if aligned == "bottom" else 0
        return attend(query, key, value, mask, scale=2 / key.shape[2], left=5 - shift, right=shift)

    both = jax.value_and_grad(squares(function), (0, 1, 2))
    shapes = jax.export.symbolic_args_specs(
        [*operands().values(), np.ones((2, 1, 1, 11), bool)], ["b, _, m, _", "b, _, n, _", "b, _, n, _", "b, _, _, n"]
    )
    exported = jax.export.export(jax.jit(both))(*shapes)
    for queries, keys in (1, 3), (13, 13), (8, 19):
        arrays = *operands(queries, keys).values(), normal((2, 1, 1, keys))[0] > -1
        assert_close(exported.call(*arrays), jax.jit(in_one_block(both))(*arrays))


def turns(**options):
    text = jax.jit(partial(attend, **options)).lower(**operands(32, 32)).as_text()
    return [int(count) for count in re.findall(r"cond \{\s+%\w+ = stablehlo.constant dense<(\d+)>", text)]


def test_hidden_blocks_are_skipped():
    assert [turns(), turns(right=0), turns(left=4, right=0)] == [[64], [36], [15]]


@pytest.mark.slow
def test_a_mesh_splits_batch_and_heads_with_no_communication(on_cpu):
    code = f"import jax; jax.config.update('jax_num_cpu_devices', 4); import {__name__} as t; t.check_on_a_mesh()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def check_on_a_mesh():
    attention.block_side = lambda query, ctx: 4
    arrays, specs = [*operands().values(), normal((2, 1, 1, 11))[0] > -1], (*[P("data", "model")] * 3, P("data"))
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs)]
    causal, dropping = partial(attend, right=0), partial(attend, right=0, dropout_p=0.2)
    by_hand = jax.shard_map(causal, mesh=mesh, in_specs=specs, out_specs=specs[0])
    for on_four, on_one in (dropping, dropping), (by_hand, causal):
        compiled = jax.jit(jax.grad(squares(on_four), (0, 1, 2))).lower(*placed).compile()
        assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())
        assert_close(compiled(*placed), jax.jit(jax.grad(squares(on_one), (0, 1, 2)))(*arrays))
