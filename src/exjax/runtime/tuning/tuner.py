"""`tune=True`: time the candidate kernels on the device at hand, and keep the fastest that give the same answer."""

from __future__ import annotations

import contextlib
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from exjax._support.atomic import replacing
from exjax._support.progress import progress
from exjax._support.store import cache_directory, digest
from exjax.passes.rewrite import extract
from exjax.runtime.cache.keys import machine_key, thread_count
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax.runtime.execution.tracing import compile_graph
from exjax.runtime.tuning.examples import made_up
from exjax_ir.errors import ExjaxError, InputError
from exjax_ir.graph import Graph, Node, map_args
from exjax_kernels.dtypes import is_inexact
from exjax_kernels.registry import users_kernels

# A graph's inputs, and the random key.
Call = tuple[Sequence[Any], Any]

DEFAULT_SECONDS = 60.0
# A candidate must beat the default by this factor, or noise would decide.
_MARGIN = 0.97
_ROUNDS, _ROUND_SECONDS, _ROUND_CALLS = 5, 0.02, 200


class Tuner:
    """The budget is shared by all the delegates of a program. A step that has begun is finished."""

    def __init__(self, seconds: float) -> None:
        self._left, self._deadline = seconds, 0.0

    @classmethod
    def of(cls, tune: bool | float) -> Tuner | None:
        if not isinstance(tune, int | float) or not tune >= 0:
            raise InputError(f"tune= must be True, False or a budget in seconds, not {tune!r}")
        return cls(DEFAULT_SECONDS if tune is True else tune) if tune else None

    def tune(self, graph: Graph, options: Options, args: Sequence[Any], key: Any) -> Options:
        if not any(_has_choice(node, options) for node in graph.nodes):
            return options
        name = f"{_fingerprint(graph, options, args)}.json"
        if (variants := _recall(name)) is not None:
            recalled = _choosing(options, variants)
            # A user's kernel may have been rewritten since it was chosen.
            needs_check = variants and users_kernels(options.target.registry)
            if not needs_check or _gives_same_answer(graph, options, recalled, (args, key)):
                return recalled
        self._deadline = time.monotonic() + self._left
        try:
            best = self._search(graph, options, (args, key))
        except ExjaxError:  # the inputs break one of the program's checks, so there is nothing to time
            return options
        finally:
            self._left = self._deadline - time.monotonic()
        if self._left > 0:  # a search that was cut short can be bettered
            _remember(name, best.target.variants)
        return best

    def _search(self, graph: Graph, options: Options, call: Call) -> Options:
        executable = compile_graph(graph, options, *call)
        variants: dict[str, str] = {}
        for nodes in progress(_alike(graph, executable, options), "Tuning kernels"):
            if time.monotonic() < self._deadline:
                part, operands = extract(nodes[:1], nodes[0].outputs)
                inputs = [jax.device_put(made_up(executable.examples[v]), options.sharding) for v in operands]
                trials = [_choosing(options, {nodes[0].name: k.variant}) for k in options.target.candidates(nodes[0])]
                if (winner := self._fastest(part, trials, (inputs, None))) is not trials[0]:
                    variants |= {node.name: winner.target.variants[nodes[0].name] for node in nodes}
        # A kernel that wins alone may lose where it keeps XLA from fusing.
        return (
            self._fastest(graph, [options, _choosing(options, variants)], call, "Confirming") if variants else options
        )

    def _fastest(self, graph: Graph, trials: Sequence[Options], call: Call, description: str = "") -> Options:
        """The first trial is the reference, for both the answer and the time."""
        executables = {0: compile_graph(graph, trials[0], *call)}
        expected = executables[0].run(*call)[0]
        for index in progress(range(1, len(trials)), description):
            if time.monotonic() < self._deadline:
                with contextlib.suppress(ExjaxError, jax.errors.JaxRuntimeError):
                    executable = compile_graph(graph, trials[index], *call)
                    if all(map(_agrees, executable.run(*call)[0], expected)):
                        executables[index] = executable
        times: dict[int, list[float]] = defaultdict(list)
        for _ in range(_ROUNDS):
            if len(executables) > 1 and time.monotonic() < self._deadline:
                for index, executable in executables.items():
                    times[index] += _time(executable, call)
        best = min(times, key=lambda i: statistics.median(times[i]) * (1 if i else _MARGIN), default=0)
        return trials[best]


def _recall(name: str) -> dict[str, str] | None:
    try:
        return dict(json.loads((cache_directory() / "tuning" / name).read_bytes())["kernels"])
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def _remember(name: str, variants: Mapping[str, str]) -> None:
    with contextlib.suppress(OSError, ExjaxError):
        folder = cache_directory() / "tuning"
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        with replacing(folder / name) as file:
            file.write(json.dumps({"kernels": variants}).encode())


def _gives_same_answer(graph: Graph, reference: Options, trial: Options, call: Call) -> bool:
    try:
        expected, results = (compile_graph(graph, options, *call).run(*call)[0] for options in (reference, trial))
    except (ExjaxError, jax.errors.JaxRuntimeError):
        return False
    return all(map(_agrees, results, expected))


def _choosing(options: Options, variants: Mapping[str, str]) -> Options:
    return replace(options, target=replace(options.target, variants=variants))


def _has_choice(node: Node, options: Options) -> bool:
    return not node.subgraphs and len(node.inputs) == len(node.tensors) and len(options.target.candidates(node)) > 1


def _alike(graph: Graph, executable: Executable, options: Options) -> list[list[Node]]:
    """The nodes that have a choice of kernels, grouped by op, shapes and arguments."""
    groups = defaultdict(list)
    for node in graph.nodes:
        if _has_choice(node, options):
            groups[node.op, repr(map_args(lambda v: (v.type, executable.examples[v]), node.args))].append(node)
    return list(groups.values())


def _time(executable: Executable, call: Call) -> list[float]:
    times: list[float] = []
    while len(times) < 2 or (sum(times) < _ROUND_SECONDS and len(times) < _ROUND_CALLS):
        start = time.perf_counter()
        jax.block_until_ready(executable.run(*call))
        times.append(time.perf_counter() - start)
    return times


def _agrees(result: Any, expected: Any) -> bool:
    if not isinstance(expected, jax.Array) or not is_inexact(expected.dtype):
        return np.array_equal(result, expected)
    ours, theirs = (np.asarray(array).astype(np.result_type(array.dtype, np.float32)) for array in (result, expected))
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return np.allclose(ours, theirs, 0, scale * min(200 * float(jax.numpy.finfo(expected.dtype).eps), 0.02), True)


def _fingerprint(graph: Graph, options: Options, args: Sequence[Any]) -> str:
    target = options.target
    nodes = [(node.name, node.op, node.args, node.types, target.candidates(node)) for node in graph.walk()]
    inputs = [(value.type, getattr(arg, "shape", arg)) for value, arg in zip(graph.inputs, args)]
    return digest(nodes, inputs, target.precision, machine_key(options.device), thread_count(options.device))
