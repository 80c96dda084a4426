import re
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import exjax
from exjax.ir import ProgramBuilder
from exjax_ir.op_def import find_schema
from exjax_kernels.context import Context
from exjax_kernels.xla.nn.cache import CachedAttention, cached_attention
from tests.devices import faults
from tests.devices.absent import Built, lowered_for

LENGTH = 600


def run(op, *args, **options):
    b, arrays = ProgramBuilder(), [x for x in args if isinstance(x, np.ndarray)]
    operands = [b.placeholder(f"x{i}", x) if isinstance(x, np.ndarray) else x for i, x in enumerate(args)]
    b.output([b.add(op, operands[0].type, **dict(zip(find_schema(op).parameters, operands)))])
    return np.asarray(exjax.compile(b.get_program(), **options)(*arrays))


@pytest.mark.parametrize("start", [[4], [0, 4, 2]])
def test_each_row_is_written_at_its_own_position(start):
    cache, new = (
        np.zeros((len(start), 2, 7, 3), np.float32),
        np.random.default_rng(0).random((len(start), 2, 3, 3), "f"),
    )
    result = run("exjax.update_cache", cache, new, np.array(start))
    for row, at in enumerate(start):
        cache[row, :, at : at + 3] = new[row]
    np.testing.assert_array_equal(result, cache)
    with pytest.raises(exjax.ExecutionError, match="from position 5 on do not fit"):
        run("exjax.update_cache", cache, new, np.array(start) + 1)


@pytest.mark.parametrize(("kind", "has_sinks"), [("native", False), ("xla", True), ("gpu", True), ("plain", True)])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_query_sees_its_span_alone(queries, kind, has_sinks):
    random = np.random.default_rng(0)
    query, bias = random.standard_normal((2, 4, queries, 8), "f"), random.standard_normal((1, 4, queries, LENGTH), "f")
    key, value = random.standard_normal((2, 2, 2, LENGTH, 8), "f")
    sinks = random.standard_normal(4, "f") if has_sinks else None
    stop = np.array([[5], [570]]) + np.arange(queries)
    first, at = np.maximum(stop - 300, 0), np.arange(LENGTH)
    scores = 2 * np.tanh(query.astype(np.float64) @ key.repeat(2, 1).mT * 0.5 / 2) + bias
    weights = np.exp(scores) * ((at >= first[:, None, :, None]) & (at < stop[:, None, :, None]))
    totals = weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if has_sinks else 0)
    expected = weights @ value.repeat(2, 1) / totals
    for row in range(2):
        key[row, :, stop[row, -1] :] = value[row, :, stop[row, -1] :] = np.nan
    arguments = query, key, value, first, stop, bias, 0.5, 2.0, sinks
    with lowered_for("gpu") if kind == "gpu" else nullcontext():
        if kind == "plain":
            result = jax.jit(lambda: cached_attention(Context(), **CachedAttention(*arguments)._asdict()))()
        else:
            result = run("exjax.cached_attention", *arguments, native=kind == "native")
    np.testing.assert_allclose(result, expected, atol=2e-6)


@pytest.mark.parametrize(("platform", "queries"), [("gpu", 1), ("tpu", 20)])
def test_an_accelerator_neither_loops_nor_widens_nor_transposes_a_cache(platform, queries):
    def attend(query, cache, stop):
        options = {"first": stop - 9, "stop": stop, "bias": None, "scale": 0.5, "softcap": 2.0, "sinks": None}
        return cached_attention(Context(platform), query=query, key=cache, value=cache, **options)

    query, cache = jnp.zeros((3, 4, queries, 8), "bfloat16"), jnp.zeros((3, 2, LENGTH, 8), "bfloat16")
    text = jax.jit(attend).lower(query, cache, np.ones((3, queries), "i")).as_text()
    assert not faults.loops(Built(text, None))
    assert not re.search(rf"(transpose|convert|select).*<3x2x{LENGTH}x8x", text)
    assert faults.product_types(text) == {("bf16", "bf16")}
    assert {product.result.dtype for product in faults.products(text)} == {"f32"}
