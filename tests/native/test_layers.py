"""Attention, norms, pooling, and the kernels that only move or map values."""

import numpy as np

from exjax_kernels.native.gemm.epilogue import HALVES
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.layers import normalization, pooling
from exjax_kernels.native.layers.attention import attention
from exjax_kernels.native.layers.cache import update_cache
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.rotary import rotate_half
from tests.native import references
from tests.native.examples import examples
from tests.native.harness import assert_close, normal


def draw_mask(draw, scores):
    """Some keys at the end are hidden from every query, as in a cache, and some queries see nothing."""
    shape = [draw.one_of(size, size, 1) for size in scores]
    seen = draw.rng.random(shape) < draw.one_of(0.8, 1.0, 0.1)
    seen[..., draw.integer(0, shape[-1]) if draw.flag() else shape[-1] :] = False
    hidden = draw.one_of(None, None, -np.inf, np.finfo(np.float32).min)
    mask = seen if hidden is None else np.where(seen, draw.array(*shape, specials=()), np.float32(hidden))
    return mask[0, 0] if shape[:2] == [1, 1] and draw.flag() else mask


@examples(12)
def test_attention(draw):
    batch, shared, group = draw.size(2), draw.integer(1, 2), draw.integer(1, 3)
    queries, keys = draw.size(draw.one_of(70, 70, draw.lanes // 2, 300)), draw.size(draw.one_of(40, 150))
    width, value_width = draw.size(40), draw.size(draw.one_of(40, 40, 20 * draw.lanes))
    mask = draw_mask(draw, (batch, shared * group, queries, keys)) if draw.flag() else None
    options = {"scale": draw.one_of(None, 0.5, -0.25), "is_causal": draw.flag(), "fills": draw.flag()}
    query = draw.array(batch, shared * group, queries, width)
    key = draw.array(draw.one_of(batch, 1), shared, keys, width)
    finite = {"specials": ()} if options["is_causal"] else {}  # a later value may be skipped, even if it is NaN
    value = draw.array(draw.one_of(batch, 1), draw.one_of(shared, 1), keys, value_width, **finite)
    expected, by_position = references.attention(query, key, value, mask, **options), [draw.flag() for _ in range(4)]
    *arrays, expected = (x.swapaxes(1, 2) if flag else x for x, flag in zip((query, key, value, expected), by_position))
    with draw.running():
        result = attention(draw.cpu, *arrays, mask, by_position=tuple(by_position), **options)
    assert_close(result, expected)


@examples(6)
def test_attention_to_spans_of_a_cache(draw):
    batch, shared, group, width = draw.integer(1, 2), draw.integer(1, 2), draw.integer(1, 3), draw.size(40, 1)
    queries, keys = draw.size(draw.one_of(draw.lanes // 2, 70), 1), draw.size(150, 1)
    query = draw.array(batch, shared * group, queries, width, specials=())
    cache = draw.array(2, batch, shared, keys, width, specials=()).astype(draw.one_of(np.float32, *HALVES))
    key, value = cache.astype(np.float32)
    first, stop = draw.rng.integers(-3, keys + 4, (2, batch, queries))  # some are empty, and some pass the ends
    shown = (np.arange(keys) >= first[:, None, :, None]) & (np.arange(keys) < stop[:, None, :, None])
    segments = tuple(draw.rng.integers(0, 2, (draw.one_of(batch, 1), n), np.int32) for n in (queries, keys))
    segments = draw.one_of(segments, None)
    if segments:
        shown &= segments[0][:, None, :, None] == segments[1][:, None, None]
    bias = draw.array(shared * group, 1, keys, specials=())[None] if draw.flag() else None
    expected = references.attention(
        query, key, value, np.where(shown, 0 if bias is None else bias, -np.inf), None, False
    )
    with draw.running():
        result = attention(draw.cpu, query, *cache, bias, spans=(first, stop), segments=segments)
    assert_close(result, expected)


@examples(3)
def test_a_cache_of_halves_changes_only_where_it_is_written(draw):
    rows, heads, positions, width = draw.one_of(2, 1), draw.one_of(3, 1), draw.size(20, 3), draw.size(40, 3)
    cache, new = (draw.array(rows, heads, size, width).astype(HALVES[0]) for size in (positions, draw.one_of(2, 1, 3)))
    starts, expected = draw.rng.integers(-2, positions + 2, rows), cache.copy()
    for row, start in enumerate(starts.clip(0, positions - new.shape[2])):
        expected[row, :, start : start + new.shape[2]] = new[row]
    with draw.running():
        result = update_cache(draw.cpu, cache, new, starts)
    np.testing.assert_array_equal(result.view(np.uint16), expected.view(np.uint16))


def draw_rows(draw, most=200):
    return draw.array(*draw.sizes(draw.one_of(1, 2, 0), 9), draw.size(most))


def affine(x, weight, bias):
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


@examples(8)
def test_layer_and_rms_norm(draw):
    x, eps, centred = draw_rows(draw) + np.float32(draw.one_of(0, 3)), draw.one_of(1e-2, 1.0), draw.flag()
    axes = draw.integer(1, x.ndim)
    weight, bias = draw.optional(*x.shape[-axes:]), draw.optional(*x.shape[-axes:]) if centred else None
    with draw.running():
        result = normalization.row_norm(draw.cpu, x, weight, bias, eps, axes, centred=centred)
    assert_close(result, affine(references.norm(x, tuple(range(-axes, 0)), eps, centred), weight, bias))


@examples(3)
def test_group_norm(draw):
    groups, each, eps = draw.integer(1, 4), draw.size(3 * draw.lanes), draw.one_of(1e-2, 1.0)
    x = draw.array(draw.size(3), *draw.sizes(draw.one_of(2, 1, 2, 0), 20), groups * each) + np.float32(
        draw.one_of(0, 3)
    )
    weight, bias = draw.optional(x.shape[-1]), draw.optional(x.shape[-1])
    epilogue, extras = draw.epilogue(x.shape)
    with draw.running():
        layer = normalization.GroupNorm(groups, weight, bias, eps, Finish(epilogue=epilogue, extras=extras))
        result = layer(draw.cpu, x)
    normed = references.norm(x.reshape(*x.shape[:-1], groups, each), (*range(1, x.ndim - 1), -1), eps)
    assert_close(result, references.epilogue(epilogue, affine(normed.reshape(x.shape), weight, bias), *extras))


@examples(6)
def test_softmax(draw):
    x, safe = draw_rows(draw) * np.float32(draw.one_of(1, 100)), draw.flag()
    x[draw.rng.random(x.shape[:-1]) < 0.2] = -np.inf
    with draw.running():
        result = normalization.softmax(draw.cpu, x, safe=safe)
    assert_close(result, references.softmax(x, safe), 1e-6)


@examples(10)
def test_pooling(draw):
    rank, is_average, ceil_mode = draw.one_of(1, 2, 2, 3), draw.flag(), draw.flag()
    size, stride = (tuple(draw.integer(1, 4) for _ in range(rank)) for _ in range(2))
    dilation = tuple(1 if is_average else draw.one_of(1, 1, 2, 3) for _ in size)
    padding = tuple(draw.integer(0, taps // 2) for taps in size)
    space = (max(0, (taps - 1) * gap - 2 * pad) + draw.size(7, 1) for taps, gap, pad in zip(size, dilation, padding))
    x = draw.array(draw.size(2), *space, draw.size(10 * draw.lanes if rank < 3 else 20))
    options = (ceil_mode, draw.flag(), draw.one_of(None, None, 3, -2)) if is_average else (dilation, ceil_mode)
    name = "avg_pool" if is_average else "max_pool"
    with draw.running():
        result = getattr(pooling, name)(draw.cpu, x, size, stride, padding, *options)
    assert_close(result, getattr(references, name)(x, size, stride, padding, *options), 1e-6 * is_average)


@examples(5)
def test_spatial_mean(draw):
    x = draw.array(draw.size(3), draw.size(40), *draw.sizes(draw.one_of(1, 0), 40), draw.size(10 * draw.lanes))
    with draw.running():
        result = pooling.spatial_mean(draw.cpu, x)
    assert_close(result, references.mean(x, tuple(range(1, x.ndim - 1)), keepdims=False))


@examples(10)
def test_elementwise(draw):
    x = draw_rows(draw) if draw.one_of(True, True, False) else draw.array(draw.size(3), 8190 + draw.size(40))
    epilogue, extras = draw.epilogue(x.shape)
    with draw.running():
        result = elementwise(draw.cpu, x, epilogue, extras)
    assert_close(result, references.epilogue(epilogue, x, *extras), 1e-6)


@examples(2)
def test_rotate_half(draw):
    first, second = draw.array(2, *draw.sizes(draw.integer(0, 2), 5), draw.size(5 * draw.lanes))
    x = np.concatenate([first, second], -1)
    epilogue, extras = draw.epilogue(x.shape)
    with draw.running():
        result = rotate_half(draw.cpu, x, epilogue, extras)
    assert_close(result, references.epilogue(epilogue, np.concatenate([-second, first], -1), *extras), 1e-6)


def test_a_large_mean_does_not_cancel_the_variance(machine):
    x = normal(2, 700, 50) + np.float32(1000)
    with machine.running():
        by_row, by_group = (
            normalization.row_norm(machine.cpu, x, None, None, 0.0),
            normalization.GroupNorm(1, None, None, 0.0)(machine.cpu, x),
        )
    assert_close(by_row, references.norm(x, (2,), 0.0))
    assert_close(by_group, references.norm(x, (1, 2), 0.0))


def test_attention_to_scores_far_apart(machine):
    """Whole numbers keep the scores exact. They rise along the keys, so every block rescales those before it."""
    query, value = np.rint(normal(1, 1, 20, 4) * 30), normal(1, 1, 700, 4)
    key = np.rint(normal(1, 1, 700, 4, seed=1) * np.arange(700, dtype=np.float32)[:, None])
    for queries in (query, query[:, :, :1]):
        with machine.running():
            result = attention(machine.cpu, queries, key, value, scale=1.0)
        assert_close(result, references.attention(queries, key, value, None, 1.0, False))
