"""When an op's result shares memory with an argument.

`scripts/write_sharing.py` watches torch, and writes for each op the first of `RULES` that explains all that it saw.
"""

import itertools
import operator
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from importlib import resources
from typing import Any, NamedTuple

from exjax.frontends.common.strides import Case, Strides

Arguments = Mapping[str, Any]
# Gets the op's arguments, the operand and the result. `None`: what the file holds cannot tell.
Rule = Callable[[Arguments, Strides, Strides], bool | None]


def always(args: Arguments, operand: Strides, result: Strides) -> bool:
    return True


def unconverted(args: Arguments, operand: Strides, result: Strides) -> bool:
    return (operand.dtype, operand.device) == (result.dtype, result.device)


def same_type(args: Arguments, operand: Strides, result: Strides) -> bool:
    return unconverted(args, operand, result) and operand.sizes == result.sizes


def resolved(args: Arguments, operand: Strides, result: Strides) -> bool | None:
    return None if operand.is_lazy else True


def real(args: Arguments, operand: Strides, result: Strides) -> bool:
    return "complex" not in str(operand.dtype)


def contiguous(args: Arguments, operand: Strides, result: Strides) -> bool | None:
    return operand.is_contiguous(args.get("memory_format"))


def reshapable(args: Arguments, operand: Strides, result: Strides) -> bool | None:
    """No dim of the result reaches across a gap in the operand's memory."""
    runs = operand.runs()
    if runs is None or result.count is None:
        return None
    gaps = itertools.accumulate((size for size, _ in runs), operator.mul)
    return not result.count or set(gaps) <= set(itertools.accumulate(result.sizes, operator.mul))


def already_so(args: Arguments, operand: Strides, result: Strides) -> bool | None:
    """It has the dtype, the device and the memory format that are asked for, and no copy is."""
    if args.get("copy") or not unconverted(args, operand, result):
        return False
    if args.get("memory_format") in (None, "preserve_format"):
        return True
    suggested = operand.suggested_format()
    return None if suggested is None else suggested == args["memory_format"]


def idle(args: Arguments, operand: Strides, result: Strides) -> bool:
    return not (args.get("train") and args.get("p"))


def same_dims(args: Arguments, operand: Strides, result: Strides) -> bool:
    return same_type(args, operand, result) and bool(operand.sizes)


def sums_nothing(args: Arguments, operand: Strides, result: Strides) -> bool:
    """An equation of one operand, all of whose labels are in the result."""
    labels = [letter for letter in args.get("equation", "").partition("->")[0] if letter.isalpha()]
    repeats = len(labels) - len(set(labels))
    return len(args.get("tensors", ())) == 1 and len(result.sizes) == len(operand.sizes) - repeats


def unknown(args: Arguments, operand: Strides, result: Strides) -> bool | None:
    return None if operand.dtype == result.dtype else False


_RULES = (
    always,
    unconverted,
    same_type,
    resolved,
    real,
    contiguous,
    reshapable,
    already_so,
    idle,
    same_dims,
    sums_nothing,
)
RULES: dict[str, Rule] = {rule.__name__: rule for rule in (*_RULES, unknown)}


class Sharing(NamedTuple):
    """Under `rule`, the results are views of `operands`: of one, item by item if it is a list, unless it is `unknown`.

    With `returns_operand`, such a result is the operand itself if it has its shape, and keeps its place in autograd.
    """

    rule: Rule
    operands: tuple[str, ...]
    returns_operand: bool = False

    @property
    def reads_strides(self) -> bool:
        return self.rule in (contiguous, reshapable, already_so)

    def exceptions(self, args: Arguments, operand: Strides, result: Strides) -> tuple[Case, ...]:
        """The operand's sizes at which a result that was a copy in the export is a view: a batch of one, above all."""
        if not self.reads_strides or all(isinstance(size, int) for size in operand.formulas):
            return ()
        return _exceptions(self.rule, args.get("memory_format"), bool(args.get("copy")), operand, result)


@lru_cache(maxsize=1024)
def _exceptions(rule: Rule, memory_format: Any, copy: bool, operand: Strides, result: Strides) -> tuple[Case, ...]:
    args, cases = {"memory_format": memory_format, "copy": copy}, list[Case]()
    for case, values in operand.special_cases():
        if not any(set(found) <= set(case) for found in cases) and rule(args, operand.at(values), result.at(values)):
            cases.append(case)
    return tuple(cases)


@cache
def recorded() -> dict[str, Sharing]:
    """An op that is not here returns new memory."""
    lines = resources.files(__package__).joinpath("sharing.txt").read_text("utf-8").splitlines()
    return {
        op: Sharing(RULES[rule], tuple(operands.split(",")), bool(itself))
        for op, rule, operands, *itself in map(str.split, lines)
    }
