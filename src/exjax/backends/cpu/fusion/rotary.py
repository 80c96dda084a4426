"""Finding a half model's rotary embeddings: `x * cos + cat([-second, first]) * sin`, with a rounding at each step.

XLA makes a light loop of that in float32. With the roundings it makes a heavy one, which it hands to other threads even
for one token.
"""

from collections.abc import Iterator

import numpy as np

from exjax.backends.cpu.fusion.groups import ROTATION, Match
from exjax.backends.cpu.fusion.search import MOST_STEPS, Search
from exjax.passes.patterns import Var, op
from exjax_ir.graph import Graph, Node, Value
from exjax_kernels.native.gemm.epilogue import HALVES

_SLICE = op("aten.slice.Tensor", step=1).used_once()
_NEGATED = op("aten.neg.default", self=Var("part")).used_once()


def rotations(graph: Graph, search: Search) -> Iterator[Match]:
    for rotation in filter(ROTATION.matches, graph.nodes):
        if not (parts := _parts(rotation, search)):
            continue
        steps = set(search.with_epilogue(rotation)[1:])
        steps.update(*(_branch(value, rotation, search) for step in steps for value in step.inputs))
        nodes = *parts, rotation, *sorted(steps, key=search.position.__getitem__)
        match = Match((rotation,), nodes, negation=parts[-1])
        if any(step.output.tensor.dtype in HALVES for step in steps) and not _reads_halves(match):
            search.taken.update(nodes)
            yield match


def _parts(cat: Node, search: Search) -> list[Node]:
    """The two slices and the negation, if the node is a rotation."""
    type, tensors = cat.output.tensor, cat.args["tensors"]
    if len(tensors) != 2 or type.dtype != np.float32 or 0 in type.shape or cat.output in search.constants:
        return []
    found, width = _NEGATED.match(tensors[0], search), type.shape[-1]
    if not found or not isinstance(width, int) or not search.may_look_through(cat) or tensors[0].node in search.taken:
        return []
    halves = tensors[1], found["part"]
    if not all(_SLICE.matches(half, search) and len(half.node.inputs) == 1 for half in halves):
        return []
    first, second = (half.node for half in halves)
    is_of_one = first.inputs == second.inputs and first.args["self"].type == type
    is_along_rows = all(node.args["dim"] in (-1, type.rank - 1) for node in (first, second, cat))
    spans = [range(width)[node.args["start"] : node.args["end"]] for node in (first, second)]
    are_halves = width % 2 == 0 and spans == [range(width // 2), range(width // 2, width)]
    return [first, second, tensors[0].node] if is_of_one and is_along_rows and are_halves else []


def _branch(value: Value, rotation: Node, search: Search, most: int = MOST_STEPS // 4) -> tuple[Node, ...]:
    """The steps that make a value for its one user, as `x * cos` and its rounding do."""
    step = value.node
    if not most or not step or search.uses(value) > 1 or value in search.constants:
        return ()
    if not search.is_step(step, rotation):
        return ()
    nodes = *(node for input in step.inputs for node in _branch(input, rotation, search, most - 1)), step
    return () if _reads_halves(Match((), nodes)) else nodes


def _reads_halves(match: Match) -> bool:
    return any(value.tensor.dtype in HALVES for value in match.extras)
