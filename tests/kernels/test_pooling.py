import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from exjax_kernels.xla.channels_last import NHWC
from tests.support import Fn, assert_gradients_match_torch, assert_matches_torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_maxima_with_ties_nans_and_infinities():
    x = torch.randint(3, (2, 5, 20)).float()
    x[0, 1, 2:4] = x[0, 2, 2] = math.nan
    x[1, :3, :3] = -math.inf

    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool2d(x, 2, 1, 1, dilation=2, return_indices=True),
            F.max_pool2d(x, (2, 18), 1),
            F.adaptive_max_pool2d(x, (3, 7), return_indices=True),
            F.max_pool2d(x.nan_to_num(0, 0, 0).byte(), 2, padding=1, return_indices=True),
        )

    assert_matches_torch(pools, x)


def test_the_first_of_tied_maxima_gets_the_gradient():
    def pools(x):
        return F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x.flatten(1), 18, 2), F.adaptive_max_pool2d(x, (2, 3))

    assert_gradients_match_torch(pools, torch.randint(2, (1, 4, 5)).float())


def test_average_divisors_at_the_edges():
    def pools(x):
        options = itertools.product([(2, 2, 1), (3, 2, 1), (3, 3, 0), (18, 5, 4)], [False, True], [False, True])
        return [F.avg_pool1d(x, *window, ceil, padded) for window, ceil, padded in options]

    assert_matches_torch(pools, torch.randn(2, 19))


def test_an_infinity_stays_in_its_own_windows():
    x = torch.randn(1, 1, 7, 7)
    x[..., 3, 3] = math.inf
    assert_matches_torch(lambda x: (F.adaptive_avg_pool2d(x, (3, 5)), F.avg_pool2d(x, 2)), x)


def test_ops_between_convolutions_stay_channels_last():
    layers = [
        nn.MaxPool2d((3, 2), 1, 1),
        nn.AvgPool2d((2, 3), 1, 1, count_include_pad=False),
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.Upsample(scale_factor=(2, 1.5)),
        nn.Upsample((9, 7), mode="bilinear"),
        Fn(lambda x: F.interpolate(x, (6, 5), mode="bicubic", antialias=True)),
        nn.AdaptiveAvgPool2d((3, 2)),
    ]
    model = nn.Sequential(nn.Conv2d(3, 4, 3), *layers, nn.Conv2d(4, 2, 2)).eval()
    run = assert_matches_torch(model, torch.randn(2, 3, 8, 9), native=False)
    between = [node for node in run.program.graph.walk() if any(s in node.op for s in ("pool", "norm", "upsample"))]
    assert [node.output.tensor.dim_order for node in between] == [NHWC] * len(layers)
