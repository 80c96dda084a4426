"""Tracing a graph for one set of shapes, and having XLA compile it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from exjax._support.memory import collector_paused
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.outlining import Outliner
from exjax.lowering.shardings import as_computed
from exjax.passes.constants import EXACT_OPTIONS
from exjax.runtime.execution.code import Code
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels import jax_private
from exjax_kernels.context import Effects, no_failure
from exjax_kernels.native.runtime.launch import compiled_meanwhile, kernels_in

_HEAVY_WORK = ("stablehlo.dot_general", "stablehlo.convolution", "custom_call @exjax_")


class Compiler:
    """Compiles a function that runs `graph`, takes arrays like the `operands` and gives a list of arrays.

    An operand is a pair of a value of the graph, a sharding or `None`, and an array. `updates` are the new values of
    the state.
    """

    def __init__(self, graph: Graph, options: Options, operands: Sequence[Any], updates: frozenset[Value]) -> None:
        self.ctx = options.target.context()
        self._graph, self._options, self._updates = graph, options, updates
        self._abstract = [
            jax.ShapeDtypeStruct(
                array.shape,
                array.dtype,
                sharding=where if isinstance(where, jax.sharding.Sharding) else options.sharding_of(where, array.shape),
            )
            for where, array in operands
        ]
        self._examples: dict[Value, Any] = {}
        self._keep_batch_split: Callable[[Node, list[Any]], None] | None = None

    def run_graph(self, *inputs: Any) -> list[Any]:
        """For the function to call while it is traced."""
        self._examples.update(zip(self._graph.inputs, map(_example, inputs)))
        if self._options.placement:
            self._keep_batch_split = self._options.placement.batch_keeper(self._graph, inputs)
        outliner = Outliner(Evaluator(self._options.target, self.ctx, self._note), self._graph, self._updates)
        results = outliner.run(*inputs)
        for node, original in outliner.originals.items():
            self._examples.update(zip(node.outputs, map(self._examples.get, original.outputs)))
        return results

    def _note(self, node: Node, results: list[Any]) -> None:
        self._examples.update(zip(node.outputs, map(_example, results)))
        if self._keep_batch_split:
            self._keep_batch_split(node, results)
        # XLA would repeat a write to the state inside each op that reads it, and copy the state for each repeat.
        for index, value in enumerate(node.outputs):
            if value in self._updates:
                results[index] = jax.lax.optimization_barrier(results[index])

    def placed(self, results: Sequence[tuple[Any, Any]]) -> list[Any]:
        """The function's results, which come with their values as the operands do, each in its place on any mesh."""
        if not self._options.placement:
            return [array for _, array in results]
        sharding_of = self._options.sharding_of
        return [jax.lax.with_sharding_constraint(as_computed(x), sharding_of(value, x.shape)) for value, x in results]

    def lower(
        self, function: Callable[..., Any], donated: Sequence[int] = (), places: Any = None
    ) -> jax.stages.Lowered:
        """`places` are the shardings of the results, unless the function has `placed` them."""
        jitted = jax.jit(function, donate_argnums=donated, keep_unused=True, out_shardings=places)
        with jax.default_device(self._options.device), compiled_meanwhile():
            return jax_private.lower(jitted, self._abstract)

    def compile(self, lowered: jax.stages.Lowered, may_loop: bool = False, **conventions: Any) -> Executable:
        """`may_loop` if the graph may run in a loop. The `conventions` are further fields of the `Executable`."""
        platform = self._options.target.platform
        compiled = lowered.compile(_xla_options(self._graph, platform, may_loop))
        used: Any = compiled.memory_analysis() if platform == "cpu" else None
        executable = Executable(
            self._code(lowered, compiled),
            memory=used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes if used else 0,
            checks=tuple((repr(node), message) for message, node in self.ctx.checks),
            **conventions,
        )
        executable.examples = self._examples
        return executable

    def _code(self, lowered: jax.stages.Lowered, compiled: jax.stages.Compiled) -> Code:
        if self._options.placement:
            return Code(compiled, shardings=[operand.sharding for operand in self._abstract])
        text = lowered.as_text()
        calls = set(re.findall(r"custom_call @([\w.$]+)", text))
        if any("callback" in name for name in calls):
            return Code(compiled)
        operands = [(array.shape, array.dtype) for array in jax.tree.leaves(lowered.args_info)]
        results = [(array.shape, array.dtype) for array in jax.tree.leaves(lowered.out_info)]
        direct = jax_private.unwrap(compiled, self._options.sharding, operands, results)
        uses_lapack = any(name.startswith(("lapack_", "blas_")) for name in calls)
        return Code(compiled, direct, operands, results, uses_lapack, kernels_in(text))


@collector_paused()
def compile_graph(
    graph: Graph, options: Options, args: Sequence[Any], key: Any = None, donated: Collection[int] = ()
) -> Executable:
    """For inputs like `args`. Those at `donated` are overwritten, but never by a call that fails."""
    tensors = [index for index, value in enumerate(graph.inputs) if _is_tensor(value)]
    operands = [*((graph.inputs[index], args[index]) for index in tensors), *[(None, key)] * (key is not None)]
    donated_types = [graph.inputs[index].type for index in donated]
    updates = frozenset(value for value in values_in(graph.outputs) if value.type in donated_types)
    compiler, examples = Compiler(graph, options, operands, updates), [*map(_example, args)]
    ctx = compiler.ctx
    numbers: dict[int, Any] = {}

    @jax.jit
    def compute(*arrays: Any) -> list[Any]:
        given = dict(zip(tensors, arrays))
        inputs = (given.get(index, example) for index, example in enumerate(examples))
        effects = Effects(None if key is None else arrays[-1], no_failure())
        effects, results = ctx.threaded(compiler.run_graph)(effects, *inputs)
        numbers.update((i, result) for i, result in enumerate(results) if not _is_tensor(graph.outputs[i]))
        named = [(value, result) for value, result in zip(graph.outputs, results) if _is_tensor(value)]
        named += [(None, effects.key)] * (key is not None) + [(None, effects.failure)] * bool(ctx.checks)
        return compiler.placed(named)

    precheck = None
    if donated:
        # Checks go first, on their own, so that a failing call donates nothing. Where they would repeat the heavy work,
        # copying the state is the lesser cost.
        lowered = compiler.lower(lambda *arrays: compute(*arrays)[-1:][: len(ctx.checks)])
        if ctx.checks and any(op in lowered.as_text() for op in _HEAVY_WORK):
            donated = ()
        elif ctx.checks:
            precheck = compiler.compile(lowered).code
    lowered = compiler.lower(compute, [tensors.index(index) for index in donated])
    return compiler.compile(lowered, precheck=precheck, takes_numbers=len(tensors) < len(args), numbers=numbers)


def _xla_options(graph: Graph, platform: str, may_loop: bool) -> dict[str, Any]:
    options: dict[str, Any] = dict(EXACT_OPTIONS)
    if platform == "cpu":
        # This pass drops barriers before fusion, and keeping ops from fusing is what some of ours are for.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
        if may_loop:
            # Before the loop, XLA would widen whole weights at every call, such as a bfloat16 table for one row of it.
            options["xla_disable_hlo_passes"] += ",while-loop-invariant-code-motion"
        # Eigen spreads a convolution over threads better, and YNNPACK would fuse a CNN's last stage into its pooling.
        if sum(node.has(Trait.CONVOLUTION) for node in graph.walk()) > 2:
            options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return options


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Value) and isinstance(argument.type, TensorType)


def _example(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if hasattr(value, "shape") else value
