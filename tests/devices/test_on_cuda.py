"""Modules that are exported and run on a real CUDA device, against eager PyTorch there. `make gpu-check` runs them."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils import _pytree as pytree

import exjax
from tests.support import Fn, as_module, assert_same, to_torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
# A default export keeps composite ops. The other two hold what they become on the device.
FORMS = {
    "exported": lambda module, args: torch.export.export(module, args),
    "decomposed": lambda module, args: torch.export.export(module, args).run_decompositions(),
    "traced": lambda module, args: torch.export.export(make_fx(module)(*args), args),
}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def check(function, *args, form="exported", dtype=None, calls=1):
    module, tolerance = as_module(function).cuda(), TOLERANCES[dtype or args[0].dtype]
    try:
        exported = FORMS[form](copy.deepcopy(module), args)
    except Exception as error:
        pytest.skip(f"torch cannot export it: {str(error)[:200]}")
    run = exjax.compile(exjax.from_torch(exported))
    for _ in range(calls):
        assert_same(run(*args), module(*args), atol=tolerance, rtol=tolerance)


def with_gradients(function):
    def both(*args):
        result, pull_back = torch.func.vjp(function, *args)
        return result, pull_back(pytree.tree_map(torch.cos, result))

    return both


def test_jax_has_the_gpu_too():
    assert jax.default_backend() == "gpu"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_attention(backend, form):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True), F.scaled_dot_product_attention(
            q[:, :, 5:], k, v
        )

    with sdpa_kernel(backend):
        check(attend, *(randn(2, 4, 24, 64, dtype=torch.float16) for _ in range(3)), form=form)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_the_backward_pass_of_attention(backend):
    function = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))
    with sdpa_kernel(backend):
        check(function, *(randn(2, 2, 16, 64, dtype=torch.float16) for _ in range(3)), form="traced")


@pytest.mark.parametrize("form", FORMS)
def test_attention_with_masks_and_groups(form):
    def attend(q, k, bias):
        keys = k.repeat(1, 2, 1, 1)
        masked = (F.scaled_dot_product_attention(q, keys, keys, mask) for mask in (bias, bias > -1))
        return *masked, F.scaled_dot_product_attention(q, k, k, enable_gqa=True)

    check(attend, *(randn(*s, dtype=torch.bfloat16) for s in [(2, 4, 7, 32), (2, 2, 13, 32), (7, 13)]), form=form)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_causal_mask_from_the_last_key(dtype):
    mask = causal_lower_right(8, 24)
    args = randn(1, 2, 8, 32, dtype=dtype), randn(1, 2, 24, 32, dtype=dtype)
    check(lambda q, k: F.scaled_dot_product_attention(q, k, k, mask), *args, form="traced")


@pytest.mark.parametrize("length", [1, 7, 128])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_lengths_that_our_cudnn_kernel_is_given(length, is_causal):
    args = (randn(1, 2, length, 40, dtype=torch.bfloat16) for _ in range(3))
    check(lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal), *args)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("training", [False, True])
def test_convolution_and_batch_norm(training, form):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 2, 2, 2))
    check(model.train(training).requires_grad_(False), randn(4, 3, 8, 8), form=form, calls=2)


def test_the_backward_pass_of_norms():
    def norms(x, w):
        return F.batch_norm(x, None, None, w, w, training=True), F.rms_norm(x, [4], w), F.layer_norm(x, [4], w, w)

    check(with_gradients(norms), randn(3, 4, 4, 4), randn(4), form="traced")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, nn.LSTM, nn.GRU])
def test_recurrent_layers(kind, form):
    check(kind(8, 16).requires_grad_(False), randn(5, 8), form=form)


def test_the_fused_gru_cell_and_its_backward():
    """torch cannot export them, so their kernels are called directly."""
    x, h, state, *biases = args = [randn(*shape) for shape in [(2, 9), (2, 9), (2, 3), (9,), (9,)]]
    expected = torch.ops.aten._thnn_fused_gru_cell(x, h, state, *biases)
    kernel = exjax.kernels.default_registry.get_op_function
    results = kernel("aten._thnn_fused_gru_cell.default")(*(jnp.array(x.cpu().numpy()) for x in args))
    assert_same(results, expected, atol=1e-4, rtol=1e-4)
    gradients = kernel("aten._thnn_fused_gru_cell_backward.default")(*results, True)
    assert_same(gradients, torch.ops.aten._thnn_fused_gru_cell_backward(*expected, True), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(2, 64, 5), (6, 64, 5), (1, 32, 16), (17, 100, 33), (64, 4096, 256)]
)
def test_products_of_bytes_are_exact(rows, depth, columns):
    x, y = (torch.randint(100, 128, shape, dtype=torch.int8) for shape in [(rows, depth), (columns, depth)])
    x[1::2] *= -1
    run = exjax.compile(exjax.from_torch(Fn(lambda x, y: torch._int_mm(x, y.T)), (x, y)))
    assert_same(run(x, y), x.int() @ y.T.int())


@pytest.mark.parametrize("strict", [False, True])
def test_the_encoder_s_fast_path(strict):
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).cuda().eval(), randn(2, 5, 16)
    with torch.no_grad():
        run = exjax.compile(exjax.from_torch(torch.export.export(model, (x,), strict=strict)))
        assert_same(run(x), model(x), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("tiles", [2, 8])
def test_weights_in_cuda_s_own_packing_of_int4(tiles):
    pairs = torch.randint(256, (16, 128), dtype=torch.uint8, device="cuda")
    buffers = {
        "packed": torch._convert_weight_to_int4pack(pairs, tiles),
        "tables": randn(8, 16, 2, dtype=torch.bfloat16) / 32,
    }
    module = Fn(lambda x, packed, tables: torch._weight_int4pack_mm(x, packed, 32, tables), **buffers)
    check(module, randn(3, 256, dtype=torch.bfloat16))


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int8-weights", "int4-weights"])
def test_a_quantized_model_gives_what_it_does_on_the_cpu(scheme):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.Flatten(), nn.Linear(64, 5))
    x = torch.randn(2, 3, 4, 4)
    small = exjax.quantize(exjax.from_torch(model, (x,)), [(x,)], scheme, report=None)
    np.testing.assert_allclose(exjax.compile(small)(x), exjax.compile(small, device="cpu")(x), atol=1e-2)


def test_a_file_saved_from_the_device_and_an_input_that_is_written(tmp_path):
    model, x = nn.Linear(4, 4).cuda(), randn(2, 4)
    function = nn.Sequential(Fn(lambda x: x.mul_(2)), model)
    torch.export.save(torch.export.export(function, (x.clone(),)), tmp_path / "m.pt2")
    given = x.clone()
    assert_same(exjax.compile(exjax.load(tmp_path / "m.pt2"))(given), model(x * 2))
    torch.testing.assert_close(given, x * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_to_jax_transforms_half_precision_attention(dtype):
    attend, args = F.scaled_dot_product_attention, tuple(randn(2, 2, 8, 16, dtype=dtype) for _ in range(3))
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(attend), args))
    q, k, v = arrays = tuple(jnp.asarray(x.float().cpu().numpy(), str(dtype).removeprefix("torch.")) for x in args)

    def ours(*arrays):
        return apply(params, state, *arrays)[0]

    results = [
        jax.jit(lambda *x: jax.jvp(ours, x, x)[1])(*arrays),
        jax.jit(jax.jacrev(lambda q: ours(q, k, v)[0, 0, 0, :2]))(q),
        jax.jit(jax.vmap(ours, (0, None, None)))(jnp.stack([q, -q]), k, v),
        jax.export.deserialize(jax.export.export(jax.jit(ours))(*arrays).serialize()).call(*arrays),
    ]
    q, k, v = wide = tuple(x.float().cpu() for x in args)
    with sdpa_kernel(SDPBackend.MATH):
        expected = [
            torch.func.jvp(attend, wide, wide)[1],
            torch.func.jacrev(lambda q: attend(q, k, v)[0, 0, 0, :2])(q),
            torch.stack([attend(q, k, v), attend(-q, k, v)]),
            attend(q, k, v),
        ]
    for result, reference in zip(results, expected, strict=True):
        assert to_torch(result).dtype == dtype
        np.testing.assert_allclose(to_torch(result).float(), reference, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
