"""Find attention that a model spells out: a product, a scale, a soft cap, masks, a softmax, dropout and a product."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from exjax.passes.attention.call import Call, attend
from exjax.passes.attention.elements import AXES, BATCH, HEAD, KEY, QUERY, Element
from exjax.passes.attention.masks import SUM, Added, Flags
from exjax.passes.attention.reading import Reader
from exjax.passes.attention.weights import Weights, find_weights
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Node, Value, is_tensor
from exjax_ir.shape.sizes import Size
from exjax_ir.traits import Trait
from exjax_kernels.dtypes import FLOATS, compute_type
from exjax_kernels.xla.shape.views import permutation


def _is_factor(number: object) -> bool:
    return isinstance(number, int | float) and 1e-30 < abs(number) < 1e30


PRODUCTS = (
    op("aten.matmul.default", self=Var("left"), other=Var("right")),
    op("aten.bmm.default", self=Var("left"), mat2=Var("right")),
)
_BIASED_PRODUCT = op("aten.baddbmm.default", batch1=Var("left"), batch2=Var("right"), alpha=_is_factor)
_TIMES = op("aten.mul.Tensor", "aten.mul.Scalar", other=_is_factor)
_OVER = op("aten.div.Tensor", "aten.div.Scalar", other=_is_factor)
_MOST_STEPS = 16


def gather(
    reader_for: Callable[[tuple[Size, ...]], Reader], b: Rewriter, node: Node, left: Value, right: Value
) -> Value | None:
    """`node` multiplies the weights, `left`, with the values."""
    weights = find_weights(b, left)
    if weights is None or weights.scores.tensor.rank not in (3, 4) or 0 in weights.scores.tensor.shape:
        return None
    *rows, queries, keys = weights.scores.tensor.shape
    reader = reader_for((*rows, 1, queries, keys) if len(rows) == 1 else (*rows, queries, keys))
    place = Element(weights.scores, (BATCH, QUERY, KEY) if len(rows) == 1 else AXES).operand(weights.scores)
    walk = _Walk(reader, place, weights)
    if not walk.to_product() or not _fits(node, left, right, reader) or (call := walk.call(right)) is None:
        return None
    type = node.output.tensor.with_shape((*reader.scores.shape[:3], right.tensor.shape[-1]))
    result = attend(reader, call, type)
    return result and _reshape(reader, result, node.output.tensor.shape)


class _Walk:
    """From the softmax's operand back to the product of queries and keys, noting what lies between."""

    def __init__(self, reader: Reader, place: Element, weights: Weights) -> None:
        self.reader, self.b, self.place, self.weights = reader, reader.scores.b, place, weights
        self.masks: list[Added | Flags] = []
        self.dtypes = set(weights.dtypes)
        self.scale, self.softcap = 1.0, 0.0
        self.operands: tuple[Value, Value] | None = None

    def to_product(self) -> bool:
        for step in range(_MOST_STEPS):
            value = self.place.value
            self.dtypes.add(value.tensor.dtype)
            node = self.reader.scores.producer(value)
            if (
                node is None
                or (step and self.b.uses(value) > 1)
                or value.tensor.shape[-2:] != self.reader.scores.shape[2:]
            ):
                return False
            if self._is_product(node):
                return True
            if (earlier := self._before(node)) is None:
                return False
            self.place = earlier
        return False

    @property
    def _is_unscaled(self) -> bool:
        """A mask that is scaled or capped afterwards is no mask."""
        return self.scale == 1 and not self.softcap

    def _is_product(self, node: Node) -> bool:
        found = next(filter(None, (pattern.match(node) for pattern in (*PRODUCTS, _BIASED_PRODUCT))), None)
        if not found or not _fits(node, found["left"], found["right"], self.reader):
            return False
        if beta := node.args.get("beta", 0):
            if beta != 1 or not self._is_unscaled:
                return False
            self.masks.append(Added(self.place.operand(node.args["self"]), node.output.tensor.dtype))
        self.scale *= node.args.get("alpha", 1)
        self.operands = found["left"], found["right"]
        return True

    def _before(self, node: Node) -> Element | None:
        """The scores before this node."""
        scores: Any = node.args.get("self")
        if node.has(Trait.RESHAPE):
            return self.reader.scores.reshaped(self.place, scores)
        if factor := _factor(node):
            self.scale *= factor
        elif node.op == "aten.tanh.default" and not self.softcap and self.scale > 0:
            self.softcap = self.scale  # and the scale goes on, since the op divides by the cap again
        elif SUM.matches(node) and self._is_unscaled:
            scores, bias = sorted(node.tensors, key=self._distance)
            self.masks.append(Added(self.place.operand(bias), node.output.tensor.dtype))
            if not bias.tensor.is_floating:
                return None
        elif self._is_unscaled and (fill := self.reader.fill(self.place)):
            scores = fill.rest
            self.masks.append(Flags(fill.flags, fill.keeps, fill.low, replaces=True))
        elif not node.has(Trait.CAST):
            return None
        is_whole = is_tensor(scores) and scores.tensor.shape == node.output.tensor.shape
        return Element(scores, self.place.indices) if is_whole else None

    def _distance(self, value: Value) -> tuple[bool, bool]:
        """Of two terms, the scores are the one that has the whole shape, and a product behind it."""
        is_whole = value.tensor.shape == self.place.value.tensor.shape
        for _ in range(_MOST_STEPS):
            if not value.node or value.node.has(Trait.PRODUCT) or not value.node.tensors:
                break
            value = value.node.tensors[0]
        return not is_whole, not (value.node and value.node.has(Trait.PRODUCT))

    def call(self, values: Value) -> Call | None:
        assert self.operands
        dtype, fills = values.tensor.dtype, [m.low for m in self.masks if isinstance(m, Flags)]
        query, (key, factor) = self._by_head(self.operands[0]), self._keys(self.operands[1])
        value = self._by_head(values)
        # Some models widen the queries and the keys, to have float32 sums, which the op has anyway.
        query, key = (_unwidened(self.b, x, dtype) for x in (query, key))
        if dtype not in FLOATS or not self.dtypes <= {dtype, compute_type(dtype)}:
            return None
        if {query.tensor.dtype, key.tensor.dtype} != {dtype} or key.tensor.shape[1] != value.tensor.shape[1]:
            return None
        if len(self.masks) > 1 and any(map(math.isfinite, fills)):  # their order would matter
            return None
        sinks = self.weights.sinks and _sinks(self.reader, self.weights.sinks)
        if (sinks is None) != (self.weights.sinks is None) or not _is_factor(self.scale * factor):
            return None
        options: dict[str, Any] = {"dropout_p": self.weights.dropout_p, "softcap": self.softcap or None, "sinks": sinks}
        return Call(query, key, value, self.scale * factor, self.weights.safe, self.masks, **options)

    def _by_head(self, x: Value) -> Value:
        """With four dims. A decomposed product merges the batch with the heads."""
        shape = (*self.reader.scores.shape[:2], *x.tensor.shape[-2:])
        if x.tensor.rank == 4 and x.tensor.shape[:2] in (shape[:2], (shape[0], 1)):
            return x
        if found := op(Trait.CAST, self=op(Trait.RESHAPE).named("reshape")).match(x, self.b):
            return self.b.cast(self._by_head(found["reshape"].output), x.tensor.dtype)
        if (found := op(Trait.RESHAPE, self=Var("x")).match(x, self.b)) and found["x"].tensor.shape == shape:
            return found["x"]
        return _reshape(self.reader, x, shape)

    def _keys(self, columns: Value) -> tuple[Value, float]:
        """The keys before they were transposed, and a factor by which they were multiplied since."""
        columns = self._by_head(columns)
        if node := self.reader.scores.producer(columns):
            if node.has(Trait.CAST) and node.args["self"].tensor.is_floating:
                key, factor = self._keys(node.args["self"])
                return self.b.cast(key, columns.tensor.dtype), factor
            if (own := _factor(node)) and node.args["self"].type == columns.type:
                key, factor = self._keys(node.args["self"])
                return key, factor * own
            if node.has(Trait.PERMUTE) and permutation(node) == (0, 1, 3, 2):
                return node.args["self"], 1.0
        batch, heads, width, keys = columns.tensor.shape
        return self.b.add("aten.mT.default", columns.tensor.with_shape((batch, heads, keys, width)), self=columns), 1.0


