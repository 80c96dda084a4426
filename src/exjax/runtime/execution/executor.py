"""Running a partitioned graph: its delegates as jitted regions, and the nodes between them one by one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from exjax._support.process import HeldSignals
from exjax._support.weights import place
from exjax.runtime.calling.inputs import is_dynamic
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax.runtime.execution.table import ShapeTable
from exjax_ir.graph import DELEGATE, Graph, Node, Value
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_ir.types import TensorType
from exjax_kernels.context import Effects, no_failure
from exjax_kernels.jax_private import Call

# From operands and the random key, or `None`, to results and the next key.
Run = Callable[[Sequence[Any], Any], tuple[list[Any], Any]]


class Region(ShapeTable):
    """A delegate at run time, called like an `Executable`'s `run`. A call overwrites the operands at `donated`."""

    def __init__(self, graph: Graph, options: Options, donated: Collection[int]) -> None:
        super().__init__(graph, options)
        self.donated = donated
        self._varying = [index for index, value in enumerate(graph.inputs) if is_dynamic(value.type)]

    def __call__(self, args: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
        return self.executable(args, key).run(args, key)

    def executable(self, args: Sequence[Any], key: Any, for_good: bool = False) -> Executable:
        if not self._varying and self.executables:
            return self.executables[()]
        sizes = tuple([args[i].shape if hasattr(args[i], "shape") else repr(args[i]) for i in self._varying])
        return self._find(sizes, (args, key), for_good)

    def _compile(self, call: tuple[Sequence[Any], Any]) -> Executable:
        from exjax.runtime.execution.tracing import compile_graph

        return compile_graph(self.graph, self.options, *call, self.donated)


class _Step(NamedTuple):
    run: Run
    reads: list[int]
    writes: list[int]
    donates: bool = False


class Executor:
    """Values live in numbered slots, so that a call does little but index lists."""

    def __init__(self, method: Program, state: Collection[str], options: Options) -> None:
        """A call takes the buffers of the `state` that the method `reads`, and then the user's inputs.

        It may overwrite the buffers that the method `writes`.
        """
        graph, buffers = method.graph, method.inputs(InputKind.BUFFER)
        self.reads = [name for name in buffers if name in state]
        self.writes = method.mutated(OutputKind.BUFFER_MUTATION)
        self.method, self.options = method, options
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        slots = {value: slot for slot, value in enumerate(values)}
        held = method.weight_inputs
        weights = {value: method.weights[name] for name, value in held.items() if name not in self.reads}
        self._start = [weights.get(value) for value in values]
        self._inputs = [slots[value] for value in (*map(buffers.__getitem__, self.reads), *method.user_inputs.values())]
        written = {buffers[name] for name in self.writes}

        def slot(argument: Any) -> int:
            if isinstance(argument, Value):
                return slots[argument]
            self._start.append(argument)
            return len(self._start) - 1

        self._steps = []
        for node in graph.nodes:
            operands = node.args["operands"] if node.op == DELEGATE else node.inputs
            step: Run = _host_step(node, options)
            if node.op == DELEGATE:
                # Only the last step can donate: a later one might still fail.
                donors = written - set(graph.outputs) if node is graph.nodes[-1] else set()
                donated = [index for index, value in enumerate(operands) if value in donors]
                step = Region(node.args["graph"], options.within(node.name), donated)
            donates = isinstance(step, Region) and bool(step.donated)
            self._steps.append(_Step(step, [*map(slot, operands)], [*map(slot, node.outputs)], donates))
        self.regions = [step.run for step in self._steps if isinstance(step.run, Region)]
        self._outputs = [*map(slot, graph.outputs)]
        counts = Counter(self._outputs)
        # Each output must have memory of its own: the caller may keep one while another is donated or is their input.
        self._copied = [
            index
            for index, value in enumerate(graph.outputs)
            if isinstance(value, Value) and isinstance(value.type, TensorType)
            if value.node is None or counts[slots[value]] > 1
        ]

    def __call__(self, inputs: Sequence[Any], key: Any, keep: Callable[[list[Any], Any], None]) -> list[Any]:
        """`keep` gets the outputs and the next key. No interrupt comes between the loss of the old state and that."""
        env, held = self._environment(inputs), None
        try:
            for run, reads, writes, donates in self._steps:
                operands = [env[slot] for slot in reads]
                if donates:
                    run = run.executable(operands, key).run  # type: ignore[attr-defined]
                    held = held or HeldSignals()
                results, key = run(operands, key)
                for slot, result in zip(writes, results):
                    env[slot] = result
            outputs = [env[slot] for slot in self._outputs]
            for index in self._copied:
                outputs[index] = _copy(outputs[index], self.options)
            keep(outputs, key)
        finally:
            if held:
                held.release()
        return outputs

    def prepare(self, inputs: Sequence[Any], key: Any, for_good: bool = False) -> None:
        """Compile the first delegate for these inputs; the shapes of later ones depend on data."""
        for region, operands, _ in self.delegate_calls(inputs, key, may_run=False):
            region.executable(operands, key, for_good)

    def delegate_calls(self, inputs: Sequence[Any], key: Any, may_run: bool) -> Iterator[tuple[Region, list[Any], Any]]:
        """Each delegate with the operands and the key that a call would give it.

        Reaching one means running the steps before it, which overwrite nothing. Without `may_run`, it stops there.
        """
        env = self._environment(inputs)
        for run, reads, writes, _ in self._steps if self.regions else ():
            operands = [env[slot] for slot in reads]
            if isinstance(run, Region):
                yield run, operands, key
            if not may_run or run is self.regions[-1]:
                return
            results, key = run(operands, key)
            for slot, result in zip(writes, results):
                env[slot] = result

    def shortcut(self, inputs: Sequence[Any]) -> Call | None:
        """For a graph that is just one delegate, which cannot fail: a quicker call for inputs like these."""
        if len(self._steps) != 1 or not self.regions or self._copied or self._outputs != self._steps[0].writes:
            return None
        env, reads = self._environment(inputs), self._steps[0].reads
        executable = self.regions[0].executable([env[slot] for slot in reads], None)
        if executable.checks or executable.numbers or executable.takes_numbers:
            return None
        places = [(reads.index(slot), index) for index, slot in enumerate(self._inputs) if slot in reads]
        return executable.code.bound([self._start[slot] for slot in reads], places, inputs)

    def _environment(self, inputs: Sequence[Any]) -> list[Any]:
        env = self._start.copy()
        for slot, value in zip(self._inputs, inputs):
            env[slot] = value
        return env


def _copy(array: Any, options: Options) -> jax.Array:
    return array.copy() if isinstance(array, jax.Array) else place(array, options.sharding)


def _host_step(node: Node, options: Options) -> Run:
    def run(inputs: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
        from exjax.lowering.evaluator import Evaluator

        if options.placement:  # every device gets the whole of each array, so that each process can read it
            *inputs, key = (place(x, options.sharding) if isinstance(x, jax.Array) else x for x in (*inputs, key))
        ctx = options.target.context(Effects(key, no_failure()))
        # Control flow around a host op becomes Python's own.
        with jax.disable_jit(bool(node.subgraphs)), jax.default_device(options.device):
            results = Evaluator(options.target, ctx).run_node(node, dict(zip(node.inputs, inputs)))
        ctx.raise_failure(ctx.effects.failure)
        # A host function may return its input, or an array that it goes on to change.
        return [_copy(r, options) if isinstance(r, np.ndarray | jax.Array) else r for r in results], ctx.effects.key

    return run
