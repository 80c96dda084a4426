"""Compute, once, what depends only on weights that never change."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from exjax._support.deferred import as_type
from exjax._support.progress import progress
from exjax._support.weights import place, place_computed
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.rewrite import constant_weights, extract, foldable_weights, relink, with_graph
from exjax.passes.stacks import packer
from exjax_ir.graph import Graph, Node, Value, map_args, map_values, values_in
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType
from exjax_kernels.context import Context, Effects, no_failure
from exjax_kernels.dtypes import FLOATS
from exjax_kernels.on_host import host_registry
from exjax_kernels.workers import Workers

# A result may outgrow its operands only up to this size: a broadcast is cheaper computed.
_SMALL_BYTES = 2**20
_NUMPY_BYTES = 2**22
_THREADS = 2  # each holds a weight twice for a moment
EXACT_OPTIONS = {"xla_allow_excess_precision": False}
# Each part runs a few times at most, and XLA's older emitters, which later versions drop, compile three times as fast.
_QUICK_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}


def fold_constants(program: Program, target: Target) -> Program:
    program = _with_kept_narrowed(program, target) if target.kept else program
    graph, weights, foldable = program.graph, foldable_weights(program, target), foldable_nodes(program, target)
    needed = {*values_in(graph.outputs), *(v for node in graph.nodes if node not in foldable for v in node.inputs)}

    earlier = {} if target.folded is None else target.folded
    parts, outputs_by_key = {}, []
    # The largest go first: a part's operands and results are in memory together, and least else is at the start.
    for nodes in sorted(_components(foldable), key=lambda nodes: -_bytes(nodes[-1].outputs)):
        outputs = [value for node in nodes for value in node.outputs if value in needed]
        part, operands = extract(nodes, outputs)
        arrays = [weights[value] for value in operands]
        outputs_by_key.append((key := (_structure(part), *map(id, arrays)), outputs))
        if key not in earlier:
            parts[key] = part, arrays
    for key, results in _computed(parts, target).items():
        earlier[key] = results, parts[key][1]  # the operands keep their ids only while they live
    folded = {value: array for key, outputs in outputs_by_key for value, array in zip(outputs, earlier[key][0])}

    # A folded value becomes an input of the same name and type.
    inputs = {value: Value(value.name, value.type) for value in folded}
    kept = [node for node in graph.nodes if node not in foldable]
    rebuilt = relink([*graph.inputs, *inputs.values()], kept, graph.outputs, inputs)
    return remove_dead_code(with_graph(program, rebuilt, {inputs[v]: array for v, array in folded.items()}), target)


def _with_kept_narrowed(program: Program, target: Target) -> Program:
    """A kept weight that is only ever cast to a narrower type gets that type, to which it is cast as it is read."""
    graph, users, constant = program.graph, program.graph.users(), constant_weights(program)
    weights, shared = dict(program.weights), {} if target.folded is None else target.folded
    inputs, casts = {}, {}
    for name, value in program.weight_inputs.items():
        user = users[value][0] if len(users[value]) == 1 and name in target.kept and value in constant else None
        if not user or not user.has(Trait.CAST) or target.is_overridden(user) or None in users[user.output]:
            continue
        dtype = user.output.tensor.dtype
        if dtype in FLOATS and dtype.itemsize < value.tensor.dtype.itemsize and value.tensor.is_floating:
            inputs[value] = casts[user.output] = Value(value.name, value.tensor.with_dtype(dtype))
            weights[name] = shared.setdefault((dtype, id(weights[name])), as_type(weights[name], dtype))
    nodes = [node for node in graph.nodes if casts.keys().isdisjoint(node.outputs)]
    rebuilt = relink([inputs.get(value, value) for value in graph.inputs], nodes, graph.outputs, casts)
    return replace(program, graph=rebuilt, weights=weights)


def _computed(parts: Mapping[Any, tuple[Graph, list[Any]]], target: Target) -> dict[Any, list[Any]]:
    """NumPy's parts run on other threads while this one has XLA compile the rest. A key starts with the structure."""
    workers = Workers(_THREADS)
    started = {key: workers.submit(run, *arrays) for key, (part, arrays) in parts.items() if (run := _in_numpy(part))}
    compiled: dict[Any, Callable[..., list[Any]]] = {}  # a model repeats its layers
    try:
        return {
            key: started[key].result()
            if key in started
            else compiled.setdefault(key[0], _runner(parts[key][0], target))(*parts[key][1])
            for key in progress(sorted(parts, key=started.__contains__), "Preparing weights")
        }
    finally:
        wait([future for future in started.values() if not future.cancel()])


