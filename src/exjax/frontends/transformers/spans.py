"""Ranges that begin at a position which is a tensor, as in `table[past : past + n]`, with sizes that are known.

torch alone reads both ends as numbers, on the host, and forgets that they are `n` apart. A step on the device
cannot wait for the host, so a method that still needs it is refused.
"""

from typing import Any

import torch
from torch import SymInt, Tensor
from torch.overrides import TorchFunctionMode

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.canonicalize.items import keep_items_on_device
from exjax.passes.canonicalize.positions import keep_positions_on_device
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Node
from exjax_ir.program import Program


class FixedSpans(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[Tensor, tuple[Tensor, int | SymInt]] = {}  # a position as an earlier one and an offset

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match getattr(function, "__name__", ""), args:
            case "add" | "__radd__", [Tensor(ndim=0) as position, int() | SymInt() as step] if not kwargs:
                base, offset = self._parts(position)
                self._sums[result := function(*args)] = base, offset + step
                return result
            case "div", [int() | SymInt() as size, int() as divisor] if kwargs.get("rounding_mode") and size >= 0:
                return size // divisor  # which torch would make a tensor of, and read again on the host
            case "arange", [start, stop] if (span := self._span(start, stop)) is not None:
                return span.to(dtype=kwargs.get("dtype"), device=kwargs.get("device"))
            case "__getitem__", [table, index]:
                items = index if isinstance(index, tuple) else (index,)
                if all(isinstance(item, slice) and item.step is None for item in items):
                    spans = [self._span(item.start, item.stop) for item in items]
                    for axis, span in enumerate(spans):
                        table = table if span is None else table.index_select(axis, span)
                    if table is not args[0]:
                        return table[tuple(item if span is None else slice(None) for item, span in zip(items, spans))]
        return function(*args, **kwargs)

    def _parts(self, position: Tensor) -> tuple[Tensor, int | SymInt]:
        return self._sums.get(position, (position, 0))

    def _span(self, start: Any, stop: Any) -> Tensor | None:
        if not isinstance(start, Tensor) or not isinstance(stop, Tensor) or start.is_floating_point():
            return None
        (base, first), (other, last) = self._parts(start), self._parts(stop)
        return start + torch.arange(last - first, device=start.device) if base is other else None


def require_fixed_sizes(name: str, method: Program) -> None:
    """Refuses at conversion what a generator would refuse at its first call."""
    target = Target()

    def on_host(program: Program) -> Node | None:
        return next((node for node in program.graph.nodes if target.select(node) and target.needs_host(node)), None)

    if not on_host(method):
        return
    for simplify in (keep_items_on_device, remove_dead_code, keep_positions_on_device, remove_dead_code):
        method = simplify(method, target)
    if node := on_host(method):
        raise UnsupportedError(f"{name} has a number or a size that depends on a tensor's values: {node!r}")
