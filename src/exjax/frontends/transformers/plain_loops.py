"""Exporting `for i in range(size)` as a scan, where torch would unroll the loop and so fix the size.

The model's `range` gives two turns, whose calls of torch are recorded. Comparing them shows what the loop carries:
where the second reads a result of the first, the first has read its initial value. The second is then replayed as the
scan's body. A loop may read `x[:, i]`, write `y[:, i]`, and fill a list for `torch.stack`. Any other use of `i` fails.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from exjax.frontends import torch_private

_ASK_IF_TRACED = "is_torchdynamo_compiling", "is_torchdynamo_exporting"


class LoopError(Exception):
    """A loop over a dynamic size is not exported."""


def refusing_loops(model: Any, forward: Callable[[], Any]) -> Any:
    """The export stops at the first such loop, which is much quicker than unrolling them all."""
    with _shadowing(model, range=partial(_range, lambda count: _refuse("its length is dynamic"))):
        return forward()


def scanning_loops(model: Any, forward: Callable[[], Any]) -> Any:
    """A function that has a loop takes its eager path, since its path for exports may unroll further loops."""

    def is_traced() -> bool:
        return "range" not in inspect.currentframe().f_back.f_code.co_names  # type: ignore[union-attr]

    scans = _Scans()
    with scans, _shadowing(model, range=partial(_range, scans.turns), **dict.fromkeys(_ASK_IF_TRACED, is_traced)):
        results = forward()
    if scans.turn is not None:
        _refuse("it ends early")
    return scans.after_loops(results)


@contextmanager
def _shadowing(model: Any, **names: Any) -> Iterator[None]:
    """Gives these global names to the files that define the model's modules."""
    files = {type(module).__module__ for module in model.modules()} & sys.modules.keys()
    with ExitStack() as stack:
        for file in (sys.modules[name] for name in files if not name.startswith("torch.")):
            stack.enter_context(mock.patch.multiple(file, create=True, **names))
        yield


def _range(turns: Callable[[SymInt], Any], *args: Any) -> Any:
    match args:
        case [SymInt() as count] | [int(0), SymInt() as count] if not is_concrete_int(count):
            return turns(count)
    return range(*args)


def _refuse(cause: str) -> NoReturn:
    raise LoopError(f"a loop is not exported as a scan, since {cause}")


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(nest) if isinstance(leaf, Tensor)]


class _Index:
    def __eq__(self, other: object) -> NoReturn:
        _refuse("it tests its index")

    def __bool__(self) -> NoReturn:
        _refuse("it tests its index")

    def __hash__(self) -> NoReturn:
        _refuse("it looks up its index")


class _Items:
    """`x[:, i]` for every `i`: the view `x[:, :]`, and the dim of that which `i` goes along."""

    def __init__(self, tensor: Tensor, index: tuple[Any, ...], count: SymInt) -> None:
        places = [place for place, part in enumerate(index) if isinstance(part, _Index)]
        if len(places) > 1 or _tensors(index):
            _refuse("it mixes its index with others")
        before, after = index[: places[0]], index[places[0] + 1 :]
        self.tensor, self.index = tensor, (*before, slice(None), *after)
        self.dim = -1 - self._dims(after) if any(part is ... for part in before) else self._dims(before)
        self.stacked = tensor[self.index].movedim(self.dim, 0)
        if self.stacked.shape[0] != count:
            _refuse("it goes over a part of a tensor")

    @staticmethod
    def _dims(index: tuple[Any, ...]) -> int:
        return sum(part is None or isinstance(part, slice) for part in index)


class _Turn:
    """What one turn has done."""

    def __init__(self, count: SymInt) -> None:
        self.count, self.has_gradients = count, torch.is_grad_enabled()
        self.variables: dict[str, Any] = {}  # the Python numbers and strings of the loop's function, at the turn's end
        self.calls: list[tuple[Any, Any, list[Tensor]]] = []  # each a function, its arguments and its results
        self.reads: dict[Tensor, _Items] = {}
        self.writes: list[tuple[_Items, Tensor]] = []
        self.made: dict[Tensor, None] = {}
        self.given: dict[Tensor, int] = {}  # the other tensors that it has read, with their write counts

    def record(self, function: Any, args: Any, kwargs: Any) -> Any:
        name, operands = getattr(function, "__name__", ""), _tensors((args, kwargs))
        index = tuple(torch_private.tree_leaves(args[1])) if name in ("__getitem__", "__setitem__") else ()
        given = {tensor: torch_private.write_count(tensor) for tensor in operands if tensor not in self.made}
        if not any(isinstance(part, _Index) for part in index):
            result = function(*args, **kwargs)
            has_effect = isinstance(result, RemovableHandle | None) and name not in ("__get__", "__setitem__")
            if has_effect or torch.is_grad_enabled() != self.has_gradients:
                _refuse(f"it calls `{name}` for its effect")  # as `no_grad`, a custom backward and a hook do
            if not _tensors(result) and name != "__setitem__":  # such as a size or a dtype
                return result
            self.calls.append((function, (args, kwargs), _tensors(result)))
        elif name == "__getitem__":
            items = _Items(args[0], index, self.count)
            self.reads[result := items.stacked[0]] = items
        else:
            return self.writes.append((_Items(args[0], index, self.count), args[2]))
        self.given = given | self.given
        self.made |= dict.fromkeys(tensor for tensor in _tensors(result) if tensor not in self.given)
        return result

    def steps(self) -> list[Any]:
        """All that it has done, as one flat list, to compare with another turn's."""
        reads = [(items.tensor, items.index) for items in self.reads.values()]
        writes = [(items.tensor, items.index, value) for items, value in self.writes]
        return torch_private.tree_leaves([reads, writes, self.calls])


