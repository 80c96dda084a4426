"""Finding the runs of nodes that repeat, such as a transformer's layers."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from exjax_ir.graph import Graph, Node, Value, values_in

_SHORTEST, _LONGEST = 3, 512
# How many later nodes of a node's kind are tried as the start of the next repetition.
_TRIES = 48


def find_blocks(kinds: Sequence[Hashable]) -> list[range]:
    """Each repetition of a run that is followed at once by its like."""
    places: dict[Hashable, list[int]] = defaultdict(list)
    ranks = []
    for index, kind in enumerate(kinds):
        ranks.append(len(places[kind]))
        places[kind].append(index)

    def reach(start: int, period: int) -> int:
        """How many nodes the whole repetitions cover."""
        end = start + period
        while end < len(kinds) and kinds[end] == kinds[end - period]:
            end += 1
        return (end - start) // period * period if end - start >= 2 * period else 0

    blocks: list[range] = []
    start = 0
    while start < len(kinds):
        later = places[kinds[start]][ranks[start] + 1 : ranks[start] + 1 + _TRIES]
        periods = [index - start for index in later if _SHORTEST <= index - start <= _LONGEST]
        period = max(periods, key=lambda period: reach(start, period), default=0)
        covered = period and reach(start, period)
        blocks += [range(at, at + period) for at in range(start, start + covered, period or 1)]
        start += covered or 1
    return blocks


def kind_of(node: Node, ignored: str | None = None) -> Hashable:
    """Equal for nodes that do the same to operands of the same types, but for the argument that is `ignored`."""
    args = tuple([(name, _described(argument)) for name, argument in node.args.items() if name != ignored])
    return node.op, node.types, node.plan, args


def wiring(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Hashable:
    """Which of the values each node reads, and which leave."""
    values = (*inputs, *(value for node in nodes for value in node.outputs))
    numbers = {value: number for number, value in enumerate(values)}
    return tuple(numbers[value] for values in (*(node.inputs for node in nodes), outputs) for value in values)


def _described(argument: Any) -> Hashable:
    match argument:
        case Value():
            return argument.type
        case tuple():
            return tuple(map(_described, argument))
        case Graph(inputs, nodes, outputs):
            leaving = values_in(outputs)
            return _described((inputs, outputs)), tuple(map(kind_of, nodes)), wiring(nodes, inputs, leaving)
    return repr(argument)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
