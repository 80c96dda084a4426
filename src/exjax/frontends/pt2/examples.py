"""Keeping a model's example inputs apart.

torch.export knows a tensor by its identity. Given one for two inputs, or one that is also a weight, it reads the last
input in the place of the others.
"""

import sys
from typing import Any, TypeVar

from exjax.frontends import torch_private

Examples = TypeVar("Examples")


def apart(examples: Examples) -> Examples:
    """The same containers, with a new tensor over the same memory in each place."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        return torch_private.tree_map_only(torch.Tensor, _alias, examples)


def _alias(tensor: Any) -> Any:
    if tensor.grad_fn is not None:
        alias = sys.modules["torch"].ops.aten.alias(tensor)  # no leaf either, since a model may write to it
    else:
        alias = tensor.detach()
        with sys.modules["torch"].inference_mode(tensor.is_inference()):
            alias.requires_grad_(tensor.requires_grad)
    vars(alias).update(torch_private.size_marks(tensor))
    copy_hooks(tensor, alias)
    return alias


def has_hooks(tensor: Any) -> bool:
    return bool(torch_private.tensor_hooks(tensor) or torch_private.accumulation_hooks(tensor))


def copy_hooks(source: Any, target: Any) -> None:
    """Give `target` the gradient hooks of `source`."""
    if target.requires_grad:
        for hook in (torch_private.tensor_hooks(source) or {}).values():
            target.register_hook(hook)
        for hook in (torch_private.accumulation_hooks(source) or {}).values():
            target.register_post_accumulate_grad_hook(hook)
