"""Building a whole program: a graph with its weights and signature."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from exjax_ir.arrays import to_numpy
from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Argument, Value
from exjax_ir.graph_builder import GraphBuilder, Infer
from exjax_ir.program import (
    CallSpec,
    GraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    Program,
    ShapeConstraints,
)
from exjax_ir.types import TensorType, Type
from exjax_ir.verifier import MUTATED_KIND, Verifier, verify_aten, verify_edge


class IrMode(enum.Enum):
    EXIR = "exir"
    ATEN = "aten"


class ProgramBuilder(GraphBuilder):
    def __init__(self, mode: IrMode = IrMode.EXIR, infer: Infer | None = None) -> None:
        super().__init__(infer)
        self.mode = mode
        self._specs: dict[Value, InputSpec] = {}
        self._weights: dict[str, np.ndarray] = {}
        self._outputs: list[tuple[Argument, OutputSpec]] | None = None

    def placeholder(self, name: str, value: Any, input_kind: InputKind = InputKind.USER_INPUT) -> Value:
        """Declare an input. A weight keeps a copy of `value`; for a user input, `value` is an example or a type."""
        if name in self._names:
            raise SpecViolationError(f"the name {name!r} is used twice")
        if not isinstance(input_kind, InputKind):
            raise SpecViolationError(f"input_kind must be an InputKind, not {input_kind!r}")
        if isinstance(value, Type) and input_kind is InputKind.USER_INPUT:
            return self.declare(InputSpec(input_kind, name), value)
        array = to_numpy(value)
        if array.dtype.kind in "OSUMm":
            raise SpecViolationError(f"the value of {name!r} must be an array of numbers, not {type(value).__name__}")
        weight = None if input_kind is InputKind.USER_INPUT else array.copy()
        return self.declare(InputSpec(input_kind, name), TensorType(array.dtype, array.shape), weight)

    def declare(self, spec: InputSpec, type: Type, weight: np.ndarray | None = None) -> Value:
        """For frontends: an input whose `weight`, if it has one, is not copied."""
        value = self.add_input(spec.name, type)
        self._specs[value] = spec
        if weight is not None:
            self._weights[spec.name] = weight
        return value

    def output(
        self,
        values: Sequence[Argument] | Value,
        output_kinds: Sequence[OutputKind] | None = None,
        targets: Sequence[str | Value | None] | None = None,
    ) -> None:
        """`targets` names the placeholder that each mutation updates, with or without `None` for the user outputs."""
        if self._outputs is not None:
            raise SpecViolationError("the outputs are already set; give them all in one call")
        values = [values] if isinstance(values, Value) else list(values)
        kinds = [OutputKind.USER_OUTPUT] * len(values) if output_kinds is None else list(output_kinds)
        if len(kinds) != len(values) or not all(isinstance(kind, OutputKind) for kind in kinds):
            raise SpecViolationError(f"{len(values)} outputs need {len(values)} OutputKinds, not {kinds}")
        if strays := [value for value in values if not isinstance(value, Value | bool | int | float | str | None)]:
            raise SpecViolationError(f"an output must be a value of this builder, not {type(strays[0]).__name__}")
        self._check_owned(tuple(values))
        mutations = [index for index, kind in enumerate(kinds) if kind in MUTATED_KIND]
        if targets is not None and len(targets) not in (len(values), len(mutations)):
            raise SpecViolationError("targets= needs one entry for each output, or for each mutation")
        named = dict(zip(mutations if len(targets or ()) == len(mutations) else range(len(values)), targets or ()))
        specs = [OutputSpec(kind) for kind in kinds]
        inputs = {(spec.kind, spec.name): value for value, spec in self._specs.items()}
        for index in mutations:
            specs[index] = OutputSpec(kinds[index], _target(values[index], kinds[index], named.get(index), inputs))
        self._outputs = list(zip(values, specs))

    def get_verifiers(self) -> list[Verifier] | None:
        return [verify_edge] if self.mode is IrMode.EXIR else None

    def get_program(self, call: CallSpec | None = None, constraints: ShapeConstraints | None = None) -> Program:
        if self._outputs is None:
            raise SpecViolationError("the program has no outputs; call output() first")
        graph = self.get_graph([value for value, _ in self._outputs])
        signature = GraphSignature(tuple(self._specs.values()), tuple(spec for _, spec in self._outputs))
        call = call or CallSpec.flat(
            [spec.name for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT],
            sum(spec.kind is OutputKind.USER_OUTPUT for spec in signature.output_specs),
        )
        program = Program(graph, signature, dict(self._weights), call, constraints or ShapeConstraints())
        for verifier in self.get_verifiers() or [verify_aten]:
            verifier(program)
        return program


def _target(
    value: Argument, kind: OutputKind, target: str | Value | None, inputs: dict[tuple[InputKind, str], Value]
) -> str:
    input_kind, type = MUTATED_KIND[kind], getattr(value, "type", None)
    if isinstance(target, str):
        target = inputs.get((input_kind, target), target)
    fitting = {
        name: placeholder
        for (placeholder_kind, name), placeholder in inputs.items()
        if placeholder_kind is input_kind and target in (None, placeholder) and placeholder.type == type
    }
    if len(fitting) > 1:
        raise SpecViolationError(f"{value!r} could update any of {', '.join(fitting)}; name one with targets=")
    if not fitting:
        named = "" if target is None else f" {target!r}"
        raise SpecViolationError(f"{value!r} is a {kind.name}, but there is no {input_kind.name}{named} of type {type}")
    return next(iter(fitting))
