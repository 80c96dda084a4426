"""Running a program on samples a part at a time, so that only that part's weights are in memory."""

import gc
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from exjax._support.heap import return_freed_memory
from exjax._support.progress import progress
from exjax._support.spill import Spill
from exjax._support.weights import owned
from exjax.passes.rewrite import constant_weights, relink
from exjax_ir.errors import ExecutionError
from exjax_ir.graph import Graph, Node, Value, is_tensor, values_in
from exjax_ir.program import CallSpec, GraphSignature, InputKind, InputSpec, OutputKind, OutputSpec, Program
from exjax_ir.types import symbols_in

# Compiles a program into a function of its flat inputs, which carries its state from call to call.
Compile = Callable[[Program], Any]
Sample = Sequence[Any]
PART_BYTES = 2**28  # of weights, unless one node reads more


class SampleError(ExecutionError):
    """The program fails on a sample."""


class _Part(NamedTuple):
    """`program` takes the inputs of the whole, which fix its sizes, and then the `operands` from earlier parts."""

    program: Program
    operands: list[Value]
    results: list[Value]


def returning(program: Program, graph: Graph, values: Sequence[Value]) -> Program:
    """A program on `graph` that takes flat inputs, updates its buffers as before, and returns `values`."""
    pairs = zip(program.graph_signature.output_specs, graph.outputs)
    outputs = [(spec, value) for spec, value in pairs if spec.kind is OutputKind.BUFFER_MUTATION]
    outputs += [(OutputSpec(OutputKind.USER_OUTPUT), value) for value in values]
    return replace(
        program,
        graph=replace(graph, outputs=tuple(value for _, value in outputs)),
        graph_signature=replace(program.graph_signature, output_specs=tuple(spec for spec, _ in outputs)),
        call=CallSpec.flat(list(program.user_inputs), len(values)),
    )


def run_in_parts(
    program: Program, samples: Sequence[Sample], compile: Compile, description: str
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """For each result of a program from `returning`: its place, and its array in each sample.

    A part reads all the samples, and its results come before the next part is compiled. Once they are large they lie
    in a temporary file, as do the values that later parts need.
    """
    parts = _parts(replace(program, methods={}))
    last_read = {value: index for index, part in enumerate(parts) for value in part.operands}
    waiting, held = dict(enumerate(values_in(tuple(program.user_outputs)))), dict[Value, list[np.ndarray]]()
    steps = iter(progress(range(len(parts) * len(samples)), description))
    for index, part in enumerate(parts):
        run, spill = compile(part.program), Spill()
        held |= {value: [] for value in part.results}
        for number, (sample, _) in enumerate(zip(samples, steps)):
            try:
                results = run(*sample, *(owned(held[value][number]) for value in part.operands))
            except ExecutionError as error:
                raise SampleError(f"calibration sample {number}: {error.args[0]}") from error
            for value, array in zip(part.results, jax.tree.leaves(results), strict=True):
                held[value].append(spill.keep(np.asarray(array)))
        del run
        if len(parts) > 1:
            gc.collect()  # a compiled program has cycles, which hold its weights
            return_freed_memory()
        for place in [place for place, value in waiting.items() if value in held]:
            yield place, held[waiting.pop(place)]
        held = {value: arrays for value, arrays in held.items() if last_read.get(value, index) > index}


def _parts(program: Program) -> list[_Part]:
    """A part computes again what no program can take as an input: numbers, and tensors whose sizes depend on data."""
    runs, known = _cut(program), {name for value in program.user_inputs.values() for name in symbols_in(value.type)}
    homes = {value: index for index, nodes in enumerate(runs) for node in nodes for value in node.outputs}
    plain = [v for v in homes if is_tensor(v) and not v.tensor.is_permuted and symbols_in(v.type) <= known]
    wanted, parts = defaultdict[int, dict[Value, None]](dict), []
    for value in values_in(tuple(program.user_outputs)):
        wanted[homes.get(value, 0)][value] = None
    for index in reversed(range(len(runs))):
        if wanted[index]:
            parts.append(_part(program, runs[index], {v for v in plain if homes[v] < index}, list(wanted[index])))
            for value in parts[-1].operands:
                wanted[homes[value]][value] = None
    return parts[::-1]


def _cut(program: Program) -> list[list[Node]]:
    """The nodes that depend on the call, in runs. A program that draws is one, so that it always draws the same."""
    weights = constant_weights(program)
    if any(node.draws for node in program.graph.walk()):
        return [list(program.graph.nodes)]
    behind = {value: {value} for value in weights}  # the weights that each constant comes from
    runs, read = [list[Node]()], set[Value]()
    for node in program.graph.nodes:
        own = {weight for value in node.inputs for weight in behind.get(value, ())}
        if node.outputs and all(value in behind for value in node.inputs):
            behind |= dict.fromkeys(node.outputs, own)
            continue
        if read and own - read and sum(weights[value].nbytes for value in read | own) > PART_BYTES:
            runs.append([])
            read = set()
        runs[-1].append(node)
        read |= own
    return runs


def _part(program: Program, own: Sequence[Node], earlier: Collection[Value], results: list[Value]) -> _Part:
    """With all that its nodes need, back to the `earlier` values. It keeps each buffer that it reads up to date."""
    graph, signature, buffers = program.graph, program.graph_signature, program.inputs(InputKind.BUFFER)
    writes = {buffers[s.target]: (s, new) for s, new in zip(signature.output_specs, graph.outputs) if s.target}
    nodes, seen = set(own), dict[Value, None]()
    pending = [*results, *(value for node in own for value in node.inputs)]
    while pending:
        if (value := pending.pop()) not in seen:
            seen[value] = None
            if value in writes:
                pending += values_in(writes[value][1])
            elif value.node and value not in earlier:
                nodes.add(value.node)
                pending += value.node.inputs
    operands = {value: Value(f"earlier.{value.name}", value.type) for value in seen if value in earlier}
    pairs = zip(signature.input_specs, graph.inputs)
    inputs = [(spec, value) for spec, value in pairs if spec.kind is InputKind.USER_INPUT or value in seen]
    inputs += [(InputSpec(InputKind.USER_INPUT, value.name), value) for value in operands.values()]
    outputs = [write for buffer, write in writes.items() if buffer in seen]
    outputs += [(OutputSpec(OutputKind.USER_OUTPUT), value) for value in results]
    ordered = [node for node in graph.nodes if node in nodes]
    part = Program(
        relink([value for _, value in inputs], ordered, [value for _, value in outputs], operands),
        GraphSignature(tuple(spec for spec, _ in inputs), tuple(spec for spec, _ in outputs)),
        {spec.name: program.weights[spec.name] for spec, _ in inputs if spec.kind is not InputKind.USER_INPUT},
        CallSpec.flat([spec.name for spec, _ in inputs if spec.kind is InputKind.USER_INPUT], len(results)),
        program.constraints,
    )
    return _Part(part, list(operands), results)
