"""Which element of a tensor meets each score, and how to build a tensor that has no more dims than it varies along."""

from __future__ import annotations

from typing import Any, NamedTuple

from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Argument, Node, Value, is_tensor, map_args, values_in
from exjax_ir.shape.sizes import Expr, Size, call, quotient, symbol, symbols_of
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType, Type, sizes_in
from exjax_kernels.xla.shape.views import permutation

# A score's place. No size of a program has such a name.
BATCH, HEAD, QUERY, KEY = AXES = tuple(map(symbol, ["#batch", "#head", "#query", "#key"]))
# A mask is a few steps from its positions. What takes more is left as it is, which also bounds the recursion.
DEEPEST = 40

_BROADCASTS = op(Trait.EXPAND, "aten.expand_as.default", "aten.broadcast_to.default", "aten.repeat.default")
WHOLE_SLICE = op(Trait.SLICES, self=Var("source"), step=1).where(
    lambda node: node.args["self"].tensor.shape == node.output.tensor.shape
)


class Element(NamedTuple):
    """`value[indices]`, where each index is written in terms of `AXES`, and is 0 along a dim of size 1."""

    value: Value
    indices: tuple[Size, ...]

    def operand(self, value: Value) -> Element:
        """The element of `value` that is broadcast to this one."""
        shape = value.tensor.shape
        index = self.indices[len(self.indices) - len(shape) :]
        return Element(value, tuple(0 if size == 1 else at for size, at in zip(shape, index, strict=True)))


