"""What `pad=` and `buckets=` mean for one method: which symbols are padded, with what, and up to which sizes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from exjax.runtime.calling import randomness
from exjax.runtime.calling.structure import leaf_names
from exjax.runtime.sizes.buckets import Buckets, Ladder, checked_sizes
from exjax.runtime.sizes.padding import checked_value
from exjax.runtime.sizes.rows import find_rows
from exjax_ir.errors import InputError
from exjax_ir.graph import values_in
from exjax_ir.program import OutputKind, Program
from exjax_ir.shape.sizes import Size, substitute, symbols_of
from exjax_ir.types import TensorType, Type, sizes_in


def check_names(methods: Sequence[Program], pad: Mapping[str, Any], buckets: Any) -> None:
    """Each name serves every method that has such an input."""
    known = [name for method in methods for name in _positions(method)]
    for option, names in ("pad", pad), ("buckets", buckets if isinstance(buckets, Mapping) else ()):
        if unknown := [name for name in names if name not in known]:
            inputs = ", ".join(f"`{name}`" for method in methods for name in leaf_names(method.call.arguments))
            raise InputError(f"{option}= names {unknown[0]!r}, but the inputs are {inputs}")


class Plan:
    """`fills` has the value for each padded input, by position, and `ladders` the buckets of each padded symbol.

    `batch` names a symbol whose rows never mix, if there is one. It has `axes`, and needs no padding.
    """

    def __init__(
        self,
        program: Program,
        pad: Mapping[str, Any],
        buckets: Buckets | None,
        unknown_ops: Collection[str] | None,
        proven: Collection[str] | None = None,
    ) -> None:
        """Batches are not split if `unknown_ops` is `None`. Once there is a proof, only its symbols are padded."""
        self._program, positions = program, _positions(program)
        self.names = list(leaf_names(program.call.arguments))
        self.types = [value.type for value in program.user_inputs.values()]
        self.fills = {positions[n]: checked_value(n, self.types[positions[n]], pad[n]) for n in pad if n in positions}
        self.symbols = _symbols(self.types)
        leading = [name for t in self.types if isinstance(t, TensorType) and t.rank for name in symbols_of(t.shape[0])]
        padded = _symbols([self.types[position] for position in self.fills])
        inner = [name for name in padded if name not in leading]
        is_pure = not program.mutated(OutputKind.BUFFER_MUTATION) and not randomness.draws(program.graph)
        if padded and not is_pure:
            raise InputError("pad= cannot serve a program that has state or draws random numbers: padding changes both")
        self.batch, self.axes = "", tuple[list[Any], list[Any]](([], []))
        for name in dict.fromkeys(leading) if is_pure and unknown_ops is not None else ():
            if (inner or name not in padded) and (axes := find_rows(program, name, unknown_ops or ())):
                self.batch, self.axes = name, axes
                break
        others = _symbols([type for position, type in enumerate(self.types) if position not in self.fills])
        # A batch that is shared with an input that has no value is left as it is.
        padded = [name for name in padded if name != self.batch and not (inner and name in leading and name in others)]
        self._check_paddable(padded)
        padded = [name for name in padded if proven is None or name in proven]
        self.ladders = {name: self._ladder(name, name in leading, len(padded) == 1) for name in padded}
        self.batch_ladder = self._ladder(self.batch, True, False) if self.batch else None
        if buckets is not None:
            self._choose(buckets, inner or padded or [self.batch] * bool(self.batch))

    def _first_dim(self, name: str) -> tuple[int, int, Size]:
        """The position of the first input that has the symbol, and the dim that has it, with its size."""
        dims = ((position, dim, size) for position, type in enumerate(self.types) for dim, size in _dims(type))
        return next(found for found in dims if name in symbols_of(found[2]))

    def place_of(self, name: str) -> str:
        position, dim, _ = self._first_dim(name)
        return f"dim {dim} of `{self.names[position]}`" if dim >= 0 else f"`{self.names[position]}`"

    def _ladder(self, name: str, is_batch: bool, fine: bool) -> Ladder:
        lower, upper = self._program.constraints.ranges.get(name, (None, None))
        return Ladder(lower if lower and lower > 2 else 1, upper, (), is_batch, fine)

    def _check_paddable(self, padded: Sequence[str]) -> None:
        for position, type in enumerate(self.types):
            if position not in self.fills and (shared := [name for name in _symbols([type]) if name in padded]):
                raise InputError(
                    f"`{self.names[position]}` has the same size as {self.place_of(shared[0])}, which is padded; give "
                    "it a value in pad= too"
                )
        for index, output in enumerate(self._program.graph.outputs):
            for dim, size in (pair for value in values_in(output) for pair in _dims(value.type)):
                if dim >= 0 and len(names := symbols_of(size)) > 1 and names & {*padded}:
                    raise InputError(
                        f"pad= cannot cut back output {index}: its dim {dim} joins several dynamic sizes, so padding "
                        "may lie between its elements; return it with a dim for each"
                    )

    def _choose(self, buckets: Buckets, usual: Sequence[str]) -> None:
        if not isinstance(buckets, Mapping):
            for name in usual:
                *_, size = self._first_dim(name)
                self._set(name, checked_sizes(buckets), size)
            return
        positions = _positions(self._program)
        for input, given in ((input, buckets[input]) for input in buckets if input in positions):
            dims = {dim: size for dim, size in _dims(self.types[positions[input]]) if symbols_of(size)}
            if not isinstance(given, Mapping):
                given = {dim: given for dim, size in dims.items() if symbols_of(size) & {*usual}} or {0: given}
            for dim, sizes in given.items():
                names = symbols_of(dims.get(dim))
                if len(names) != 1 or not names <= {*self.ladders, self.batch}:
                    raise InputError(f"buckets= has sizes for dim {dim!r} of `{input}`, which is not padded")
                self._set(names.pop(), checked_sizes(sizes), dims[dim])

    def _set(self, name: str, sizes: Sequence[int], size: Size) -> None:
        """A dim may be a·n + b, and its buckets count its elements."""
        ladder = self.ladders.get(name) or self.batch_ladder
        assert ladder
        offset, step = substitute(size, {name: 0}), substitute(size, {name: 1}) - substitute(size, {name: 0})
        for given in sizes:
            value, rest = divmod(given - offset, step)
            if rest or not ladder.lower <= value <= (ladder.upper or value):
                upper = f" to {ladder.upper * step + offset}" if ladder.upper else ""
                limits = f"from {ladder.lower * step + offset}{upper}" + (f" in steps of {step}" if step > 1 else "")
                raise InputError(f"buckets= has {given}, but {self.place_of(name)} goes {limits}")
        ladder = replace(ladder, chosen=tuple((given - offset) // step for given in sizes))
        if name == self.batch:
            self.batch_ladder = ladder
        else:
            self.ladders[name] = ladder


def _positions(program: Program) -> dict[str, int]:
    """An input goes by its name in the call, or by that in the graph."""
    return {n: i for names in (program.user_inputs, leaf_names(program.call.arguments)) for i, n in enumerate(names)}


def _dims(type: Type) -> Iterator[tuple[int, Any]]:
    """A Python integer's value counts as its dim -1."""
    return enumerate(sizes_in(type), 0 if isinstance(type, TensorType) else -1)


def _symbols(types: Sequence[Type]) -> list[str]:
    return list(dict.fromkeys(name for type in types for _, size in _dims(type) for name in sorted(symbols_of(size))))
