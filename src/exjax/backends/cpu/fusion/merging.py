"""Putting several layers in one group, so that they share a product, or keep what is between them in the caches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from exjax.backends.cpu.fusion.groups import CONVOLUTION, LINEAR, NARROW_LINEAR, Group, Match, channels
from exjax.backends.cpu.fusion.search import Search
from exjax.backends.cpu.layouts import IMAGE_CHANNELS
from exjax.passes.patterns import op
from exjax_ir.graph import Node, Value, values_in
from exjax_ir.traits import Trait

_MOST_JOINED = 8


def _window(layer: Node) -> tuple[object, ...]:
    return layer.args["weight"].tensor.shape[2:]


def _expands(layer: Node) -> bool:
    return _window(layer) == (1, 1) or layer.args["weight"].tensor.shape[1] <= IMAGE_CHANNELS


def _is_depthwise(layer: Node) -> bool:
    return layer.args["groups"] == channels(layer) == layer.args["input"].tensor.shape[1] != 1


def _is_planar(weight: Value) -> bool:
    return weight.tensor.rank == 4


_EXPANSION = op(*CONVOLUTION.kinds, weight=_is_planar, transposed=False, groups=1).where(_expands)
_DEPTHWISE = op(*CONVOLUTION.kinds, weight=_is_planar, transposed=False).where(_is_depthwise)
_PROJECTION = op(*CONVOLUTION.kinds, transposed=False, groups=1).where(lambda layer: _window(layer) == (1, 1))


def merge(matches: Sequence[Match], search: Search) -> list[Group]:
    groups = [Group((match,), (match.output,)) for match in _gate(matches, search)]
    # Expansions go first, so that a 1×1 convolution between two depthwise ones starts a chain, and ends none.
    groups = _chain(groups, search, _DEPTHWISE.matches, lambda before: _EXPANSION.matches(before[-1].layer))
    groups = _chain(groups, search, _PROJECTION.matches, lambda before: len(before) == 2)
    return _join(groups, search)


def _gate(matches: Sequence[Match], search: Search) -> list[Match]:
    """A linear layer whose result only multiplies or adds to that of its twin shares the twin's epilogue."""
    by_output = {match.output: match for match in matches}
    for match in matches:
        if match.output not in by_output:  # it is the twin of an earlier one
            continue
        twins = (by_output[value] for value in match.extras if value in by_output)
        if twin := next((twin for twin in twins if _are_twins(match, twin, search)), None):
            nodes = sorted([*match.nodes, *twin.nodes], key=search.position.__getitem__)
            by_output[match.output] = Match((match.layer, twin.layer), tuple(nodes))
            del by_output[twin.output]
    return list(by_output.values())


def _are_twins(match: Match, twin: Match, search: Search) -> bool:
    shared = _shared_input(match)
    is_alike = shared is not None and shared == _shared_input(twin)
    has_same_result = match.layer.output.type == twin.layer.output.type
    return is_alike and has_same_result and all(user in match.nodes for user in search.users[twin.output])


def _chain(
    groups: Sequence[Group], search: Search, is_next: Callable[[Node], bool], is_start: Callable[..., bool]
) -> list[Group]:
    """A convolution that `is_next` takes in a group that only it reads, if that group's matches are a start for it."""
    by_output = {group.outputs[0]: group for group in groups}
    for group in groups:
        match, *others = group.matches
        input = match.reader.tensors[0]
        before = by_output.get(input)
        if others or not before or search.uses(input) > 1 or not is_next(match.layer) or not is_start(before.matches):
            continue
        # A weight that they share would need two layouts.
        weights = set(match.filter.inputs if match.filter else [match.layer.args["weight"]])
        if all(weights.isdisjoint(node.inputs) for node in before.nodes):
            by_output[match.output] = Group((*before.matches, match), group.outputs)
            del by_output[input]
    return list(by_output.values())


def _join(groups: Sequence[Group], search: Search) -> list[Group]:
    """Linear layers that read one input, and otherwise only constants, become one product."""
    joined, by_input = [], defaultdict(list)
    for group in sorted(groups, key=lambda group: search.position[group.nodes[-1]]):
        match = group.matches[0]
        shared = _shared_input(match)
        others = *match.extras, *values_in(match.layer.args.get("bias"))
        if shared is not None and all(value in search.constants for value in others):
            by_input[shared].append(match)
        else:
            joined.append(group)
    for alike in by_input.values():
        for start in range(0, len(alike), _MOST_JOINED):
            matches = tuple(alike[start : start + _MOST_JOINED])
            joined.append(Group(matches, tuple(match.output for match in matches)))
    return joined


def _shared_input(match: Match) -> Hashable:
    """Linear layers can be one product if this is equal, and not None. A gated pair takes no third."""
    layer, *twin = match.layers
    if twin or not (LINEAR.matches(layer) or NARROW_LINEAR.matches(layer) or layer.has(Trait.GROUPED)):
        return None
    names = "input", "ends", "input_bits", "input_group", "steps", "quantization", "table_quantization"
    return tuple(map(layer.args.get, names))
