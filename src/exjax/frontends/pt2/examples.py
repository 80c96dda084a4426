"""Keeping a model's example inputs apart.

torch.export knows a tensor by its identity. Given one for two inputs, or one that is also a weight, it reads the last
input in the place of the others.
"""

import sys
from typing import Any, TypeVar

Examples = TypeVar("Examples")


def apart(examples: Examples) -> Examples:
    """The same containers, with a new tensor over the same memory in each place."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        return torch.utils._pytree.tree_map_only(torch.Tensor, _alias, examples)


def _alias(tensor: Any) -> Any:
    if tensor.grad_fn is not None:
        alias = sys.modules["torch"].ops.aten.alias(tensor)  # no leaf either, since a model may write to it
    else:
        alias = tensor.detach()
        with sys.modules["torch"].inference_mode(tensor.is_inference()):
            alias.requires_grad_(tensor.requires_grad)
    # `torch._dynamo.mark_dynamic` leaves its marks here.
    vars(alias).update({name: mark for name, mark in vars(tensor).items() if name.startswith("_dynamo")})
    copy_hooks(tensor, alias)
    return alias


def copy_hooks(source: Any, target: Any) -> None:
    """Give `target` the gradient hooks of `source`."""
    for hook in (source._backward_hooks or {}).values() if target.requires_grad else ():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values() if target.requires_grad else ():
        target.register_post_accumulate_grad_hook(hook)
