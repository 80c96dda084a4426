"""What the regions without gradients mean, in an export that `from_torch` did not make.

An export starts a region wherever Python switches gradients off, and does not see autograd switch them on again after a
custom function. So a `no_grad` in a function's forward, which a reentrant checkpoint has, gives two regions: its own,
and a false one that holds the code after it.
"""

import enum
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from exjax.frontends.pt2.lost import Loss
from exjax.frontends.pt2.serde import Json
from exjax.frontends.pt2.traces import Traces, is_in_checkpoint, is_in_dynamo_function, nested_graphs, source_of, walk

SET_GRAD_ENABLED = "higher_order.wrap_with_set_grad_enabled"

UNCLEAR_REGION = Loss(
    "the export does not tell which code around a custom autograd.Function or a reentrant checkpoint ran under "
    "no_grad; exjax.from_torch on the module keeps that"
)
_DECOMPOSED = (
    "run_decompositions() has dropped a no_grad region, a reentrant checkpoint or a custom backward{}; "
    "leave the export undecomposed, or use exjax.from_torch on the module"
)


class Meaning(enum.Enum):
    NO_GRAD = "the model's own region"
    DIFFERENTIABLE = "gradients pass as in the code around it"
    UNCLEAR = "either of them"


class Losses:
    """What an export shows that it has lost of its gradients. With `has_backwards`, only decomposing it lost any."""

    def __init__(self, graph: Json, has_backwards: bool, hooked: Collection[str]) -> None:
        self._hooked = hooked
        nodes = list(walk(graph))
        self._is_strict = any("source_fn_stack" in node["metadata"] for node in nodes)
        self._traces = None if has_backwards else Traces(graph)
        self._meanings: dict[int, Meaning] = {}
        if self._traces:
            for each in (graph, *(nested["graph"] for node in nodes for nested in nested_graphs(node))):
                self._meanings |= _region_meanings(each, self._traces)

    def at(self, node: Json) -> Loss | None:
        return _dropped_region(node, self._is_strict) or (self._traces.function_around(node) if self._traces else None)

    def of_weight(self, name: str) -> Loss | None:
        cause = f"the export has lost the hook on `{name}`; exjax.from_torch on the module keeps it"
        return Loss(cause) if name in self._hooked else None

    def meaning(self, region: Json) -> Meaning:
        return self._meanings.get(id(region), Meaning.NO_GRAD if _is_region(region) else Meaning.DIFFERENTIABLE)


def _region_meanings(graph: Json, traces: Traces) -> dict[int, Meaning]:
    """For each region among the graph's own nodes, by the `id` of its node."""
    meanings: dict[int, Meaning] = {}
    # Nodes on sizes are put in later, and may stand between two regions.
    nodes = [node for node in graph["nodes"] if _is_region(node) or _gives_a_tensor(node)]
    for is_region, neighbours in itertools.groupby(nodes, _is_region):
        if is_region:
            regions = list(neighbours)
            meanings.update(zip(map(id, regions), _meanings(regions, traces)))
    return meanings


def _dropped_region(node: Json, is_strict: bool) -> Loss | None:
    """A decomposed node still says that it came from a region, but not from which kind.

    A strict export puts the forward of each custom function into one.
    """
    if not node["metadata"].get("torch_fn", "").startswith("wrap_with_set_grad_enabled") or nested_graphs(node):
        return None
    module = source_of(node).module
    return Loss(_DECOMPOSED.format(f" in `{module}`" if module else ""), is_custom=is_strict)


def _meanings(regions: Sequence[Json], traces: Traces) -> Iterator[Meaning]:
    contents, start = list(map(_traced_nodes, regions)), 0
    while start < len(regions):
        first, second = contents[start], contents[start + 1] if start + 1 < len(regions) else []
        if first and all(map(is_in_checkpoint, first)) and not any(map(is_in_checkpoint, second)):
            end, meaning = start + 2, Meaning.DIFFERENTIABLE
        else:
            end = start + 1
            while end < len(regions) and _number(regions[end]) == _number(regions[end - 1]) + 1:
                end += 1
            meaning = _meaning(contents[start:end], traces)
        yield from [meaning] * (end - start)
        start = end


def _meaning(contents: Sequence[Sequence[Json]], traces: Traces) -> Meaning:
    """Of regions with no switch to gradients between them.

    Entering and leaving a `no_grad` each start a region, except that leaving the model's outermost one starts none.
    So that one makes their number odd.
    """
    nodes = [node for content in contents for node in content]

    def is_in_function(node: Json) -> bool:
        return is_in_checkpoint(node) or traces.function_around(node) is not None

    if nodes and all(map(is_in_dynamo_function, nodes)):
        return Meaning.DIFFERENTIABLE
    if len(contents) == 1 or not any(map(is_in_function, nodes)) or not all(map(is_in_function, contents[0])):
        return Meaning.NO_GRAD
    entered = [node for content in contents[::2] for node in content]
    if len(contents) % 2 == 0 and all(map(is_in_function, entered)) and not any(map(is_in_checkpoint, nodes)):
        return Meaning.DIFFERENTIABLE
    return Meaning.UNCLEAR


def _is_region(node: Json) -> bool:
    return node["target"].endswith(SET_GRAD_ENABLED) and node["inputs"][0]["arg"] == {"as_bool": False}


def _gives_a_tensor(node: Json) -> bool:
    return any(not output.keys().isdisjoint(["as_tensor", "as_tensors"]) for output in node["outputs"])


def _traced_nodes(region: Json) -> list[Json]:
    nodes = walk(nested_graphs(region)[0]["graph"])
    return [node for node in nodes if node["metadata"].get("stack_trace") and _gives_a_tensor(node)]


def _number(region: Json) -> int:
    """torch numbers the parts between all switches, those to gradients too."""
    found = re.search(r"\d{1,9}$", nested_graphs(region)[0]["name"])
    return int(found[0]) if found else 0
