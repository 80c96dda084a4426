"""Finding the loops in a flat graph: runs of nodes that repeat, each around some weights."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from exjax.lowering.blocks import kind_of
from exjax.lowering.target import Target
from exjax.passes.blocks import paths_to
from exjax.passes.scan.numbers import free_number
from exjax.passes.scan.proof import Loop, Prover
from exjax.passes.scan.stacks import Stacks
from exjax_ir.graph import Node, Value, values_in
from exjax_ir.program import SHARED_KINDS, InputKind, OutputKind, Program
from exjax_ir.stacks import NUMBER

# How many later readers of a like weight are tried as the next block's, and how many places as a block's start.
_PERIODS, _STARTS = 16, 4


def find_loops(program: Program, target: Target, stacks: Stacks) -> Iterator[Loop]:
    """In their order. Each adds its weights to `stacks`."""
    search, position = _Search(program, target), 0
    for anchor in search.anchors:
        if anchor < position:
            continue
        loop = search.best_loop(anchor, position, stacks)
        position = loop.stop if loop else anchor + 1
        if loop:
            stacks.places.update(loop.stacks.places)
            yield loop


class _Search:
    """Nodes of one kind do the same to like operands. `anchors` are the indices of those that read a weight."""

    def __init__(self, program: Program, target: Target) -> None:
        graph, weights = program.graph, _weight_kinds(program, target)
        operands = [node.inputs for node in graph.nodes]
        self.anchors = [index for index, values in enumerate(operands) if any(value in weights for value in values)]
        self._kinds = _node_kinds(graph.nodes, target, [tuple(map(weights.get, values)) for values in operands])
        self._alike: dict[int, list[int]] = defaultdict(list)
        for anchor in self.anchors:
            self._alike[self._kinds[anchor]].append(anchor)
        modules = (set(paths_to(node)) for node in graph.nodes)
        # How many modules hold both a node and the one before it. There are fewest between two blocks.
        self._depths = [0, *(len(one & other) for one, other in itertools.pairwise(modules)), 0]
        last_use = {
            value: index for index, values in enumerate([*operands, values_in(graph.outputs)]) for value in values
        }
        self._prover = Prover(graph.nodes, dict(zip(graph.inputs, program.graph_signature.input_specs)), last_use)
        self._ends: dict[int, int] = {}
        self._failed: set[tuple[int, int]] = set()

    def best_loop(self, anchor: int, earliest: int, stacks: Stacks) -> Loop | None:
        """The one that leaves the fewest nodes, and then carries the least."""
        alike = self._alike[self._kinds[anchor]]
        after = bisect.bisect(alike, anchor)
        best, best_score = None, (0, 0)
        for period in (index - anchor for index in alike[after : after + _PERIODS]):
            count, starts = self._repetitions(anchor, earliest, period)
            for start in starts if (count - 1) * period > best_score[0] else ():
                if (start, period) in self._failed or not (loop := self._longest(start, period, count, stacks)):
                    self._failed.add((start, period))
                elif (score := ((len(loop.blocks) - 1) * period, -len(loop.carried))) > best_score:
                    best, best_score = loop, score
        return best

    def _repetitions(self, anchor: int, earliest: int, period: int) -> tuple[int, list[int]]:
        """How often the kinds around the anchor repeat, and the likeliest places for the first block to begin."""
        kinds, first, end = self._kinds, anchor, max(anchor, self._ends.get(period, 0))
        while first > earliest and kinds[first - 1] == kinds[first - 1 + period]:
            first -= 1
        while end + period < len(kinds) and kinds[end] == kinds[end + period]:
            end += 1
        self._ends[period] = end
        count, slack = divmod(end + period - first, period)
        depths = self._depths[first + period : first + period + slack + 1]
        least = min(depths)
        return count, [first + offset for offset, depth in enumerate(depths) if depth == least][:_STARTS]

    def _longest(self, start: int, period: int, count: int, stacks: Stacks) -> Loop | None:
        """Two blocks are quick to refute, and most often all of them are alike. Otherwise this bisects."""
        loop, low, high = self._prover.prove(start, period, 2, stacks), 2, count
        while loop and low < high:
            if longer := self._prover.prove(start, period, count, stacks):
                loop, low = longer, count
            else:
                high = count - 1
            count = (low + high + 1) // 2
        # Any two values can be stacked, even two masks. That would cost more than it saves.
        return None if not loop or (low == 2 and any(map(self._prover.is_copied, loop.stacked))) else loop


def _weight_kinds(program: Program, target: Target) -> dict[Value, Hashable]:
    """Equal for the weights that could lie in one stack."""
    written = set(program.mutated(OutputKind.BUFFER_MUTATION))
    splits = target.shardings.specs if target.shardings else {}
    return {
        value: (replace(spec, name=NUMBER.sub("0", spec.name), aliases=()), spec.name in written, splits.get(spec.name))
        if spec.kind in SHARED_KINDS
        else spec.kind
        for spec, value in zip(program.graph_signature.input_specs, program.graph.inputs)
        if spec.kind is not InputKind.USER_INPUT
    }


def _node_kinds(nodes: Sequence[Node], target: Target, weights: Sequence[Hashable]) -> list[int]:
    """A node that needs its operands' values on the host cannot run in a loop, and so is like no other."""
    firsts: dict[Hashable, int] = {}
    on_host: dict[int, bool] = {}
    kinds = []
    for index, node in enumerate(nodes):
        users_kernel = id(target.select(node)) if target.is_overridden(node) else None
        free = None if users_kernel else free_number(node)
        is_checkpointed = bool(target.checkpointed) and not target.checkpointed.isdisjoint(paths_to(node))
        first = firsts.setdefault((kind_of(node, free), weights[index], users_kernel, is_checkpointed), index)
        if first == index:
            on_host[first] = target.needs_host(node)
        kinds.append(index if on_host[first] else first)
    return kinds
