"""From this pass until `close_scans`, a scan's body lies in the outer graph, with marker nodes at its edges.

So every other pass treats it as it would one block of the unrolled model: it sees how a mask was made, and types and
layouts flow in and out. The markers take those of their operands.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from exjax.lowering.target import Target
from exjax.passes.mixed_precision import mix_precision
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax.passes.scan.stacks import stacked_type
from exjax_ir.graph import SCAN, Argument, Graph, Node, Value
from exjax_ir.program import Program

# A turn's inputs, the scan's results, and the node that keeps the carried values from being dead code.
CARRY, SLICE, FINAL, STACK, END = (f"exjax.scan_{name}" for name in ("carry", "slice", "final", "stack", "end"))


def open_scans(program: Program, target: Target) -> Program:
    """With `dtype=`, a block may give another type than it takes. Then a scan's first turns run before it."""
    scans = [node for node in program.graph.nodes if node.op == SCAN]
    if not scans:
        return program
    peeled: Counter[str] = Counter()
    rules = Rules()
    rules.on(op(SCAN))(lambda b, node: _open(b, node, peeled[node.name]))
    while True:
        opened = rewrite(program, target, rules)
        names = [node.name for node in scans if peeled[node.name] < node.args["length"]]
        runs = scan_runs(mix_precision(opened, target).graph)
        unsettled = [name for name, run in zip(names, runs) if _dtypes(run, CARRY) != _dtypes(run, FINAL)]
        if not unsettled:
            return opened
        peeled.update(unsettled[:1])  # what the later ones take may change with it


def _open(b: Rewriter, scan: Node, peeled: int) -> Sequence[Argument]:
    graph, operands, numbers, carried, stacked, length = scan.args.values()
    carry, stacks, shared = operands[:carried], operands[carried : carried + stacked], operands[carried + stacked :]
    types = [value.type for value in (*graph.inputs[carried : carried + stacked], *graph.inputs[len(operands) :])]
    pieces: list[list[Value]] = []  # the stacked results of each turn that is peeled, and then those of the others

    def run(carry: Sequence[Argument], own: Sequence[Argument]) -> Sequence[Value]:
        results = b.inline(graph, [*carry, *own[:stacked], *shared, *own[stacked:]])
        b.source = scan.source
        return results  # type: ignore[return-value]

    for turn in range(peeled):
        slices = [b.add("aten.select.int", type, self=stack, dim=0, index=turn) for stack, type in zip(stacks, types)]
        results = run(carry, [*slices, *(column[turn] for column in numbers)])
        carry = results[:carried]
        pieces.append(
            [b.add("aten.unsqueeze.default", stacked_type(v.tensor, 1), self=v, dim=0) for v in results[carried:]]
        )
    if turns := length - peeled:
        if peeled:
            rest = [stacked_type(type, turns) for type in types[:stacked]]
            stacks = [b.add("aten.slice.Tensor", type, self=stack, start=peeled) for stack, type in zip(stacks, rest)]
        entering = tuple(b.add(CARRY, value.type, self=value, index=index) for index, value in enumerate(carry))
        sources = *stacks, *(column[peeled:] for column in numbers)
        results = run(entering, [b.add(SLICE, type, self=source) for source, type in zip(sources, types)])
        carry = tuple(b.add(FINAL, value.type, self=value, index=i) for i, value in enumerate(results[:carried]))
        pieces.append([b.add(STACK, stacked_type(value.tensor, turns), self=value) for value in results[carried:]])
        b.add_node(END, {"carries": entering, "finals": carry, "length": turns}, [])
    joined = zip(zip(*pieces), scan.types[carried:])
    return [*carry, *(b.add("aten.cat.default", type, tensors=parts) if peeled else parts[0] for parts, type in joined)]


def scan_runs(graph: Graph) -> Iterator[Sequence[Node]]:
    """The nodes up to the end of each scan, and then the rest."""
    ends = [index + 1 for index, node in enumerate(graph.nodes) if node.op == END]
    return (graph.nodes[start:stop] for start, stop in itertools.pairwise([0, *ends, len(graph.nodes)]))


def markers(run: Sequence[Node], *ops: str) -> list[Node]:
    return [node for node in run if node.op in ops]


def _dtypes(run: Sequence[Node], marker: str) -> list[object]:
    return [node.output.tensor.dtype for node in markers(run, marker)]
