"""A delegate's graph, compiled by XLA for one set of shapes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from exjax._support.memory import require_memory
from exjax.lowering.evaluator import Evaluator
from exjax.runtime.execution.options import Options
from exjax.runtime.execution.xla_flags import compiler_options
from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.types import TensorType
from exjax_kernels.context import Effects, no_failure


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A Python scalar that leaves a jit as it is."""

    value: Any


class Executable:
    """`run` takes the graph's inputs, like `args`, and the random key or `None`. It gives the outputs and the next key.

    The inputs at `donated` are overwritten, but never by a call that fails. `examples` has the shape and dtype of every
    tensor in the graph, and the value of every scalar.
    """

    def __init__(
        self, graph: Graph, options: Options, args: Sequence[Any], key: Any = None, donated: Collection[int] = ()
    ) -> None:
        ctx, mesh = options.target.context(), options.placement
        scalars = {i: args[i] for i, value in enumerate(graph.inputs) if not isinstance(value.type, TensorType)}
        donated_types = [graph.inputs[index].type for index in donated]
        updates = {value for value in values_in(graph.outputs) if value.type in donated_types}
        is_tensor = [isinstance(value, Value) and isinstance(value.type, TensorType) for value in graph.outputs]
        self.graph = graph
        self.examples: dict[Value, Any] = dict(zip(graph.inputs, map(_example, args)))

        def arrays_of(args: Sequence[Any]) -> Sequence[Any]:
            return [None if index in scalars else arg for index, arg in enumerate(args)] if scalars else args

        def note(node: Node, results: list[Any]) -> None:
            self.examples.update(zip(node.outputs, map(_example, results)))
            # XLA would repeat a write to the state inside each op that reads it, and copy the state for each repeat.
            results[:] = [jax.lax.optimization_barrier(r) if v in updates else r for v, r in zip(node.outputs, results)]

        @jax.jit
        def compute(key: Any, *arrays: Any) -> tuple[list[Any], Any, Any]:
            inputs = (scalars.get(index, array) for index, array in enumerate(arrays))
            run = ctx.threaded(Evaluator(options.target, ctx, note).run)
            effects, results = run(Effects(key, no_failure()), graph, *inputs)
            outputs = [result if tensor else _Static(result) for tensor, result in zip(is_tensor, results)]
            key, failure = effects.key, effects.failure if ctx.checks else None
            if mesh:
                outputs, (key, failure) = (
                    mesh.constrain(graph.outputs, outputs),
                    mesh.constrain([None, None], [key, failure]),
                )
            return outputs, key, failure

        abstract = [None if array is None else options.abstract(array) for array in (key, *arrays_of(args))]
        abstract = mesh.abstract([None, *graph.inputs], abstract) if mesh else abstract
        flags, precheck = compiler_options(graph, options.target.platform), None
        if donated and compute.eval_shape(*abstract)[2] is not None:
            # Checks go first, on their own, so that a failing call donates nothing. Where they would repeat the
            # heavy work, copying the state is the lesser cost.
            lowered = jax.jit(lambda *arrays: compute(*arrays)[2]).lower(*abstract)
            if any(op in lowered.as_text() for op in ("stablehlo.dot_general", "stablehlo.convolution")):
                donated = ()
            else:
                precheck = lowered.compile(flags)
        with jax.default_device(options.device):
            lowered = jax.jit(compute, donate_argnums=[1 + index for index in donated]).lower(*abstract)
        self.compiled = compiled = lowered.compile(flags)
        if options.target.platform == "cpu" and (memory := compiled.memory_analysis()):
            # An accelerator refuses what does not fit. A host hands it out, and kills the process when it is used.
            require_memory(
                memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes, "a call"
            )
        has_scalars = not all(is_tensor)

        def run(args: Sequence[Any], key: Any = None) -> tuple[list[Any], Any]:
            arrays = (key, *arrays_of(args))
            arrays = mesh.moved(arrays, abstract) if mesh else arrays
            if precheck:
                ctx.raise_failure(precheck(*arrays))
            results, key, failure = compiled(*arrays)
            if failure is not None and not precheck:
                ctx.raise_failure(failure)
            return [r.value if isinstance(r, _Static) else r for r in results] if has_scalars else results, key

        self.run = run


def _example(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if hasattr(value, "shape") else value
