"""The ops that `from_torch` adds to an export, for the reader to take out again. `transforms.py` handles each."""

from collections.abc import Callable
from typing import Any

import torch

from exjax.frontends import torch_private
from exjax.frontends.pt2.transforms import MARKERS


def _marker(name: str, schema: str, forward: Callable[..., Any] = lambda *args: None) -> Any:
    """It hands its tensors on, so that torch can still run the export's graph."""
    op = torch.library.custom_op(f"{MARKERS}::{name}", forward, mutates_args=(), schema=schema)
    op.register_fake(forward)
    return torch.fx.node.has_side_effect(getattr(getattr(torch.ops, MARKERS), name).default)


def _with_same_strides(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    return copy if isinstance(tensor, torch_private.FakeTensor) else copy.copy_(tensor)


begin_backward = _marker(
    "begin_backward",
    "(Tensor[] outputs, int key) -> Tensor[]",
    lambda outputs, key: [y.clone() for y in outputs * 2],
)
end_backward = _marker(
    "end_backward",
    "(Tensor[] outputs, Tensor[] inputs, Tensor[] gradients, int key, str name) -> Tensor[]",
    lambda outputs, *_: [_with_same_strides(y) for y in outputs],
)
# The ops that have no tensor of their own take one all the same, since torch traces only ops on tensors.
begin_lost = _marker("begin_lost", "(Tensor anchor, Tensor[] inputs, str cause) -> ()")
end_lost = _marker("end_lost", "(Tensor anchor) -> ()")
point = _marker("point", "(Tensor tensor, int key) -> Tensor", lambda tensor, key: tensor.clone())
operand_point = _marker("operand_point", "(Tensor anchor, int key, int result, str name) -> ()")
end_hook = _marker(
    "end_hook", "(Tensor anchor, int[] points, int[] targets, Tensor[] gradients, int key, str name) -> ()"
)
lost_hook = _marker("lost_hook", "(Tensor anchor, int point, str cause) -> ()")
