"""Tracing a delegate's graph for one set of shapes, and having XLA compile it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from exjax._support.memory import collector_paused
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.outlining import Outliner
from exjax.runtime.execution.code import Code, CodeInJax
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax.runtime.execution.xla_flags import compiler_options
from exjax.runtime.sharding.meshes import Placement
from exjax_ir.graph import Graph, Node, Value, values_in
from exjax_ir.types import TensorType
from exjax_kernels import jax_private
from exjax_kernels.context import Effects, no_failure
from exjax_kernels.native.runtime.launch import compiled_meanwhile, kernels_in

_HEAVY_WORK = ("stablehlo.dot_general", "stablehlo.convolution", "custom_call @exjax_")


@collector_paused()
def compile_graph(
    graph: Graph, options: Options, args: Sequence[Any], key: Any = None, donated: Collection[int] = ()
) -> Executable:
    """For inputs like `args`. Those at `donated` are overwritten, but never by a call that fails."""
    ctx, mesh = options.target.context(), options.placement
    tensors = [index for index, value in enumerate(graph.inputs) if _is_tensor(value)]
    donated_types = [graph.inputs[index].type for index in donated]
    updates = frozenset(value for value in values_in(graph.outputs) if value.type in donated_types)
    examples: dict[Value, Any] = dict(zip(graph.inputs, map(_example, args)))
    numbers: dict[int, Any] = {}

    def note(node: Node, results: list[Any]) -> None:
        examples.update(zip(node.outputs, map(_example, results)))
        # XLA would repeat a write to the state inside each op that reads it, and copy the state for each repeat.
        results[:] = [jax.lax.optimization_barrier(r) if v in updates else r for v, r in zip(node.outputs, results)]

    @jax.jit
    def compute(*arrays: Any) -> list[Any]:
        given, outliner = dict(zip(tensors, arrays)), Outliner(Evaluator(options.target, ctx, note), graph, updates)
        inputs = (given.get(index, examples[value]) for index, value in enumerate(graph.inputs))
        effects = Effects(None if key is None else arrays[-1], no_failure())
        effects, results = ctx.threaded(outliner.run)(effects, *inputs)
        for node, original in outliner.originals.items():
            examples.update(zip(node.outputs, map(examples.get, original.outputs)))
        numbers.update((i, result) for i, result in enumerate(results) if not _is_tensor(graph.outputs[i]))
        named = [(value, result) for value, result in zip(graph.outputs, results) if _is_tensor(value)]
        named += [(None, effects.key)] * (key is not None) + [(None, effects.failure)] * bool(ctx.checks)
        values, results = [value for value, _ in named], [result for _, result in named]
        return mesh.constrain(values, results) if mesh else results

    operands = [*((graph.inputs[index], args[index]) for index in tensors), *[(None, key)] * (key is not None)]
    abstract = [options.abstract(array) for _, array in operands]
    abstract = mesh.abstract([value for value, _ in operands], abstract) if mesh else abstract
    flags, precheck = compiler_options(graph, options.target.platform), None
    if donated:
        # Checks go first, on their own, so that a failing call donates nothing. Where they would repeat the heavy work,
        # copying the state is the lesser cost.
        lowered = lower(lambda *arrays: compute(*arrays)[-1:][: len(ctx.checks)], abstract, options.device)
        if ctx.checks and any(op in lowered.as_text() for op in _HEAVY_WORK):
            donated = ()
        elif ctx.checks:
            precheck = to_code(lowered, flags, options.sharding)
    lowered = lower(compute, abstract, options.device, [tensors.index(index) for index in donated])
    code = to_code(lowered, flags, options.sharding)
    used = code.compiled.memory_analysis() if code.compiled and options.target.platform == "cpu" else None
    executable = Executable(
        _OnMesh(code, mesh, abstract) if mesh else code,
        _OnMesh(precheck, mesh, abstract) if mesh and precheck else precheck,
        len(tensors) < len(args),
        numbers,
        tuple((repr(node), message) for message, node in ctx.checks),
        used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes if used else 0,
    )
    executable.examples = examples
    return executable


def lower(
    function: Callable[..., Sequence[Any]], abstract: Sequence[Any], device: jax.Device, donated: Sequence[int] = ()
) -> jax.stages.Lowered:
    """For a function from arrays to a list of them. Its code will take those arrays and no others."""
    jitted = jax.jit(function, donate_argnums=donated, keep_unused=True)
    with jax.default_device(device), compiled_meanwhile():
        return jax_private.lower(jitted, abstract)


def to_code(lowered: jax.stages.Lowered, flags: Mapping[str, Any], sharding: jax.sharding.Sharding) -> Code | CodeInJax:
    compiled, text = lowered.compile(dict(flags)), lowered.as_text()
    calls = sorted(set(re.findall(r"custom_call @([\w.$]+)", text)))
    if isinstance(sharding, jax.sharding.NamedSharding) or any("callback" in name for name in calls):
        return CodeInJax(compiled)
    operands, results = (
        [(a.shape, a.dtype) for a in jax.tree.leaves(x)] for x in (lowered.args_info, lowered.out_info)
    )
    loaded = jax_private.unwrap(compiled, sharding, operands, results)
    return Code(loaded, operands, results, calls, kernels_in(text), compiled) if loaded else CodeInJax(compiled)


class _OnMesh:
    def __init__(self, code: Code | CodeInJax, mesh: Placement, abstract: Sequence[Any]) -> None:
        self.compiled, self._code, self._mesh, self._abstract = code.compiled, code, mesh, abstract
        self.loaded = code.loaded

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        return self._code(self._mesh.moved(arrays, self._abstract))


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Value) and isinstance(argument.type, TensorType)


def _example(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if hasattr(value, "shape") else value
