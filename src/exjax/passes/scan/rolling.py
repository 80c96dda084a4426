"""Rewriting a program with a scan for each of its loops, and with stacks in the place of their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from exjax.lowering.target import Target
from exjax.passes.pipeline import CANONICAL, after_each_pass, run_passes
from exjax.passes.scan.hoisting import hoist_invariants
from exjax.passes.scan.numbers import free_number, with_traced_number
from exjax.passes.scan.proof import Column, Loop, operand_columns, result_columns
from exjax.passes.scan.search import find_loops
from exjax.passes.scan.stacks import Stacks, row_type, stacked_type, stacked_weight
from exjax_ir.graph import SCAN, Graph, Node, Source, Value, map_args, map_values, values_in
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.program import (
    SHARED_KINDS,
    GraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    Program,
    with_methods,
)
from exjax_ir.stacks import as_range, members, stack_name
from exjax_ir.types import ScalarType, TensorType


def scan_blocks(program: Program, target: Target, methods: Sequence[str]) -> Program | None:
    """A program of just these methods, or None if they have no loop.

    The longest method chooses the stacks, which is the one that trains. A block that another method leaves unrolled
    reads its slices of them.
    """
    flat = [run_passes(program.method(name), target, (*CANONICAL, hoist_invariants)) for name in methods]
    stacks, loops = Stacks(), {}
    for method in sorted(flat, key=lambda method: (-len(method.graph.nodes), method.name)):
        loops[method.name] = list(find_loops(method, target, stacks))
    if not any(loops.values()):
        return None
    weights = {name: weight for method in flat for name, weight in method.weights.items()}
    first, *others = (_Roller(program.method(m.name), m, stacks, weights).roll(loops[m.name]) for m in flat)
    after_each_pass(rolled := with_methods(first, others))
    return rolled


class _Roller(GraphBuilder):
    """Copies the `flat` form of a method. `weights` has those of all methods."""

    def __init__(self, original: Program, flat: Program, stacks: Stacks, weights: Mapping[str, Any]) -> None:
        super().__init__()
        self._flat, self._stacks, self._flat_weights = flat, stacks, flat.weights
        self._specs: list[InputSpec] = []
        self._weights: dict[str, Any] = {}
        self._new: dict[Value, Value] = {}
        self._rows: dict[Value, tuple[Value, int]] = {}  # the old values that lie in a stack, and where
        self._stack_inputs: dict[str, Value] = {}
        self._unbound: dict[Value, tuple[Value, ...]] = {}
        self._constants = {value: name for name, value in flat.inputs(InputKind.CONSTANT_TENSOR).items()}
        self.adopt((), reserved=(node.name for node in flat.graph.nodes))

        # The passes have dropped the weights that nothing reads, but the caller still gets those.
        inputs = list(zip(flat.graph_signature.input_specs, flat.graph.inputs))
        pairs = zip(original.graph_signature.input_specs, original.graph.inputs)
        inputs += [pair for pair in pairs if pair[0].kind in SHARED_KINDS and pair[0].name not in self._flat_weights]
        held = {**weights, **original.weights, **self._flat_weights}
        for spec, value in inputs:
            if spec.kind not in SHARED_KINDS or spec.name not in stacks.places:
                self._new[value] = self._input(spec, value.name, value.type, held.get(spec.name))
                continue
            name, index = stacks.places[spec.name]
            if name not in self._stack_inputs:
                rows = [held[member] for member in members(name)]
                self._stack_inputs[name] = self._stack_input(replace(spec, name=name, aliases=()), value.tensor, rows)
            self._rows[value] = self._stack_inputs[name], index

    def roll(self, loops: Sequence[Loop]) -> Program:
        graph, position = self._flat.graph, 0
        for loop in loops:
            self._copy(graph.nodes[position : loop.start])
            self._add_scan(loop)
            position = loop.stop
        self._copy(graph.nodes[position:])
        outputs = self._outputs()
        signature = GraphSignature(tuple(self._specs), tuple(spec for spec, _ in outputs))
        return replace(
            self._flat,
            graph=self.get_graph([value for _, value in outputs]),
            graph_signature=signature,
            weights=self._weights,
        )

    def _input(self, spec: InputSpec, name: str, type: Any, weight: Any) -> Value:
        self._specs.append(spec)
        if spec.kind is not InputKind.USER_INPUT:
            self._weights[spec.name] = weight
        return self.add_input(name, type)

    def _stack_input(self, spec: InputSpec, row: TensorType, weights: Sequence[Any]) -> Value:
        return self._input(spec, spec.name, stacked_type(row, len(weights)), stacked_weight(weights, row.dtype))

    def _copy(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.source = node.source
            copy = self.append(replace(node, args=map_args(self._value, node.args)))
            self._new.update(zip(node.outputs, copy.outputs))

    def _value(self, old: Value) -> Value:
        """A scan's results are taken apart by one node, whose gradient is one concatenation."""
        if old not in self._new:
            stack, index = self._rows[old]
            if stack.node and stack not in self._unbound:
                types = [old.type] * stack.tensor.shape[0]  # type: ignore[operator]
                self._unbound[stack] = self.add_node("aten.unbind.int", {"self": stack, "dim": 0}, types).outputs
            if stack.node:
                return self._unbound[stack][index]
            self._new[old] = self.add("aten.select.int", old.type, self=stack, dim=0, index=index)
        return self._new[old]

    def _stack(self, column: Column) -> Value:
        type = stacked_type(column[0].tensor, len(column))
        stacks, indices = zip(*(self._rows.get(value, (None, 0)) for value in column))
        if len(set(stacks)) == 1 and stacks[0] and (span := as_range(indices)):
            bounds = {"start": span.start, "end": span.stop, "step": span.step}
            return (
                stacks[0] if stacks[0].type == type else self.add("aten.slice.Tensor", type, self=stacks[0], **bounds)
            )
        if all(value in self._constants for value in column):
            names = [self._constants[value] for value in column]
            spec = InputSpec(InputKind.CONSTANT_TENSOR, f"{names[0]} (stack {len(self._specs)})")
            return self._stack_input(spec, column[0].tensor, [self._flat_weights[name] for name in names])
        return self.add("aten.stack.default", type, tensors=tuple(map(self._value, column)))

    def _add_scan(self, loop: Loop) -> None:
        graph, length = self._flat.graph, len(loop.blocks)
        self.source = Source()
        read_later = {*values_in(graph.outputs), *(value for node in graph.nodes[loop.stop :] for value in node.inputs)}
        finals = [column[-1] for column in loop.carried.values()]
        read_later -= set(finals)
        kept = [
            column for nodes in loop.places for column in result_columns(nodes) if not read_later.isdisjoint(column)
        ]
        body, numbers = _body(loop, kept)
        operands = (
            *(self._value(column[0]) for column in loop.carried),
            *map(self._stack, loop.stacked),
            *(self._value(column[0]) for column in loop.shared),
        )
        counts = {"carried": len(finals), "stacked": len(loop.stacked), "length": length}
        types = [*(value.type for value in finals), *(stacked_type(column[0].tensor, length) for column in kept)]
        results = self.add_node(
            SCAN, {"graph": body, "operands": operands, "numbers": numbers, **counts}, types
        ).outputs
        self._new.update(zip(finals, results))
        for column, stack in zip(kept, results[len(finals) :]):
            self._rows.update({value: (stack, index) for index, value in enumerate(column)})

    def _outputs(self) -> list[tuple[OutputSpec, Any]]:
        """A stack of buffers gets one new value, in which those that the method does not write stay as they are."""
        self.source = Source()
        outputs: list[tuple[OutputSpec, Any]] = []
        written: dict[str, dict[int, Any]] = {}
        for spec, value in zip(self._flat.graph_signature.output_specs, self._flat.graph.outputs):
            if spec.kind is OutputKind.BUFFER_MUTATION and spec.target in self._stacks.places:
                name, index = self._stacks.places[spec.target]
                written.setdefault(name, {})[index] = value
            else:
                outputs.append((spec, map_values(self._value, value)))
        for name, values in written.items():
            stack = self._stack_inputs[name]
            old = [Value(member, row_type(stack.tensor)) for member in members(name)]
            self._rows.update({value: (stack, index) for index, value in enumerate(old)})
            column = tuple(values.get(index, value) for index, value in enumerate(old))
            outputs.append((OutputSpec(OutputKind.BUFFER_MUTATION, name), self._stack(column)))
        return outputs


