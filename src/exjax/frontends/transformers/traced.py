"""An exported method: its program, and ways to run it in torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from jax.tree import leaves
from torch import Tensor
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode

from exjax.frontends.pt2.live import from_torch
from exjax.frontends.transformers.attention import IMPLEMENTATION, write_to_cache
from exjax.frontends.transformers.branches import export_with_branches
from exjax.frontends.transformers.copies import copy_of
from exjax.frontends.transformers.reference import Reference, distance
from exjax.frontends.transformers.spans import require_fixed_sizes
from exjax.frontends.transformers.widening import Widened
from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.rewrite import Rewriter, with_graph
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program, ShapeConstraints


class Traced:
    """`method` makes the module from a copy of the model. `guarded` is the program with all of torch's guards."""

    def __init__(self, reference: Reference, method: Callable[[Any], Any], args: Sequence[Any], dynamic: Any) -> None:
        self._reference, self._method = reference, method
        try:
            self._exported = export_with_branches(self._make, tuple(args), dynamic and tuple(dynamic))
            self.guarded = from_torch(self._exported)
        except UnsupportedError as error:
            raise UnsupportedError(f"{reference.name} cannot be exported with a cache: {error}") from error

    def _make(self) -> Any:
        return self._method(copy_of(self._reference.model, IMPLEMENTATION))

    def program(self, name: str) -> Program:
        program = with_graph(self.guarded, Rewriter(_for_a_generator, Target(), {}).copy(self.guarded.graph))
        # torch assumes that a dynamic size is not 1, which is no condition of the graph's. The checks have sizes of 1.
        ranges = {symbol: (1, most) for symbol, (_, most) in program.constraints.ranges.items()}
        program = remove_dead_code(program, Target())
        require_fixed_sizes(self._reference.name, program)
        own = program.weights.keys() & self._exported.state_dict.keys()
        shared = {key: self._reference.exported_weights.setdefault(key, program.weights[key]) for key in own}
        return replace(program, name=name, constraints=ShapeConstraints(ranges), weights={**program.weights, **shared})

    def run(self, *args: Any) -> list[Tensor]:
        """The results in float32, in a flat list. It writes over the cache that it is given.

        A graph in a half type holds constants that are rounded to it, so there the module stands in for the graph.
        """
        with _InPlace():
            if not self._reference.is_half:
                return leaves(self._run_graph(*args))
            module = self._make()
            with Widened():
                return leaves(module(*args))

    def matches_module(self, *args: Any) -> bool:
        """Whether the module may stand in for the graph. Both have the same ops, so they round alike."""
        with _InPlace():
            actual, expected = (leaves(method(*args))[0].flatten(1) for method in (self._run_graph, self._make()))
        return distance(actual, expected) <= 8 * torch.finfo(self._reference.dtype).eps

    def _run_graph(self, *args: Any) -> Any:
        given, held = iter(leaves(args)), self._exported.state_dict | self._exported.constants
        specs = self._exported.graph_signature.input_specs
        return self._exported.graph_module(
            *(next(given) if spec.kind is InputKind.USER_INPUT else held[spec.target] for spec in specs)
        )


def _for_a_generator(b: Rewriter, node: Node) -> Sequence[Value] | None:
    """Our ops get their own names. A `squeeze(0)` that left the example's rows alone must also leave a single row."""
    if node.op == "aten.squeeze.dim" and node.output.type == node.args["self"].type:
        return [node.args["self"]]
    if not node.op.startswith("exjax."):
        return None
    return b.append(replace(node, op=node.op.removesuffix(".default"))).outputs


class _InPlace(TorchFunctionMode):
    """A copy of a whole cache would take more time and memory than the rest of a step."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = write_to_cache if function is torch.ops.exjax.update_cache.default else function
        return function(*args, **(kwargs or {}))
