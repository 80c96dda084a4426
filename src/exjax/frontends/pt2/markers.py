"""The ops that `from_torch` adds to an export, for the reader to take out again. `transforms.py` handles each."""

from collections.abc import Callable
from typing import Any

import torch

from exjax.frontends.pt2.transforms import MARKERS


def _only_traced(*args: Any) -> Any:
    raise NotImplementedError


def _marker(name: str, schema: str, fake: Callable[..., Any] = lambda *args: None) -> Any:
    op = torch.library.custom_op(f"{MARKERS}::{name}", _only_traced, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return torch.fx.node.has_side_effect(getattr(getattr(torch.ops, MARKERS), name).default)


begin_backward = _marker(
    "begin_backward",
    "(Tensor[] outputs, int key) -> Tensor[]",
    lambda outputs, key: [torch.empty_like(y) for y in outputs * 2],
)
end_backward = _marker(
    "end_backward",
    "(Tensor[] outputs, Tensor[] inputs, Tensor[] gradients, int key, str name) -> Tensor[]",
    lambda outputs, *_: [y.new_empty_strided(y.shape, y.stride()) for y in outputs],
)
# The ops that have no tensor of their own take one all the same, since torch traces only ops on tensors.
begin_lost = _marker("begin_lost", "(Tensor anchor, Tensor[] inputs, str cause) -> ()")
end_lost = _marker("end_lost", "(Tensor anchor) -> ()")
point = _marker("point", "(Tensor tensor, int key) -> Tensor", lambda tensor, key: torch.empty_like(tensor))
operand_point = _marker("operand_point", "(Tensor anchor, int key, int result, str name) -> ()")
end_hook = _marker(
    "end_hook", "(Tensor anchor, int[] points, int[] targets, Tensor[] gradients, int key, str name) -> ()"
)
lost_hook = _marker("lost_hook", "(Tensor anchor, int point, str cause) -> ()")