class _Loop:
    def __init__(self, first: _Turn, second: _Turn) -> None:
        self.turn, steps = second, (first.steps(), second.steps())
        if len(steps[0]) != len(steps[1]) or len(first.made) != len(second.made) or not second.reads:
            _refuse("its turns differ, or read no items")
        if first.variables != second.variables:  # a later turn may differ, even past the length that is checked
            _refuse("it counts its turns")
        self.following = dict(zip(first.made, second.made))
        self.initial: dict[Tensor, Tensor] = {}  # for each result of the first turn that the second reads
        for old, new in zip(*steps):
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                is_carried = new in first.made and old not in first.made
                fits = self.initial.setdefault(new, old) is old if is_carried else self.following.get(old, old) is new
            else:
                fits = type(old) is type(new) and repr(old) == repr(new)  # which leaves no guard on a size
            if not fits:
                _refuse("its turns differ")
        wholes = [items.tensor for items in second.reads.values()], [items.tensor for items, _ in second.writes]
        memories = [{tensor.untyped_storage() for tensor in tensors} for tensors in (second.given, wholes[1])]
        if any(tensor in second.made for tensor in (*wholes[0], *wholes[1])) or memories[0] & memories[1]:
            _refuse("it reads items that it has written")
        self._write_counts = second.given | first.given

    def scan(self, wanted: list[Tensor]) -> tuple[dict[Tensor, Tensor], list[Tensor]]:
        """The last values of what is carried, and a stack of each wanted one. All go by the second turn's tensors."""
        if any(torch_private.write_count(tensor) != count for tensor, count in self._write_counts.items()):
            _refuse("what it reads is written in place")
        turn, carried = self.turn, [self.following[tensor] for tensor in self.initial]
        leaves = torch_private.tree_leaves([[arguments for _, arguments, _ in turn.calls], wanted])
        constants = [tensor for tensor in dict.fromkeys(_tensors(leaves)) if tensor in turn.given]
        constants = [tensor for tensor in constants if tensor not in self.initial]
        constants += {id(size): size for size in leaves if isinstance(size, SymInt)}.values()

        def body(*inputs: Any) -> list[Tensor]:
            values = dict(zip(map(id, [*self.initial, *turn.reads, *constants]), inputs))
            in_body = partial(torch_private.tree_map, lambda leaf: values.get(id(leaf), leaf))
            for function, (args, kwargs), results in turn.calls:
                values.update(zip(map(id, results), _tensors(function(*in_body(args), **in_body(kwargs)))))
            return [values[id(tensor)].clone() for tensor in (*carried, *wanted)]

        initial = [old.to(new.dtype).expand(new.shape).clone() for new, old in self.initial.items()]
        results = torch.ops.higher_order.scan(body, initial, [x.stacked for x in turn.reads.values()], (*constants,))
        return dict(zip(carried, results)), list(results[len(carried) :])


class _Scans(TorchFunctionMode):
    """Records a loop's turns. After the loop, it puts a scan's results in the place of theirs."""

    def __init__(self) -> None:
        super().__init__()
        self.turn: _Turn | None = None
        self._loops: dict[Tensor, _Loop] = {}  # for what the turns have made
        self._last: dict[Tensor, Tensor] = {}

    def turns(self, count: SymInt) -> Iterator[_Index]:
        if self.turn is not None:
            _refuse("it is inside another, or follows one that ended early")
        turns = _Turn(count), _Turn(count)
        for self.turn in turns:
            yield _Index()
            variables = inspect.currentframe().f_back.f_locals.items()  # type: ignore[union-attr]
            self.turn.variables = {name: value for name, value in variables if isinstance(value, int | float | str)}
        self.turn, loop = None, _Loop(*turns)
        if writes := loop.turn.writes:
            for (items, _), stack in zip(writes, self._scan(loop, [value for _, value in writes]), strict=True):
                items.tensor[items.index] = stack.movedim(0, items.dim)
        self._loops |= dict.fromkeys([*turns[0].made, *turns[1].made], loop)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match args:
            case [[Tensor() as first, Tensor() as second], *dim] if function is torch.stack and first in self._loops:
                if (loop := self._loops[first]).following.get(first) is second:
                    return self._scan(loop, [second])[0].movedim(0, dim[0] if dim else kwargs.get("dim", 0))
        args, kwargs = self.after_loops((args, kwargs))
        return function(*args, **kwargs) if self.turn is None else self.turn.record(function, args, kwargs)

    def after_loops(self, nest: Any) -> Any:
        if not any(tensor in self._loops for tensor in _tensors(nest)):
            return nest
        return torch_private.tree_map_only(Tensor, self._last_value, nest)

    def _last_value(self, tensor: Tensor) -> Tensor:
        if tensor in self._loops and tensor not in self._last:
            if tensor not in self._loops[tensor].turn.made:
                _refuse("its results are joined in another way than by torch.stack")
            [stack] = self._scan(loop := self._loops[tensor], [tensor])
            with torch.set_grad_enabled(loop.turn.has_gradients):
                self._last.setdefault(tensor, stack[-1])
        return self._last.get(tensor, tensor)

    def _scan(self, loop: _Loop, wanted: list[Tensor]) -> list[Tensor]:
        with torch.set_grad_enabled(loop.turn.has_gradients):  # as at the loop, which may have been long before
            last, stacks = loop.scan(wanted)
        self._last = last | self._last
        return stacks
