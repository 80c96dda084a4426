import pytest
import torch
from torch import nn

import exjax
from exjax.kernels import Registry


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(3, 3), nn.Dropout(0.5)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x, *, shift):
        y = self.dropout(self.linear(x.add_(1).to(torch.float32)))
        with torch.no_grad():
            self.mean.add_(y.mean())
            squashed = torch.tanh(y)
        y[0].mul_(2)
        return {"z": (squashed + shift).max(1).values, "a": y}


@pytest.mark.parametrize("training", [False, True])
def test_a_model_that_agrees_is_reported_so_and_left_unchanged(training):
    model, x = Model().train(training), torch.ones(2, 3)
    report = exjax.compare(model, (x,), {"shift": torch.ones(3)})
    assert report.ok and "agree" in str(report)
    assert {"add_", "linear", "mean", "tanh", "mul_", "max_1"} <= {node.name for node in report.nodes}
    assert ("output 1" in [node.name for node in report.nodes]) != training
    assert (model.mean.item(), x.sum().item()) == (0, 6)


@pytest.mark.parametrize("wrong", [lambda self: self, lambda self: self * float("nan")])
def test_the_first_difference_is_named_with_its_line(wrong):
    registry = Registry()
    registry.register("aten.tanh.default")(wrong)
    report = exjax.compare(Model().eval(), (torch.full((2, 3), 3.0),), {"shift": torch.ones(3)}, registry=registry)
    assert (report.ok, report.first.op) == (False, "aten.tanh.default")
    assert "test_compare.py" in str(report) and "squashed = torch.tanh(y)" in str(report)
    (axes,) = report.plot().axes
    assert (axes.get_title(), len(axes.lines[0].get_ydata())) == ("first difference: tanh", len(report.nodes))
    assert report._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")
