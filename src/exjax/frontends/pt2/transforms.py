"""`vmap`, forward-mode derivatives, custom backwards and hooks.

An export has their ops in line with the others, between markers. Each becomes one node that holds a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from exjax.frontends.common.builder import ImportBuilder
from exjax.frontends.common.functionalize import Result
from exjax.frontends.common.variables import Variable, variables_in
from exjax.frontends.pt2.hooked import Hooks
from exjax.frontends.pt2.lost import Loss, LostBackwards
from exjax.passes.rewrite import extract
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Graph, Value, needed_nodes, values_in

_FUNCTORCH = "torch._functorch.predispatch."
# The namespace of the markers that `from_torch` puts around backwards and hooks.
MARKERS = "exjax_markers"
MAX_TRANSFORM_NESTING = 10


@dataclass
class _Batch:
    """One `vmap`. `items` has the tensor and dim of which each is one item, and `results` those of each result."""

    start: int
    size: Any
    randomness: str
    items: dict[Variable, tuple[Value, Variable, int]] = field(default_factory=dict)
    results: dict[Variable, tuple[Variable, int]] = field(default_factory=dict)


class Transforms:
    """A handler gets the marker's recorded results and its arguments, and gives the variables of those results."""

    def __init__(self, builder: ImportBuilder) -> None:
        self.builder, self.tensors = builder, builder.tensors
        self.lost, self.hooks = LostBackwards(builder), Hooks(builder)
        self._batches: list[_Batch] = []
        self._unannounced: dict[int, _Batch] = {}
        # For each level: where it began, and the tangent of each dual tensor.
        self._duals: list[tuple[int, dict[Value, Value]]] = []
        self._backwards: dict[int, tuple[int, int, int, list[Value]]] = {}
        functorch: dict[str, Callable[..., Any]] = {
            "_vmap_increment_nesting": self._enter_vmap,
            "_add_batch_dim": lambda results, source, dim, level: self._item(self._batches[-1], results, source, dim),
            "_remove_batch_dim": lambda results, *args: self._result(self._batches[-1], results, args[0], args[3]),
            "_vmap_decrement_nesting": lambda results: self._map(self._batches.pop(), is_over=True),
            "_jvp_increment_nesting": self._enter_level,
            "_jvp_decrement_nesting": self._exit_level,
            "_enter_dual_level": self._enter_level,
            "_exit_dual_level": self._exit_level,
            "_make_dual": self._make_dual,
            "_unpack_dual": self._unpack_dual,
            "_unwrap_for_grad": lambda results, tensor, level: [tensor],
            "lazy_load_decompositions": lambda results: None,
        }
        markers: dict[str, Callable[..., Any]] = {
            "begin_backward": self._begin_backward,
            "end_backward": self._end_backward,
            "begin_lost": lambda results, anchor, inputs, cause: self.lost.begin(Loss(cause), inputs),
            "end_lost": lambda results, anchor: self.lost.end(),
            "point": self._point,
            "operand_point": lambda results, anchor, *args: self.hooks.add_operand_point(*args),
            "end_hook": self._end_hook,
            "lost_hook": lambda results, anchor, point, cause: self.hooks.refuse(point, cause),
        }
        self.handlers: dict[str, Callable[..., Any]] = {
            **{_FUNCTORCH + name: handler for name, handler in functorch.items()},
            **{f"{MARKERS}.{name}.default": handler for name, handler in markers.items()},
            "aten._make_dual.default": self._make_dual,
            "aten._unpack_dual.default": self._unpack_dual,
            "aten._add_batch_dim.default": self._unannounced_item,
            "aten._remove_batch_dim.default": self._unannounced_result,
        }

    @property
    def hides_strides(self) -> bool:
        """Under `vmap`, an export records the strides of one item, and PyTorch goes by those of the batch."""
        return bool(self._batches)

    @property
    def is_outermost(self) -> bool:
        return len(self._batches) == 1

    def _check_nesting(self) -> None:
        if len(self._batches) + len(self._duals) >= MAX_TRANSFORM_NESTING:
            raise FormatError(f"its calls of vmap and jvp nest more than {MAX_TRANSFORM_NESTING} deep")

    def _enter_level(self, results: Sequence[Result]) -> None:
        self._check_nesting()
        self._duals.append((self.builder.position, {}))

    def _exit_level(self, results: Sequence[Result], level: int = 0) -> None:
        self._duals.pop()

    def _enter_vmap(self, results: Sequence[Result], size: Any, randomness: str) -> None:
        self._check_nesting()
        self._batches.append(_Batch(self.builder.position, size, randomness))

    def _item(self, batch: _Batch, results: Sequence[Result], source: Variable, dim: int) -> list[Variable]:
        """Until the nodes move into a graph of their own, they work on the first item."""
        ((type, strides),) = results
        first = self.builder.add("aten.select.int", type, self=self.tensors.read(source), dim=dim, index=0)
        item = Variable(first, strides)
        item.may_share_with(source, "torch.vmap")
        batch.items[item] = first, source, dim
        return [item]

    def _result(self, batch: _Batch, results: Sequence[Result], item: Variable, dim: int) -> list[Variable]:
        ((type, strides),) = results
        result = Variable(Value("", type), strides)
        result.may_share_with(item, "torch.vmap")
        batch.results[result] = item, dim
        return [result]

    def _map(self, batch: _Batch, is_over: bool) -> None:
        written = {item: place[1:] for item, place in batch.items.items() if item.version}
        outputs = [self.tensors.read(item) for item in (*(item for item, _ in batch.results.values()), *written)]
        firsts = [first for first, _, _ in batch.items.values()]
        nodes = self.builder.dependents(
            batch.start, firsts, lambda node: batch.randomness == "different" and node.draws
        )
        graph, operands = extract(nodes if is_over else needed_nodes(nodes, outputs), outputs, firsts)
        args = {
            "graph": graph,
            "batched": tuple(first.node.args["self"] for first in firsts if first.node),
            "operands": operands,
            "in_dims": tuple(dim for _, _, dim in batch.items.values()),
            "out_dims": tuple(dim for _, dim in (*batch.results.values(), *written.values())),
            "size": self.tensors.read(batch.size),
            "same_draws": batch.randomness != "different",
        }
        if is_over:
            self.builder.discard(batch.start, [*nodes, *(first.node for first in firsts)])
        targets = [*batch.results, *(source for source, _ in written.values())]
        values = self.builder.add_node("exjax.vmap", args, [target.value.type for target in targets]).outputs
        for target, value in zip(targets, values):
            if target in batch.results:
                target.value = value
            else:
                target.root.doubt = ""  # what its item was given reaches it only now
                self.tensors.write(target, value)
        for result in batch.results:
            result.doubt = ""

    def _unannounced_item(self, results: Sequence[Result], source: Variable, dim: int, level: int) -> list[Variable]:
        """The older `vmap` of `jacobian(vectorize=True)` marks neither its start nor its end."""
        if level not in self._unannounced or self._unannounced[level].results:
            self._unannounced[level] = _Batch(self.builder.position, None, "error")
        return self._item(self._unannounced[level], results, source, dim)

    def _unannounced_result(
        self, results: Sequence[Result], item: Variable, level: int, size: Any, dim: int
    ) -> list[Variable]:
        batch = self._unannounced[level] = replace(self._unannounced[level], size=size, results={})
        variables = self._result(batch, results, item, dim)
        self._map(batch, is_over=False)
        return variables

    def _make_dual(self, results: Sequence[Result], primal: Variable, tangent: Variable, level: int) -> list[Variable]:
        dual = self.tensors.view(primal, "aten.alias.default", primal.value.type, primal.strides)
        self._duals[-1][1][dual.value] = self.tensors.read(tangent)
        return [dual]

    def _unpack_dual(self, results: Sequence[Result], dual: Variable, level: int) -> list[Variable | None]:
        """The nodes stay for the primal. XLA finds that the derivative's graph computes it too."""
        (start, tangents), value = self._duals[-1], self.tensors.read(dual)
        nodes = needed_nodes(self.builder.dependents(start, tangents), [value])
        if random := next((node for node in nodes if node.draws), None):
            raise UnsupportedError(f"a forward-mode derivative of {random.op} is not supported; draw before it")
        graph, operands = extract(nodes, [value], list(tangents))
        primals = tuple(alias.node.args["self"] for alias in tangents if alias.node)
        given = tuple(tangents.values())
        tangent = self.builder.add(
            "exjax.jvp", value.type, graph=graph, primals=primals, tangents=given, operands=operands
        )
        return [dual, Variable(tangent, results[1][1]) if results[1][1] else None]

    def _begin_backward(self, results: Sequence[Result], outputs: tuple[Variable, ...], key: int) -> list[Variable]:
        """Gives a stand-in for each of the function's results, and then one for the cotangent of each."""
        values, start = values_in(self.tensors.read(outputs * 2)), self.builder.position
        stand_ins = [self.builder.add("aten.zeros_like.default", value.type, self=value) for value in values]
        variables = [Variable(value, strides) for value, (_, strides) in zip(stand_ins, results)]
        self._backwards[key] = start, len(self.tensors.writes), variables[0].serial, stand_ins
        return variables

    def _end_backward(
        self, results: Sequence[Result], outputs: Any, inputs: Any, gradients: Any, key: int, name: str
    ) -> list[Variable]:
        graph, operands = self._cut_backward(gradients, key, name)
        args = {"backward": graph, "outputs": outputs, "inputs": inputs, "operands": operands, "name": name}
        attached = self.tensors.call("exjax.custom_backward", args, [(v.value.type, None) for v in outputs])
        return [self.tensors.with_derivative(old, new.value) for old, new in zip(variables_in(outputs), attached)]

    def _point(self, results: Sequence[Result], tensor: Variable, key: int) -> list[Variable]:
        self.hooks.add_point(key, value := self.tensors.read(tensor))
        return [Variable(value, results[0][1])]

    def _end_hook(
        self, results: Sequence[Result], anchor: Any, points: Any, targets: Any, gradients: Any, key: int, name: str
    ) -> None:
        """A hook that changes no gradient has no points."""
        graph, operands = self._cut_backward(gradients, key, name)
        if points:
            self.hooks.add(points, targets, name, backward=graph, operands=operands)

    def _cut_backward(self, gradients: Any, key: int, name: str) -> tuple[Graph, tuple[Value, ...]]:
        start, writes, serial, stand_ins = self._backwards.pop(key)
        gradients, own = self.tensors.read(gradients), self.builder.since(start)
        if any(root.serial < serial for root in self.tensors.writes[writes:]):
            raise UnsupportedError(f"the backward of {name} writes to a tensor that outlives it")
        graph, operands = extract(needed_nodes(own[len(stand_ins) :], gradients), gradients, stand_ins)
        self.builder.discard(
            start, [*own[: len(stand_ins)], *self.builder.dependents(start, stand_ins, lambda node: node.draws)]
        )
        return graph, operands
