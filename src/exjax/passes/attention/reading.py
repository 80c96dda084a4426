"""Find out what a mask holds, by following its nodes back to the positions and the constants that it is made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from exjax.passes.attention import formulas
from exjax.passes.attention.conditions import Choice, Condition, Known, apply, at_most, flag
from exjax.passes.attention.constants import band_of
from exjax.passes.attention.elements import AXES, BATCH, DEEPEST, KEY, QUERY, Element, Scores
from exjax.passes.patterns import Var, op
from exjax_ir.graph import Argument, Node, Value, is_tensor, stated
from exjax_ir.shape.sizes import Expr, Size, call, substitute, symbol
from exjax_ir.traits import Trait

_RUN_START = symbol("#start")
_ONES = op("aten.ones.default", "aten.ones_like.default", "aten.new_ones.default")
_NUMBER = op(Trait.FILLS, "aten.scalar_tensor.default").where(lambda node: not node.has(Trait.UNINITIALIZED))
_MASKED_FILL = op("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
_WHERE = op("aten.where.self", "aten.where.ScalarOther", "aten.where.ScalarSelf")
_TRIANGLE = op("aten.tril.default", "aten.triu.default")
_DIFFERENCES = op("aten.diff.default", n=1, append=None)
_RUNNING_SUM = op("aten.cumsum.default")
# The number of each run of consecutive positions.
_RUNS = op(
    "aten.cumsum.default",
    self=op("aten.ne.Scalar", self=op("aten.diff.default", self=Var("positions"), n=1, dim=-1, append=None), other=1),
    dim=-1,
)


class Fill(NamedTuple):
    """`rest` where the flag is as `keeps` says, and `low` elsewhere."""

    rest: Value
    flags: Element
    keeps: bool
    low: float


class Reader:
    """`constants` are the weights that no call can change, and `bands` keeps what has been found of them."""

    def __init__(self, scores: Scores, constants: Mapping[Value, Any], bands: dict[Value, Known]) -> None:
        self.scores, self.constants, self._bands = scores, constants, bands
        self._known: dict[Element, Known] = {}
        self._depth = 0

    def read(self, element: Element) -> Known:
        element = self.scores.source(element)
        if element not in self._known:
            self._depth += 1
            known = self._read(element) if self._depth < DEEPEST and element.value.tensor.dtype.kind != "c" else None
            self._depth -= 1
            self._known[element] = flag(element) if known is None and element.value.tensor.dtype == bool else known
        return self._known[element]

    def fill(self, element: Element) -> Fill | None:
        """If the element's node replaces some of an operand with a negative constant."""
        node = self.scores.producer(element.value)
        if node and _MASKED_FILL.matches(node):
            cases = [("mask", False, "self", "value")]
        elif node and _WHERE.matches(node):
            cases = [("condition", True, "self", "other"), ("condition", False, "other", "self")]
        else:
            return None
        for flags, keeps, rest, filler in cases:
            low = self._argument(element, node.args[filler])
            is_low = isinstance(low, int | float) and low < 0
            if is_low and is_tensor(node.args[rest]) and node.args[flags].tensor.dtype == bool:
                low = formulas.rounded(low, element.value.tensor.dtype)
                return Fill(node.args[rest], element.operand(node.args[flags]), keeps, low)
        return None

    def within_runs(self, condition: Condition) -> Condition:
        """Packed sequences compare their own positions. Within a run of them, that is to compare places."""
        picked = [self._picked(element) for element in condition.segments or ()]
        if len(picked) != 2 or not picked[0] or not picked[1] or picked[0].value is not picked[1].value:
            return condition
        (runs, (*row, query)), (_, (*key_row, key)) = picked[0], picked[1]
        found = _RUNS.match(runs, self.scores.b)
        if not found or found["positions"].tensor.shape != runs.tensor.shape or row != key_row:
            return condition
        if not all(formulas.holds_positions(value.tensor.dtype) for value in (found["positions"], runs)):
            return condition  # a narrow type wraps around within a run
        reader = Reader(self.scores, self.constants, self._bands)
        for place in (query, key):
            reader._known[self.scores.source(Element(found["positions"], (*row, place)))] = _RUN_START + place
        result = replace(condition, flags=())
        for element, wanted in condition.flags:
            known = reader.read(element)
            own = Condition(flags=((element, wanted),))
            result = result.both((known.where(wanted) if isinstance(known, Choice) else own) or own) or condition
        return result

    def _read(self, element: Element) -> Known:
        dtype = element.value.tensor.dtype
        if element.value in self.constants:
            return self._constant(element)
        if (node := self.scores.producer(element.value)) is None:
            return None
        if formulas.has_formula(node):
            names = ["self"] if formulas.is_cast(node) else [name for name in formulas.OPERANDS if name in node.args]
            known = formulas.evaluate(node, {name: self._argument(element, node.args[name]) for name in names})
            return self._segments(node, element) if known is None else known
        if _NUMBER.matches(node):
            given = (node.args[name] for name in ("fill_value", "value", "s") if name in node.args)
            number = next(given, int(_ONES.matches(node)))
            return formulas.rounded(number, dtype) if isinstance(number, int | float) else None
        if node.has(Trait.COUNTS) and formulas.holds_positions(dtype):
            start, step = stated(node.args.get("start", 0)), node.args.get("step", 1)
            return start + step * element.indices[0] if isinstance(start, Size) and isinstance(step, int) else None
        if _TRIANGLE.matches(node) and isinstance(diagonal := stated(node.args["diagonal"]), Size):
            row, column = element.indices[-2] + diagonal, element.indices[-1]
            inside = at_most(column, row) if node.op == "aten.tril.default" else at_most(row, column)
            operands = {"inside": inside, "x": self._argument(element, node.args["self"])}
            return apply(lambda inside, x: x if inside else type(x)(0), operands)
        return self._elsewhere(node, element)

    def _argument(self, element: Element, argument: Argument) -> Known:
        if isinstance(argument, Value) and is_tensor(argument):
            return self.read(element.operand(argument))
        if isinstance(argument, Value):
            return stated(argument) if getattr(argument.type, "kind", None) == "int" else None
        return argument if isinstance(argument, int | float) else None

    def _segments(self, node: Node, element: Element) -> Known:
        """Whether an integer of the query equals one of the key."""
        if node.op not in ("aten.eq.Tensor", "aten.ne.Tensor") or len(node.tensors) != 2:
            return None
        first, second = (value.tensor.dtype for value in node.tensors)
        operands = [self.scores.source(element.operand(value)) for value in node.tensors]
        by_axes = {self.scores.axes(operand) - {BATCH}: operand for operand in operands}
        queries, keys = by_axes.get(frozenset([QUERY])), by_axes.get(frozenset([KEY]))
        if not queries or not keys or first != second or first.kind not in "iu":
            return None
        is_equal = node.op == "aten.eq.Tensor"
        return Choice(Condition(segments=(queries, keys)), is_equal, not is_equal)

    def _elsewhere(self, node: Node, element: Element) -> Known:
        """Ops that read their operand at other places. Only a formula or a band means the same after such a move."""
        known: Known = None
        if picked := self._picked(element):
            known = self.read(picked)
        elif node.op == "aten.cat.default":
            known = self._joined(node.args["tensors"], node.args["dim"], element)
        elif _DIFFERENCES.matches(node):
            parts = [part for part in (node.args["prepend"], node.args["self"]) if part]
            if isinstance(formula := self._along(parts, node.args["dim"], element), Size):
                step = call("-", self._at(formula, self._any_place + 1), formula)
                known = step if isinstance(step, int) and formulas.holds_positions(node.output.tensor.dtype) else None
        elif _RUNNING_SUM.matches(node) and element.indices:
            known = 0 if self._along([node.args["self"]], node.args["dim"], element) == 0 else None
        is_opaque = isinstance(known, Choice) and (known.condition.flags or known.condition.segments)
        return None if is_opaque else known

    def _picked(self, element: Element) -> Element | None:
        """The element that a slice or an index takes."""
        if (node := self.scores.producer(element.value)) is None:
            return None
        index: list[Any] = list(element.indices)
        if node.has(Trait.SLICES):
            start, step = stated(node.args["start"] or 0), node.args["step"]
            if not isinstance(start, int) or not isinstance(step, int) or start < 0:
                return None
            index[node.args["dim"]] = start + step * index[node.args["dim"]]
        elif node.has(Trait.INDEXES) and len(node.args["indices"]) == node.args["self"].tensor.rank:
            if not all(at and formulas.holds_positions(at.tensor.dtype) for at in node.args["indices"]):
                return None
            index = [self._argument(element, at) for at in node.args["indices"]]
            if not all(map(_is_from_start, index)):
                return None
        else:
            return None
        return Element(element.value, tuple(index)).operand(node.args["self"])

    def _joined(self, parts: tuple[Value, ...], dim: int, element: Element) -> Known:
        formula = self._along(list(parts), dim, element)
        is_typed = formulas.holds_positions(element.value.tensor.dtype)
        return self._at(formula, element.indices[dim]) if isinstance(formula, Size) and is_typed else None

    def _along(self, parts: list[Value], dim: int, element: Element) -> Known:
        """One formula in `_any_place` for the parts, end to end, if all but the last are single and continue it."""
        if any(part.tensor.rank != len(element.indices) for part in parts):
            return None

        def read(part: Value, place: Size) -> Known:
            index = list(element.indices)
            index[dim] = place
            return self.read(Element(part, tuple(index)).operand(part))

        formula = read(parts[-1], self._any_place - (len(parts) - 1))
        if not isinstance(formula, Size):
            return None
        singles = enumerate(parts[:-1])
        fits = (part.tensor.shape[dim] == 1 and read(part, 0) == self._at(formula, n) for n, part in singles)
        return formula if all(fits) else None

    @property
    def _any_place(self) -> Expr:
        """Each depth has its own, since an operand may be joined along another dim."""
        return symbol(f"#place{self._depth}")

    def _at(self, formula: Size, place: Size) -> Size:
        return substitute(formula, {str(self._any_place): place})

    def _constant(self, element: Element) -> Known:
        value, index = element
        if value not in self._bands:
            self._bands[value] = band_of(value, self.constants[value])
        if not isinstance(band := self._bands[value], Choice):
            return band
        row, column = index[-2:]
        left, right = band.condition.left, band.condition.right
        sides = {
            "after": left is None or at_most(row, column + left),
            "before": right is None or at_most(column, row + right),
        }
        return apply(lambda after, before: band.then if after and before else band.otherwise, sides)


def _is_from_start(index: Known) -> bool:
    """A negative index counts from the end."""
    offsets = [index - axis for axis in AXES] if isinstance(index, Expr) else [index]
    return any(type(offset) is int and offset >= 0 for offset in offsets)