def foldable_nodes(program: Program, target: Target) -> dict[Node, None]:
    """In their order. For training there are none: the caller's `jit` folds what it can, with or without x64."""
    constant, foldable = set(foldable_weights(program, target)), dict[Node, None]()
    for node in () if target.is_trainable else program.graph.nodes:
        if constant.issuperset(node.inputs) and _worth_folding(node, target):
            foldable[node] = None
            constant.update(node.outputs)
    return foldable


def _worth_folding(node: Node, target: Target) -> bool:
    types = [value.type for value in (*node.inputs, *node.outputs)]
    if not node.outputs or not all(isinstance(type, TensorType) and type.is_static for type in types):
        return False
    # A user's kernel may do anything, such as draw random numbers.
    if node.subgraphs or node.has(Trait.RANDOM) or target.needs_host(node) or target.is_overridden(node):
        return False
    # However small each quantized weight is, it stays so.
    allowance = 0 if node.has(Trait.DECOMPRESS) else _SMALL_BYTES
    return _bytes(node.outputs) <= max(_bytes(node.inputs), allowance)


def _bytes(values: Iterable[Value]) -> int:
    return sum(math.prod(value.tensor.shape) * value.tensor.dtype.itemsize for value in values)  # type: ignore[misc]


def _components(nodes: dict[Node, None]) -> list[list[Node]]:
    """The nodes, in their order, grouped by what they pass to each other."""
    leaders = {node: node for node in nodes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in nodes:
        for value in node.inputs:
            if value.node:
                leaders[leader(value.node)] = leader(node)
    groups = defaultdict(list)
    for node in nodes:
        groups[leader(node)].append(node)
    return list(groups.values())


def _structure(graph: Graph) -> str:
    """Equal for graphs that differ only in names."""
    values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
    labels = {value: [number, value.type] for number, value in enumerate(values)}
    nodes = [(node.op, map_args(labels.get, node.args), node.types) for node in graph.nodes]
    return repr((nodes, map_values(labels.get, graph.outputs)))


def _in_numpy(graph: Graph) -> Callable[..., list[Any]] | None:
    """Packing is quick in NumPy, but XLA transposes a large matrix several times as fast."""
    outputs, target = values_in(graph.outputs), Target(host_registry)
    is_quick = any(value.tensor.packing for value in outputs) or _bytes(outputs) <= _NUMPY_BYTES
    pack_stack = packer(graph)
    if not pack_stack and (not is_quick or not all(map(target.select, graph.nodes))):
        return None

    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def run(*weights: Any) -> list[Any]:
        with jax.enable_x64(True), jax.default_device(device), np.errstate(all="ignore"):
            if pack_stack:
                return pack_stack(*weights)
            return place_computed(partial(Evaluator(target, Context()).run, graph), weights)

    return run


def _runner(graph: Graph, target: Target) -> Callable[..., list[Any]]:
    ctx = Context(target.platform, machine=target.backend.machine)
    is_small = _bytes(value for node in graph.nodes for value in node.outputs) <= _NUMPY_BYTES

    @partial(jax.jit, compiler_options=EXACT_OPTIONS | _QUICK_OPTIONS | (_UNOPTIMIZED if is_small else {}))
    def compute(*weights: jax.Array) -> tuple[Effects, list[Any]]:
        return ctx.threaded(Evaluator(target, ctx).run)(Effects(failure=no_failure()), graph, *weights)

    def run(*weights: Any) -> list[Any]:
        with jax.enable_x64(True):
            effects, results = compute(*map(place, weights))
        # This also waits, so that only one part's operands are in memory at a time.
        ctx.raise_failure(effects.failure)
        return results

    return run