def _factor(node: Node) -> float | None:
    return node.args["other"] if _TIMES.matches(node) else 1 / node.args["other"] if _OVER.matches(node) else None


def _fits(product: Node, left: Value, right: Value, reader: Reader) -> bool:
    """Whether nothing is broadcast, but for one head of keys or values."""
    rows, left_rows, right_rows = (x.tensor.shape[:-2] for x in (product.output, left, right))
    shares_a_head = rows == reader.scores.shape[:2] and right_rows == (rows[0], 1)
    return len(rows) in (1, 2) and left_rows == rows and (right_rows == rows or shares_a_head)


def _unwidened(b: Rewriter, x: Value, dtype: object) -> Value:
    found = op(Trait.CAST, self=Var("source")).match(x, b)
    return found["source"] if found and found["source"].tensor.dtype == dtype != x.tensor.dtype else x


def _reshape(reader: Reader, x: Value, shape: tuple[Size, ...]) -> Value:
    if x.tensor.shape == shape:
        return x
    sizes = tuple(map(reader.scores.size, shape))
    return reader.scores.b.add("aten.reshape.default", x.tensor.with_shape(shape), self=x, shape=sizes)


def _sinks(reader: Reader, column: Value) -> Value | None:
    """One for each head."""
    scores = reader.scores
    element = scores.of(column)
    if column.tensor.rank != 4 or scores.axes(element) != {HEAD}:
        return None
    source = scores.source(element).value
    return source if source.tensor.rank == 1 else scores.reshape(scores.build(element), scores.shape[1:2])
