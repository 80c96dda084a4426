"""Tracing a graph so that its cost grows no faster than the graph.

A block that repeats is traced and emitted once, as a function that XLA inlines. A long graph becomes regions that XLA
does not inline, since some of its passes take quadratic time in the length of one computation.

A block's function names its modules from the one that it is called in, so that each layer shows its own path.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from exjax.lowering.blocks import find_blocks, kind_of, wiring
from exjax.lowering.calls import traced_once
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.scopes import Path, differing_starts, module_scope, names_below
from exjax_ir.graph import Graph, Node, Value, is_tensor, map_values, values_in
from exjax_kernels.context import Effects

# A graph of more than twice this many nodes is cut into regions of at least this many.
REGION_NODES = 512


@dataclass
class _Function:
    """What the trace of the nodes in `span` left: the Python numbers among its results, and its checks."""

    span: range
    call: Callable[..., Any] = field(init=False)
    numbers: dict[Value, Any] = field(default_factory=dict)
    checks: list[tuple[str, Node | None]] = field(default_factory=list)


class Outliner:
    """Runs a graph as the evaluator does, but only under `jit`. The evaluator observes the first of like blocks only.

    `marked` values are those that its observer treats differently from others of their type.
    """

    def __init__(self, evaluator: Evaluator, graph: Graph, marked: frozenset[Value] = frozenset()) -> None:
        self._evaluator, self._graph, target = evaluator, graph, evaluator.target
        numbers: dict[Hashable, int] = {}

        def kind(node: Node) -> Hashable:
            # A user's kernel may look at anything of its node.
            if any(map(target.is_overridden, _walk([node]))):
                return node
            return kind_of(node), target.variants.get(node.name), tuple(value in marked for value in node.outputs)

        self._kinds = [numbers.setdefault(kind(node), len(numbers)) for node in graph.nodes]
        self._modules = dict(self._by_module(find_blocks(self._kinds)))
        self._blocks = {block.start: block for block in self._modules}
        self._last_use = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs}
        self._last_use |= dict.fromkeys(values_in(graph.outputs), len(graph.nodes))
        self._functions: dict[Hashable, _Function] = {}
        self.originals: dict[Node, Node] = {}  # for each node that was not traced, the one that was in its place

    def run(self, *args: Any) -> list[Any]:
        env, whole = dict(zip(self._graph.inputs, args, strict=True)), range(len(self._graph.nodes))
        if len(whole) <= 2 * REGION_NODES:
            self._run_steps(self._evaluator, whole, env)
        else:
            start = 0
            for step in self._steps(whole):
                if step.stop - start >= REGION_NODES or step.stop == len(whole):
                    self._call(self._evaluator, range(start, step.stop), env, is_region=True)
                    start = step.stop
        return list(map_values(env.__getitem__, self._graph.outputs))

    def _by_module(self, blocks: Sequence[range]) -> Iterator[tuple[range, Path]]:
        """The blocks, each with the module that sets it apart from its like. One that spans several is cut."""
        alike = defaultdict(list)
        for block in blocks:
            alike[tuple(self._kinds[block.start : block.stop])].append(block)
        for group in alike.values():
            start = 0
            for modules, run in itertools.groupby(map(differing_starts, zip(*map(self._nodes, group)))):
                stop = start + len(list(run))
                yield from ((block[start:stop], module) for block, module in zip(group, modules))
                start = stop

    def _steps(self, span: range) -> Iterator[range]:
        """Blocks, and the single nodes between them."""
        start = span.start
        while start < span.stop:
            yield (step := self._blocks.get(start, range(start, start + 1)))
            start = step.stop

    def _run_steps(self, evaluator: Evaluator, span: range, env: dict[Value, Any]) -> None:
        for step in self._steps(span):
            (self._call if step in self._modules else self._run_nodes)(evaluator, step, env)

    def _run_nodes(self, evaluator: Evaluator, span: range, env: dict[Value, Any]) -> None:
        for node in self._nodes(span):
            env.update(zip(node.outputs, evaluator.run_node(node, env)))

    def _call(self, evaluator: Evaluator, span: range, env: dict[Value, Any], is_region: bool = False) -> None:
        nodes, ctx = self._nodes(span), evaluator.ctx
        own = set(nodes)
        inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs if value.node not in own))
        outputs = [value for node in nodes for value in node.outputs if self._last_use.get(value, 0) >= span.stop]
        arrays = [env[value] for value in inputs if is_tensor(value)]
        sizes = tuple(jax.typeof(env[v]) if is_tensor(v) else repr(env[v]) for v in inputs)
        module = () if is_region else self._modules[span]
        kinds, names = tuple(self._kinds[span.start : span.stop]), names_below(nodes, module)
        key = is_region, kinds, names, wiring(nodes, inputs, outputs), sizes
        if key not in self._functions:
            self._functions[key] = function = _Function(span)
            numbers = {value: env[value] for value in inputs if not is_tensor(value)}
            body = partial(self._body, function, is_region, numbers, inputs, outputs)
            function.call = jax.jit(body) if is_region else traced_once(body, ctx.effects, *arrays)
        function = self._functions[key]
        with module_scope(module, shift=span.start - function.span.start):
            effects, results = function.call(ctx.effects, *arrays)
        if is_region:
            effects, results = _not_inlined((effects, results))
        twins = dict(zip(_walk(self._nodes(function.span)), _walk(nodes)))
        self.originals |= {twin: node for node, twin in twins.items() if twin is not node}
        env.update(zip(filter(is_tensor, outputs), results))
        env.update(zip((value for value in outputs if not is_tensor(value)), function.numbers.values()))
        failure = ctx.effects.failure
        if function.checks and failure is not None:
            is_new = (failure[0] == 0) & (effects.failure[0] != 0)
            failure = jnp.where(is_new, effects.failure + jnp.array([len(ctx.checks), 0], failure.dtype), failure)
            ctx.checks += [(message, node and twins.get(node, node)) for message, node in function.checks]
        ctx.effects = Effects(effects.key, failure)

    def _body(
        self,
        function: _Function,
        is_region: bool,
        numbers: dict[Value, Any],
        inputs: list[Value],
        outputs: list[Value],
        effects: Effects,
        *arrays: Any,
    ) -> tuple[Effects, list[Any]]:
        env = numbers | dict(zip(filter(is_tensor, inputs), arrays))
        ctx = replace(self._evaluator.ctx, effects=effects, checks=[])
        evaluator = replace(self._evaluator, ctx=ctx, within=None if is_region else self._modules[function.span])
        (self._run_steps if is_region else self._run_nodes)(evaluator, function.span, env)
        function.numbers, function.checks = {v: env[v] for v in outputs if not is_tensor(v)}, ctx.checks
        effects = ctx.effects if ctx.checks else ctx.effects._replace(failure=None)
        return effects, [env[value] for value in outputs if is_tensor(value)]

    def _nodes(self, span: range) -> Sequence[Node]:
        return self._graph.nodes[span.start : span.stop]


def _not_inlined(results: Any) -> Any:
    """The mark goes on the call that made them."""
    return set_xla_metadata(results, inlineable="false")


def _walk(nodes: Sequence[Node]) -> Iterator[Node]:
    return Graph((), tuple(nodes), ()).walk()
