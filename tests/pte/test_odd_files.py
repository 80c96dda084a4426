"""The less common forms of a `.pte` file, against ExecuTorch's runtime, and one for training."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import BundledProgram
from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.export.experimental import _export_forward_backward
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

import exjax
from tests.pte.lowering import lower, run_on_executorch, write
from tests.support import assert_same


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_bundled_program(tmp_path):
    model, x, path = nn.Sequential(nn.Linear(4, 3), nn.Softplus()), torch.randn(2, 4), tmp_path / "m.bpte"
    edge = to_edge_transform_and_lower(torch.export.export(model, (x,)), partitioner=[XnnpackPartitioner()])
    suite = MethodTestSuite("forward", [MethodTestCase([x], [model(x).detach()])])
    path.write_bytes(serialize_from_bundled_program_to_flatbuffer(BundledProgram(edge.to_executorch(), [suite])))
    assert_same(exjax.compile(exjax.load(path))(x), model(x))
    path.with_name("cut.bpte").write_bytes(path.read_bytes()[:200])
    with pytest.raises(exjax.FormatError, match=r"truncated|damaged"):
        exjax.load(path.with_name("cut.bpte"))


def test_group_scales_that_are_held_inline(tmp_path, monkeypatch):
    """Older versions of ExecuTorch wrote them so."""
    get_quant_params = NodeVisitor.get_quant_params

    def inline(self, params, *args, **kwargs):
        result = get_quant_params(self, params, *args, **kwargs)
        if params.per_channel:
            result.scale, result.scale_buffer_idx, result.num_scales = params.scale.flatten().tolist(), 0, 0
        return result

    monkeypatch.setattr(NodeVisitor, "get_quant_params", inline)
    model, x = nn.Sequential(nn.Linear(64, 8)).eval(), torch.randn(2, 64)
    quantize_(model, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
    path = lower(tmp_path / "m.pte", model, (x,), xnnpack=True)
    assert_same([exjax.compile(exjax.load(path))(x)], run_on_executorch(path, x), atol=1e-4, rtol=1e-4)


def test_a_program_for_training_gives_its_loss_and_its_gradients(tmp_path):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3))

        def forward(self, x, labels):
            return F.cross_entropy(self.layers(x), labels)

    model, args = Classifier(), (torch.randn(2, 1, 6, 6), torch.tensor([0, 2]))
    path = write(tmp_path / "m.pte", _export_forward_backward(torch.export.export(model, args)))
    loss = model(*args)
    expected = [loss, *torch.autograd.grad(loss, list(model.parameters())), *model.parameters()]
    assert_same(exjax.compile(exjax.load(path))(*args), expected)
