"""Wherever a program was quantized, its layers run on the native kernels for bytes."""

import numpy as np
import pytest
import torch
from torch import nn

import exjax
from tests.pte.lowering import lower, quantized
from tests.selection import slow

pytestmark = pytest.mark.filterwarnings("ignore")


class Network(nn.Module):
    """A first layer, a pool, an inverted residual and a head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 1, 1))
        expand, depthwise = nn.Conv2d(16, 48, 1), nn.Conv2d(48, 48, 3, padding=1, groups=48)
        self.block = nn.Sequential(expand, nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(48, 16, 1))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Network().eval(), (torch.randn(2, 3, 12, 12),)


def by_exjax(module, args, _):
    return exjax.quantize(exjax.from_torch(module, args), [args], "int8", report=None)


def by_pt2e(module, args, _):
    return exjax.from_torch(torch.export.export(quantized(module, args, is_per_channel=True), args))


def for_xnnpack(module, args, folder):
    return exjax.load(lower(folder / "m.pte", quantized(module, args, is_per_channel=True), args, xnnpack=True))


@pytest.mark.parametrize("source", [by_exjax, slow(by_pt2e), for_xnnpack])
def test_each_layer_is_one_native_kernel(network, source, tmp_path):
    module, args = network
    program = source(module, args, tmp_path)
    run, expected = exjax.compile(program, device="cpu"), module(*args).detach().numpy()
    step = np.ptp(expected) / 255
    np.testing.assert_allclose(run(*args), exjax.compile(program, native=False)(*args), rtol=0, atol=1.5 * step)
    np.testing.assert_allclose(run(*args), expected, rtol=0, atol=8 * step)
    (delegate,) = run.program.graph.nodes
    nodes = delegate.args["graph"].nodes
    layers = [node for node in nodes if node.op in ("exjax.convolution", "exjax.linear")]
    assert len(layers) == 5
    between = nodes[nodes.index(layers[0]) : nodes.index(layers[3]) + 1]
    assert [node.op for node in between if node not in layers] == ["aten.max_pool2d.default"]
    assert any("add" in inner.op for inner in layers[3].args["graph"].nodes)
