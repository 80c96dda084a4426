"""Making a scan again of each body that `open_scans` laid into the outer graph."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.rewrite import extract, relink, with_graph
from exjax.passes.scan.hoisting import counts_each_time
from exjax.passes.scan.opening import CARRY, END, FINAL, SLICE, STACK, markers, scan_runs
from exjax_ir.graph import CHECKPOINT, SCAN, Graph, Node, Value, is_tensor, map_args, map_values, values_in
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.program import Program
from exjax_ir.traits import Trait


def close_scans(program: Program, target: Target) -> Program:
    graph = program.graph
    if not any(node.op == END for node in graph.nodes):
        return program
    *runs, rest = scan_runs(graph)
    stand_ins: dict[Value, Value] = {}
    nodes = [node for run in runs for node in _close(run, target, stand_ins)]
    closed = relink(graph.inputs, [*nodes, *rest], graph.outputs, stand_ins)
    return remove_dead_code(with_graph(program, closed), target)


def _close(run: Sequence[Node], target: Target, stand_ins: dict[Value, Value]) -> list[Node]:
    """The run's nodes with a scan among them. What is the same in every turn goes before it."""
    *nodes, end = run
    before, body, after = list[Node](), list[Node](), list[Node]()
    inner, later = set[Value](), set[Value]()
    for node in nodes:
        if node.op in (CARRY, SLICE):
            inner.update(node.outputs)
        elif node.op in (FINAL, STACK):
            later.update(node.outputs)
        elif not later.isdisjoint(node.inputs):
            after.append(node)
            later.update(node.outputs)
        elif inner and (not inner.isdisjoint(node.inputs) or counts_each_time(node, target)):
            body.append(node)
            inner.update(node.outputs)
        else:
            before.append(node)
    carries, slices, results = markers(run, CARRY), markers(run, SLICE), markers(run, FINAL, STACK)
    stacks = [marker for marker in slices if is_tensor(marker.output)]
    numbers = [marker for marker in slices if not is_tensor(marker.output)]
    first = [marker.output for marker in (*numbers, *carries, *stacks)]
    graph, shared = extract(body, [marker.args["self"] for marker in results], first)
    graph = Graph((*graph.inputs[len(numbers) :], *graph.inputs[: len(numbers)]), graph.nodes, graph.outputs)
    if target.dtype is not None:
        graph = _casting(graph, {v for v in graph.inputs[len(carries) :][: len(stacks)] if v.tensor.is_floating})
    if target.policy and not any(node.op == CHECKPOINT for node in body):
        graph = _checkpointed(graph)
    args = {
        "graph": graph,
        "operands": (*(marker.args["self"] for marker in (*carries, *stacks)), *shared),
        "numbers": tuple(marker.args["self"] for marker in numbers),
        "carried": len(carries),
        "stacked": len(stacks),
        "length": end.args["length"],
    }
    scan = Node(end.name.replace("_end", ""), SCAN, args, [marker.output.type for marker in results], end.source)
    stand_ins.update(zip((marker.output for marker in results), scan.outputs))
    return [*before, scan, *after]


def _checkpointed(graph: Graph) -> Graph:
    """A scan's body is a repeated block, even if it is no module."""
    inputs = tuple(Value(value.name, value.type) for value in graph.inputs)
    types = [value.type for value in values_in(graph.outputs)]
    node = Node("checkpoint", CHECKPOINT, {"graph": graph, "operands": inputs}, types)
    return Graph(inputs, (node,), node.outputs)


def _casting(graph: Graph, weights: Collection[Value]) -> Graph:
    """The graph with these inputs read by casts alone, so that they may come in any floating type, as `dtype=` allows.

    A cast before the loop would copy a whole stack, and so would one before a checkpoint, as what a gradient keeps.
    """
    b, new = GraphBuilder(), {value: value for value in graph.inputs}
    b.adopt(graph.inputs, reserved=(node.name for node in graph.nodes))

    def typed(value: Value) -> Value:
        if value not in weights:
            return new[value]
        return b.add("aten._to_copy.default", value.type, self=value, dtype=value.tensor.dtype)

    for node in graph.nodes:
        b.source = node.source
        args = map_args(new.__getitem__ if node.op == CHECKPOINT or node.has(Trait.CAST) else typed, node.args)
        if node.op == CHECKPOINT:
            pairs = zip(args["graph"].inputs, node.args["operands"])
            args["graph"] = _casting(args["graph"], {inner for inner, outer in pairs if outer in weights})
        new.update(zip(node.outputs, b.append(replace(node, args=args)).outputs))
    return b.get_graph(map_values(typed, graph.outputs))
