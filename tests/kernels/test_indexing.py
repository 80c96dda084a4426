"""Indexing, scatters, embeddings and ops with data-dependent sizes, in the forms that op_db does not sample."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import tensor as t

import exjax
from exjax_kernels.context import Context
from exjax_kernels.xla.indexing import scatter
from exjax_kernels.xla.shape import slicing
from tests.support import Fn, assert_matches_torch, needs_recent_torch

aten = torch.ops.aten
NAN = float("nan")


def ramp(*shape):
    return torch.arange(float(np.prod(shape))).view(shape)


def pure(fn, *args):
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(fn), args))
    return lambda *arrays: apply(params, state, *arrays)[0]


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def test_reads():
    def reads(x, i):
        return (
            x[i, :, -i - 1],
            x[:, i[:, None], i.int()],
            x[:0, i],
            x[:, :0][:, i[:0]],
            x.take(-i),
            x.gather(2, i.view(1, 1, -1)),
            x.take_along_dim(-i.view(1, 1, -1), 2),
            x.index_select(-1, i[1]),
            x[0, 0, 1].index_select(0, i[1]),
            F.one_hot(i, 4),
            F.embedding(i[:0], x[0]),
            torch.nonzero_static(x[0] % 5 == 0, size=5, fill_value=-7),
        )

    assert_matches_torch(reads, ramp(2, 3, 4), t([1, 0, 1]))


def test_writes():
    def writes(x, i):
        rows = i[:, None].expand(-1, 2)
        return (
            x.index_put((i,), x, accumulate=True),
            (x > 4).index_put((i,), x < 3, accumulate=True),
            x.index_fill(1, -i - 1, 9),
            x.scatter(0, rows, 2.5),
            x.scatter(0, rows, 2.5, reduce="multiply"),
            x.long().scatter_reduce(0, rows, -x.long(), "mean"),
            x.scatter_reduce(0, rows, x / x, "amax", include_self=False),
            x.to(torch.uint8).scatter_reduce(0, rows, x.to(torch.uint8), "amin", include_self=False),
            x.index_add(0, i, x, alpha=-2),
            x.put(-i, x[0, :3], accumulate=True),
            x.masked_scatter(x[0] > 1, -x),
        )

    assert_matches_torch(writes, ramp(3, 4), t([2, 0, 2]))


def test_writes_with_masks_stay_in_the_jit():
    def writes(x, rows, columns, one):
        everything = slice(None)
        return (
            written(x, x > 5, -1.0),
            written(x, rows, -x[0]),
            written(x, rows, -x[:2]),
            written(x, (everything, everything, columns), -x[..., :1]),
            written(x, (everything, x[0] < 3), -x[:, :1, 0]),
            written(x, (everything, x[0] < 3), -x[:, 0, :3]),
            written(x, (rows, everything, columns), 7.0),
            written(x, (rows, everything, one), -x[0, :, 0]),
            written(x, (rows, t([[0], [1]])), 7.0),
            written(x, (rows, t([1, 0]), one), t([-1.0, -2.0])),
            x.index_put((rows,), x[1], accumulate=True),
        )

    args = ramp(3, 2, 4), t([True, False, True]), t([False, True, True, False]), t([False, False, False, True])
    results = jax.jit(pure(writes, *args))(*(arg.numpy() for arg in args))
    for result, expected in zip(results, writes(*args), strict=True):
        np.testing.assert_array_equal(result, expected)


@needs_recent_torch
def test_sizes_that_depend_on_data():
    def sized(x, counts):
        return (
            x[x > 1],
            x[:, x[0] != 2],
            x[counts > 0, counts[:1] - 1],
            *torch.where(x > 1),
            x[0, 0].nonzero(),
            x.repeat_interleave(counts, 0),
            x.repeat_interleave(counts, 0, output_size=3),
            torch.repeat_interleave(counts),
            torch.repeat_interleave(counts, output_size=3),
            *x.bfloat16().unique(return_counts=True),
            *x[1:].long().unique(dim=1, return_inverse=True),
            *x.unique_consecutive(return_inverse=True, return_counts=True),
            counts.bincount(x[2, 1:], minlength=4),
        )

    assert_matches_torch(sized, t([[2, NAN, 0, 2], [1, 1, 0, 1], [-3, -3, 5, -3]]), t([1, 0, 2]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode):
    def bags(weight, indices, offsets):
        return (
            F.embedding_bag(indices, weight, offsets, mode=mode),
            F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=-1),
            F.embedding_bag(indices.int(), weight, offsets.int(), mode=mode, include_last_offset=True),
            F.embedding_bag(indices[:0], weight, offsets[:1], mode=mode),
        )

    weight = t([[1, -2], [NAN, -4], [-5, -6.0]])
    assert_matches_torch(bags, weight, t([1, 0, 2, 2, 0, 1]), t([0, 2, 2, 4, 6]))


def test_grouped_products():
    def products(x, weight, ends):
        return torch._grouped_mm(x, weight, ends), torch._grouped_mm(weight, weight)

    x, weight = (ramp(6, 8) % 5).bfloat16(), (ramp(3, 8, 8) % 3).bfloat16()
    assert_matches_torch(products, x, weight, t([2, 2, 6], dtype=torch.int32))


BAD_INDICES = {
    "index": (lambda x, i: x[i], -4),
    "index beyond 32 bits": (lambda x, i: x[i], 2**32),
    "gather": (lambda x, i: x.gather(0, i), -1),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "embedding": (lambda x, i: F.embedding(i, x[:, None]), 3),
    "index_put": (lambda x, i: x.index_put((i,), x[:1]), 3),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:1]), -1),
    "scatter": (lambda x, i: x.scatter(0, i, 1.0), 3),
    "one_hot": (lambda x, i: F.one_hot(i, 3), 3),
}


@pytest.mark.parametrize(("fn", "bad"), BAD_INDICES.values(), ids=BAD_INDICES)
def test_a_bad_index_raises(fn, bad):
    with pytest.raises((IndexError, RuntimeError)):
        fn(ramp(3), t([bad]))
    run = exjax.compile(exjax.from_torch(Fn(fn), (ramp(3), t([0]))))
    with pytest.raises(exjax.ExjaxError, match=f"index {bad} is out of range"):
        run(ramp(3), t([bad]))


def test_a_mask_that_does_not_fit_the_values_raises():
    run = exjax.compile(exjax.from_torch(Fn(lambda x: written(x, x > 0, x[:2] * 2)), (ramp(3),)))
    with pytest.raises(exjax.ExjaxError, match="3 true elements"):
        run(ramp(3) + 1)


def test_in_a_pure_function_a_bad_read_spoils_its_row_and_a_bad_write_the_whole():
    fn = pure(lambda x, i: (x.index_select(0, i), x.index_copy(0, i, x + 5)), ramp(3), t([0, 1, 2]))
    read, write = fn(np.float32([0, 1, 2]), np.int32([-1, 1, 3]))
    np.testing.assert_array_equal(read, [NAN, 1, NAN])
    np.testing.assert_array_equal(write, [NAN] * 3)


GRADIENTS = {
    "padding row": lambda x, i: F.embedding(i, x, padding_idx=1),
    "scaled by frequency": lambda x, i: F.embedding(i, x, scale_grad_by_freq=True),
    "rescaled rows": lambda x, i: F.embedding(i, x * 2, max_norm=1.0) ** 2,
    "tie in a bag": lambda x, i: F.embedding_bag(i[None], x, mode="max"),
    "zeros in a product": lambda x, i: (x + 1).index_reduce(0, i, x, "prod"),
    "ties in a maximum": lambda x, i: x.index_reduce(0, i, x.flip(0), "amax"),
    "filled twice": lambda x, i: x.index_fill(0, i, x[0, 2]),
}


@pytest.mark.parametrize("fn", GRADIENTS.values(), ids=GRADIENTS)
def test_gradients(fn):
    x, i = t([[0.0, 0, 2], [0, 3, 2], [4, 3, 2], [4, 3, 2]]), t([1, 1, 2, 1])
    apply = pure(fn, x, i)
    gradient = jax.grad(lambda x: apply(x, i.int().numpy()).sum())(x.numpy())
    np.testing.assert_allclose(gradient, torch.func.grad(lambda x: fn(x, i).sum())(x), rtol=1e-6)


CACHE_WRITES = {
    "index_copy": lambda cache, at, new: scatter.index_copy(cache, 2, at, new, Context()),
    "index_put": lambda cache, at, new: scatter.index_put(cache, (None, None, at), new, Context()),
    "slice_scatter": lambda cache, at, new: slicing.slice_scatter(cache, new, 2, 5, 7),
}


@pytest.mark.parametrize("write", CACHE_WRITES.values(), ids=CACHE_WRITES)
def test_a_cache_is_written_in_place(write):
    cache, new = jnp.zeros((2, 4, 1024, 8)), jnp.ones((2, 4, 2, 8))
    memory = jax.jit(write, donate_argnums=0).lower(cache, jnp.arange(2), new).compile().memory_analysis()
    assert memory.alias_size_in_bytes == cache.nbytes
    assert memory.temp_size_in_bytes < cache.nbytes / 10


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_last_offset_short_of_the_indices_is_refused(mode):
    bag = torch.nn.EmbeddingBag(5, 2, mode=mode, include_last_offset=True)
    run = assert_matches_torch(bag, indices := torch.tensor([1, 2, 4]), torch.tensor([0, 3]))
    with pytest.raises(exjax.ExecutionError, match=r"last offset must be 3, .* not 2"):
        run(indices, torch.tensor([0, 2]))
