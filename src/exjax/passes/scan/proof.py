"""Proving that runs of like nodes are wired alike, so that one of them can stand for all in a loop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from exjax.passes.scan.stacks import Stacks
from exjax_ir.graph import Node, Value, is_tensor, stated
from exjax_ir.program import SHARED_KINDS, InputKind, InputSpec

# What each block has in one place: an operand, or a result.
Column = tuple[Value, ...]


@dataclass
class Loop:
    """Blocks of nodes, which begin at `start`, and what their operands are. Any other operand is a block's own result.

    `carried` gives for each of its columns the one that the block before hands on. `stacks` includes this loop's.
    """

    start: int
    blocks: list[Sequence[Node]]
    stacks: Stacks
    carried: dict[Column, Column] = field(default_factory=dict)
    stacked: list[Column] = field(default_factory=list)
    shared: list[Column] = field(default_factory=list)

    @property
    def stop(self) -> int:
        return self.start + len(self.blocks) * len(self.blocks[0])

    @property
    def places(self) -> Iterator[tuple[Node, ...]]:
        """Each node of the first block, with its like in all the others."""
        return zip(*self.blocks)


def operand_columns(nodes: Sequence[Node]) -> Iterator[Column]:
    return zip(*(node.inputs for node in nodes))


def result_columns(nodes: Sequence[Node]) -> Iterator[Column]:
    return zip(*(node.outputs for node in nodes))


class Prover:
    """`specs` has those of the graph's inputs, and `last_use` the index of the last node that reads each value."""

    def __init__(self, nodes: Sequence[Node], specs: Mapping[Value, InputSpec], last_use: Mapping[Value, int]) -> None:
        self._nodes, self._specs, self._last_use = nodes, specs, last_use
        self._index: dict[Node | None, int] = {None: -1} | {node: index for index, node in enumerate(nodes)}

    def prove(self, start: int, period: int, count: int, stacks: Stacks) -> Loop | None:
        """The caller has checked that the nodes in each place do the same, to operands of the same types."""
        starts = range(start, start + count * period, period)
        loop = Loop(start, [self._nodes[at : at + period] for at in starts], stacks.copy())
        known: dict[Column, None] = {}
        handed_on = []
        for nodes in loop.places:
            for column in operand_columns(nodes):
                if column in known:
                    continue
                known[column] = None
                if self._is_shared(column, start):
                    loop.shared.append(column)
                elif not is_tensor(column[0]) or column[0].tensor.packing or not self._precedes(column[0], start):
                    return None
                elif not self._precedes(column[-1], start):
                    handed_on.append(column)
                elif self._can_stack(column, loop):
                    loop.stacked.append(column)
                else:
                    return None
            for column in result_columns(nodes):
                known[column] = None
                if not is_tensor(column[0]) and any(self._last_use.get(value, 0) >= loop.stop for value in column):
                    return None
        sources = {column[:-1]: column for column in known}
        if not handed_on or any(column[1:] not in sources for column in handed_on):
            return None
        loop.carried = {column: sources[column[1:]] for column in handed_on}
        return loop

    def _precedes(self, value: Value, start: int) -> bool:
        return self._index[value.node] < start

    def _is_shared(self, column: Column, start: int) -> bool:
        """Sizes of one type are equal if that states them."""
        is_one = len(set(column)) == 1 or stated(column[0]) is not None
        return is_one and self._precedes(column[0], start)

    def _can_stack(self, column: Column, loop: Loop) -> bool:
        """Values that take turns, as a sliding and a full mask do, call for a longer period and not for a stack."""
        if len(set(column)) < len(column) or not all(self._precedes(value, loop.start) for value in column):
            return False
        if any(value in self._specs and self._specs[value].kind in SHARED_KINDS for value in column):
            return loop.stacks.claim([self._specs[value].name for value in column])
        return True

    def is_copied(self, column: Column) -> bool:
        """Whether each call has to make the stack of these values, since they are no weights."""
        return column[0] not in self._specs or self._specs[column[0]].kind is InputKind.USER_INPUT
