"""Constant pads through every stage, in the spellings of ExecuTorch's tester."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exjax
from exjax.testing import Tester
from tests.support import Fn

DELEGATE = "torch.ops.higher_order.executorch_call_delegate"
EDGE_PAD = "executorch_exir_dialects_edge__ops_aten_constant_pad_nd_default"


def doubled(x):
    return x + x


def eight_pads(*inputs):
    pads = [(x, tuple(range(1, 2 * dims + 1))) for x in inputs for dims in range(1, min(x.ndim, 3) + 1)]
    return [doubled(F.pad(x, widths, value=1.1 + 0.3 * index)) for index, (x, widths) in enumerate(pads)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unconnected_pads_become_one_delegate(dtype):
    torch.manual_seed(0)
    inputs = tuple(torch.randn(shape).to(dtype) for shape in [(5, 4, 3, 2), (5, 3, 2), (4, 3)])
    (
        Tester(Fn(eight_pads), inputs)
        .export()
        .check_count({"torch.ops.aten.pad.default": 8})
        .to_edge_transform_and_lower()
        .check_count({DELEGATE: 1})
        .check_not([EDGE_PAD])
        .to_executorch()
        .serialize()
        .run_method_and_compare_outputs()
    )


def quantized(module, x):
    return (
        Tester(module, (x,))
        .quantize()
        .export()
        .check_count({"torch.ops.aten.pad.default": 1})
        .check(["torch.ops.quantized_decomposed"])
        .to_edge_transform_and_lower()
        .check_count({DELEGATE: 1})
        .check_not([EDGE_PAD, "torch.ops.quantized_decomposed"])
        .to_executorch()
        .serialize()
        .run_method_and_compare_outputs()
    )


def test_a_quantized_fill_outside_the_range_of_the_input_is_not_clipped():
    x = torch.tensor([[0.5, -1.0]])
    tester = quantized(Fn(lambda x: doubled(F.pad(x, (2, 1), value=2.3))), x)
    np.testing.assert_allclose(exjax.compile(tester.get_artifact())(x), [[4.6, 4.6, 1, -2, 4.6]], atol=0.03)


def test_a_quantized_pad_module():
    torch.manual_seed(0)
    quantized(torch.nn.Sequential(torch.nn.ConstantPad2d([1, 2, 3, 4], 2.3), Fn(doubled)), torch.randn(5, 4, 3, 2))
