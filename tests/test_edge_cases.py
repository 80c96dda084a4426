"""Small programs of the kinds that PyTorch converters get wrong, against eager PyTorch on two calls."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch import tensor as t
from torch.ao.quantization.fx import _decomposed  # noqa: F401  (registers quantized_decomposed)

from tests.selection import slow_except
from tests.support import Fn, assert_matches_torch


def ramp():
    return torch.arange(24.0).view(1, 2, 3, 4)


def write_through_view(x):
    y = x.clone()
    row = y[0, 0]
    y[..., 1] = 5
    return y, row * 2


def masked_increment(x):
    y = x.clone()
    y[x > 5] = -1.0
    return y


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, second)


def wide_row_with_nan():
    x = torch.ones(64, 8192)
    x[:, 77] = float("nan")
    return x


quantize = torch.ops.quantized_decomposed.quantize_per_tensor
torch.manual_seed(0)

CASES = {
    "negative_pad": (Fn(lambda x: F.pad(x, (-1, 1))), (t([1.0, 2, 3]),)),
    "ceil_mode_divisor": (Fn(lambda x: F.avg_pool1d(x, 2, ceil_mode=True)), (torch.ones(1, 1, 3),)),
    "ceil_mode_last_window": (Fn(lambda x: F.avg_pool1d(x, 2, 2, 1, True)), (torch.ones(1, 1, 3),)),
    "int64_beyond_32_bits": (Fn(lambda x: x % 7), (t([2**40 + 1]),)),
    "float64_kept": (Fn(lambda x: (x + 1e-12) - x), (t([1.0], dtype=torch.float64),)),
    "floor_division": (Fn(lambda x: torch.div(x, 2, rounding_mode="floor")), (t([-7, 7]),)),
    "quantize_ties_to_even": (Fn(lambda x: quantize(x, 1.0, 0, -128, 127, torch.int8)), (t([0.5, 2.5]),)),
    "python_scalar_keeps_bfloat16": (Fn(lambda x: x + 0.5), (ramp().bfloat16(),)),
    "int_times_half_promotes": (Fn(lambda i, h: (i * h, i * 0.5, i / i)), (t([3]), t([2.0]).half())),
    "bicubic_antialias": (Fn(lambda x: F.interpolate(x * x, (2, 3), mode="bicubic", antialias=True)), (ramp(),)),
    "channels_last_input": (Fn(lambda x: (x + 1).flatten()), (ramp().contiguous(memory_format=torch.channels_last),)),
    "empty_flatten": (Fn(lambda x: x.flatten(0, 1)), (torch.ones(2, 3, 0),)),
    "tied_weights": (tied(), (ramp(),)),
    "write_through_view": (Fn(write_through_view), (ramp(),)),
    "boolean_mask_write": (Fn(masked_increment), (ramp(),)),
    "fully_masked_attention_row": (
        Fn(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)),
        (ramp() / 24, torch.ones(3, 3).tril(-1).bool()),
    ),
    "alpha_argument": (Fn(lambda a, b: torch.sub(a, b, alpha=3)), (t([5.0]), t([1.0]))),
    "buffer_keeps_counting": (Fn(lambda x, n: x * n.add_(1), n=t([5.0])), (t([1.0]),)),
    "strided_buffer": (Fn(lambda x, b: x + b, b=torch.arange(6.0)[1::2]), (torch.zeros(3),)),
    "gelu_variants": (Fn(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"))), (t([-2.7, -2.5]),)),
    "nan_in_wide_maximum": (Fn(lambda x: x.amax(1)), (wide_row_with_nan(),)),
    "data_dependent_size": (Fn(lambda x: x[x > 20] * 2), (ramp(),)),
}
MOST_CHANGED_BY_DECOMPOSING = [
    "write_through_view",
    "boolean_mask_write",
    "buffer_keeps_counting",
    "fully_masked_attention_row",
    "data_dependent_size",
]


@pytest.mark.parametrize("name", CASES)
def test_edge_case(name):
    module, args = CASES[name]
    assert_matches_torch(module, *args, calls=2)


@pytest.mark.parametrize("name", slow_except(CASES, *MOST_CHANGED_BY_DECOMPOSING))
def test_edge_case_decomposed(name):
    module, args = CASES[name]
    assert_matches_torch(module, *args, decomposed=True, calls=2)
