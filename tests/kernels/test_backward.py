"""The ops of a traced backward pass, against autograd. A group of functions makes one program."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import exjax
from tests.conformance.kernels_run import functions_of, kernels_run, registered_kernels
from tests.support import Fn, assert_same, needs_recent_torch

aten = torch.ops.aten
LABELS, IDS, OFFSETS = torch.tensor([2, 0, 1, 2]), torch.tensor([3, 0, 3, 1, 2, 1]), torch.tensor([0, 2, 2, 5])
MASK = torch.tensor([[True, False, True], [False, False, True], [True, False, False], [False, True, False]])
SMOOTH = ["bilinear", "bicubic", *["lanczos"] * (torch.__version__ >= "2.13")]
LSTM = nn.LSTM(4, 2, bidirectional=True, batch_first=True)


def activations(x, w):
    plain = F.hardshrink, F.hardsigmoid, F.hardswish, F.relu6, F.logsigmoid, F.mish, F.softshrink, F.rrelu, F.celu
    return [
        *(function(x * 3) for function in plain),
        *(function(x * 3, inplace=True) for function in (F.leaky_relu, F.elu, F.selu)),
        F.softplus(x, 2, 1),
        F.glu(x, 0),
        F.prelu(x, w),
        torch.logit(x, 0.1),
        torch._masked_softmax(x, MASK, 1, 2),
        torch._weight_norm(x, w[None], 1),
        torch._fake_quantize_learnable_per_channel_affine(x, w.abs() / 4, w, 1, -3, 3, 0.5),
        torch._fake_quantize_learnable_per_tensor_affine(x, w[:1].abs() / 4, w[1:2], -3, 3, 0.5),
    ]


def losses(x, y):
    pairs = F.mse_loss, F.smooth_l1_loss, F.huber_loss
    return [
        *(loss(x, y, reduction=reduction) for loss, reduction in zip(pairs, ("mean", "sum", "none"))),
        F.soft_margin_loss(x, y.detach().sign()),
        F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), MASK.float()),
        F.cross_entropy(x, LABELS, y[0].detach().exp(), ignore_index=0),
        F.nll_loss(x.T.contiguous()[None, :, None], LABELS[None, None], reduction="none"),
        F.multi_margin_loss(x, LABELS, p=2),
        F.multilabel_margin_loss(x, torch.tensor([[1, 0, -1]]).expand(4, 3)),
        torch.cdist(x[None], torch.stack([y, -y]), 3),
        torch.pdist(x),
    ]


def pools_and_pads(x):
    plane, line = x[:, :, 0], x[:, :, 0, 0]
    samples = torch.linspace(0.1, 0.9, 6).reshape(1, 2, 3)
    return [
        F.conv2d(plane, plane[:, :, :2, :3], stride=2, padding=1),
        *(F.max_pool2d(plane, 3, 2, 1), F.max_pool3d(x, 2, ceil_mode=True)),
        *(F.avg_pool2d(plane, 3, 2, 1, count_include_pad=False), F.avg_pool3d(x, 2)),
        *(F.adaptive_avg_pool2d(plane, 3), F.adaptive_avg_pool3d(x, 2)),
        *(F.adaptive_max_pool2d(plane, 3), F.adaptive_max_pool3d(x, 2)),
        F.fractional_max_pool2d(plane, 2, 3, _random_samples=samples[..., :2].contiguous()),
        F.fractional_max_pool3d(x, 2, (1, 2, 3), _random_samples=samples),
        *(F.pad(t, (2, 1) * (t.ndim - 2), mode) for t in (line, plane, x) for mode in ("reflect", "replicate")),
    ]


def resizing(x, theta):
    plane, line = x[:, :, 0], x[:, :, 0, 0]
    return [
        *(F.interpolate(t, scale_factor=1.7, mode=m) for t in (line, plane, x) for m in ("nearest", "nearest-exact")),
        *(F.interpolate(t, 4, mode=mode) for t, mode in [(line, "linear"), (plane, "bilinear"), (x, "trilinear")]),
        F.interpolate(plane, 5, mode="bicubic", align_corners=True),
        *(F.interpolate(plane, 2, mode=mode, antialias=True) for mode in SMOOTH),
        F.grid_sample(plane, F.affine_grid(theta[:, :2, :3], plane.shape, False), align_corners=False),
        F.grid_sample(x.detach(), F.affine_grid(theta, x.shape, True), padding_mode="border", align_corners=True),
    ]


def indexing(x, w):
    z = torch.view_as_complex(x[:, :2].contiguous())
    return [
        *(x[1], x[-3::2], x.diagonal(1), x.unfold(0, 2, 1), (z[1:] * z[0]).imag),
        x.masked_scatter(MASK, w),
        torch.segment_reduce(w, "mean", lengths=torch.tensor([2, 4])),
        *(F.embedding_bag(IDS, x, OFFSETS, mode=mode, padding_idx=0) for mode in ("mean", "max")),
        F.embedding_bag(IDS, x, OFFSETS, mode="sum", per_sample_weights=w),
    ]


def layers(x, w):
    weights = {name: (w.sum() + torch.arange(p.numel())).sin().view_as(p) for name, p in LSTM.named_parameters()}
    statistics = w.detach(), w.detach().exp()
    return [
        F.batch_norm(x, None, None, w, w, training=True),
        F.batch_norm(x, *statistics, w, None),
        F.instance_norm(x),
        aten._batch_norm_no_update(x, w, w, *statistics, 0.1, 1e-5)[0],
        F.layer_norm(x, [4], w),
        F.group_norm(x, 2, w, w),
        F.scaled_dot_product_attention(x, x[:, :2].sin(), x[:, 2:], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(x, x.sin(), x.cos(), w.detach()[None, :3]),
        torch.func.functional_call(LSTM, weights, (x[0],))[0],
    ]


def gradients_of(group):
    def gradients(*args):
        args = [x.detach().requires_grad_() for x in args]
        grads = (
            torch.autograd.grad(y, args, torch.arange(1.0, y.numel() + 1).cos().view_as(y), True, allow_unused=True)
            for y in group(*args)
        )
        return [[grad for grad in each if grad is not None] for each in grads]

    return gradients


def composite(g, x, v):
    """autograd breaks these up before `make_fx` sees them, but an export of `torch.func.grad` can keep them."""
    index, column, row = LABELS[:, None].expand(4, 3), g[:, 0], x[0]
    return [
        aten.gather_backward(g, x, 1, index, False),
        aten.index_select_backward(g, [3, 3], 0, LABELS),
        aten.embedding_backward(g, LABELS, 3, 0, True, False),
        aten.value_selecting_reduction_backward(column, 1, LABELS, [4, 3], False),
        aten.cummaxmin_backward(g, x, index, 0),
        aten.trace_backward(g[0, 0], [3, 3]),
        aten.matrix_exp_backward(x[:3], g[:3]),
        aten.infinitely_differentiable_gelu_backward(g, x),
        aten.affine_grid_generator_backward(g.view(1, 2, 3, 2), [1, 1, 2, 3], False),
        aten.fake_quantize_per_tensor_affine_cachemask_backward(g, MASK),
        aten.masked_select_backward(v[:5], x, MASK),
        aten._weight_norm_differentiable_backward(g, x, row[None], x.norm(dim=0, keepdim=True), 1),
        aten.glu_jvp(F.glu(x, 0), x, g, 0),
        aten.glu_backward_jvp(aten.glu_backward(g[:2], x, 0), g[:2], x, g[2:], g, 0),
    ]


GROUPS = {
    activations: [(4, 3), (3,)],
    losses: [(4, 3), (4, 3)],
    pools_and_pads: [(1, 2, 3, 5, 6)],
    resizing: [(1, 1, 2, 3, 4), (1, 3, 4)],
    indexing: [(4, 3), (6,)],
    layers: [(2, 4, 3, 4), (4,)],
    composite: [(4, 3), (4, 3), (6,)],
}


@functools.cache
def checked(group):
    """The kernels that the group ran."""
    torch.manual_seed(0)
    args = tuple(map(torch.randn, GROUPS[group]))
    function = composite if group is composite else gradients_of(group)
    module = Fn(function) if group is composite else make_fx(function)(*args)
    with kernels_run() as called:
        results = exjax.compile(exjax.from_torch(module, args), native=False)(*args)
    assert_same(results, function(*args), atol=1e-4, rtol=1e-4)
    return called


@pytest.mark.parametrize("group", GROUPS)
def test_gradients_are_autograds(group):
    assert sum("backward" in kernel for kernel in checked(group)) >= 5


@needs_recent_torch
def test_every_backward_kernel_that_a_cpu_can_reach_is_run():
    """The others are in tests/devices/test_cuda_exports.py."""
    run = functions_of(kernel for group in GROUPS for kernel in checked(group))
    ours = {name: k.fn for name, k in registered_kernels().items() if ".backward." in getattr(k.fn, "__module__", "")}
    assert [name for name, fn in ours.items() if fn not in run and not re.search("cudnn|miopen", name)] == []
