"""Running a model of a half type in float32, without holding its weights in float32."""

from typing import Any

import torch

from exjax.frontends.torch_private import TorchDispatchMode

HALF_TYPES = (torch.float16, torch.bfloat16)


class Widened(TorchDispatchMode):
    """Each op gets float32 wherever it was given a half type, as an operand or as the type to make."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:  # so that picking one expert does not convert all
            return op(*args, **kwargs)
        return op(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_TYPES else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF_TYPES else value
    return [*map(_widened, value)] if isinstance(value, list | tuple) else value
