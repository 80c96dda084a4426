"""The ops of exports made on CUDA. Each is exported on fake tensors, and compared with what it means on a CPU.

Where torch has CUDA, the op itself is a second reference.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

import exjax
from exjax_ir.op_def import find_schema
from exjax_kernels.call import call_op
from exjax_kernels.context import Context, Effects
from tests.selection import slow
from tests.support import Fn, assert_matches_torch, assert_same, needs_recent_torch, ops_of

aten = torch.ops.aten
HALF = {"atol": 2e-2, "rtol": 2e-2}


@pytest.fixture(autouse=True)
def exact_cudnn():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def half(*shape):
    return torch.randn(shape).half()


def export_on_cuda(function, *args, **options):
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = tuple(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") for x in args)
    return exjax.from_torch(torch.export.export(Fn(function), fakes, **options))


def check(function, reference, *args, **tolerances):
    run = exjax.compile(export_on_cuda(function, *args))
    results = run(*map(torch.clone, args))
    assert_same(results, reference(*map(torch.clone, args)), **tolerances)
    if torch.cuda.is_available():
        assert_same(results, function(*(x.cuda() for x in args)), **tolerances)
    return run


def attend(q, k, v, bias=None, seen=None, scale=None):
    """The result, and the logarithm of each row's sum."""
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    scores = scores if seen is None else scores.masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1)


def by_position(op):
    def call(q, k, v):
        output, sums, *_ = op(*(x.transpose(1, 2) for x in (q, k, v)))
        return output.transpose(1, 2), sums.narrow(-1, 0, q.shape[2])

    return call


SEEN = torch.ones(16, 32, dtype=torch.bool)
ATTENTION = {
    "flash": (lambda *x: aten._scaled_dot_product_flash_attention(*x, scale=0.5)[:2], {"scale": 0.5}),
    "causal flash": (lambda *x: aten._scaled_dot_product_flash_attention(*x, 0.0, True)[:2], {"seen": SEEN.tril(16)}),
    "causal efficient": (
        lambda *x: (lambda out, sums, *_: (out, sums.narrow(-1, 0, 16)))(
            *aten._scaled_dot_product_efficient_attention(*x, None, True, 0.0, True)
        ),
        {"seen": SEEN.tril()},
    ),
    "causal cudnn": (
        lambda *x: (lambda out, sums, *_: (out, sums.flatten(2)))(
            *aten._scaled_dot_product_cudnn_attention(*x, None, True, 0.0, True)
        ),
        {"seen": SEEN.tril()},
    ),
    "flash in a window": (
        by_position(
            lambda *x: aten._flash_attention_forward(
                *x, None, None, 16, 32, 0.0, False, False, window_size_left=3, window_size_right=1
            )
        ),
        {"seen": SEEN.tril(17).triu(13)},
    ),
    "efficient from the last key": (
        by_position(lambda *x: aten._efficient_attention_forward(*x, None, None, None, None, None, 0.0, 2, True)),
        {"seen": SEEN.tril(16)},
    ),
}


@pytest.mark.parametrize("kept", [1, 2])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_backends(name, kept):
    function, options = ATTENTION[name]
    args = half(2, 2, 16, 16), half(2, 2, 32, 16), half(2, 2, 32, 16)
    check(lambda *x: function(*x)[:kept], lambda *x: attend(*x, **options)[:kept], *args, **HALF)


def test_a_backend_becomes_plain_attention_with_its_bias_and_its_groups():
    def both(q, k, v, bias):
        grouped = aten._scaled_dot_product_flash_attention(q, k.narrow(1, 0, 1), v.narrow(1, 0, 1))[0]
        return grouped, aten._scaled_dot_product_efficient_attention(q, k, v, bias, False)[0]

    def reference(q, k, v, bias):
        return attend(q, k[:, :1], v[:, :1])[0], attend(q, k, v, bias)[0]

    run = check(both, reference, *(half(1, 2, 16, 16) for _ in range(4)), **HALF)
    assert ops_of(run.program).count("exjax.attention") == 2


def test_side_results_survive_saving_and_other_sizes(tmp_path):
    def function(q):
        output, sums, *_ = aten._scaled_dot_product_efficient_attention(q, q, q, None, True)
        return output, sums

    shapes = {"args": ({2: torch.export.Dim.DYNAMIC},)}
    exjax.save(export_on_cuda(function, half(1, 2, 8, 16), dynamic_shapes=shapes), tmp_path / "m.exjax")
    output, sums = exjax.compile(exjax.load(tmp_path / "m.exjax"))(q := half(1, 2, 40, 16))
    assert sums.shape == (1, 2, 64)
    assert_same((output, sums[..., :40]), attend(q, q, q), **HALF)


