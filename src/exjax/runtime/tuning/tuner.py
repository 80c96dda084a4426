"""`tune=True`: time the candidate kernels on the device at hand, and keep the fastest that give the same answer."""

from __future__ import annotations

import contextlib
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from exjax._support.progress import progress
from exjax._support.store import NOTE, Store, cache_directory, digest
from exjax.passes.rewrite import extract
from exjax.runtime.cache.keys import machine_key, thread_count
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.executor import Region
from exjax.runtime.execution.options import Options
from exjax.runtime.execution.tracing import compile_graph
from exjax.runtime.tuning.examples import made_up
from exjax_ir.errors import ExjaxError, InputError
from exjax_ir.graph import Graph, Node, map_args
from exjax_kernels.dtypes import is_inexact
from exjax_kernels.registry import users_kernels

# A graph's inputs, and the random key.
Call = tuple[Sequence[Any], Any]
# The variant of kernel for each node that does not take its default, by the node's name.
Choices = dict[str, str]

DEFAULT_SECONDS = 60.0
# A candidate must beat the default by this factor, or noise would decide.
_MARGIN = 0.97
_ROUNDS, _ROUND_SECONDS, _ROUND_CALLS = 5, 0.02, 200


class Tuner:
    """The budget is shared by all the delegates of a program. A step that has begun is finished."""

    def __init__(self, seconds: float) -> None:
        self._budget, self._left, self._deadline = seconds, seconds, 0.0
        self._tuned: set[Region] = set()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, tune: bool | float) -> Tuner | None:
        if not isinstance(tune, int | float) or not tune >= 0:
            raise InputError(f"tune= must be True, False or a budget in seconds, not {tune!r}")
        return cls(DEFAULT_SECONDS if tune is True else float(tune)) if tune else None

    def tune(self, calls: Iterable[tuple[Region, Sequence[Any], Any]]) -> None:
        """Give each delegate its kernels, before it is compiled. Those for its first operands serve all shapes."""
        with self._lock:
            for region, operands, key in calls:
                if region not in self._tuned:
                    choose = partial(self._choose, region.graph, region.options, (operands, key))
                    # The cache keeps choices by their budget, since a larger one may find better ones.
                    region.options = region.options.using_kernels(region.options.code(("tune", self._budget), choose))
                    self._tuned.add(region)

    def _choose(self, graph: Graph, options: Options, call: Call) -> Choices:
        if not any(_has_choice(node, options) for node in graph.nodes):
            return {}
        name = _fingerprint(graph, options, call[0]) + NOTE
        if (recalled := _recall(name)) is not None:
            # A user's kernel may have been rewritten since it was chosen.
            needs_check = recalled and users_kernels(options.target.registry)
            if not needs_check or _gives_same_answer(graph, options, recalled, call):
                return recalled
        self._deadline = time.monotonic() + self._left
        try:
            best = self._search(graph, options, call)
        except ExjaxError:  # the inputs break one of the program's checks, so there is nothing to time
            return {}
        finally:
            self._left = self._deadline - time.monotonic()
        if self._left > 0:  # a search that was cut short can be bettered
            with contextlib.suppress(OSError, ExjaxError):
                Store(cache_directory()).write(name, best)
        return best

    def _search(self, graph: Graph, options: Options, call: Call) -> Choices:
        executable = compile_graph(graph, options, *call)
        choices: Choices = {}
        for nodes in progress(_alike(graph, executable, options), "Tuning kernels"):
            if time.monotonic() < self._deadline:
                first = nodes[0]
                part, operands = extract([first], first.outputs)
                inputs = [jax.device_put(made_up(executable.examples[v]), options.sharding) for v in operands]
                trials = [{first.name: kernel.variant} for kernel in options.target.candidates(first)]
                if (winner := self._fastest(part, options, trials, (inputs, None))) is not trials[0]:
                    choices |= {node.name: winner[first.name] for node in nodes}
        # A kernel that wins alone may lose where it keeps XLA from fusing.
        return self._fastest(graph, options, [{}, choices], call, "Confirming") if choices else {}

    def _fastest(
        self, graph: Graph, options: Options, trials: Sequence[Choices], call: Call, description: str = ""
    ) -> Choices:
        """The first trial is the reference, for both the answer and the time."""
        executables = {0: compile_graph(graph, options.using_kernels(trials[0]), *call)}
        expected = executables[0].run(*call)[0]
        for index in progress(range(1, len(trials)), description):
            if time.monotonic() < self._deadline:
                with contextlib.suppress(ExjaxError, jax.errors.JaxRuntimeError):
                    executable = compile_graph(graph, options.using_kernels(trials[index]), *call)
                    if all(map(_agrees, executable.run(*call)[0], expected)):
                        executables[index] = executable
        times: dict[int, list[float]] = defaultdict(list)
        for _ in range(_ROUNDS):
            if len(executables) > 1 and time.monotonic() < self._deadline:
                for index, executable in executables.items():
                    times[index] += _time(executable, call)
        best = min(times, key=lambda i: statistics.median(times[i]) * (1 if i else _MARGIN), default=0)
        return trials[best]


def _recall(name: str) -> Choices | None:
    with contextlib.suppress(OSError):
        if note := Store(cache_directory()).read(name):
            return note.header
    return None


def _gives_same_answer(graph: Graph, options: Options, choices: Choices, call: Call) -> bool:
    try:
        expected = compile_graph(graph, options, *call).run(*call)[0]
        results = compile_graph(graph, options.using_kernels(choices), *call).run(*call)[0]
    except (ExjaxError, jax.errors.JaxRuntimeError):
        return False
    return all(map(_agrees, results, expected))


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
