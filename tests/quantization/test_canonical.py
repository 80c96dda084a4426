"""Every op that quantizes or dequantizes becomes one of our two, wherever that keeps PyTorch's values."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
import torch

import exjax
from exjax.kernels import Registry
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax.passes.constants import EXACT_OPTIONS
from exjax.passes.pipeline import CANONICAL, run_passes
from exjax_ir.arrays import to_numpy
from exjax_ir.traits import Trait
from exjax_kernels.context import Context
from tests.support import Fn, assert_same

pytest.importorskip("torchao.quantization")
pytest.importorskip("executorch.exir.passes._quant_patterns_and_replacements")
Q, AO = torch.ops.quantized_decomposed, torch.ops.torchao
INT8 = (-128, 127, torch.int8)
OURS = {"exjax.quantize", "exjax.dequantize"}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def quantized_ops(fn, *args):
    """Those of the canonical graph. It and the graph as it was read both give PyTorch's very bits."""
    program, expected = exjax.from_torch(Fn(fn), args), fn(*args)
    canonical = run_passes(program, Target(), CANONICAL)
    for graph in program.graph, canonical.graph:
        run = jax.jit(partial(Evaluator(Target(), Context()).run, graph), compiler_options=EXACT_OPTIONS)
        with jax.enable_x64(True):
            assert_same(run(*map(to_numpy, args)), expected, rtol=0, atol=0)
    return [node.op for node in canonical.graph.nodes if node.has(Trait.QUANTIZED)]


def test_each_spelling():
    def fn(x, scales, zeros, table, ids):
        by_row, by_group, whole = (scales[:, :1], zeros[:, :1]), (scales, zeros), (scales[0, :1], zeros[0, :1])
        by_channel = scales[:, 0], zeros[:, 0], 0
        integers = [
            Q.quantize_per_tensor(x, 0.25, 3, *INT8),
            Q.quantize_per_tensor.tensor(x, *whole, *INT8),
            Q.quantize_per_channel(x, *by_channel, *INT8),
            Q.quantize_per_token(x, *by_row, *INT8),
            Q.quantize_per_channel_group(x, *by_group, *INT8, 4),
            AO.quantize_affine(x, (1, 4), *by_group, torch.int8),
        ]
        floats = [
            Q.dequantize_per_tensor(integers[0], 0.25, 3, *INT8),
            Q.dequantize_per_tensor.tensor(integers[1], *whole, *INT8),
            Q.dequantize_per_channel(integers[2], *by_channel, *INT8),
            Q.dequantize_per_token(integers[3], *by_row, *INT8, torch.float32),
            Q.dequantize_per_channel_group(integers[4], *by_group, *INT8, 4, torch.float32),
            AO.dequantize_affine(integers[5], (1, 4), *by_group, torch.int8),
            Q.embedding_byte(integers[0], scales, None, -128, 127, ids),
            Q.embedding_4bit(table, scales, zeros.float(), -8, 7, ids),
            Q.embedding_2bit(table, scales, None, -2, 1, ids),
        ]
        return integers, floats

    # Many of these are ties, where it matters whether an odd zero point is added before the rounding.
    x, scales = torch.randint(-40, 40, (3, 8)) / 8, torch.tensor([[0.25, 0.037]]).repeat(3, 1)
    table, zeros = torch.randint(256, (3, 4), dtype=torch.uint8), torch.tensor([[3, -2], [1, 0], [-5, 7]])
    assert set(quantized_ops(fn, x, scales, zeros, table, torch.tensor([2, 0]))) == OURS


def test_mixed_dtypes_round_as_in_pytorch():
    def fn(integers, scales, zeros):
        results = []
        for scale_dtype, dtype in itertools.product([torch.bfloat16, torch.float32], [torch.float16, torch.float32]):
            tables = scales.to(scale_dtype), zeros
            results.append(Q.dequantize_per_channel_group(integers, *tables, *INT8, 32, dtype))
            results.append(AO.dequantize_affine(integers, (1, 32), *tables, torch.int8, output_dtype=dtype))
        return results

    integers, zeros = torch.randint(-128, 128, (4, 64), dtype=torch.int8), torch.randint(-128, 128, (4, 2))
    assert set(quantized_ops(fn, integers, torch.rand(4, 2), zeros)) == {"exjax.dequantize"}


def test_a_difference_that_wraps_around_keeps_its_op():
    integers, zeros = torch.tensor([[-100, 100]], dtype=torch.int8), torch.tensor([100], dtype=torch.int8)
    ops = quantized_ops(lambda *args: Q.dequantize_per_channel(*args, 0, *INT8), integers, torch.ones(1), zeros)
    assert ops == ["quantized_decomposed.dequantize_per_channel.default"]


def test_a_users_kernel_for_an_op_of_pytorch_is_called():
    def fn(x, weight, scales):
        return torch.nn.functional.linear(x, Q.dequantize_per_channel(weight, scales, None, 0, *INT8))

    module, x = Fn(fn, weight=torch.ones(2, 16, dtype=torch.int8), scales=torch.ones(2)), torch.ones(1, 16)
    registry = Registry()
    registry.register("quantized_decomposed.dequantize_per_channel.default")(lambda input, **_: input * np.float32(3))
    assert exjax.compile(exjax.from_torch(module, (x,)), registry=registry)(x).tolist() == [[48, 48]]
