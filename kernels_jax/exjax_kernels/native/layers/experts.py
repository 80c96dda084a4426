"""The experts of a mixture: linear layers whose rows come in groups, each with its own matrix of a stack.

This is the one matrix product, cut up for a group of the mean size. Only while it runs does an item learn which rows
and which matrix are its own, so the matrices that no row chose are never read.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exjax_kernels.native.gemm.blocks import Blocks, choose_blocks
from exjax_kernels.native.gemm.driver import Product
from exjax_kernels.native.gemm.item import Item, Place, Tile
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.rows import Matrix
from exjax_kernels.native.gemm.tiles import store_sums, zero_sums
from exjax_kernels.native.language.control import fold, when
from exjax_kernels.native.language.functions import clamp, smaller, where
from exjax_kernels.native.language.kernel import Shape, ceil_div, even_part, shape_of, typed, unravel
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Bool, Index, Int, Pointer
from exjax_kernels.native.layers.linear import LinearLayers
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

_ROOM = 4  # an item has room for so many times a mean group, so that few groups need their weights twice
_SPARSE = 1 / 4  # rows for each expert, up to which they seldom share one


class Experts(NamedTuple):
    """`linear` has stacks for weights, each packed as a matrix with a group of panels for each expert.

    `ends` is as in `exjax.grouped_linear`. The sums of the rows after the last end are zeros.
    """

    linear: LinearLayers
    ends: Any

    def __call__(self, cpu: Cpu, x: Any) -> list[jax.Array]:
        layers, packing, count = self.linear.layers, self.linear.packing, x.shape[0]
        outputs = tuple(layer.finish.output((count, layer.columns)) for layer in layers)
        parts = self.linear.microkernel.parts(cpu, _Groups(shape_of(x), packing.groups), packing.width)
        ends = self.ends if self.ends.dtype == np.int32 else jnp.clip(self.ends, 0, count).astype(np.int32)
        scales = None if self.linear.input_scales is None else self.linear.input_scales.reshape(count, 1)
        arrays = ends, x, scales, [layer.weights for layer in layers], [layer.finish.arrays for layer in layers]
        return launch(GroupedProduct(*parts, outputs, packing.groups, cpu=cpu), *jax.tree.leaves(arrays))


@dataclass(frozen=True)
class Stacked:
    """The packing of a stack (E, N, K): that of the matrix (E * N, K), in `panels` with a group for each expert."""

    panels: Panels

    @property
    def groups(self) -> int:
        return self.panels.groups

    def array_shape(self, shape: Shape) -> Shape:
        return self.panels.array_shape(_as_matrix(shape))

    def pack(self, weight: Any) -> Any:
        return self.panels.pack(weight.reshape(_as_matrix(weight.shape)))

    def write(self, array: np.ndarray, groups: range, weight: np.ndarray) -> None:
        self.panels.write(array, groups, weight.reshape(_as_matrix(weight.shape)))

    def unpack(self, array: Any, shape: Shape) -> Any:
        return self.panels.unpack(array, _as_matrix(shape)).reshape(shape)


def _as_matrix(shape: Shape) -> Shape:
    return shape[0] * shape[1], shape[2]


@dataclass(frozen=True)
class _Groups(Matrix):
    """All the rows. The product's parts suit themselves to `groups` of `count`, as if the rows were spread evenly."""

    experts: int

    @property
    def count(self) -> int:
        """Some experts get two rows well before each has one."""
        rows = self.input[0]
        return min(rows, max(ceil_div(rows, self.experts), 1 if rows <= self.experts * _SPARSE else 2))

    @property
    def groups(self) -> int:
        return min(self.input[0], self.experts)


@dataclass(frozen=True)
class GroupedProduct(Product):
    """Its first operand is the groups' ends. Each group is cut into blocks of rows, which are numbered in order.

    There are items for as many blocks as there can be, and those that are left over do nothing. The rows after the
    last end are one more group, whose sums are zeros.
    """

    experts: int

    column_groups = 1
    _has_plain_result = False

    @property
    def row_count(self) -> int:
        return self.outputs[0].shape[0]

    @property
    def weight_groups(self) -> int:
        return self.experts

    @functools.cached_property
    def blocks(self) -> Blocks:
        width = self.weights_per_output * self.weights.width
        mean = choose_blocks(self.cpu, self.rows, self.weights, self.microkernel, self.panels, width)
        if mean.tiles * mean.height < self.rows.count:  # the caches allow no more
            return mean
        # The tiles of a larger group must find the item's panels in L2.
        staying_panels = max(1, self.cpu.l2 // 2 // max(1, mean.depth * width * self.weights.bits // 8))
        tiles = min(_ROOM * mean.tiles, ceil_div(self.row_count, mean.height))
        return replace(mean, tiles=tiles, panels=min(mean.panels, even_part(max(self.panels), staying_panels)))

    @property
    def item_counts(self) -> list[int]:
        most_blocks = self.row_count // (self.blocks.height * self.blocks.tiles) + self.experts + 1
        return [min(most_blocks, self.row_count), sum(self.column_blocks)]

    @property
    def operands(self) -> list[Shape]:
        return [typed((self.experts,), np.int32), *super().operands]

    def emit(self, item: Int, operands: Sequence[Pointer], results: Sequence[Pointer], scratch: Scratch) -> None:
        ends, *others = operands
        row_block, column_block = unravel(item, self.item_counts)
        expert, first_row, stop_row = self._find(ends, Int.of(row_block))
        with when(first_row < stop_row):
            place = Place(row_block, first_row, stop_row, smaller(expert, self.experts - 1), column_block)
            self._run(_GroupItem(self, place, others, results, scratch, is_unclaimed=expert.equals(self.experts)))

    def _find(self, ends: Pointer, row_block: Int) -> tuple[Int, Int, Int]:
        """The block's expert and its range of rows, which is empty if the groups have fewer blocks."""
        size = self.blocks.height * self.blocks.tiles

        def visit(expert: Int, stop: Int, state: Any) -> Any:
            start, skipped, found = state
            here = expert, start + (row_block - skipped) * size, stop
            found = tuple(where(skipped <= row_block, new, old) for new, old in zip(here, found))
            return stop, skipped + (stop - start + (size - 1)) // size, found

        def visit_next(expert: Int, state: Any) -> Any:
            return visit(expert, clamp(ends.load_int(expert), state[0], self.row_count), state)

        state = fold(0, self.experts, visit_next, (0, 0, (0, 0, 0)))
        _, _, (expert, first_row, stop) = visit(Int.of(self.experts), Int.of(self.row_count), state)
        return expert, first_row, smaller(first_row + size, stop)

    def _sum_in_scratch(self, tile: Tile) -> None:
        """There is code for a tile of each height, since a group's last has only the rows that are left."""
        assert isinstance(tile.item, _GroupItem)
        rows = where(tile.item.is_unclaimed, 0, smaller(tile.item.stop_row - tile.top, self.blocks.height))
        with when(rows.equals(0)):
            store_sums(tile.sums, zero_sums(self.blocks.height, self.blocks.width // self.cpu.lanes))
        for height in range(1, self.blocks.height + 1):
            with when(rows.equals(height)):
                super()._sum_in_scratch(tile.lowered(height))

    def _destination(self, item: Item, row: Int) -> tuple[Index, Bool]:
        """A tile may reach into the groups beside its own."""
        return row, (row - item.first_row).within(item.stop_row - item.first_row)


class _GroupItem(Item):
    def __init__(self, *arguments: Any, is_unclaimed: Bool) -> None:
        super().__init__(*arguments)
        self.is_unclaimed = is_unclaimed
