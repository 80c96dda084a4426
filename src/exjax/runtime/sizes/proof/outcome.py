"""What a proof leaves for each call to check. The cache keeps this, so that a later start need not prove again."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from exjax_ir.graph import Graph
from exjax_ir.program import GraphSignature, InputKind, InputSpec, OutputKind, OutputSpec, Program, Tree
from exjax_ir.shape.sizes import Expr, Size, substitute, symbol


@dataclass(frozen=True)
class Check:
    """A witness, which is an extra output, must lie from 0 to `last` as far as `extents` go along its dims."""

    extents: tuple[Size | None, ...]
    last: Size

    def passes(self, witness: Any, sizes: Mapping[str, int]) -> bool:
        ends = (substitute(extent, sizes) for extent in self.extents)
        part = np.asarray(witness)[tuple(slice(end if end is None else max(end, 0)) for end in ends)]
        return not part.size or bool(part.min() >= 0 and int(part.max()) <= substitute(self.last, sizes))


@dataclass(frozen=True)
class Proof:
    """Padding along `symbols` is right at the sizes that meet `conditions`, in a run whose witnesses pass `checks`.

    Each condition comes with what goes wrong without it. If there are `lengths`, the program takes them as an
    extra input. If the proof has failed, `refusal` says where.
    """

    symbols: tuple[str, ...] = ()
    conditions: tuple[tuple[Expr, str], ...] = ()
    checks: tuple[Check, ...] = ()
    lengths: tuple[Size, ...] = ()
    refusal: str | None = None

    def objection(self, sizes: Mapping[str, int], larger: Mapping[str, int]) -> str | None:
        """Why padding from these sizes to the larger ones may be wrong."""
        both = {**sizes, **{_padded_name(name): size for name, size in larger.items()}}
        broken = (reason for holds, reason in self.conditions if substitute(holds, both) is not True)
        return self.refusal or next(broken, None)

    def extra_inputs(self, sizes: Mapping[str, int] | None = None) -> list[np.ndarray]:
        """For a run that is padded from these sizes, or for one that is not padded."""
        lengths = [np.iinfo(np.int32).max if sizes is None else substitute(size, sizes) for size in self.lengths]
        return [np.array(lengths, np.int32)] if lengths else []

    def passes(self, outputs: list[Any], sizes: Mapping[str, int]) -> bool:
        witnesses = outputs[len(outputs) - len(self.checks) :]
        return all(check.passes(witness, sizes) for check, witness in zip(self.checks, witnesses))


def when_padded(size: Size, symbols: Collection[str]) -> Size:
    """The size in the padded run, for use in a condition."""
    return substitute(size, {name: symbol(_padded_name(name)) for name in symbols})


def _padded_name(name: str) -> str:
    return f"padded_{name}"


def extended(program: Program, graph: Graph, proof: Proof) -> Program:
    """The program around a graph that has the proof's input and outputs after its own."""
    signature, call = program.graph_signature, program.call
    names = [value.name for value in graph.inputs[len(program.graph.inputs) :]]
    signature = GraphSignature(
        (*signature.input_specs, *(InputSpec(InputKind.USER_INPUT, name) for name in names)),
        (*signature.output_specs, *[OutputSpec(OutputKind.USER_OUTPUT)] * len(proof.checks)),
    )
    arguments = Tree("dict", (*call.arguments.children, *[Tree()] * len(names)), (*call.arguments.keys, *names))
    result = Tree("tuple", (call.result, *[Tree()] * len(proof.checks))) if proof.checks else call.result
    call = replace(call, arguments=arguments, result=result)
    return replace(program, graph=graph, graph_signature=signature, call=call)


def as_called(program: Program, proof: Proof) -> Program:
    """An extended program as its caller knows it. Its lengths become a constant, for runs that are not padded."""
    graph, signature, call, weights = program.graph, program.graph_signature, program.call, program.weights
    if count := len(proof.checks):
        graph = replace(graph, outputs=graph.outputs[:-count])
        signature = replace(signature, output_specs=signature.output_specs[:-count])
        call = replace(call, result=call.result.children[0])
    if proof.lengths:
        *_, name = program.user_inputs
        constant = InputSpec(InputKind.CONSTANT_TENSOR, name)
        specs = tuple(constant if spec.name == name else spec for spec in signature.input_specs)
        signature = replace(signature, input_specs=specs)
        call = replace(call, arguments=Tree("dict", call.arguments.children[:-1], call.arguments.keys[:-1]))
        weights = {**weights, name: proof.extra_inputs()[0]}
    return replace(program, graph=graph, graph_signature=signature, call=call, weights=weights)
