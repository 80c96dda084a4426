"""Importing the nodes of a graph in torch's export schema."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from exjax.frontends.common.builder import ImportBuilder
from exjax.frontends.common.functionalize import Result
from exjax.frontends.common.operators import operator_named
from exjax.frontends.common.variables import Variable, variables_in
from exjax.frontends.common.views import is_differentiable
from exjax.frontends.pt2 import serde
from exjax.frontends.pt2.autocast import OFF, Autocast, autocast_dtype
from exjax.frontends.pt2.control import Body, call_with_bodies
from exjax.frontends.pt2.custom import AUTO_FUNCTIONALIZED, call_custom, call_functionalized
from exjax.frontends.pt2.grad_regions import SET_GRAD_ENABLED, UNCLEAR_REGION, Losses, Meaning
from exjax.frontends.pt2.retyping import Retyping
from exjax.frontends.pt2.serde import Json
from exjax.frontends.pt2.traces import source_of
from exjax.frontends.pt2.transforms import Transforms
from exjax_ir.errors import ExjaxError, FormatError, UnsupportedError
from exjax_ir.limits import MAX_GRAPH_NESTING
from exjax_ir.op_def import find_schema, op_def
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType

_AUTOCAST = "higher_order.wrap_with_autocast"


@dataclass(frozen=True)
class Scope:
    """What the regions around a graph have set. `prefix` goes before the names of a graph that has its own."""

    transforms: Transforms
    losses: Losses
    depth: int = 0
    autocast: Autocast = OFF
    prefix: str = ""
    retyping: Retyping = field(default_factory=Retyping)


class GraphImporter:
    """Imports one JSON graph."""

    def __init__(self, graph: Json, scope: Scope) -> None:
        if scope.depth > MAX_GRAPH_NESTING:
            raise FormatError(f"its graphs nest more than {MAX_GRAPH_NESTING} deep")
        self.graph, self.scope = graph, scope
        self.tensors, self.builder = scope.transforms.tensors, scope.transforms.builder
        self.variables: dict[str, Any] = {}

    def run_whole(self, inputs: Sequence[Any]) -> list[Any]:
        """`run`, for a graph that no stretch with a lost backward reaches out of."""
        outputs = self.run(inputs)
        self.scope.transforms.lost.follow(None)
        return outputs

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Import every node, given a variable or a constant for each input. Returns the same for each output."""
        for argument, variable in zip(self.graph["inputs"], inputs, strict=True):
            self.variables[serde.declared(self.graph, argument)[0]] = variable
        for node in self.graph["nodes"]:
            source = source_of(node)
            self.builder.source = replace(source, origin=f"{self.scope.prefix}{node.get('name')}")
            try:
                self._import(node)
            except ExjaxError as error:
                raise type(error)(
                    f"{error.args[0]} ({', at '.join(filter(None, [node['target'], str(source)]))})"
                ) from error
        return [self._decode(argument) for argument in serde.flatten(self.graph["outputs"])]

    def _decode(self, argument: Json) -> Any:
        return serde.decode(argument, lambda _, name: self.variables[name])

    def _import(self, node: Json) -> None:
        op, transforms = node["target"].removeprefix("torch.ops."), self.scope.transforms
        outputs = [serde.declared(self.graph, argument) for argument in serde.flatten(node["outputs"])]
        if len(outputs) == 1 and not outputs[0][0]:
            outputs = []
        hide = transforms.hides_strides and not (op.endswith("._remove_batch_dim") and transforms.is_outermost)
        results: list[Result] = [(type, s.hidden() if s and hide else s) for _, type, s in outputs]
        names, inputs = [name for name, _, _ in outputs], [named["arg"] for named in node["inputs"]]
        if op not in (SET_GRAD_ENABLED, _AUTOCAST):  # whose own nodes tell
            transforms.lost.follow(self.scope.losses.at(node))
        if op in transforms.handlers:
            variables = transforms.handlers[op](results, *map(self._decode, inputs)) or []
        elif op == SET_GRAD_ENABLED:
            variables = self._inline_grad_mode(self.scope.losses.meaning(node), inputs[1], inputs[2:])
        elif op == _AUTOCAST:
            autocast = self.scope.autocast.within(*map(self._decode, inputs[:3]))
            variables = self._inline(inputs[4], inputs[5:], autocast=autocast)
        elif op == "higher_order.invoke_subgraph":
            variables = self._inline(inputs[0], inputs[2:], prefix=f"{self.builder.source.origin}.")
        else:
            if op == node["target"]:  # a Python function of symbolic numbers: `_operator.add`, `torch.sym_max`
                op = operator_named(op.rpartition(".")[2])
            args = dict(zip(_argument_names(op, node["inputs"]), map(self._argument, inputs)))
            variables = self._call(op, args, results, names)
        transforms.lost.note(variables)
        self.variables.update(zip(names, variables))

    def _call(self, op: str, args: dict[str, Any], results: list[Result], names: list[str]) -> Sequence[Any]:
        definition, name = op_def(op), names[0] if len(names) == 1 else ""
        if op == AUTO_FUNCTIONALIZED:
            return call_functionalized(self.tensors, args, results)
        retyping, autocast, recorded = self.scope.retyping, self.scope.autocast, results
        in_doubt = retyping.reaches(args)
        if any(isinstance(argument, Body) for argument in args.values()):
            if in_doubt:
                raise UnsupportedError("torch has recorded a wrong type for an operand; export with strict=False")
            return call_with_bodies(self.tensors, op, args, results, name)
        if autocast.enabled and results and (device := serde.device(self.graph, names[0])) in autocast.enabled:
            dtype = autocast_dtype(op, results[0][0], device, autocast.dtype_on(device), in_doubt)
            if dtype is not None:
                args, in_doubt = self._cast(args, dtype), in_doubt or dtype != getattr(results[0][0], "dtype", None)
        if definition.is_custom:
            return call_custom(self.tensors, op, args, results, name, is_used=not self._used.isdisjoint(names))
        results = retyping.results(self.tensors, op, args, recorded, in_doubt)
        # Autocast casts results too, and tracing does not record eager PyTorch's dtype for every mixed op.
        cast = not definition.has(Trait.COPY) and _mixes_floats(args, results)
        variables = self.tensors.call(op, args, results, name, cast)
        retyping.note(variables, results, recorded)
        return variables

    @cached_property
    def _used(self) -> set[str]:
        used: set[str] = set()
        arguments = [named["arg"] for node in self.graph["nodes"] for named in node["inputs"]]
        for argument in (*arguments, *self.graph["outputs"]):
            if "as_graph" not in argument:
                serde.decode(argument, lambda _, name: used.add(name))
        return used

    def _argument(self, argument: Json) -> Any:
        return self._body(argument["as_graph"]["graph"]) if "as_graph" in argument else self._decode(argument)

    def _body(self, graph: Json) -> Body:
        builder = ImportBuilder()
        inner = GraphImporter(graph, replace(self.scope, transforms=Transforms(builder), depth=self.scope.depth + 1))
        declared = [serde.declared(graph, argument) for argument in graph["inputs"]]
        inputs = [Variable(builder.add_input(name or "arg", type), strides) for name, type, strides in declared]
        return Body(builder, inputs, inner.run_whole(inputs))

    def _inline(self, graph: Json, operands: Sequence[Json], **changes: Any) -> list[Any]:
        inner = GraphImporter(graph["as_graph"]["graph"], replace(self.scope, depth=self.scope.depth + 1, **changes))
        return inner.run([self._decode(operand) for operand in serde.flatten(list(operands))])

    def _inline_grad_mode(self, meaning: Meaning, graph: Json, operands: Sequence[Json]) -> list[Any]:
        """Inlined, so that passes see through it: a no-grad region leaves a stop-gradient on what it makes."""
        lost = self.scope.transforms.lost
        if meaning is Meaning.DIFFERENTIABLE:
            return self._inline(graph, operands)
        lost.follow(None)
        if meaning is Meaning.UNCLEAR:
            lost.begin(UNCLEAR_REGION)
            outputs = self._inline(graph, operands)
            lost.end()
            return outputs
        given = variables_in(list(map(self._decode, serde.flatten(list(operands)))))
        history = self.tensors.history(given)
        outputs = self._inline(graph, operands)
        lost.follow(None)
        self.tensors.restore_derivatives(history)
        made = [v for v in dict.fromkeys(variables_in(outputs)) if v not in given and is_differentiable(v.value)]
        for variable in made:
            variable.successor = self.tensors.detach(variable)
        return [output.successor if output in made else output for output in outputs]

    def _cast(self, args: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
        """The export records no casts inside an autocast region, so they are put back."""

        def cast(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(cast, argument))
            type = argument.value.type if isinstance(argument, Variable) else None
            if not isinstance(type, TensorType) or not type.is_floating or type.dtype in (dtype, np.float64):
                return argument
            strides = argument.strides and replace(argument.strides, dtype=dtype)
            args = {"self": argument, "dtype": dtype}
            return self.tensors.call("aten._to_copy.default", args, [(type.with_dtype(dtype), strides)])[0]

        return {name: cast(argument) for name, argument in args.items()}


def _argument_names(op: str, inputs: list[Json]) -> list[str]:
    """The export does not name those of higher-order ops, of the ops that these call, or of Python's functions."""
    known = dict(enumerate(schema.parameters)) if (schema := find_schema(op)) else {}
    return [named["name"] or known.get(index, f"arg{index}") for index, named in enumerate(inputs)]


def _mixes_floats(args: dict[str, Any], results: list[Result]) -> bool:
    """Whether the op has floats of several dtypes, so that autocast may have chosen that of a result."""
    types = [*(operand.value.type for operand in variables_in(list(args.values()))), *(type for type, _ in results)]
    return len({type.dtype for type in types if isinstance(type, TensorType) and type.is_floating}) > 1
