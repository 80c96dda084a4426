"""Building a graph, node by node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from exjax_ir.arrays import is_torch, to_dtype
from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Argument, Graph, Node, Source, Value, values_in
from exjax_ir.op_def import find_schema, op_def, unknown_op
from exjax_ir.ops import op_name
from exjax_ir.quantization import Quantization
from exjax_ir.schema import Schema, functional_schema
from exjax_ir.types import TensorType, Type
from exjax_ir.verifier import verify_node, verify_value

Infer = Callable[[str, Mapping[str, Argument]], Sequence[Type]]

_NUMBER = (bool, int, float, complex)
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": _NUMBER,
    "Scalar": _NUMBER,
    "int": (int,),
    "SymInt": (int,),
    "bool": (int,),
    "float": (int, float),
    "str": (str,),
    "ScalarType": (np.dtype,),
    "Quantization": (Quantization,),
    "Graph": (Graph,),
    "Any": (object,),
}


class GraphBuilder:
    """`infer` gives the result types of a call that does not state them. New nodes are marked with `source`."""

    def __init__(self, infer: Infer | None = None) -> None:
        self.infer = infer
        self.source = Source()
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._values: set[Value] = set()
        self._names: dict[str, int] = {}

    def add_input(self, name: str, type: Type) -> Value:
        value = Value(self._unique(name), type)
        verify_value(value)
        self._inputs.append(value)
        self._values.add(value)
        return value

    def adopt(self, inputs: Sequence[Value], reserved: Iterable[str] = ()) -> None:
        """Start from the inputs of another graph, and give no new node one of the `reserved` names."""
        self._inputs += inputs
        self._values.update(inputs)
        self._names.update(dict.fromkeys([*(value.name for value in inputs), *reserved], 0))

    def add_node(
        self, op: str, args: Mapping[str, Argument], types: Sequence[Type], name: str = "", edge: bool = False
    ) -> Node:
        """For frontends and passes, which know the result types. The op need not have a schema."""
        definition = op_def(op)
        bound = definition.schema.bind((), args) if definition.schema else args
        name = self._unique(name or op.split(".")[:2][-1])
        return self.append(Node(name, op, bound, types, self.source, edge, definition.is_custom))

    def add(self, op: str, type: Type, /, **args: Argument) -> Value:
        """`add_node` for an op with one result."""
        return self.add_node(op, args, [type]).output

    def cast(self, value: Value, dtype: Any) -> Value:
        type = value.tensor.with_dtype(dtype)
        return value if type == value.type else self.add("aten._to_copy.default", type, self=value, dtype=type.dtype)

    def append(self, node: Node) -> Node:
        self._check_owned(tuple(node.args.values()))
        verify_node(node)
        self._names.setdefault(node.name, 0)
        self._nodes.append(node)
        self._values.update(node.outputs)
        return node

    def call_operator(
        self,
        op: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        types: Sequence[Type] | None = None,
        name: str = "",
    ) -> Any:
        """Add a checked call of `op`, and return its value, or a tuple of its values."""
        if name in self._names:
            raise SpecViolationError(f"the name {name!r} is used twice")
        if not isinstance(args, list | tuple):
            raise SpecViolationError(f"the arguments of {op} must be a tuple, not {args!r}")
        schema = self._schema_of(op)
        bound = {key: _checked(schema, key, value) for key, value in schema.bind(args, kwargs).items()}
        self._check_owned(tuple(bound.values()))
        if types is None:
            if self.infer is None:
                raise SpecViolationError(f"this builder cannot infer the result of {schema.op}; give types=")
            types = self.infer(schema.op, bound)
        edge = op_name(op).startswith(("edge.", "<EdgeOpOverload"))
        outputs = self.add_node(schema.op, bound, types, name, edge).outputs
        return outputs[0] if len(outputs) == 1 and not schema.returns[0].type.endswith("[]") else outputs

    def get_graph(self, outputs: Sequence[Argument]) -> Graph:
        self._check_owned(tuple(outputs))
        return Graph(tuple(self._inputs), tuple(self._nodes), tuple(outputs))

    def _check_owned(self, argument: Argument) -> None:
        for value in values_in(argument):
            if value not in self._values:
                raise SpecViolationError(f"{value!r} is a value of another builder")

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._names:
            self._names[name] += 1
            unique = f"{name}_{self._names[name]}"
        self._names[unique] = 0
        return unique

    def _find_schema(self, op: object) -> Schema | None:
        return find_schema(op_name(op).removeprefix("edge."))

    def _schema_of(self, op: object) -> Schema:
        if (schema := self._find_schema(op)) is None:
            raise unknown_op(op_name(op).removeprefix("edge."))
        if schema.written and (functional := functional_schema(schema)):
            raise SpecViolationError(f"{schema.op} writes in place; call {functional.op}, and output a mutation")
        return schema


def _checked(schema: Schema, name: str, value: Any) -> Argument:
    def check(type_name: str, item: Any) -> Argument:
        if item is None and type_name.endswith("?"):
            return None
        base, bracket, _ = type_name.rstrip("?").partition("[")
        if bracket and isinstance(item, tuple):
            return tuple(check(base, element) for element in item)
        item = _plain(base, item)
        if isinstance(item, Value):
            fits = isinstance(item.type, TensorType) <= (base in ("Tensor", "Any"))
        else:
            fits = isinstance(item, _PYTHON_TYPES.get(base, (str,)))
        if bracket or not fits:
            hint = "; an array enters a graph through placeholder()" if hasattr(item, "shape") else ""
            expected = schema.parameters[name].type
            raise SpecViolationError(f"{schema.op}: {name!r} must be {expected}, not {type(item).__name__}{hint}")
        return item

    return check(schema.parameters[name].type, value)


def _plain(type_name: str, item: Any) -> Any:
    if type_name == "ScalarType" and item is not None:
        try:
            return to_dtype(item)
        except TypeError:
            return item
    if any(is_torch(item, kind) for kind in ("memory_format", "layout", "device")):
        return str(item).removeprefix("torch.")
    return item.item() if isinstance(item, np.generic) else item
