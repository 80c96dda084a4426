"""The one evaluator: it walks a graph and calls kernels, on arrays or on tracers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax.lowering.orders import Order, is_pointwise, renumbered, reorder, works_along_dim
from exjax.lowering.target import Target
from exjax_ir.errors import ExecutionError, ExjaxError
from exjax_ir.graph import DELEGATE, Graph, Node, Value, map_args, map_values
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type
from exjax_ir.verifier import verify_size
from exjax_kernels.call import call_kernel
from exjax_kernels.context import Context
from exjax_kernels.dtypes import canonical, cast
from exjax_kernels.registry import Kernel


@dataclass
class Evaluator:
    """Arrays go in and come out with their axes in their value's dim order. `observe` sees each node's results."""

    target: Target
    ctx: Context
    observe: Callable[[Node, list[Any]], None] | None = None

    def run(self, graph: Graph, *args: Any) -> list[Any]:
        env = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            env.update(zip(node.outputs, self.run_node(node, env)))
        return list(map_values(env.__getitem__, graph.outputs))

    def run_node(self, node: Node, env: Mapping[Value, Any]) -> list[Any]:
        if node.op == DELEGATE:
            return self.run(node.args["graph"], *map_values(env.__getitem__, node.args["operands"]))
        try:
            with jax.named_scope(node.name):
                results, order = self.call(node, env)
                if len(results) != len(node.types):
                    raise ExecutionError(f"its kernel gave {len(results)} results, not {len(node.types)}")
                results = [_conform(node, result, order, type) for result, type in zip(results, node.types)]
        except ExjaxError as error:
            raise type(error)(f"{node!r}: {error.args[0]}") from error
        except Exception as error:
            raise ExecutionError(f"{node!r} cannot run: {type(error).__name__}: {error}") from error
        if self.observe:
            self.observe(node, results)
        return results

    def call(self, node: Node, env: Mapping[Value, Any]) -> tuple[list[Any], Order]:
        """The results of the node's kernel as it gave them, and their dim order: `()` for the logical one."""
        kernel = self.target.kernel(node)
        order = self._order(node, kernel)

        def fetch(value: Value) -> Any:
            if not isinstance(value.type, TensorType):
                return env[value]
            array = env[value] if kernel.key or order else reorder(env[value], value.type.dim_order, ())
            return np.asarray(array) if kernel.host else array if isinstance(array, jax.Array) else jnp.asarray(array)

        args = map_args(fetch, node.args)
        for name, argument in node.args.items():
            if isinstance(argument, Graph):
                args[name] = partial(self.run, argument)
            elif isinstance(argument, np.dtype):
                args[name] = canonical(argument)
        if order and not kernel.key and works_along_dim(node):
            args["dim"] = renumbered(args["dim"], order)
        self.ctx.node = node
        result = call_kernel(kernel, args, self.ctx)
        return [] if result is None and not node.types else jax.tree.leaves(result, lambda leaf: leaf is None), order

    def _order(self, node: Node, kernel: Kernel) -> Order:
        """The dim order that the kernel works in: its key's first, or the one that its operands share, if it can."""
        if kernel.key:
            return kernel.key[0].dim_order
        types = [value.tensor for value in node.tensors if value.tensor.rank]
        if len({type.dim_order for type in types}) != 1 or not types[0].is_permuted:
            return ()
        can = is_pointwise(node) or (works_along_dim(node) and not self.target.is_overridden(node))
        return types[0].dim_order if can else ()


def _conform(node: Node, result: Any, order: Order, type: Type) -> Any:
    """The node's type rules: an in-place op, for one, keeps the dtype of the tensor that it writes."""
    if not isinstance(type, TensorType):
        # Under `jax.export`, a float or a bool that is computed from symbolic sizes is traced.
        if isinstance(result, jax.core.Tracer) and (node.tensors or not node.has(Trait.ARITHMETIC)):
            raise ExecutionError(f"its kernel gave a tensor, where the program has {type}")
        return result
    array = result if isinstance(result, jax.Array | np.ndarray) else cast(result, type.dtype)
    shape = _logical_shape(array, order)
    if len(shape) != type.rank or any(isinstance(want, int) and want != got for want, got in zip(type.shape, shape)):
        raise ExecutionError(f"its kernel gave the shape {shape}, where the program has {type}")
    if not type.is_static:  # XLA aborts on a size that overflows
        verify_size("its result", shape, type.dtype)
    if array.dtype != canonical(type.dtype) or getattr(array, "weak_type", False):
        array = cast(array, type.dtype)
    return reorder(array, order, type.dim_order)


def _logical_shape(array: Any, order: Order) -> tuple[Any, ...]:
    return (
        tuple(array.shape[order.index(dim)] for dim in range(array.ndim)) if len(order) == array.ndim else array.shape
    )
