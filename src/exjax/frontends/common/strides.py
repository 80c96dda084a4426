"""What a tensor's recorded strides say about the memory that it shares."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from exjax._support.overlap import has_overlap
from exjax_ir.shape.sizes import Size, substitute, symbols_of

# The dims of each memory format, from the innermost out.
_CHANNELS_LAST = {4: ("channels_last", (1, 3, 2, 0)), 5: ("channels_last_3d", (1, 4, 3, 2, 0))}
_MAX_VARYING_DIMS, _MAX_SPECIAL_VALUE = 4, 64

# Some dims, each with a size.
Case = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Strides:
    """As they were during the export, with `None` for a number that cannot be told.

    `formulas` has the sizes and then the strides in the program's symbols. `is_lazy`: a conjugation or a negation may
    be pending.
    """

    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    offset: int | None = 0
    dtype: Any = None
    device: str = ""
    formulas: tuple[Size, ...] = ()
    is_lazy: bool = False

    def at(self, values: Mapping[str, int]) -> Strides:
        """With these values for some symbols. Each other one stands for a size of its own that nothing sets apart."""
        numbers, rank = tuple(_evaluate(formula, values) for formula in self.formulas), len(self.sizes)
        return replace(self, sizes=numbers[:rank], strides=numbers[rank:]) if numbers else self

    def hidden(self) -> Strides:
        """The same tensor, where its strides are not known."""
        return replace(self, strides=(None,) * len(self.sizes), offset=None, formulas=())

    def special_cases(self) -> Iterator[tuple[Case, dict[str, int]]]:
        """Sizes at which gaps in memory may close, with the symbols' values that give them, the fewest dims first."""
        dims = [dim for dim, size in enumerate(self.formulas[: len(self.sizes)]) if not isinstance(size, int)]
        options = {dim: list(self._special_sizes(dim)) for dim in dims[:_MAX_VARYING_DIMS]}
        for count in range(len(options)):
            for chosen in itertools.combinations(options, count + 1):
                for picks in itertools.product(*(options[dim] for dim in chosen)):
                    values = {name: value for _, given in picks for name, value in given.items()}
                    yield tuple(zip(chosen, (size for size, _ in picks))), values

    def _special_sizes(self, dim: int) -> Iterator[tuple[int, dict[str, int]]]:
        """One item; and for a slice, all the items of what it was cut from."""
        formula, strides = self.formulas[dim], self.formulas[len(self.sizes) :]
        tries = (dict.fromkeys(symbols_of(formula), value) for value in range(1, _MAX_SPECIAL_VALUE))
        if values := next((values for values in tries if _evaluate(formula, values) == 1), None):
            yield 1, values
        step, name = strides[dim], getattr(formula, "name", None)
        if name and isinstance(step, int) and step > 0:
            outer = min((stride for stride in strides if isinstance(stride, int) and stride > step), default=0)
            if outer and outer % step == 0:
                yield outer // step, {name: outer // step}

    def runs(self) -> list[tuple[int, int]] | None:
        """The size and stride of the dims, with all that memory allows merged; `None` if some are unknown."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.sizes, self.strides):
            if size == 1:
                continue
            if size is None or stride is None:
                return None
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
        return runs

    def is_dense(self, order: tuple[int, ...]) -> bool | None:
        """Whether the tensor is contiguous with its dims in this order, from the outermost in."""
        runs = Strides(tuple(self.sizes[dim] for dim in order), tuple(self.strides[dim] for dim in order)).runs()
        return None if runs is None else 0 in self.sizes or [stride for _, stride in runs] in ([], [1])

    def is_contiguous(self, memory_format: str | None = None) -> bool | None:
        name, inner_first = _CHANNELS_LAST.get(len(self.sizes), ("", ()))
        return self.is_dense(inner_first[::-1] if memory_format == name else tuple(range(len(self.sizes))))

    def storage_order(self) -> tuple[int, ...] | None:
        """The order of dims in which the tensor is contiguous, if there is one."""
        order = tuple(sorted(range(len(self.sizes)), key=lambda dim: -(self.strides[dim] or 0)))
        return order if self.is_dense(order) else None

    def overlaps(self) -> bool | None:
        """Whether two elements lie at one address, at the export's sizes or at others."""
        answers = [_overlap(strides.sizes, strides.strides) for strides in (self, self.at({}))]
        return any(answers) or (None if None in answers else False)

    def suggested_format(self) -> str | None:
        """The memory format that PyTorch takes the tensor to have: channels-last only if its strides rise that way."""
        if len(self.sizes) not in _CHANNELS_LAST:
            return "contiguous_format"
        name, inner_first = _CHANNELS_LAST[len(self.sizes)]
        least = self.strides[1]
        for dim in inner_first:
            size, stride = self.sizes[dim], self.strides[dim]
            if size is None or stride is None or least is None:
                return None
            if not size or not least or stride < least or (dim == 0 and least == self.strides[1]):
                return "contiguous_format"
            least = stride * size
        return name

    @property
    def count(self) -> int | None:
        return None if None in self.sizes else math.prod(size or 0 for size in self.sizes)


def _overlap(sizes: Sequence[Any], strides: Sequence[Any]) -> bool | None:
    return None if None in (*sizes, *strides) else has_overlap(sizes, strides)


def _evaluate(formula: Size, values: Mapping[str, int]) -> int | None:
    names = symbols_of(formula)
    if any(name.startswith("opaque_") for name in names):
        return None
    # Multiples of every small number, so that the divisions that an export guards come out whole.
    ordinary = {name: 720_720 * (1 + zlib.crc32(name.encode()) % 997) for name in names}
    try:
        return int(substitute(formula, {**ordinary, **values}))
    except (ArithmeticError, TypeError, ValueError):
        return None
