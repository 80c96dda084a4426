"""Exporting a method whose Python branches on a tensor, as `if past_length > 0` does, which torch alone refuses.

The export takes the way that its example takes. That is accepted only if the condition compares positions or lengths
with a threshold: the checks try both ends of their ranges, and so would meet the other way. A condition on the tokens
or on anything computed from them could fail for an input that no check has, and is refused.
"""

import builtins
import inspect
import linecache
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node, has_side_effect
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from exjax.frontends.pt2.tracing import export
from exjax.frontends.transformers.spans import FixedSpans
from exjax_ir.errors import UnsupportedError

_POSITIONS = {"start", "last", "length", "source_length"}  # the methods' arguments that are no data
_NOT_THRESHOLDS = {"eq", "ne", "remainder", "fmod", "div", "floor_divide"}
_DEPENDS = "a branch or a size in its code depends on a tensor's values, at "
_BUILTINS = {"max": max, "min": min}  # which branch, until an export replaces them


class _DataError(UnsupportedError):
    pass


@torch.library.custom_op("exjax::assumed", mutates_args=())
def _assumed(condition: Tensor, place: str) -> None:
    """Marks a condition in the graph."""


_assumed.register_fake(lambda *_: None)
has_side_effect(torch.ops.exjax.assumed.default)


def export_with_branches(make: Callable[[], Any], args: Sequence[Any], dynamic_shapes: Any) -> ExportedProgram:
    """`make` gives the module anew, since a call can change it."""
    try:
        return _export(make(), args, dynamic_shapes)
    except UnsupportedError:
        if outcomes := _outcomes(make(), args):
            try:
                restored = [mock.patch.object(builtins, *pair) for pair in _BUILTINS.items()]
                module = _within(make(), _Following(outcomes), *restored)
                return _without_marks(_export(module, args, dynamic_shapes))
            except _DataError:
                raise
            except UnsupportedError:  # which may come of following the example, so the first error stands
                pass
        raise


def _within(module: Any, *contexts: AbstractContextManager[Any]) -> Any:
    """Changes the module. An export sets up its own contexts around the forward, and these must be inside them."""
    forward = module.forward

    @wraps(forward)
    def within(*args: Any) -> Any:
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            return forward(*args)

    module.forward = within
    return module


def _export(module: Any, args: Sequence[Any], dynamic_shapes: Any) -> ExportedProgram:
    try:
        return export(_within(module, FixedSpans()), args, dynamic_shapes=dynamic_shapes)
    except UnsupportedError as error:
        if isinstance(cause := error.__cause__, GuardOnDataDependentSymNode):
            raise _DataError(_DEPENDS + _place(reversed(list(traceback.walk_tb(cause.__traceback__))))) from cause
        raise


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line of the model's own."""
    for frame, line in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "exjax"):
            file = frame.f_code.co_filename
            return f"{Path(file).name}:{line} `{linecache.getline(file, line).strip()}`"
    return "an unknown line"


def _is_condition(function: Any, args: Sequence[Any]) -> bool:
    return function is Tensor.__bool__ or (function is Tensor.item and args[0].dtype == torch.bool)


def _outcomes(module: Any, args: Sequence[Any]) -> dict[str, bool]:
    """Of the conditions that always come out one way for the example, by their place."""
    seen = defaultdict[str, set[bool]](set)

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            if _is_condition(function, args):
                seen[_place(traceback.walk_stack(inspect.currentframe()))].add(result)
            return result

    try:
        with Recording():
            module(*args)
    except Exception:  # the export's own error says more
        return {}
    return {place: ways.pop() for place, ways in seen.items() if len(ways) == 1}


class _Following(TorchFunctionMode):
    def __init__(self, outcomes: dict[str, bool]) -> None:
        super().__init__()
        self.outcomes = outcomes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_condition(function, args):
            place = _place(traceback.walk_stack(inspect.currentframe()))
            if place in self.outcomes:
                _assumed(args[0], place)
                return self.outcomes[place]
        return function(*args, **(kwargs or {}))


def _without_marks(exported: ExportedProgram) -> ExportedProgram:
    """Refuses the conditions that the checks cannot vouch for."""
    given = [node for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
    positions = {_memory(node) for node in given if node.name in _POSITIONS}
    data = {_memory(node) for node in given} - positions
    for node in list(exported.graph.nodes):
        operands = {_memory(operand) for operand in node.all_input_nodes}
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if node.target is torch.ops.exjax.assumed.default:
            if operands & data:
                raise _DataError(_DEPENDS + node.args[1])
            exported.graph.erase_node(node)
        elif name == "sym_size":
            continue
        elif operands & data or (operands & positions and name in _NOT_THRESHOLDS):
            data.add(_memory(node))
        elif operands & positions:
            positions.add(_memory(node))
    exported.graph_module.recompile()
    return exported


def _memory(node: Node) -> object:
    """What a node has in common with its views, through which it can be written to."""
    value = node.meta.get("val")
    return value.untyped_storage() if isinstance(value, Tensor) else node
