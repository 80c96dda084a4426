"""The pointwise ops of which masks are made, on what is known of their operands."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from exjax.passes.attention.conditions import Known, apply, at_most
from exjax_ir.graph import Node
from exjax_ir.shape.sizes import Expr, call
from exjax_ir.traits import Trait

# The arguments that the functions below take.
OPERANDS = ("condition", "self", "other", "mask", "value", "alpha")
_OVERLOADS = ("default", "Tensor", "Scalar", "self", "ScalarSelf", "ScalarOther")


def _by_op(functions: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    pairs = ((name, function) for names, function in functions.items() for name in names.split())
    return {f"aten.{name}.{overload}": function for name, function in pairs for overload in _OVERLOADS}


# These also take formulas.
_ARITHMETIC = _by_op(
    {
        "add": lambda self, other, alpha: self + alpha * other,
        "sub subtract": lambda self, other, alpha: call("-", self, alpha * other),
        "rsub": lambda self, other, alpha: call("-", other, alpha * self),
        "mul multiply": lambda self, other: self * other,
        "neg negative": lambda self: call("-", 0, self),
        "abs absolute": lambda self: call("abs", self),
    }
)
_COMPARISONS = _by_op(
    {
        "le less_equal": operator.le,
        "lt less": operator.lt,
        "ge greater_equal": operator.ge,
        "gt greater": operator.gt,
        "eq": operator.eq,
        "ne not_equal": operator.ne,
    }
)
# On integers, some of these work on bits.
_LOGIC = _by_op(
    {
        "__and__ bitwise_and logical_and": lambda self, other: self and other,
        "__or__ bitwise_or logical_or": lambda self, other: self or other,
        "bitwise_not logical_not": lambda self: not self,
    }
)
_SELECTIONS = _by_op(
    {
        "where": lambda condition, self, other: self if condition else other,
        "masked_fill": lambda self, mask, value: value if mask else self,
        "minimum": lambda self, other: min(self, other),
        "maximum": lambda self, other: max(self, other),
    }
)
_CASTS = ("aten.to.device", "aten.to.dtype_layout", "aten.to.other", "aten.type_as.default", "aten.detach.default")


def is_cast(node: Node) -> bool:
    return node.has(Trait.CAST) or node.op in _CASTS


def has_formula(node: Node) -> bool:
    if node.has(Trait.HOST):  # `where` with one operand finds positions
        return False
    if node.op in _LOGIC:
        return node.output.tensor.dtype == bool
    return is_cast(node) or any(node.op in table for table in (_ARITHMETIC, _COMPARISONS, _SELECTIONS))


def evaluate(node: Node, operands: Mapping[str, Known]) -> Known:
    dtype = node.output.tensor.dtype
    function = _ARITHMETIC.get(node.op) or _LOGIC.get(node.op) or _SELECTIONS.get(node.op) or (lambda self: self)
    if any(isinstance(operand, Expr) for operand in operands.values()):
        if not all(type(operand) in (int, Expr) for operand in operands.values()):
            return None
        if node.op in _COMPARISONS:
            return _compare(_COMPARISONS[node.op], operands["self"], operands["other"])
        return function(**operands) if holds_positions(dtype) and (is_cast(node) or node.op in _ARITHMETIC) else None
    if node.op in _COMPARISONS:
        # PyTorch compares in the tensors' type, to which it rounds a number.
        types = {value.tensor.dtype for value in node.tensors}
        if len(types) > 1:
            return None
        common = types.pop() if node.tensors[0].tensor.is_floating else np.dtype(np.float64)
        test = _COMPARISONS[node.op]
        return apply(lambda self, other: test(rounded(self, common), rounded(other, common)), operands)
    return apply(lambda **numbers: rounded(function(**numbers), dtype), operands)


def holds_positions(dtype: np.dtype) -> bool:
    return dtype in (np.int32, np.int64)


def rounded(number: Any, dtype: np.dtype) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(dtype).item()


def _compare(test: Callable[[Any, Any], bool], a: Any, b: Any) -> Known:
    if test in (operator.ge, operator.gt):
        a, b = b, a
    if test in (operator.eq, operator.ne):
        return apply(lambda below, above: test(below and above, True), {"below": at_most(a, b), "above": at_most(b, a)})
    return at_most(a, b if test in (operator.le, operator.ge) else call("-", b, 1))
