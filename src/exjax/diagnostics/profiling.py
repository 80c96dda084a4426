"""Where a loaded program's time goes, from XLA's own trace of the real, fused computation."""

from __future__ import annotations

import itertools
import math
import re
import tempfile
import timeit
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from exjax.backends.xla import XLA
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.scopes import label, shift_in
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.table import ShapeTable
from exjax.runtime.loaded import LoadedProgram
from exjax_ir.graph import Node
from exjax_kernels.context import Effects

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.\-]+) = (.*)$", re.MULTILINE)
_NAME = re.compile(r"%([\w.\-]+)")


@dataclass(frozen=True)
class Instruction:
    """One of HLO's: the node behind it, and the instructions that it reads, seen through those that only relabel."""

    node: Node | None
    sources: list[str]


@dataclass(frozen=True)
class Span:
    """One fused XLA operation, put down to the node that gives its result."""

    node: Node | None
    operation: str
    start: float
    seconds: float


@dataclass(frozen=True)
class NodeProfile:
    """Per call. `bytes` is the size of the node's operands and results, even if it touches only a part of them."""

    node: Node | None
    seconds: float
    flops: float
    bytes: int


def trace(loaded: LoadedProgram, call: Callable[[], Any], calls: int) -> list[Span]:
    """`call` runs the program once. It has done so before, and nothing else has been compiled since the load."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(calls):
                jax.block_until_ready(call())
        data = jax.profiler.ProfileData.from_serialized_xspace(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    instructions = {name: i for pair in _executables(loaded) for name, i in _instructions(*pair).items()}
    return spans_of([event for plane in data.planes for line in plane.lines for event in line.events], instructions)


def spans_of(events: list[Any], instructions: Mapping[str, Instruction]) -> list[Span]:
    """On a CPU, an operation hands its work to a pool of threads, and a second event marks its end.

    That mark comes late when the last thread goes straight on to the next operation, so the first use counts too.
    """
    spans: list[Span] = []
    started: dict[str, int] = {}
    first_use: dict[int, float] = {}
    for event in sorted(events, key=lambda event: event.start_ns):
        now = event.start_ns / 1e9
        if (operation := dict(event.stats).get("hlo_op", "")) in instructions:
            for source in filter(started.__contains__, instructions[operation].sources):
                first_use.setdefault(started[source], now)
            started[operation] = len(spans)
            spans.append(Span(instructions[operation].node, operation, now, event.duration_ns / 1e9))
        elif (index := started.pop(event.name.removeprefix("end: "), None)) is not None:
            spans[index] = replace(spans[index], seconds=first_use.get(index, now) - spans[index].start)
    return spans


def by_node(loaded: LoadedProgram, spans: list[Span], calls: int) -> list[NodeProfile]:
    """The slowest first. Operations that overlap share the time that they take together."""
    seconds: dict[Node | None, float] = dict.fromkeys((span.node for span in spans), 0.0)
    edges = sorted(
        [(s.start, 1, i) for i, s in enumerate(spans)] + [(s.start + s.seconds, 2, i) for i, s in enumerate(spans)]
    )
    active: set[int] = set()
    for (time, _, index), (next_time, _, _) in itertools.pairwise(edges):
        active ^= {index}
        for running in active:
            seconds[spans[running].node] += (next_time - time) / len(active) / calls
    work: dict[Node | None, tuple[float, int]] = {
        node: cost for table, executable in _executables(loaded) for node, cost in _work(table, executable, seconds)
    }
    profiles = [NodeProfile(node, time, *work.get(node, (0, 0))) for node, time in seconds.items()]
    return sorted(profiles, key=lambda profile: -profile.seconds)


def by_module(profiles: list[NodeProfile]) -> Counter[str]:
    """Seconds in each module, with those of the modules inside it."""
    seconds: Counter[str] = Counter()
    for profile in profiles:
        parts = profile.node.source.module.split(".") if profile.node and profile.node.source.module else []
        for depth in range(1, len(parts) + 1):
            seconds[".".join(parts[:depth])] += profile.seconds  # type: ignore[assignment]
    return seconds


def measure_peaks(device: jax.Device) -> tuple[float, float]:
    """FLOP/s in a large float32 product, and bytes per second in a pass over an array that no cache holds."""
    size, length = (2048, 2**26) if device.platform == "cpu" else (8192, 2**29)
    matrix, vector = jnp.ones((size, size), "float32", device=device), jnp.ones(length, "float32", device=device)
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    increment = jax.jit(lambda v: v + 1, donate_argnums=0)

    def stream() -> None:
        nonlocal vector
        vector = increment(vector).block_until_ready()

    def fastest(fn: Callable[[], Any]) -> float:
        return min(timeit.repeat(fn, number=1, repeat=6))

    return 2 * size**3 / fastest(lambda: product(matrix).block_until_ready()), 2 * 4 * length / fastest(stream)


def _executables(loaded: LoadedProgram) -> Iterator[tuple[ShapeTable, Executable]]:
    return ((table, executable) for table in loaded.tables for executable in table.executables.values())


def _instructions(table: ShapeTable, executable: Executable) -> dict[str, Instruction]:
    """The evaluator names its scopes after the nodes. An instruction that lost its name takes that of its user."""
    nodes = table.graph.nodes
    places = {label(node): index for index, node in enumerate(nodes)}
    parsed = [
        (name, text, _NAME.findall(text)) for name, text in _INSTRUCTION.findall(executable.code.compiled.as_text())
    ]
    owners: dict[str, Node | None] = {}
    for name, text, operands in reversed(parsed):
        scopes = "".join(re.findall(r'op_name="([^"]*)"', text)).split("/")
        shift = shift_in(scopes)
        owners[name] = next((nodes[places[scope] + shift] for scope in scopes if scope in places), owners.get(name))
        for operand in operands:
            owners.setdefault(operand, owners[name])
    instructions, relabelled = {}, dict[str, list[str]]()
    for name, text, operands in parsed:
        # A region, or a client's loop around the method, would count the time of all that is in it again.
        if 'inlineable="false"' in text or (" while(" in text and owners[name] is None):
            continue
        instructions[name] = Instruction(owners[name], [s for used in operands for s in relabelled.get(used, [used])])
        if " bitcast(" in text or " get-tuple-element(" in text:
            relabelled[name] = instructions[name].sources
    return instructions


def _work(table: ShapeTable, executable: Executable, wanted: Any) -> Iterator[tuple[Node, tuple[float, int]]]:
    """XLA's own count of each node's arithmetic, which it has only for its own kernels, and the node's bytes."""
    target, examples = replace(table.options.target, backend=XLA), executable.examples
    for node in filter(wanted.__contains__, table.graph.nodes):

        def alone(key: jax.Array, *arrays: Any, node: Node = node) -> list[Any]:
            env = {value: examples[value] for value in node.inputs} | dict(zip(node.tensors, arrays))
            return Evaluator(target, target.context(Effects(key))).run_node(node, env)

        with jax.enable_x64(True):
            lowered = jax.jit(alone).lower(jax.ShapeDtypeStruct((2,), "uint32"), *map(examples.get, node.tensors))
        arrays = [examples[value] for value in (*node.tensors, *node.outputs) if hasattr(examples[value], "shape")]
        moved = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        yield node, ((lowered.cost_analysis() or {}).get("flops", 0), moved)
