"""Host ops inside a pure function. They run while it is traced, which takes concrete values for what they read."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import concrete_or_error

from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax_ir.errors import UnsupportedError, some_of
from exjax_ir.graph import CHECKPOINT, Graph, Node, Value, values_in
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.context import Context
from exjax_kernels.dtypes import is_inexact


def read_on_host(graph: Graph, target: Target, outputs: Iterable[Value] = ()) -> set[Value]:
    """The tensors whose values reach a host op, or one of `outputs`; and the results of host ops."""
    read = set(outputs)
    for node in reversed(graph.nodes):
        if node.op == CHECKPOINT:
            inner = node.args["graph"]
            read |= read_on_host(inner, target, (a for a, b in zip(inner.outputs, node.outputs) if b in read))
            read.update(outer for value, outer in zip(inner.inputs, node.args["operands"]) if value in read)
        elif not read.isdisjoint(node.outputs) and not node.has(Trait.SIZE):
            read.update(node.tensors)
        if node.op != CHECKPOINT and target.needs_host(node):
            read.update(_deciding(node, target))
            for inner in node.subgraphs:
                read |= read_on_host(inner, target, values_in(inner.outputs))
    return read


def _deciding(node: Node, target: Target) -> list[Value]:
    moved = target.kernel(node).moves
    values = values_in(tuple(argument for name, argument in node.args.items() if name not in moved))
    return [value for value in values if isinstance(value.type, TensorType)]


class ConcreteEvaluator(Evaluator):
    """Computes the values in `read` on the spot, even under `jit`, as far as their operands are concrete.

    `named` has the arrays that the caller gave, each with the words for it in an error.
    """

    def __init__(self, target: Target, ctx: Context, read: set[Value], named: Iterable[tuple[str, Any]]) -> None:
        super().__init__(target, ctx)
        self._read = read
        # For each tracer, the arguments that it comes from. It is kept too, so that no other gets its id.
        self._origins = {id(array): (array, {name}) for name, array in named if isinstance(array, Tracer)}

    def run_node(self, node: Node, env: Mapping[Value, Any]) -> list[Any]:
        is_host = self.target.kernel(node).host
        if is_host:
            known = {value: self._concrete(node, env[value]) for value in _deciding(node, self.target)}
            env = {value: known.get(value, env[value]) for value in node.inputs}
        if node.op != CHECKPOINT and (is_host or not self._read.isdisjoint(node.outputs)):
            with jax.ensure_compile_time_eval():
                results = super().run_node(node, env)
        else:
            results = super().run_node(node, env)
        names = set().union(*(self._origins_of(env[value]) for value in node.tensors))
        names |= {"the random key"} if node.has(Trait.RANDOM) else set()
        for result in results:
            if isinstance(result, Tracer):
                self._origins.setdefault(id(result), (result, names))
        return results

    def _origins_of(self, array: Any) -> set[str]:
        return self._origins.get(id(array), (None, set()))[1]

    def _concrete(self, node: Node, array: Any) -> Any:
        """Outside `jit`, a tracer of `grad` has a value. To use it would silently cut the gradient of a float."""
        if not isinstance(array, Tracer):
            return array
        gives_floats = any(isinstance(type, TensorType) and is_inexact(type.dtype) for type in node.types)
        if not (gives_floats and is_inexact(array.dtype)):
            try:
                return concrete_or_error(None, array)
            except jax.errors.ConcretizationTypeError:
                pass
        culprits = some_of(sorted(self._origins_of(array)), 4) or "its operand"
        raise UnsupportedError(
            f"{node!r}: {culprits} must be concrete, since the op's result or its size depends on the values. "
            "Close over an argument that stays the same, in place of passing it through jit, vmap or scan. Otherwise "
            "call the function without jit and remat=, or use exjax.compile"
        )
