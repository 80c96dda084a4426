"""Importing the nodes of a graph in torch's export schema."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exjax.frontends.common.functionalize import Functionalizer, Result, Variable
from exjax.frontends.common.operators import operator_named
from exjax.frontends.pt2 import serde
from exjax.frontends.pt2.autocast import OFF, Autocast, autocast_dtype
from exjax.frontends.pt2.serde import Json
from exjax_ir.errors import ExjaxError, FormatError, UnsupportedError
from exjax_ir.graph import Graph
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.limits import MAX_GRAPH_NESTING
from exjax_ir.op_def import find_schema, op_def
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType


class GraphImporter:
    """Imports one JSON graph through `tensors`. `autocast` is what the regions around it have set."""

    def __init__(self, graph: Json, tensors: Functionalizer, depth: int = 0, autocast: Autocast = OFF) -> None:
        if depth > MAX_GRAPH_NESTING:
            raise FormatError(f"its graphs nest more than {MAX_GRAPH_NESTING} deep")
        self.graph, self.depth, self.autocast = graph, depth, autocast
        self.tensors, self.builder = tensors, tensors.builder
        self.variables: dict[str, Any] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Import every node, given a variable or a constant for each input. Returns the same for each output."""
        for argument, variable in zip(self.graph["inputs"], inputs, strict=True):
            self.variables[serde.declared(self.graph, argument)[0]] = variable
        for node in self.graph["nodes"]:
            metadata = node["metadata"]
            source = serde.source(metadata.get("stack_trace", ""), metadata.get("nn_module_stack", ""))
            self.builder.source = replace(source, origin=str(node.get("name")))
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
        op = node["target"].removeprefix("torch.ops.")
        if op == node["target"]:  # a Python function of symbolic numbers: `_operator.add`, `torch.sym_max`
            op = operator_named(op.rpartition(".")[2])
        outputs = [serde.declared(self.graph, argument) for argument in serde.flatten(node["outputs"])]
        if len(outputs) == 1 and not outputs[0][0]:
            outputs = []
        results: list[Result] = [(type, strides) for _, type, strides in outputs]
        inputs = [named["arg"] for named in node["inputs"]]
        if op == "higher_order.wrap_with_set_grad_enabled":
            variables = self._inline_grad_mode(inputs)
        elif op == "higher_order.wrap_with_autocast":
            variables = self._inline(inputs[4], inputs[5:], self.autocast.within(*map(self._decode, inputs[:3])))
        else:
            args = dict(zip(_argument_names(op, node["inputs"]), map(self._argument, inputs)))
            if not results and op_def(op).is_custom and any(isinstance(arg, Variable) for arg in args.values()):
                raise UnsupportedError("a custom op must return its results, not write them into its arguments")
            if op_def(op).has(Trait.UNIQUE):
                _check_unique(args, results)
            if self.autocast.enabled and results:
                args = self._autocast(op, args, results[0][0], serde.device(self.graph, outputs[0][0]))
            # Autocast casts results too, and tracing does not record eager PyTorch's dtype for every mixed op.
            cast = not op_def(op).has(Trait.COPY) and _mixes_floats(args, results)
            variables = self.tensors.call(op, args, results, outputs[0][0] if len(outputs) == 1 else "", cast)
        self.variables.update((name, variable) for (name, _, _), variable in zip(outputs, variables))

    def _argument(self, argument: Json) -> Any:
        return self._subgraph(argument["as_graph"]["graph"]) if "as_graph" in argument else self._decode(argument)

    def _subgraph(self, graph: Json) -> Graph:
        inner = GraphImporter(graph, Functionalizer(GraphBuilder()), self.depth + 1, self.autocast)
        declared = [serde.declared(graph, argument) for argument in graph["inputs"]]
        inputs = [Variable(inner.builder.add_input(name or "arg", type), strides) for name, type, strides in declared]
        outputs = list(map(inner.tensors.read, inner.run(inputs)))
        if any(variable.version for variable in inputs):
            raise UnsupportedError("a branch or a loop body writes to its input; clone that input first")
        return inner.builder.get_graph(outputs)

    def _inline(self, graph: Json, operands: list[Json], autocast: Autocast) -> list[Any]:
        inner = GraphImporter(graph["as_graph"]["graph"], self.tensors, self.depth + 1, autocast)
        return inner.run([self._decode(operand) for operand in serde.flatten(operands)])

    def _inline_grad_mode(self, inputs: list[Json]) -> list[Any]:
        """Inlined, so that passes see through it: a no-grad region leaves a stop-gradient on all that it gives."""
        enabled, graph, *operands = inputs
        roots = {v.root: v.root.version for v in map(self._decode, serde.flatten(operands)) if isinstance(v, Variable)}
        outputs = self._inline(graph, operands, self.autocast)
        if self._decode(enabled):
            return outputs
        for root, version in roots.items():
            if root.version != version:
                self.tensors.write(root, self.tensors.read(self._detach(root)))
        return [self._detach(output) for output in outputs]

    def _detach(self, variable: Any) -> Any:
        if not isinstance(variable, Variable) or not isinstance(variable.value.type, TensorType):
            return variable
        return self.tensors.call("aten.detach.default", {"self": variable}, [(variable.value.type, variable.strides)])[
            0
        ]

    def _autocast(self, op: str, args: dict[str, Any], result: Any, device: str) -> dict[str, Any]:
        """The export records no casts inside an autocast region, so they are put back."""
        dtype = autocast_dtype(op, result, self.autocast.dtype_on(device)) if device in self.autocast.enabled else None

        def cast(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(cast, argument))
            type = argument.value.type if isinstance(argument, Variable) else None
            if not isinstance(type, TensorType) or not type.is_floating or type.dtype in (dtype, np.float64):
                return argument
            args = {"self": argument, "dtype": dtype}
            return self.tensors.call("aten._to_copy.default", args, [(type.with_dtype(dtype), argument.strides)])[0]

        return args if dtype is None else {name: cast(argument) for name, argument in args.items()}


def _argument_names(op: str, inputs: list[Json]) -> list[str]:
    """The export leaves the arguments of higher-order ops and of Python's functions unnamed."""
    known = dict(enumerate(schema.parameters)) if (schema := find_schema(op)) else {}
    return [named["name"] or known.get(index, f"arg{index}") for index, named in enumerate(inputs)]


def _mixes_floats(args: dict[str, Any], results: list[Result]) -> bool:
    """Whether the op has floats of several dtypes, so that autocast may have chosen that of a result."""
    operands = [item for arg in args.values() for item in (arg if isinstance(arg, tuple) else [arg])]
    types = [*(item.value.type for item in operands if isinstance(item, Variable)), *(type for type, _ in results)]
    return len({type.dtype for type in types if isinstance(type, TensorType) and type.is_floating}) > 1


def _check_unique(args: dict[str, Any], results: list[Result]) -> None:
    for flag, (type, _) in zip(("return_inverse", "return_counts"), results[1:]):
        if args.get(flag) and isinstance(type, TensorType) and type.dtype != np.int64:
            raise UnsupportedError(f"torch 2.9 records a wrong dtype for {flag}; export with a newer torch")
