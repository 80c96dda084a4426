"""Having torch export a module, one of its methods, or a function."""

import functools
import importlib
import inspect
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from exjax.frontends import torch_private
from exjax.frontends.pt2.examples import apart
from exjax_ir.arrays import is_torch
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import Program

TRACE_FIRST = (
    "torch.export loses track of `.data`, and of most derivatives inside a model, such as torch.func.jacrev. "
    "To run it, export torch.fx.experimental.proxy_tensor.make_fx(model)(*args) in the model's place"
)
_LOST_A_TENSOR = re.compile("fake tensor in the exported program|functorch|has no attribute 'constant'|meta and cpu")
# An attribute of the module that stands for a method or a function.
IS_WRAPPER = "_exjax_wrapper"


def as_module(model: Any) -> Any:
    """A method keeps the names of its module's weights, and so does a function that uses one module."""
    if is_torch(model, "nn.Module"):
        return model
    if not callable(model) or isinstance(model, type | Program) or "torch" not in sys.modules:
        remedy = f"make one with {model.__name__}(...)" if isinstance(model, type) else "for a file, use exjax.load"
        raise InputError(
            "exjax takes a torch.nn.Module, a method of one, a function or an ExportedProgram here, "
            f"not {type(model).__name__}; {remedy}"
        )
    name = getattr(model, "__qualname__", type(model).__name__)
    forward = model if inspect.isfunction(model) or inspect.ismethod(model) else lambda *args, **kw: model(*args, **kw)
    module = type(name, (sys.modules["torch"].nn.Module,), {"forward": staticmethod(forward), IS_WRAPPER: True})()
    used = _used_by(model)
    if len(used) == 1 and is_torch(only := next(iter(used.values())), "nn.Module"):
        torch_private.share_children(module, only)
        module.training = only.training
    else:
        for key, part in used.items():
            setattr(module, f"{key}_" if hasattr(module, key) else key, part)
    return module


def _used_by(function: Any) -> dict[str, Any]:
    """The modules and parameters that a function names, outermost first. Unregistered, they would be constants."""
    if isinstance(function, functools.partial):
        named = {**_used_by(function.func), **{f"arg{i}": a for i, a in enumerate(function.args)}, **function.keywords}
    elif inspect.ismethod(function):
        owner = function.__self__
        named = {"self": owner} if is_torch(owner, "nn.Module") else getattr(owner, "__dict__", {})
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        named = {**variables.globals, **variables.nonlocals}
    else:
        named = getattr(function, "__dict__", {})
    return {key: part for key, part in named.items() if is_torch(part, "nn.Module") or is_torch(part, "nn.Parameter")}


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """One tensor will do for the arguments, and any mapping for the keywords."""
    return (args,) if is_torch(args) else tuple(args), dict(kwargs or {})


def export(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None) -> Any:
    """The `ExportedProgram` of what `as_module` takes."""
    module = as_module(model)
    try:
        run = functools.partial(_export, module, *as_call(args, kwargs), dynamic_shapes)
        try:
            return run()
        except Exception as error:
            if "transformers.cache_utils.DynamicCache" not in str(error):
                raise
        # Hugging Face's models take and return one, and leave it to their caller to tell torch how it is flattened.
        importlib.import_module("transformers.integrations.executorch").register_dynamic_cache_export_support()
        return run()
    except Exception as error:
        remedy = f"\n{TRACE_FIRST}" if _LOST_A_TENSOR.search(str(error)) else ""
        raise UnsupportedError(f"torch cannot export {type(module).__name__}: {error}{remedy}") from error


def _export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # which knows the examples by their identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    with _failing_quietly():
        return torch.export.export(module, *apart((args, kwargs)), dynamic_shapes=dynamic_shapes)


@contextmanager
def _failing_quietly() -> Iterator[None]:
    """torch would print all the graph so far, which stays in its error as `partial_fx_graph`, and log a warning."""
    from unittest import mock  # which is slow to import, and not needed to run a file

    log = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    with (
        mock.patch.object(torch_private.export_tracing, "print", lambda *args, **kwargs: None, create=True),
        mock.patch.object(log, "filters", [*log.filters, lambda record: "find user code" not in str(record.msg)]),
    ):
        yield
