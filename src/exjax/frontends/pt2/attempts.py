"""One attempt to export a model with its backwards and hooks, and what the attempts before it have shown."""

import inspect
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exjax.frontends import torch_private

_MAX_CAUSE = 200


class Attempt:
    """Backwards and hooks go by name. `lost` has, for each that an earlier attempt failed on, the reason."""

    def __init__(self, lost: dict[str, str]) -> None:
        self.lost = lost
        self.traced: dict[str, None] = {}
        # What is being traced; after an error, what it came from.
        self.open: Sequence[str] = ()
        # What the export has in the place of each weight, by the id of the real tensor.
        self.fakes: dict[int, torch.Tensor] = {}
        self._keys = itertools.count()

    def new_key(self) -> int:
        return next(self._keys)

    @contextmanager
    def tracing(self, *names: str) -> Iterator[None]:
        self.traced.update(dict.fromkeys(names))
        self.open = names
        yield
        self.open = ()

    def with_own_tensors(self) -> TorchFunctionMode:
        return _OwnTensors(self.fakes)

    def why_lost(self, name: str) -> str:
        return f"cannot be traced ({self.lost[name]})"

    def blame(self, error: BaseException) -> dict[str, str]:
        """What to leave out of the next attempt: all that was traced, unless the error points to some of it."""
        suspects = self.open or [name for name in self.traced if f" {name} " in str(error)] or self.traced
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        return dict.fromkeys(suspects, cause[:_MAX_CAUSE])


class _OwnTensors(TorchFunctionMode):
    """A hook may hold a weight itself, or use `.data`. The export would make a constant of either."""

    def __init__(self, fakes: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._fakes = fakes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_private.tree_map(lambda x: self._fakes.get(id(x), x), (args, kwargs or {}))
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError("it assigns to .data")
        return args[0].detach() if func == torch.Tensor.data.__get__ else func(*args, **kwargs)  # type: ignore[attr-defined]


def hook_name(hook: Any) -> str:
    """The same for all hooks that run one function, so that one attempt settles them all."""
    function = inspect.unwrap(hook)
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"the hook {name}" + (f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else "")


def is_differentiable(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())
