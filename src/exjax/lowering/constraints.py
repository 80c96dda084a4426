"""A program's ranges, guards and assertions on sizes, as constraints that JAX checks at each call of an export."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from exjax_ir.graph import Argument, Value
from exjax_ir.program import Program
from exjax_ir.symbolic import Expr, symbol, symbols_of
from exjax_ir.types import ScalarType, TensorType

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and_": "and", "or_": "or"}
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "**": operator.pow},
    **{"//": operator.floordiv, "%": operator.mod, "max": jax.core.max_dim, "min": jax.core.min_dim},
}


class _Inexpressible(Exception):
    pass


def symbolic_scope(program: Program) -> jax.export.SymbolicScope:
    types = [value.type for value in program.user_inputs.values()]
    known = {name for type in types if isinstance(type, TensorType) for size in type.shape for name in symbols_of(size)}
    constraints: dict[str, None] = {}
    for condition in _conditions(program):
        if symbols_of(condition) and symbols_of(condition) <= known:
            try:
                constraints.update(dict.fromkeys(_constraints(condition)))
            except _Inexpressible:
                warnings.warn(f"the export will not check that {condition}: JAX cannot express it", stacklevel=3)
    return jax.export.SymbolicScope(list(constraints))


def _conditions(program: Program) -> Iterator[Any]:
    for name, (lower, upper) in program.constraints.ranges.items():
        # As in `check_sizes`: PyTorch's tracing assumes sizes of 2 or more, although a size of 1 runs.
        if lower is not None and lower > 2:
            yield Expr(">=", (symbol(name), lower))
        if upper is not None:
            yield Expr("<=", (symbol(name), upper))
    yield from program.constraints.guards
    yield from (_meaning(node.args["self"]) for node in program.graph.nodes if node.op == "aten._assert_scalar.default")


def _meaning(argument: Argument) -> Any:
    if not isinstance(argument, Value):
        return argument
    if argument.node and (relation := _RELATIONS.get(argument.node.op.removeprefix("operator."))):
        return Expr(relation, tuple(map(_meaning, argument.node.args.values())))
    return argument.type.expr if isinstance(argument.type, ScalarType) else None


def _constraints(condition: Expr) -> list[str]:
    match condition.op, condition.args:
        case "and", facts:
            return [text for fact in facts if isinstance(fact, Expr) for text in _constraints(fact)]
        case "==", (Expr("%", (_, int())) as remainder, 0):
            return [f"{_text(remainder)} == 0"]  # the one equality that JAX can reason from without rewriting sizes
        case "==", (a, b):
            return [f"{_text(a)} >= {_text(b)}", f"{_text(a)} <= {_text(b)}"]
    return [f"{_text(_slack(condition))} >= 0"]


def _slack(condition: Any) -> Any:
    """An integer that is negative just when the condition is false."""
    if isinstance(condition, bool):
        return condition - 1
    if not isinstance(condition, Expr):
        raise _Inexpressible
    match condition.op, condition.args:
        case (">=", (a, b)) | ("<=", (b, a)):
            return Expr("-", (a, b))
        case (">", (a, b)) | ("<", (b, a)):
            return Expr("-", (a, b)) - 1
        case "==", (a, b):
            return Expr("min", (Expr("-", (a, b)), Expr("-", (b, a))))
        case "!=", (a, b):
            return Expr("max", (Expr("-", (a, b)), Expr("-", (b, a)))) - 1
        case "not", (fact,):
            return Expr("-", (-1, _slack(fact)))
        case "and" | "or" as op, facts:
            return Expr("min" if op == "and" else "max", tuple(map(_slack, facts)))
    raise _Inexpressible


def _text(size: Any) -> str:
    """In JAX's syntax, which has no parentheses and only sums of products: its own dims multiply them out."""
    scope = jax.export.SymbolicScope()

    def dim(size: Any) -> Any:
        if type(size) is int:
            return size
        if not isinstance(size, Expr):
            raise _Inexpressible
        if size.name:
            return jax.export.symbolic_shape(size.name, scope=scope)[0]
        if size.op not in _FUNCTIONS or (size.op == "**" and not (type(size.args[1]) is int and size.args[1] >= 0)):
            raise _Inexpressible
        return functools.reduce(_FUNCTIONS[size.op], map(dim, size.args))

    return str(dim(size))
