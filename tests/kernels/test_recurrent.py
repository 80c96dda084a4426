from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import exjax
from tests.support import assert_matches_torch


class SideBySide(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_layers():
    layers = [
        nn.RNN(3, 4, 2, batch_first=True),
        nn.RNN(3, 4, nonlinearity="relu", bias=False),
        nn.GRU(3, 4, 2, bidirectional=True),
        nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, batch_first=True),
        nn.LSTM(3, 4, bias=False, proj_size=2),
    ]
    assert_matches_torch(SideBySide(layers), torch.randn(5, 2, 3))


def test_cells():
    cells = [nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu", bias=False), nn.GRUCell, nn.LSTMCell]
    assert_matches_torch(SideBySide([cell(3, 4) for cell in cells]), torch.randn(2, 3))


def test_dropout_between_layers_keeps_the_mean():
    model = nn.RNN(1, 1, 2, nonlinearity="relu", bias=False, dropout=0.25)
    for weight in model.parameters():
        nn.init.ones_(weight)
    x = torch.ones(1, 4000, 1)
    output = np.asarray(exjax.compile(exjax.from_torch(model, (x,)))(x)[0])
    assert np.unique(output) == pytest.approx([0, 4 / 3])
    assert output.mean() == pytest.approx(1, abs=0.05)
