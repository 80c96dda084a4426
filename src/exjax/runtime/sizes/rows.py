"""Whether a graph treats each row of a batch by itself, and all alike, so that a batch may be split or filled up.

A tensor that depends on the batch has one dim that is a multiple of it, and a row's elements depend on that row alone.
Every node must be known to keep this so.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from exjax_ir.graph import DELEGATE, Argument, Graph, Node, Value, values_in
from exjax_ir.program import Program
from exjax_ir.shape.sizes import Size, quotient, symbol, symbols_of
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType, symbols_in

# The arguments that state the sizes of a result.
_SIZES = ("size", "sizes", "shape", "repeats", "N")


class Rows(NamedTuple):
    """The dim `axis` is `outer` times the batch times what is left. A tensor that `counts` holds its rows' numbers."""

    axis: int
    outer: Size = 1
    counts: bool = False


# What stands for a Python number that depends on the batch's size.
_NUMBER = Rows(-1)


class _Mixes(Exception):
    pass


def find_rows(program: Program, name: str, unknown_ops: Collection[str]) -> tuple[list[Any], list[Any]] | None:
    """The axis, or `None`, of the batch `name` in each user input and in each output; `None` if rows may mix."""
    analysis = _Analysis(name, unknown_ops)
    try:
        inputs = {value: analysis.fresh(value) for value in program.user_inputs.values()}
        outputs = analysis.run(program.graph, [inputs.get(value) for value in program.graph.inputs])
        _require(all(rows is None or value.tensor.shape[rows.axis] == symbol(name) for value, rows in inputs.items()))
        _require(all(rows is None or rows == Rows(max(rows.axis, 0)) for rows in outputs))
    except _Mixes:
        return None
    return [rows and rows.axis for rows in inputs.values()], [rows and rows.axis for rows in outputs]


def _require(holds: Any) -> None:
    if not holds:
        raise _Mixes


class _Analysis:
    def __init__(self, name: str, unknown_ops: Collection[str]) -> None:
        self._name, self._batch, self._unknown_ops = name, symbol(name), unknown_ops

    def run(self, graph: Graph, inputs: Sequence[Rows | None]) -> list[Rows | None]:
        known: dict[Argument, Rows | None] = dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            known.update(zip(node.outputs, self._results(node, known)))
        return [known.get(output) for output in graph.outputs]

    def fresh(self, value: Value, outer: Size = 1) -> Rows | None:
        """From the value's shape alone."""
        if not isinstance(value.type, TensorType):
            _require(self._name not in symbols_in(value.type))
            return None
        axes = [axis for axis, size in enumerate(value.type.shape) if self._name in symbols_of(size)]
        if not axes:
            return None
        inner = quotient([value.type.shape[axes[0]]], [outer, self._batch])
        _require(len(axes) == 1 and inner is not None and self._name not in symbols_of(inner))
        return Rows(axes[0], outer)

    def _results(self, node: Node, known: dict[Argument, Rows | None]) -> Sequence[Rows | None]:
        if node.op == DELEGATE or (node.has(Trait.FUSED) and node.op not in self._unknown_ops):
            return self.run(node.args["graph"], [known.get(operand) for operand in node.args["operands"]])
        varying = {value: rows for value in node.inputs if (rows := known[value])}
        if not varying:
            _require(all(self.fresh(value) is None for value in node.outputs))
            return [None] * len(node.outputs)
        _require(node.op not in self._unknown_ops)
        if node.has(Trait.SIZE, Trait.ARITHMETIC):
            exprs = [type.expr if isinstance(type, ScalarType) else None for type in node.types]
            return [_NUMBER if expr is None or self._name in symbols_of(expr) else None for expr in exprs]
        if node.has(Trait.COUNTS):
            starts_at_zero = node.args.get("start", 0) == 0 and node.args.get("step", 1) == 1
            _require(starts_at_zero and node.output.tensor.shape == (self._batch,))
            return [Rows(0, counts=True)]
        sizes = {*_SIZES, "end"} if _slices_nothing(node) else _SIZES
        others = values_in(tuple(argument for name, argument in node.args.items() if name not in sizes))
        _require(all(known[value] is not _NUMBER for value in others))
        tensors = {value: rows for value, rows in varying.items() if rows is not _NUMBER}
        if node.has(Trait.FILLS):
            return [self.fresh(node.output)]
        if node.has(Trait.RESHAPE, Trait.EXPAND, Trait.COPY, Trait.TILES) or _slices_nothing(node):
            if node.args["self"] in tensors:
                return [self._viewed(node, node.args["self"], tensors[node.args["self"]])]
            # What every row shares may be broadcast, or take the type of a tensor that has rows.
            return [self.fresh(node.output)]
        if node.has(Trait.INDEXES):
            tensors = _without_counter(node, tensors, self._batch)
        _require(tensors and not any(rows.counts for rows in tensors.values()) and _keeps_apart(node, tensors))
        layouts = {(value.tensor.shape[rows.axis], rows.outer) for value, rows in tensors.items()}
        _require(len(layouts) == 1)
        size, outer = layouts.pop()
        results = [self.fresh(value, outer) for value in node.outputs]
        for value, rows in zip(node.outputs, results):
            # Beside its result, an op may give statistics that are empty.
            _require(value.tensor.shape[rows.axis] == size if rows else _is_empty(value))
        return results

    def _viewed(self, node: Node, source: Value, rows: Rows) -> Rows | None:
        """Where the elements keep their order, as many come before the rows as did."""
        result = self.fresh(node.output)
        if result is None or (rows.counts and node.output.tensor.dtype != source.tensor.dtype):
            raise _Mixes
        shape, outer = node.output.tensor.shape, rows.outer
        if node.has(Trait.RESHAPE):
            before: Any = quotient([*source.tensor.shape[: rows.axis], outer], shape[: result.axis])
            _require(before is not None and self.fresh(node.output, before))
            outer = before
        else:
            _require(shape[result.axis] == source.tensor.shape[rows.axis])
        return Rows(result.axis, outer, rows.counts)