def gradients(function, grad, *args):
    return torch.func.vjp(function, *args)[1](grad)


def _flash_backward(g, q, k, v):
    out, sums, *_, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    empty = q.new_zeros(0, dtype=torch.int32)
    return aten._scaled_dot_product_flash_attention_backward(
        g, q, k, v, out, sums, empty, empty, 16, 16, 0.0, True, seed, offset
    )


def _efficient_backward(g, q, k, v, bias):
    saved = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)
    return aten._scaled_dot_product_efficient_attention_backward(g, q, k, v, bias, *saved, 0.0, [True] * 4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_on_cuda.py traces these as autograd calls them")
def test_attention_backward():
    args, causal = [half(1, 2, 16, 16) for _ in range(5)], SEEN[:, :16].tril()
    check(_flash_backward, lambda *x: gradients(lambda *x: attend(*x, seen=causal)[0], *x), *args[:4], **HALF)
    check(_efficient_backward, lambda *x: gradients(lambda *x: attend(*x)[0], *x), *args, **HALF)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_writes_its_statistics(training, monkeypatch):
    """Without CUDA, torch cannot trace cuDNN's op in training. MIOpen's has the same kernel."""
    op = aten.miopen_batch_norm if training and not torch.cuda.is_available() else aten.cudnn_batch_norm
    # Inductor, once any test has imported it, decomposes MIOpen's op.
    monkeypatch.delitem(aten.miopen_batch_norm.default.py_kernels, torch._C.DispatchKey.Autograd, raising=False)

    def normalize(op):
        return lambda x, w, b, mean, var: (op(x, w, b, mean, var, training, 0.25, 1e-3)[0], mean * 1, var * 1)

    args = torch.randn(4, 3, 2, 2), *(torch.rand(3) for _ in range(4))
    check(normalize(op), normalize(aten.native_batch_norm), *args, atol=1e-4, rtol=1e-4)


def _lstm(from_input, from_hidden, c, *biases):
    i, f, g, o = (from_input + from_hidden + sum(biases)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def test_the_fused_lstm_cell_and_its_backward():
    def fused(gh, gc, x, h, c, *biases):
        hy, cy, saved = aten._thnn_fused_lstm_cell(x, h, c, *biases)
        return hy, cy, *aten._thnn_fused_lstm_cell_backward_impl(gh, gc, c, cy, saved, True)

    def reference(gh, gc, *args):
        return *_lstm(*args), *gradients(_lstm, (gh, gc), *args)[1:4]

    shapes = (2, 3), (2, 3), (2, 12), (2, 12), (2, 3), (12,), (12,)
    check(fused, reference, *map(torch.randn, shapes))


def test_rms_norm():
    def reference(x, w):
        return F.rms_norm(x, [8], w, 1e-3), (x.float().square().mean(-1, keepdim=True) + 1e-3).rsqrt()

    check(lambda x, w: aten._fused_rms_norm(x, [8], w, 1e-3), reference, half(3, 8), half(8), **HALF)
    run = check(lambda x: aten._fused_rms_norm(x, [8], None, None)[0], lambda x: F.rms_norm(x, [8]), half(3, 8), **HALF)
    assert ops_of(run.program) == ["aten.rms_norm.default"]


@needs_recent_torch
def test_products_that_keep_float32():
    def products(x, y, **wide):
        bias = x.float()
        return (
            torch.mm(x, y, **wide),
            torch.bmm(x.unsqueeze(0), y.unsqueeze(0), **wide),
            torch.addmm(bias, x, y, **wide),
        )

    x, y = half(8, 8), half(8, 8)
    check(lambda *x: products(*x, out_dtype=torch.float32), lambda x, y: products(x.float(), y.float()), x, y)


def test_int8_products():
    x, y = (torch.randint(-128, 128, (32, 32), dtype=torch.int8) for _ in range(2))
    check(lambda x, y: torch._int_mm(x, y.T), lambda x, y: x.int() @ y.T.int(), x, y)


@pytest.mark.parametrize(
    ("size", "left", "right"), [(32, (), ()), (32, (32, 1), (1, 32)), (512, (512, 4), (4, 4))], ids=str
)
def test_float8_products(size, left, right):
    def spread(scale):
        return torch.kron(scale.contiguous(), torch.ones([size // count for count in scale.shape]))

    def reference(x, y, a, b):
        return ((x.float() * spread(a)) @ (y.float().T * spread(b))).bfloat16()

    x, y = (torch.randn(size, size).to(torch.float8_e4m3fn) for _ in range(2))
    scales = [torch.rand(shape[::-1]).t() / size**0.25 for shape in (left, right)]
    check(lambda x, y, a, b: torch._scaled_mm(x, y.T, a, b, out_dtype=torch.bfloat16), reference, x, y, *scales, **HALF)


def test_the_newer_form_of_float8_products():
    def scaled(x, a, bias):
        whole = F.ScalingType.TensorWise
        return F.scaled_mm(x, x.T, a, whole, a, whole, bias=bias, output_dtype=torch.float16)

    args = torch.randn(16, 16).to(torch.float8_e4m3fn), torch.tensor([0.5]), half(16)
    check(scaled, lambda x, a, bias: (x.float() @ x.float().T / 4 + bias).half(), *args, **HALF)


ROUNDED = torch.tensor([[1.0001, -1.0]]), torch.tensor([[1e4, 1e4]])  # 0 in a half type, and 1 in float32


@pytest.mark.parametrize(
    "regions",
    [
        [("cpu", torch.bfloat16, True), ("cuda", torch.float16, False)],
        [("cuda", torch.float16, True)],
        [("cpu", torch.float16, True), ("cpu", torch.bfloat16, False)],
        [("cpu", torch.float16, False), ("cpu", None, True)],
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_autocast_sets_one_type_of_device(regions):
    def function(x, w):
        with torch.autocast(*regions[0]), torch.autocast(*regions[-1]):
            return F.linear(x, w), torch.cat([x, w]).sum()

    assert_matches_torch(function, *ROUNDED)


def test_the_default_of_autocast_is_that_of_its_device():
    """A strict export records no dtype, and only a machine with CUDA can make one: so this one is edited."""

    def function(x, w):
        with torch.autocast("cpu", torch.float16):
            return F.linear(x, w)

    exported = torch.export.export(Fn(function), ROUNDED)
    (region,) = exported.graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_autocast)
    region.args = ("cuda", None, *region.args[2:])
    for module in exported.graph_module.modules():
        for node in module.graph.nodes:
            for value in filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val"))):
                value.fake_device = torch.device("cuda", 0)
    assert_same(exjax.compile(exjax.from_torch(exported))(*ROUNDED), function(*ROUNDED))


@pytest.mark.parametrize(("kind", "mode"), [(nn.LSTM, 2), (nn.GRU, 3), (nn.RNN, 1)])
def test_cudnn_recurrent_layers(kind, mode):
    layer = kind(3, 4, 2, bidirectional=True, batch_first=True).requires_grad_(False)
    is_lstm = kind is nn.LSTM

    def cudnn(x, h, *weights):
        options = mode, 4, 0, 2, True, 0.0, False, True, [], None
        return aten._cudnn_rnn(x, weights, 4, None, h, h * 2 if is_lstm else None, *options)[: 2 + is_lstm]

    args = torch.randn(2, 5, 3), torch.randn(4, 2, 4), *(weight.data for weight in layer.parameters())
    check(cudnn, lambda x, h, *_: layer(x, (h, h * 2) if is_lstm else h), *args, atol=1e-4, rtol=1e-4)


def kernel_gives(name, *args):
    """For the ops that torch cannot trace without the device."""
    op, arrays = f"aten.{name}.default", pytree.tree_map_only(torch.Tensor, lambda x: jnp.array(x.numpy()), args)
    return call_op(op, find_schema(op).bind(arrays), Context(effects=Effects(jax.random.PRNGKey(0))))


def test_the_fused_gru_cell_and_its_backward():
    def gru(from_input, from_hidden, h, *biases):
        (rx, zx, nx), (rh, zh, nh) = (from_input + biases[0]).chunk(3, 1), (from_hidden + biases[1]).chunk(3, 1)
        return torch.lerp((nx + (rx + rh).sigmoid() * nh).tanh(), h, (zx + zh).sigmoid())

    grad, *args = map(torch.randn, [(2, 3), (2, 9), (2, 9), (2, 3), (9,), (9,)])
    result, saved = kernel_gives("_thnn_fused_gru_cell", *args)
    assert_same(result, gru(*args))
    assert_same(kernel_gives("_thnn_fused_gru_cell_backward", grad, saved, True), gradients(gru, grad, *args))


def test_cudnn_convolutions():
    x, w, b, flags = torch.randn(1, 2, 5, 5), torch.randn(2, 2, 3, 3), torch.randn(2), [False] * 3
    assert_same(kernel_gives("cudnn_convolution", x, w, [1], [2], [1], 1, *flags), F.conv2d(x, w, None, 2, 1))
    transposed = kernel_gives("cudnn_convolution_transpose", x, w, [0], [1], [2], [1], 1, *flags)
    assert_same(transposed, F.conv_transpose2d(x, w, None, 2, 0, 1))
    added = kernel_gives("cudnn_convolution_add_relu", x, w, x, 2, b, [1], [1], [1], 1)
    assert_same(added, (F.conv2d(x, w, b, padding=1) + 2 * x).relu())


def test_cudnn_sampling_and_its_backward():
    x, theta = torch.randn(1, 2, 3, 4), torch.randn(1, 2, 3)
    make_grid, sample = (
        partial(F.affine_grid, size=x.shape, align_corners=True),
        partial(F.grid_sample, align_corners=True),
    )
    grid = make_grid(theta)
    assert_same(kernel_gives("cudnn_affine_grid_generator", theta, *x.shape), grid)
    assert_same(kernel_gives("cudnn_affine_grid_generator_backward", grid, *x.shape), gradients(make_grid, grid, theta))
    assert_same(kernel_gives("cudnn_grid_sampler", x, grid), sample(x, grid))
    assert_same(kernel_gives("cudnn_grid_sampler_backward", x, grid, x), gradients(sample, x, x, grid))


def test_the_backward_of_cuda_norms():
    grad, x, w = torch.randn(4, 3), torch.randn(4, 3), torch.randn(3)
    saved = x.mean(0), (x.var(0, correction=0) + 0.1).rsqrt()
    expected = gradients(lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=0.1), grad, x, w, w)
    assert_same(kernel_gives("cudnn_batch_norm_backward", x, grad, w, None, None, *saved, 0.1, x), expected)
    saved = kernel_gives("_fused_rms_norm", x, [3], w, 0.1)[1]
    expected = gradients(lambda x, w: F.rms_norm(x, [3], w, 0.1), grad, x, w)
    assert_same(kernel_gives("_fused_rms_norm_backward", grad, x, [3], saved, w, [True, True]), expected)


def test_fused_dropout_is_told_the_share_to_keep():
    result, mask = kernel_gives("_fused_dropout", torch.ones(1000), 0.8)
    assert mask.dtype == jnp.uint8 and 750 < (mask == 1).sum() < 850
    np.testing.assert_array_equal(result, mask * 1.25)


class Mixed(nn.Module):
    def __init__(self, device, dtype):
        super().__init__()
        self.convolution, self.cell, self.region = nn.Conv1d(4, 4, 1), nn.LSTMCell(8, 8), (device, dtype)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        with torch.autocast(*self.region):
            y = self.encoder(self.convolution(x))
            with torch.autocast(self.region[0], enabled=False):
                exact = x @ x.mT
            z = x @ x.mT
            inside = y.softmax(-1), self.cell(y[:, 0])[0], z.sum(-1), z.exp(), z.prod(-1), torch.cat([z, z]), z + exact
            inside += torch.einsum("bij,bjk->bik", z, x), F.mse_loss(z, z * 2), F.interpolate(z, 3), z.add_(1).T
        return *inside, y, exact, z[1:] * 2, z.float() * 2


@pytest.mark.parametrize(
    ("dtype", "strict"), [(None, False), slow(None, True), slow(torch.float16, False), (torch.float16, True)]
)
@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
@pytest.mark.filterwarnings("ignore")
def test_a_model_under_autocast(device, dtype, strict):
    """A strict export may record float32 throughout."""
    model, x = Mixed(device, dtype).to(device).eval(), torch.randn(2, 4, 8, device=device) / 3
    run = exjax.compile(exjax.from_torch(torch.export.export(model, (x,), strict=strict)))
    assert_same(run(x), model(x), atol=6e-2, rtol=6e-2)
