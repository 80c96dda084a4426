"""Kernels for ops that differ from another only in their arguments' names, or in giving fewer results.

Each keeps a full signature, since that is how `call_kernel` knows which arguments to pass and which to refuse.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

Arguments = ParamSpec("Arguments")


def renamed(fn: Callable[..., Any], **names: str) -> Callable[..., Any]:
    """`fn`, under other names for some parameters: `renamed(det, self="A")` takes `self`, and passes it as `A`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **{names.get(name, name): value for name, value in kwargs.items()})

    signature, new_names = inspect.signature(fn), {old: new for new, old in names.items()}
    parameters = [parameter.replace(name=new_names.get(name, name)) for name, parameter in signature.parameters.items()]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call


def one_result(fn: Callable[Arguments, Sequence[Any]], index: int = 0) -> Callable[Arguments, Any]:
    """`fn`, giving only its result at `index`. XLA drops the work for the others."""
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs)[index])
