"""`dtype=`: compute in another floating type than the export's.

Every float first becomes the wide type, which is float32 at least. For a half type, layers then take their operands
rounded to it, and values stay in it until they meet a wide one, or an op that needs range or sums many terms.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax._support.deferred import as_type
from exjax.lowering.casts import add_stored
from exjax.lowering.target import Target
from exjax_ir.graph import Argument, Graph, Node, Value, map_args, map_values
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.program import InputKind, Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type
from exjax_kernels.dtypes import FLOATS, compute_type, is_inexact
from exjax_kernels.registry import is_ours
from exjax_kernels.writes import recorded_writes

_FOLLOWERS = Trait.POINTWISE, Trait.VIEW, Trait.RESHAPE, Trait.PERMUTE, Trait.EXPAND, Trait.ALONG_DIM, Trait.POOL
_ADDED_TO_SCORES = "attn_mask", "sinks"


def mix_precision(program: Program, target: Target) -> Program:
    """Inputs and weights become wide. A result has the type that it was computed in, and new state is wide."""
    if target.dtype is None:
        return program
    specs, old = program.graph_signature, program.graph
    data = program.inputs(InputKind.PARAMETER, InputKind.USER_INPUT).values()
    graph = _Converter(target, data).convert(old, [spec.target is None for spec in specs.output_specs])
    target.check_supported(graph, is_retyped=True)
    weights = dict(program.weights)
    for spec, before, after in zip(specs.input_specs, old.inputs, graph.inputs):
        if spec.kind is not InputKind.USER_INPUT and before.type != after.type:
            weights[spec.name] = _astype(weights[spec.name], after.tensor.dtype)
    return replace(program, graph=graph, weights=weights)


def _astype(weight: Any, dtype: np.dtype) -> Any:
    """A broadcast array stays one, since it may stand for a large weight that only a call brings."""
    if not isinstance(weight, np.ndarray) or all(weight.strides):
        return as_type(weight, dtype)
    distinct = weight[(..., *(slice(None if stride else 1) for stride in weight.strides))]
    return np.broadcast_to(distinct.astype(dtype), weight.shape)


class _Converter(GraphBuilder):
    """Only what comes from the floats in `data` is rounded: a table of positions, for one, needs all its digits."""

    def __init__(self, target: Target, data: Iterable[Value]) -> None:
        super().__init__()
        self.target, self.narrow, self.wide = target, np.dtype(target.dtype), compute_type(target.dtype)
        self._data = set(filter(_is_float, data))
        self._new: dict[Value, Value] = {}
        self._casts: dict[tuple[Value, np.dtype], Value] = {}

    def convert(self, graph: Graph, may_be_narrow: Sequence[bool]) -> Graph:
        self._new = {value: self.add_input(value.name, self._widened(value.type)) for value in graph.inputs}
        for node in graph.nodes:
            self.source = node.source
            if not self._data.isdisjoint(node.tensors):
                self._data.update(node.outputs)
            self._new.update(zip(node.outputs, self._convert_node(node)))
        pairs = zip(graph.outputs, may_be_narrow)
        return self.get_graph([map_values(self._new.__getitem__ if may else self._wide, out) for out, may in pairs])

    def _convert_node(self, node: Node) -> Sequence[Value]:
        if self._keeps_types(node):
            return self._as_exported(node)
        may_round = self.narrow != self.wide and not self._data.isdisjoint(node.tensors) and _has_only_floats(node)
        args, types = self._narrowed(node) if may_round else None, list(map(self._widened, node.types))
        if args is None:
            args = self._wide_arguments(node)
        elif not node.definition.is_custom and args.get("out_dtype") is None:
            types = [v.tensor.with_dtype(self.narrow) if _is_float(v) else v.type for v in node.outputs]
        if not self.target.may_be_overridden(node):
            results = add_stored(self, node.op, args, types)
        elif self.target.may_be_overridden(replace(node, args=args, types=types)):
            results = self.add_node(node.op, args, types).outputs
        else:  # the user's kernel has a key or a condition that asks for the export's types
            return self._as_exported(node)
        return [self.cast(results[0], self.narrow), *results[1:]] if may_round and node.has(Trait.NORM) else results

    def _keeps_types(self, node: Node) -> bool:
        """NumPy has no use for a half type, a write would round what it keeps, and our custom ops take coordinates."""
        if node.definition.is_custom:
            has_ours = any(map(is_ours, self.target.registry.kernels(node.op)))
            if has_ours or recorded_writes(node.args):
                return True
        kernel = self.target.select(node) if self.target.is_overridden(node) else None
        return bool(kernel and kernel.host) or node.has(Trait.QUANTIZED, Trait.READS_BITS)

    def _as_exported(self, node: Node) -> Sequence[Value]:
        args = map_args(lambda value: self._as(value, getattr(value.type, "dtype", None)), node.args)
        return self.add_node(node.op, args, node.types).outputs

    def _narrowed(self, node: Node) -> dict[str, Argument] | None:
        """The arguments of a node that takes half operands. Of a custom op we cannot tell which are masks or tables."""
        if node.definition.is_custom:
            return map_args(lambda value: (self._narrow if value in self._data else self._wide)(value), node.args)
        if not node.has(Trait.AUTOCAST, Trait.CONTRACTS) and not self._follows(node):
            return None
        # A mask stays wide: its lowest float32 would round to -inf.
        args = {k: map_values(self._wide if k in _ADDED_TO_SCORES else self._narrow, v) for k, v in node.args.items()}
        return args if args.get("out_dtype") is None else args | {"out_dtype": self.wide}

    def _follows(self, node: Node) -> bool:
        """Whether all the floats of the node are narrow, and it loses nothing more by working on them so."""
        floats = [self._new[value].tensor.dtype for value in node.tensors if _is_float(value)]
        if not node.has(*_FOLLOWERS) or node.has(Trait.NEEDS_RANGE) or set(floats) != {self.narrow}:
            return False
        limits = jnp.finfo(self.narrow)
        numbers = [abs(arg) for arg in node.args.values() if isinstance(arg, int | float) and 0 < abs(arg) < np.inf]
        return all(float(limits.tiny) <= number <= float(limits.max) for number in numbers)

    def _wide_arguments(self, node: Node) -> dict[str, Argument]:
        args = map_args(self._wide, node.args)
        for name, argument in args.items():
            if isinstance(argument, Graph):
                args[name] = _Converter(self.target, argument.inputs).convert(argument, [False] * len(argument.outputs))
            elif isinstance(argument, np.dtype):
                args[name] = self._widened_dtype(argument)
        if args.get("dtype", ...) is None and not any(map(_is_float, node.tensors)) and _is_float(node.output):
            args["dtype"] = self.wide  # PyTorch's default is float32
        return args

    def _widened_dtype(self, dtype: np.dtype) -> np.dtype:
        return self.wide if dtype in FLOATS else np.result_type(self.wide, np.complex64) if dtype.kind == "c" else dtype

    def _widened(self, type: Type) -> Type:
        return type.with_dtype(self._widened_dtype(type.dtype)) if isinstance(type, TensorType) else type

    def _wide(self, old: Value) -> Value:
        return self._as(old, getattr(self._widened(old.type), "dtype", None))

    def _narrow(self, old: Value) -> Value:
        return self._as(old, self.narrow if _is_float(old) else None)

    def _as(self, old: Value, dtype: Any) -> Value:
        value = self._new[old]
        if dtype is not None and (value, dtype) not in self._casts:
            self._casts[value, dtype] = self.cast(value, dtype)
        return value if dtype is None else self._casts[value, dtype]


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype in FLOATS


def _has_only_floats(node: Node) -> bool:
    """Whether it gives a float, names no dtype but a product's `out_dtype`, and has nothing complex."""
    tensors = [value for value in (*node.inputs, *node.outputs) if isinstance(value.type, TensorType)]
    return (
        any(map(_is_float, node.outputs))
        and not any(isinstance(argument, np.dtype) for name, argument in node.args.items() if name != "out_dtype")
        and all(_is_float(value) or not is_inexact(value.tensor.dtype) for value in tensors)
    )
