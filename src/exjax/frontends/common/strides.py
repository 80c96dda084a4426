"""What a tensor's recorded strides say about the memory that it shares."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Strides:
    """As they were during the export. `None` stands for a number that depends on data, or on a symbol for `offset`."""

    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    offset: int | None = 0

    @property
    def _dims(self) -> list[tuple[int, int]] | None:
        """Size and stride of the dims that matter; `None` if some are unknown."""
        dims = [(size, stride) for size, stride in zip(self.sizes, self.strides) if size != 1]
        known = [(size, stride) for size, stride in dims if size is not None and stride is not None]
        return known if len(known) == len(dims) else None

    def runs(self) -> list[tuple[int, int]] | None:
        """The dims with all that memory allows merged: equal for two tensors that visit the same addresses in turn."""
        if (dims := self._dims) is None:
            return None
        runs: list[tuple[int, int]] = []
        for size, stride in dims:
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
        return runs

    def storage_order(self) -> tuple[int, ...] | None:
        """The order of dims in which the tensor is contiguous, if there is one."""
        order = tuple(sorted(range(len(self.sizes)), key=lambda dim: -(self.strides[dim] or 0)))
        runs = Strides(tuple(self.sizes[dim] for dim in order), tuple(self.strides[dim] for dim in order)).runs()
        dense = runs is not None and (0 in self.sizes or runs in ([], [(math.prod(size for size, _ in runs), 1)]))
        return order if dense else None
