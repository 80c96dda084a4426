"""Exports that others made with one tensor as two examples, or as an example and a weight.

The graph then reads one input in the place of both. That is right for a call in which they are equal, and for no other.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

from exjax.frontends import torch_private
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Node, Value, values_in
from exjax_ir.program import InputKind, InputSpec, OutputKind, Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType

# Is given some of the program's inputs and weights. Those that were one tensor in the export get the same key.
Identify = Callable[[Program, Collection[InputSpec]], Mapping[InputSpec, Hashable]]


def guard_merged_inputs(program: Program, identify: Identify) -> Program:
    """The program, with a check that each input that the export lost equals the one that is read in its place."""
    values = dict(zip(program.graph_signature.input_specs, program.graph.inputs))
    checks = []
    for lost, kept in _merged(program, values, identify).items():
        cause = merged_examples(lost.name, kept.name)
        if kept.name in program.mutated(OutputKind.USER_INPUT_MUTATION):
            raise UnsupportedError(f"the model writes to `{kept.name}`, and {cause}")
        args = {"self": values[lost], "other": values[kept], "cause": cause}
        checks.append(Node(f"{values[lost].name}.is_equal", "exjax.require_equal", args, ()))
    return replace(program, graph=replace(program.graph, nodes=(*checks, *program.graph.nodes))) if checks else program


def merged_examples(lost: str, kept: str) -> str:
    return (
        f"the export was given one tensor as both `{lost}` and `{kept}`, so it reads `{kept}` in the place of both. "
        f"Export again with a clone as the example for `{kept}`, or pass the module to exjax.from_torch"
    )


def _merged(program: Program, values: Mapping[InputSpec, Value], identify: Identify) -> dict[InputSpec, InputSpec]:
    """Each lost input or weight, with the input that is read in its place."""
    readers = (node for node in program.graph.nodes if not node.has(Trait.SIZE))
    used = {*(value for node in readers for value in node.inputs), *values_in(program.graph.outputs)}
    tensors = {spec: value for spec, value in values.items() if isinstance(value.type, TensorType)}
    read = [spec for spec, value in tensors.items() if value in used and spec.kind is InputKind.USER_INPUT]
    types = {tensors[spec].type for spec in read}
    unread = [spec for spec, value in tensors.items() if value not in used and value.type in types]
    keys = identify(program, [*read, *unread]) if unread else {}
    kept = {keys[spec]: spec for spec in read if spec in keys}
    return {spec: kept[keys[spec]] for spec in unread if spec in keys and keys[spec] in kept}


def identify_live(exported: Any, program: Program, specs: Collection[InputSpec]) -> dict[InputSpec, Hashable]:
    """By the examples that an `ExportedProgram` holds, if it has them."""
    leaves = torch_private.tree_leaves(exported.example_inputs or ())
    if len(leaves) != len(program.user_inputs):
        return {}
    examples, weights = dict(zip(program.user_inputs, leaves)), exported.state_dict | exported.constants
    return {
        spec: id((examples if spec.kind is InputKind.USER_INPUT else weights).get(spec.name, spec)) for spec in specs
    }
