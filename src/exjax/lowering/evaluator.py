"""The one evaluator: it walks a graph and calls kernels, on arrays or on tracers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax.lowering.layouts import Layouts, in_one_order, layouts_of, renumbered, works_along_dim
from exjax.lowering.scopes import Path, node_scope, path_of
from exjax.lowering.target import Target
from exjax.lowering.widths import needs_x64, widened
from exjax.lowering.x64 import is_traced, with_x64
from exjax_ir.errors import ExecutionError, ExjaxError
from exjax_ir.graph import CHECKPOINT, DELEGATE, Graph, Node, Value, map_args, map_values
from exjax_ir.layout import Order, convert
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type
from exjax_ir.verifier import verify_size
from exjax_kernels.call import call_kernel
from exjax_kernels.context import Context, Effects
from exjax_kernels.dtypes import canonical, cast
from exjax_kernels.registry import Kernel, is_ours
from exjax_kernels.settings import standard_settings
from exjax_kernels.writes import call_writing, recorded_writes


@dataclass
class Evaluator:
    """Arrays go in and come out in their value's layout. `observe` sees each node's results.

    `within` is the module whose named scope is open, if any is.
    """

    target: Target
    ctx: Context
    observe: Callable[[Node, list[Any]], None] | None = None
    within: Path | None = None

    def run(self, graph: Graph, *args: Any) -> list[Any]:
        env = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            env.update(zip(node.outputs, self.run_node(node, env)))
        return list(map_values(env.__getitem__, graph.outputs))

    def run_node(self, node: Node, env: Mapping[Value, Any]) -> list[Any]:
        if node.op == DELEGATE:
            return self.run(node.args["graph"], *map_values(env.__getitem__, node.args["operands"]))
        if node.op == CHECKPOINT:  # like a delegate, it takes and gives arrays in their own layouts
            graph, operands = partial(self.run, node.args["graph"]), map_values(env.__getitem__, node.args["operands"])
            return call_kernel(self.target.kernel(node), {"graph": graph, "operands": operands}, self.ctx)
        results = self._results_with_x64(node, env) if needs_x64(node, env) else self._results(node, env)
        if self.observe:
            self.observe(node, results)
        return results

    def _results_with_x64(self, node: Node, env: Mapping[Value, Any]) -> list[Any]:
        def compute() -> tuple[Effects, list[Any]]:
            operands = {value: widened(env[value], value.type) for value in node.inputs}
            return self.ctx.threaded(self._results)(self.ctx.effects, node, operands)

        # `with_x64` would give a detached value a gradient of zeros, in place of none.
        if is_traced([self.ctx.effects, [env[value] for value in node.inputs]]) and not node.has(Trait.STOPS_GRADIENT):
            self.ctx.effects, results = with_x64(compute)
        else:
            with jax.enable_x64(True):
                self.ctx.effects, results = compute()
        return results

    def _results(self, node: Node, env: Mapping[Value, Any]) -> list[Any]:
        outer, self.within = self.within, path_of(node)
        try:
            with node_scope(node, outer), standard_settings():
                kernel = self.target.kernel(node)
                results, order = self.call(node, kernel, env)
                if len(results) != len(node.types):
                    raise ExecutionError(f"its kernel gave {len(results)} results, not {len(node.types)}")
                return [_conform(node, kernel, result, order, type) for result, type in zip(results, node.types)]
        except ExjaxError as error:
            raise type(error)(f"{node!r}: {error.args[0]}") from error
        except Exception as error:
            raise ExecutionError(f"{node!r} cannot run{_cause(node, env, error)}") from error
        finally:
            self.within = outer

    def call(self, node: Node, kernel: Kernel, env: Mapping[Value, Any]) -> tuple[list[Any], Order]:
        """The kernel's results as it gave them, and their dim order: `()` for the logical one."""
        declared = layouts_of(node, kernel)
        operands, order = declared or self._shared(node)
        layouts = iter(operands)

        def fetch(value: Value) -> Any:
            if not isinstance(value.type, TensorType):
                return env[value]
            array = convert(env[value], value.type.layout, next(layouts), value.type.shape)
            if kernel.host:
                return array if isinstance(array, jax.core.Tracer) else np.asarray(array)
            return array if isinstance(array, jax.Array) else jnp.asarray(array)

        args = map_args(fetch, node.args)
        for name, argument in node.args.items():
            if isinstance(argument, Graph):
                args[name] = partial(self._inside(node).run, argument)
            elif isinstance(argument, np.dtype):
                args[name] = canonical(argument)
        if order and not declared and works_along_dim(node):
            args["dim"] = renumbered(args["dim"], order)
        self.ctx.node = node
        if recorded_writes(node.args):
            return call_writing(kernel, args, self.ctx, len(node.types)), order
        result = call_kernel(kernel, args, self.ctx)
        return [] if result is None and not node.types else jax.tree.leaves(result, lambda leaf: leaf is None), order

    def _inside(self, node: Node) -> Evaluator:
        return Evaluator(self.target.inside(node), self.ctx, within=self.within) if node.has(Trait.TRANSFORMS) else self

    def _shared(self, node: Node) -> Layouts:
        """A fallback works in the order that its operands share, if its op can; otherwise in the logical one."""
        types = [value.tensor for value in node.tensors if value.tensor.rank]
        if len({type.dim_order for type in types}) != 1 or not types[0].is_permuted:
            return in_one_order(node, ())
        can = node.has(Trait.POINTWISE) or (works_along_dim(node) and not self.target.is_overridden(node))
        return in_one_order(node, types[0].dim_order if can else ())


def _cause(node: Node, env: Mapping[Value, Any], error: Exception) -> str:
    shapes = (getattr(env[value], "shape", ()) for value in node.tensors)
    empty = next((shape for shape in shapes if any(isinstance(size, int) and not size for size in shape)), None)
    if empty is None:
        return f": {type(error).__name__}: {error}"
    detail = "" if isinstance(error, ZeroDivisionError) else f" ({error})"
    return f" on the empty shape {empty}{detail}; give it at least one item in each dim"


def _conform(node: Node, kernel: Kernel, result: Any, order: Order, type: Type) -> Any:
    """The result, checked against the node's type and in its layout."""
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
    # A user's function, in NumPy above all, need not follow PyTorch's rules of promotion.
    if canonical(array.dtype) != canonical(type.dtype) and is_ours(kernel):
        raise ExecutionError(f"its kernel gave {array.dtype.name}, where the program has {type}")
    if array.dtype != canonical(type.dtype) or getattr(array, "weak_type", False):
        array = cast(array, type.dtype)
    return convert(array, order, type.layout)


def _logical_shape(array: Any, order: Order) -> tuple[Any, ...]:
    return (
        tuple(array.shape[order.index(dim)] for dim in range(array.ndim)) if len(order) == array.ndim else array.shape
    )
