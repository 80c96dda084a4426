"""A kernel's memory follows its inputs and results, and the ways that keep it so give PyTorch's answers."""

import math

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exjax
from exjax_kernels.call import call_op
from exjax_kernels.context import Context
from exjax_kernels.xla import blocks
from tests.support import Fn, assert_matches_torch, assert_same


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


# Each would take 500 MB or more, if it held every tap of every window, or every pair.
LARGE = {
    "aten.max_pool1d_with_indices.default": {"self": floats(1, 100_000), "kernel_size": (1001,), "stride": (1,)},
    "aten.max_pool3d.default": {"self": floats(1, 8, 8, 8000), "kernel_size": (3, 3, 1000), "stride": (1, 1, 1)},
    "aten.fractional_max_pool2d.default": {
        "self": floats(1, 1, 1000, 1000),
        "kernel_size": (200, 200),
        "output_size": (700, 700),
        "random_samples": floats(1, 1, 2),
    },
    "aten.isin.Tensor_Tensor": {"elements": integers(50_000), "test_elements": integers(10_000)},
    "aten.cdist.default": {"x1": floats(1000, 256), "x2": floats(1000, 256), "p": 1},
    "aten.pdist.default": {"self": floats(1000, 256), "p": math.inf},
    "aten.multilabel_margin_loss.default": {"self": floats(16, 4000), "target": integers(16, 4000)},
    "aten.bilinear.default": {
        "input1": floats(8000, 128),
        "input2": floats(8000, 128),
        "weight": floats(128, 128, 128),
    },
    "aten.embedding_bag.default": {"weight": floats(1000, 256), "indices": integers(500_000), "offsets": integers(99)},
    "aten._grouped_mm.default": {"self": floats(8192, 128), "mat2": floats(128, 128, 128), "offs": integers(128)},
}
QUICK = "aten.max_pool1d_with_indices.default", "aten.isin.Tensor_Tensor", "aten.cdist.default"


@pytest.mark.parametrize("op", [op if op in QUICK else pytest.param(op, marks=pytest.mark.slow) for op in LARGE])
def test_an_op_and_its_gradient_need_little_memory(op, on_cpu):
    tensors = {name: value for name, value in LARGE[op].items() if isinstance(value, jax.ShapeDtypeStruct)}

    def forward(tensors):
        return jax.tree.leaves(call_op(op, LARGE[op] | tensors, Context("cpu")))[0]

    def with_gradient(tensors):
        result, backward = jax.vjp(forward, tensors)
        gradients = backward(result)[0].values() if result.dtype == np.float32 else ()
        return result, [gradient for gradient in gradients if gradient.dtype == np.float32]

    compiled = jax.jit(with_gradient).lower(tensors).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 120e6


@pytest.fixture
def tiny_blocks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(blocks, "_BLOCK", 50)


def assert_values_and_gradients_match(fn, *args):
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(fn), args))
    expected, backward = torch.func.vjp(fn, *args)
    weights = tuple(map(torch.randn_like, expected))

    @jax.jit
    def ours(*args):
        results, backward = jax.vjp(lambda *args: apply(params, state, *args)[0], *args)
        return results, backward(tuple(weight.numpy() for weight in weights))

    assert_same(ours(*(x.numpy() for x in args)), (expected, backward(weights)), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_distances_in_blocks(tiny_blocks):
    def distances(a, b):
        exact = "donot_use_mm_for_euclid_dist"
        return *(torch.cdist(a, b, p, exact) for p in (0, 0.5, 1, 2, math.inf)), F.pdist(a[0], 3)

    assert_values_and_gradients_match(distances, torch.randint(3, (2, 7, 3)).float(), torch.randint(3, (4, 3)).float())


def test_distances_of_nans_and_infinities():
    a = torch.tensor([[math.nan, 1, 2], [0, 1, math.nan], [math.inf, -0.0, 1], [1, 2, 3]])
    assert_matches_torch(lambda a: [(torch.cdist(a, a, p), F.pdist(a, p)) for p in (0, 1, 2, 3, math.inf)], a)


@pytest.mark.slow
def test_products_and_losses_in_blocks(tiny_blocks):
    labels = torch.tensor([[3, 0, -1, 1], [2, 2, 1, 0], [-1, 1, 2, 3], [0, -1, 0, 0], [1, 3, 2, -1]])

    def fn(x, weight):
        return F.bilinear(x, x + 1, weight), F.multilabel_margin_loss(x, labels, reduction="none"), x.ravel().diff(n=6)

    assert_values_and_gradients_match(fn, torch.randn(5, 4), torch.randn(7, 4, 4))


@pytest.mark.slow
def test_bags_a_few_columns_at_a_time(tiny_blocks):
    ids, offsets = torch.randint(4, (20,)), torch.tensor([0, 3, 3, 12])

    def bags(table, weights):
        pooled = (F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=1) for mode in ("mean", "max"))
        return *pooled, F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)

    assert_values_and_gradients_match(bags, torch.randn(4, 5), torch.randn(20))


@pytest.mark.parametrize("ends", [(0, 9, 9, 11), (3, 6, 9, 13)])
def test_groups_of_rows_in_tiles(tiny_blocks, ends):
    rows, matrices = torch.randn(13, 4).numpy(), torch.randn(4, 4, 3).numpy()
    groups = np.searchsorted(ends, np.arange(13), side="right")
    expected = np.einsum("ri,rio->ro", rows, np.concatenate([matrices, np.zeros((1, 4, 3))])[groups])
    args = {"self": rows, "mat2": matrices, "offs": np.array(ends, np.int32)}
    actual = jax.jit(lambda args: call_op("aten._grouped_mm.default", args, Context("cpu")))(args)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_membership_by_sorting():
    special = torch.tensor([math.nan, -0.0, math.inf, -math.inf, -math.nan])
    x = torch.cat([torch.arange(40.0), special])

    def fn(x):
        nans = x.where(x % 8 == 1, math.nan)
        return torch.isin(x, 3 * x[1:]), torch.isin(x, nans, invert=True), torch.isin(x[:40].long(), x[:40].int() * 2)

    assert_matches_torch(fn, x)


def test_wide_maxima_with_ties_nans_and_signed_zeros():
    torch.manual_seed(0)
    x = torch.randint(-1, 1, (3, 6, 60)) * torch.randn(3, 6, 60).sign()
    x[0, 1, 20:22] = x[0, 2, 5] = math.nan
    x[1, :, :40] = -math.inf
    x[2] = x[2].where(x[2] <= 0, -1)

    def pools(x):
        values, indices = F.max_pool1d(x, 17, 2, 8, dilation=2, ceil_mode=True, return_indices=True)
        planes = F.max_pool2d(x, (3, 21), 1, (1, 10), return_indices=True)
        return 1 / values, indices, planes, F.max_pool3d(x[None], (2, 3, 19), (1, 2, 3), 1, return_indices=True)

    assert_matches_torch(pools, x)
