"""Running a model of a half type in float32, without holding its weights in float32."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exjax.frontends.torch_private import TorchDispatchMode

HALF_TYPES = (torch.float16, torch.bfloat16)


class Widened(TorchDispatchMode):
    """Each op gets float32 wherever it was given a half type, as an operand or as the type to make."""

    def __enter__(self) -> Any:
        self._convolutions = _Convolutions().__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._convolutions.__exit__(*error)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:  # so that picking one expert does not convert all
            return op(*args, **kwargs)
        return op(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


class _Convolutions(TorchFunctionMode):
    """These compare their input's type with their bias's before any op is dispatched."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.conv1d, torch.conv2d, torch.conv3d):
            args, kwargs = _widened(args), {name: _widened(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_TYPES else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF_TYPES else value
    return [*map(_widened, value)] if isinstance(value, list | tuple) else value
