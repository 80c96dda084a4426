"""A delegate at run time: one `jax.jit`, compiled once for each shape that it meets."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from exjax.lowering.evaluator import Evaluator
from exjax.runtime.inputs import is_dynamic
from exjax.runtime.options import Options
from exjax_ir.graph import Graph
from exjax_ir.types import TensorType
from exjax_kernels.context import Context, Effects, no_failure

CACHED_SHAPES = 64


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A Python scalar that leaves a jit as it is."""

    value: Any


class Region:
    """Takes the graph's inputs and then the random key or `None`; returns its outputs and then the next key.

    The inputs at `donated` are overwritten, but never by a call that fails.
    """

    def __init__(self, graph: Graph, options: Options, donated: Collection[int] = ()) -> None:
        self.graph, self.options, self.donated = graph, options, donated
        types = [value.type for value in graph.inputs]
        self._varying = [index for index, type in enumerate(types) if is_dynamic(type)]
        self._scalars = [index for index, type in enumerate(types) if not isinstance(type, TensorType)]
        self._executables: OrderedDict[tuple[Any, ...], Callable[..., list[Any]]] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> list[Any]:
        return self.executable(args)(*args)

    def executable(self, args: Sequence[Any]) -> Callable[..., list[Any]]:
        sizes = (
            tuple([getattr(args[i], "shape", None) or repr(args[i]) for i in self._varying]) if self._varying else ()
        )
        with self._lock:
            if sizes not in self._executables:
                self._executables[sizes] = self._compile(args)
                if len(self._executables) > CACHED_SHAPES:
                    self._executables.popitem(last=False)
            self._executables.move_to_end(sizes)
            return self._executables[sizes]

    def _compile(self, args: Sequence[Any]) -> Callable[..., list[Any]]:
        options, graph, scalars = self.options, self.graph, {index: args[index] for index in self._scalars}
        ctx, mesh = Context(options.target.platform, options.precision), options.placement

        def arrays_of(args: Sequence[Any]) -> Sequence[Any]:
            return [None if index in scalars else arg for index, arg in enumerate(args)] if scalars else args

        @jax.jit
        def compute(*arrays: Any) -> tuple[list[Any], Any]:
            *inputs, key = (scalars.get(index, array) for index, array in enumerate(arrays))
            run = ctx.threaded(Evaluator(options.target, ctx).run)
            effects, results = run(Effects(key, no_failure()), graph, *inputs)
            wrapped = [r if isinstance(v.type, TensorType) else _Static(r) for v, r in zip(graph.outputs, results)]
            outputs = [*wrapped, effects.key, effects.failure if ctx.checks else None]
            *outputs, failure = mesh.constrain([*graph.outputs, None, None], outputs) if mesh else outputs
            return outputs, failure

        examples = [None if array is None else options.abstract(array) for array in arrays_of(args)]
        examples = mesh.abstract([*graph.inputs, None], examples) if mesh else examples
        donated, precheck = tuple(self.donated), None
        if donated and compute.eval_shape(*examples)[1] is not None:
            # Checks go first, on their own, so that a failing call donates nothing. Where they would repeat the
            # heavy work, copying the state is the lesser cost.
            lowered = jax.jit(lambda *arrays: compute(*arrays)[1]).lower(*examples)
            if any(op in lowered.as_text() for op in ("stablehlo.dot_general", "stablehlo.convolution")):
                donated = ()
            else:
                precheck = lowered.compile(options.compiler_options(graph))
        with jax.default_device(options.device):
            lowered = jax.jit(compute, donate_argnums=donated).lower(*examples)
        compiled = lowered.compile(options.compiler_options(graph))
        has_scalars = not all(isinstance(value.type, TensorType) for value in graph.outputs)

        def run(*args: Any) -> list[Any]:
            arrays = arrays_of(args)
            if precheck:
                ctx.raise_failure(precheck(*arrays))
            results, failure = compiled(*arrays)
            if failure is not None and not precheck:
                ctx.raise_failure(failure)
            return [r.value if isinstance(r, _Static) else r for r in results] if has_scalars else results

        return mesh.placing(run, examples) if mesh else run
