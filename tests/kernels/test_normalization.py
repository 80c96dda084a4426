import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_matches_torch

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("decomposed", [False, True])
def test_running_statistics_follow_training(decomposed):
    layers = nn.BatchNorm1d(3, momentum=0.3), nn.InstanceNorm1d(3, affine=True, track_running_stats=True)

    class Both(nn.ModuleList):
        def forward(self, x):
            return [(layer(x), layer.running_mean + 0, layer.running_var + 0) for layer in self]

    assert_matches_torch(Both(layers), torch.randn(4, 3, 5) * 2 + 1, calls=2, decomposed=decomposed)


def test_a_large_mean_does_not_cancel_the_variance():
    x = torch.arange(8.0).repeat(2, 2, 1) + 2.0**14
    exact = F.layer_norm(x.double(), (8,)).float()
    assert_matches_torch(lambda x: (F.layer_norm(x, (8,)) - exact, F.rms_norm(x, (8,))), x)


def test_half_inputs_with_float_parameters():
    def norms(x, w):
        return (
            torch.native_layer_norm(x, (4,), w, w, 1e-5)[0],
            F.group_norm(x, 2, w, w),
            F.batch_norm(x, w, w.abs(), w, w),
        )

    assert_matches_torch(norms, torch.randn(2, 4, 4).bfloat16(), torch.randn(4))


def test_rare_overloads():
    def norms(x, w, g):
        return (
            aten._batch_norm_no_update(x, w, w, w, w.abs(), 0.1, 1e-5)[0],
            aten._batch_norm_with_update_functional(x, w, w, w, w.abs(), 0.1, 1e-5)[4:],
            aten._weight_norm_interface(x, g, 0),
            torch._weight_norm(x, g[0, 0, 0], -1),
        )

    assert_matches_torch(norms, torch.randn(2, 4, 3), torch.randn(4), torch.randn(2, 1, 1))
