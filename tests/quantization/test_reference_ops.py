"""The quantize and dequantize kernels give the very bits of PyTorch's reference."""

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401
import pytest
import torch
import torchao.quantization  # noqa: F401

from tests.support import assert_gradients_match_torch, assert_matches_torch

Q, AO = torch.ops.quantized_decomposed, torch.ops.torchao
INT8, UINT8 = (-128, 127, torch.int8), (0, 255, torch.uint8)
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def assert_exact(fn, *args):
    assert_matches_torch(fn, *args, rtol=0, atol=0)


def near_ties(scales, dtype=torch.float32):
    """For each scale a row of 1,920 values on, just below and just above a tie, from far past both bounds."""
    ties = ((torch.arange(-320, 320) + 0.5) * scales[:, None]).float()
    return torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)], 1).to(dtype)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_per_tensor(dtype):
    def fn(x, scale, zero):
        results = []
        for bounds in INT8, UINT8, (-(2**15), 2**15 - 1, torch.int16), (-8, 7, torch.int8):
            for form, given in ("default", (0.037, 3)), ("default", (0.25, 0)), ("tensor", (scale, zero)):
                q = getattr(Q.quantize_per_tensor, form)(x, *given, *bounds)
                y = getattr(Q.dequantize_per_tensor, form)(q, *given, *bounds, out_dtype=dtype)
                results += [q, y, Q.quantize_per_tensor(y, 0.074, 1, *INT8)]
        return results

    x = near_ties(torch.tensor([0.037, 0.25, 0.11]), dtype)
    x[0, :2] = torch.tensor([torch.inf, -torch.inf])
    assert_exact(fn, x, torch.tensor([0.11], dtype=torch.float64), torch.tensor([5]))


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float64])
def test_per_channel_token_and_group(scale_dtype):
    def fn(x, scales, zeros):
        channel = Q.quantize_per_channel(x.T, scales, zeros, 1, *INT8)
        column = scales[:, None], zeros[:, None]
        token = Q.quantize_per_token(x, *column, *INT8)
        groups = scales[:, None].repeat(1, 3), zeros[:, None] + torch.arange(3)
        group = Q.quantize_per_channel_group(x, *groups, *INT8, 640)
        return (
            *(channel, token, group),
            Q.dequantize_per_channel(channel, scales, zeros, 1, *INT8),
            Q.dequantize_per_channel(token, scales, None, 0, *INT8, out_dtype=torch.float16),
            Q.dequantize_per_token(token, *column, *INT8, torch.float32),
            Q.dequantize_per_channel_group(group, *groups, *INT8, 640, torch.float32),
            Q.dequantize_per_channel_group(group, column[0], None, *INT8, 4096, torch.bfloat16),
        )

    scales = torch.rand(16, dtype=scale_dtype) + 0.01
    assert_exact(fn, near_ties(scales), scales, torch.randint(-9, 9, (16,)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_choosing_parameters(dtype):
    def fn(x):
        whole = [
            op.tensor(row, low, high, 2**-12, kind)
            for op in (Q.choose_qparams, Q.choose_qparams_symmetric)
            for low, high, kind in (INT8, UINT8)
            for row in x[:4]
        ]
        return whole, Q.choose_qparams_per_token_asymmetric(x, torch.int8)

    x = torch.randn(500, 8) * torch.rand(500, 1)
    x[0], x[1], x[2] = 0, x[1].abs(), -x[2].abs()
    assert_exact(fn, x.to(dtype))
    assert_exact(lambda x: [r.double() for r in Q.choose_qparams_per_token(x, torch.int8)], x.to(dtype))


@pytest.mark.parametrize(("name", "bits"), [("byte", 8), ("4bit", 4), ("2bit", 2)])
def test_embeddings(name, bits):
    op, bounds = getattr(Q, f"embedding_{name}"), (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def fn(table, scales, zeros, ids):
        return (
            op.default(table, scales, zeros, *bounds, ids),
            op.default(table, scales[:, 0], None, *bounds, ids),
            op.dtype(table, scales.half(), zeros.half(), *bounds, ids, dtype=torch.float32),
        )

    table = torch.randint(256, (7, 8)).to(torch.int8 if bits == 8 else torch.uint8)
    assert_exact(fn, table, torch.rand(7, 2), torch.randint(-2, 2, (7, 2)).float(), torch.randint(7, (2, 3)))


@pytest.mark.parametrize("mapping", ["ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR"])
def test_torchao_blocks(mapping):
    def fn(x):
        results = []
        for block, keepdim in ((1, 1, 64), False), ((1, 2, 16), True), ((3, 4, 64), False), ((1, 4, 8), False):
            scale, zero = AO.choose_qparams_affine(x, mapping, block, torch.int8, -8, 7, keepdim=keepdim)
            q = AO.quantize_affine(x, block, scale, zero, torch.int8, -8, 7)
            results += [scale, zero, q, AO.dequantize_affine(q, block, scale, zero, torch.int8, -8, 7)]
        return results

    assert_exact(fn, torch.randn(3, 4, 64))


def test_fake_quantization_passes_gradients_until_it_saturates():
    scales, zeros = torch.tensor([0.1, 0.037]), torch.tensor([0, 3], dtype=torch.int32)

    def fn(x):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7),
            Q.fake_quant_per_channel(x, scales, zeros, 0, -8, 7),
        )

    assert_exact(fn, near_ties(scales))
    assert_gradients_match_torch(fn, torch.randn(2, 5))