class Scores:
    """The scores of one attention, of `shape`. Layers share the nodes that it adds: `askers` has who uses each."""

    def __init__(self, b: Rewriter, shape: tuple[Size, ...], askers: dict[Node, set[Scores]]) -> None:
        self.b, self.shape, self.askers = b, shape, askers
        self._merged = BATCH * shape[1] + HEAD
        self._axes: dict[Element, frozenset[Expr]] = {}

    def of(self, value: Value) -> Element:
        """For a tensor that broadcasts to the scores."""
        return Element(value, AXES).operand(value)

    def producer(self, value: Value) -> Node | None:
        return value.node if value.node and self.b.may_look_through(value.node) else None

    def source(self, element: Element) -> Element:
        """The same element, before the views and copies that show all of their operand."""
        while (node := self.producer(element.value)) and (earlier := self._before_view(node, element)):
            element = earlier
        return element

    def _before_view(self, node: Node, element: Element) -> Element | None:
        operand: Any = node.args.get("self")
        if not is_tensor(operand) or operand.tensor.dtype != element.value.tensor.dtype:
            return None
        before, after = operand.tensor.shape, element.value.tensor.shape
        if node.has(Trait.RESHAPE):
            return self.reshaped(element, operand)
        if node.has(Trait.PERMUTE):
            return Element(operand, tuple(at for _, at in sorted(zip(permutation(node), element.indices))))
        if _BROADCASTS.matches(node) and all(old in (1, new) for old, new in zip(before[::-1], after[::-1])):
            return element.operand(operand)
        if (before == after and node.has(Trait.COPY)) or WHOLE_SLICE.matches(node):
            return Element(operand, element.indices)
        return None

    def reshaped(self, element: Element, other: Value) -> Element | None:
        """The element's place in another shape, which may differ in dims of size 1, and merge the batch with heads."""
        dims: list[tuple[Size | None, Size]] = []
        for size, at in zip(element.value.tensor.shape, element.indices):
            if at == self._merged:
                dims += [(quotient([size], [self.shape[1]]), BATCH), (self.shape[1], HEAD)]
            elif size != 1:
                dims.append((size, at))
        index: list[Size] = []
        for size in other.tensor.shape:
            match dims:
                case _ if size == 1:
                    index.append(0)
                case [(whole, at), *rest] if whole == size:
                    index, dims = [*index, at], rest
                case [(batch, first), (heads, second), *rest] if batch and heads and (first, second) == (BATCH, HEAD):
                    if (batch * heads, heads) != (size, self.shape[1]):
                        return None
                    index, dims = [*index, self._merged], rest
                case _:
                    return None
        return None if dims else Element(other, tuple(index))

    def axes(self, element: Element, depth: int = 0) -> frozenset[Expr]:
        """Those along which it may vary. A pointwise op on what was expanded varies along fewer than it has."""
        element = self.source(element)
        if element not in self._axes:
            node = self.producer(element.value)
            if node and depth < DEEPEST and _is_pointwise(node) and self.b.target.select(node):
                found = [self.axes(element.operand(value), depth + 1) for value in node.tensors]
                self._axes[element] = frozenset().union(*found)
            else:
                self._axes[element] = _axes_in(*element.indices)
        return self._axes[element]

    def build(self, element: Element) -> Value:
        """A tensor of four dims that broadcasts to the scores, with size 1 wherever the element does not vary."""
        value, index = element = self.source(element)
        if self.axes(element) != _axes_in(*index):
            assert value.node
            args = map_args(lambda x: self.build(element.operand(x)) if _has_dims(x) else x, value.node.args)
            return self.pointwise(value.node.op, value.tensor.dtype, **args)
        sizes = dict(zip(index, value.tensor.shape))
        if self._merged in sizes:
            sizes |= {BATCH: call("//", sizes[self._merged], self.shape[1]), HEAD: self.shape[1]}
        dims = [dim for axis in (0, self._merged, *AXES) for dim, at in enumerate(index) if at == axis]
        if (moved := [dim for dim in dims if index[dim] != 0]) != sorted(moved):
            type = value.tensor.with_shape([value.tensor.shape[dim] for dim in dims])
            value = self.add("aten.permute.default", type, self=value, dims=tuple(dims))
        return self.reshape(value, tuple(sizes.get(axis, 1) for axis in AXES))

    def add(self, op: str, type: Type, /, **args: Argument) -> Value:
        value = self.b.add_once(op, type, **args)
        assert value.node
        self.askers.setdefault(value.node, set()).add(self)
        return value

    def pointwise(self, op: str, dtype: Any, /, **args: Argument) -> Value:
        """On operands of four dims or none."""
        shapes = [value.tensor.shape for value in values_in(tuple(args.values())) if _has_dims(value)]
        shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes))
        return self.add(op, TensorType(dtype, shape), **args)

    def cast(self, value: Value, dtype: Any) -> Value:
        type = value.tensor.with_dtype(dtype)
        return value if type == value.type else self.add("aten._to_copy.default", type, self=value, dtype=type.dtype)

    def reshape(self, value: Value, shape: tuple[Size, ...]) -> Value:
        if shape == value.tensor.shape:
            return value
        type = value.tensor.with_shape(shape)
        return self.add("aten.reshape.default", type, self=value, shape=tuple(map(self.size, shape)))

    def full(self, shape: tuple[Size, ...], number: Argument, dtype: Any) -> Value:
        type = TensorType(dtype, shape)
        return self.add(
            "aten.full.default", type, size=tuple(map(self.size, shape)), fill_value=number, dtype=type.dtype
        )

    def size(self, size: Size) -> Argument:
        """A size as an operand. It is read from the earliest value that has it, so that it keeps no mask alive."""
        if isinstance(size, int):
            return size
        graph = self.b.get_graph(())
        for value in (*graph.inputs, *(value for node in graph.nodes for value in node.outputs)):
            if size in sizes_in(value.type):
                if not is_tensor(value):
                    return value
                dim = value.tensor.shape.index(size)
                return self.add("aten.sym_size.int", ScalarType("int", size), self=value, dim=dim)
        return -1


def _is_pointwise(node: Node) -> bool:
    """Whether it can be done again on smaller operands."""
    if len(node.outputs) != 1 or node.has(Trait.RANDOM, Trait.QUANTIZED, Trait.RESHAPE, Trait.EXPAND):
        return False
    if not node.has(Trait.POINTWISE, Trait.ELEMENTWISE) and not (node.has(Trait.COPY) and len(node.tensors) == 1):
        return False
    ranks = [value.tensor.rank for value in node.tensors]
    return max(ranks, default=-1) == node.output.tensor.rank and node.op != "aten.copy.default"


def _has_dims(value: Value) -> bool:
    return is_tensor(value) and value.tensor.rank > 0


def _axes_in(*index: Size) -> frozenset[Expr]:
    return frozenset(axis for axis in AXES if any(axis.name in symbols_of(at) for at in index))