def _is_empty(value: Value) -> bool:
    return isinstance(value.type, TensorType) and 0 in value.type.shape


def _slices_nothing(node: Node) -> bool:
    is_slice = node.has(Trait.SLICES) and node.args["start"] in (0, None) and node.args["step"] == 1
    return is_slice and node.output.tensor.shape == node.args["self"].tensor.shape


def _without_counter(node: Node, tensors: dict[Value, Rows], batch: Size) -> dict[Value, Rows]:
    """`x[arange(batch), i]` picks from each row what `i` has for it."""
    source, indices = node.args["self"], node.args["indices"]
    _require(all(index is None or index.tensor.dtype.kind == "i" for index in indices))
    if source in tensors and tensors[source].axis < len(indices) and (index := indices[tensors[source].axis]):
        _require(index in tensors and tensors[index].counts and indices.count(index) == 1)
        # Where a row takes up several places of the dim, its number is not its place.
        _require(source.tensor.shape[tensors[source].axis] == batch)
        return tensors | {index: tensors[index]._replace(counts=False)}
    return tensors


def _keeps_apart(node: Node, tensors: dict[Value, Rows]) -> bool:
    """Given that each result has the batch in just one dim, which rules out summing over it and pairing rows."""
    args, first = node.args, node.tensors[0]
    # How many dims follow the batch's.
    after = [value.tensor.rank - 1 - rows.axis for value, rows in tensors.items()]
    if node.has(Trait.ATTENDS):
        return min(after) >= 2 + bool(args.get("enable_gqa", True))
    if node.has(Trait.POINTWISE, Trait.ELEMENTWISE, Trait.PERMUTE, Trait.INDEXES, Trait.STACKS, Trait.PRODUCT):
        return True
    if node.has(Trait.EINSUM):
        terms = args["equation"].replace(" ", "").partition("->")[0].split(",")
        labels = {einsum_labels(term, v)[tensors[v].axis] for term, v in zip(terms, args["tensors"]) if v in tensors}
        return len(labels) == 1
    if node.has(Trait.ONLY_ALONG_DIM):
        dims = args.get("dim", args.get("dims", args.get("dimension")))
        dims = (dims,) if isinstance(dims, int) else dims
        is_apart = dims and all(rows.axis not in [d % v.tensor.rank for d in dims] for v, rows in tensors.items())
        # Only `index_select` has an operand, its index, that need not line up with the others.
        lined_up = [value for value in node.tensors if value.tensor.rank == first.tensor.rank > 1]
        return bool(is_apart) and all(value in tensors for value in (first, *lined_up))
    if node.has(Trait.RECURRENT):
        axes = [tensors[value].axis if value in tensors else None for value in values_in((first, args["hx"]))]
        return axes == [int(not args["batch_first"]), *[1] * (len(axes) - 1)] and first.tensor.rank == 3
    if node.has(Trait.LOOKS_UP):
        return list(tensors) == [args["indices"]]
    if list(tensors) != [first]:
        return False
    if node.has(Trait.ON_LAST_DIMS):
        if "pad" in args:
            return not any(args["pad"][2 * after[0] : 2 * after[0] + 2])
        return after[0] >= (len(args["normalized_shape"]) if "normalized_shape" in args else 2)
    per_sample = node.has(Trait.PER_SAMPLE, Trait.CONVOLUTION, Trait.POOL) and not args.get("training")
    return per_sample and tensors[first].axis == 0


def einsum_labels(term: str, value: Value) -> list[Any]:
    """An einsum's letter for each dim; within an ellipsis, its place from the end of that."""
    labels: list[Any] = re.findall(r"\.\.\.|.", term)
    if "..." in labels:
        at = labels.index("...")
        labels[at : at + 1] = range(len(labels) - 1 - value.tensor.rank, 0)
    return labels