def _body(loop: Loop, kept: Sequence[Column]) -> tuple[Graph, tuple[tuple[Any, ...], ...]]:
    """The first block as the graph of a scan, and the lists of the numbers that differ between the blocks."""
    b, numbers = GraphBuilder(), []
    b.adopt((), reserved=(node.name for node in loop.blocks[0]))
    new = {c: b.add_input(c[0].name, c[0].type) for c in (*loop.carried, *loop.stacked, *loop.shared)}
    for nodes in loop.places:
        node, operands = nodes[0], map(new.__getitem__, operand_columns(nodes))
        b.source = replace(
            node.source, module=stack_name([other.source.module for other in nodes]) or node.source.module
        )
        copy = replace(node, args=map_args(lambda _: next(operands), node.args), source=b.source)  # noqa: B023
        if (name := free_number(node)) and len({repr(other.args[name]) for other in nodes}) > 1:
            kind = int if name == "index" else float
            numbers.append(tuple(kind(other.args[name]) for other in nodes))
            copy = with_traced_number(b, copy, name, b.add_input(name, ScalarType("int" if kind is int else "float")))
        new.update(zip(result_columns(nodes), b.append(copy).outputs))
    return b.get_graph([new[column] for column in (*loop.carried.values(), *kept)]), tuple(numbers)
