"""A dynamic program's sizes as JAX's symbolic dims, whose constraints JAX checks at each call of an export."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from exjax.lowering.evaluator import Evaluator
from exjax.lowering.infer import to_jax_size
from exjax.lowering.whole_guards import as_range, has_floats, in_integers
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import Program
from exjax_ir.shape.manager import SymbolicDimManager
from exjax_ir.shape.sizes import Expr, may_hold, symbol, symbols_of
from exjax_ir.traits import Trait
from exjax_ir.types import ScalarType, TensorType, Type

_LARGEST_BOUND = 4096
_RELATIONS = {
    **{"operator.eq": "==", "operator.ne": "!=", "operator.and_": "and", "operator.or_": "or"},
    **{"operator.lt": "<", "operator.le": "<=", "operator.gt": ">", "operator.ge": ">="},
}
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul},
    **{"//": operator.floordiv, "%": operator.mod, "max": jax.core.max_dim, "min": jax.core.min_dim},
}


class _Inexpressible(UnsupportedError):
    """JAX's dims are integer polynomials, with floor division, remainder, max and min."""


@dataclass
class PolymorphicEvaluator(Evaluator):
    """Gives each result the size expressions that PyTorch found, since the guards speak of those and not of JAX's."""

    symbols: Mapping[str, Any] = field(default_factory=dict)

    def run_node(self, node: Node, env: Mapping[Value, Any]) -> list[Any]:
        return [self._relabel(result, type) for result, type in zip(super().run_node(node, env), node.types)]

    def _relabel(self, result: Any, type: Type) -> Any:
        if not isinstance(type, TensorType) or type.is_static:
            return result
        try:
            return jax.lax.reshape(result, shape_of(type, self.symbols))
        except _Inexpressible:
            return result


def shape_of(type: TensorType, symbols: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(_dim(type.shape[dim], symbols) for dim in type.dim_order)


def symbolic_dims(program: Program, smallest: int) -> dict[str, Any]:
    """One of JAX's dims for each symbol in the shapes of the inputs, all in one scope that holds the constraints."""
    _check_scaled_sizes(program)
    types = [value.type for value in program.user_inputs.values()]
    known = {name for type in types if isinstance(type, TensorType) for size in type.shape for name in symbols_of(size)}
    conditions = [c for c in dict.fromkeys(_conditions(program)) if symbols_of(c) and symbols_of(c) <= known]
    implied = [*conditions, *(Expr("!=", (factor, 0)) for condition in conditions for factor in _divisors(condition))]
    constraints = dict.fromkeys(f"{name} >= {_lower_bound(name, implied, smallest)}" for name in sorted(known))

    def dims() -> dict[str, Any]:
        scope = jax.export.SymbolicScope(list(constraints))
        return {name: to_jax_size(symbol(name), scope) for name in known}

    bounded = dims()
    rewritten: set[str] = set()

    def require(condition: Expr) -> None:
        # JAX's syntax has only sums of products, so its own dims multiply an expression out.
        constraints.update(dict.fromkeys(_constraints(condition, lambda size: str(_dim(size, bounded)), rewritten)))

    for condition in conditions:
        try:
            require(in_integers(condition))
        except _Inexpressible as error:
            if (allowed := as_range(condition)) is None:
                raise UnsupportedError(
                    f"the program is right only if {condition}, which JAX cannot check at each call; "
                    "export the model with those dims fixed, or run it with exjax.compile"
                ) from error
            require(allowed)
    return dims()


def _check_scaled_sizes(program: Program) -> None:
    """A kernel scales a symbolic size by the nearest ratio, which for some factors is not what PyTorch gets."""
    for node in program.graph.walk():
        for size in (size for type in node.types if isinstance(type, TensorType) for size in type.shape):
            if has_floats(size) and has_floats(in_integers(size)):
                raise _Inexpressible(f"{node!r}: JAX cannot express the size {size}; export with that dim fixed")


def _conditions(program: Program) -> Iterator[Any]:
    sizes = SymbolicDimManager.of(program)
    yield from (*sizes.bounds(), *sizes.guards())
    for node in program.graph.nodes:
        if node.op == "aten._assert_scalar.default":
            yield _meaning(node.args["self"])
        elif node.has(Trait.CONVOLUTION, Trait.POOL):  # PyTorch refuses an input that holds no whole window
            yield from (Expr(">=", (size, 1)) for size in node.output.tensor.shape[2:])


def _divisors(size: Any, divides: bool = False) -> Iterator[Expr]:
    """The factors of whatever `size` divides by."""
    if isinstance(size, Expr) and not size.name:
        yield from [size] * (divides and size.op != "*")
        for index, operand in enumerate(size.args):
            yield from _divisors(operand, divides if size.op == "*" else size.op in ("//", "%") and index == 1)


def _lower_bound(name: str, conditions: list[Expr], smallest: int) -> int:
    """JAX reasons better from a plain bound than from the conditions that imply it."""
    own = [condition for condition in conditions if symbols_of(condition) == {name}]
    allowed = (size for size in range(smallest, _LARGEST_BOUND) if all(may_hold(c, {name: size}) for c in own))
    return next(allowed, smallest)


def _meaning(argument: Argument) -> Any:
    if not isinstance(argument, Value):
        return argument
    if argument.node and (relation := _RELATIONS.get(argument.node.op)):
        return Expr(relation, tuple(map(_meaning, argument.node.args.values())))
    return argument.type.expr if isinstance(argument.type, ScalarType) else None


def _constraints(condition: Expr, text: Callable[[Any], str], rewritten: set[str]) -> list[str]:
    """JAX takes an equality as a rule that rewrites its left side, once for each term: `rewritten` has these terms."""
    match condition.op, condition.args:
        case "and", facts:
            return [c for fact in facts if isinstance(fact, Expr) for c in _constraints(fact, text, rewritten)]
        case (
            ("==", (Expr("%", (_, int())) as term, 0 as rhs) as sides)
            | ("==", (Expr("*", (int(), Expr("//", (_, int())) as term)), rhs) as sides)
            | ("==", (rhs, Expr("*", (int(), Expr("//", (_, int())) as term))) as sides)
        ) if (left := text(term)).startswith(("mod(", "floordiv(")) and left not in rewritten and left not in text(rhs):
            rewritten.add(left)
            return [f"{text(sides[sides[0] is rhs])} == {text(rhs)}"]
        case "==", (a, b):
            return [f"{text(a)} >= {text(b)}", f"{text(a)} <= {text(b)}"]
    return [f"{text(_slack(condition))} >= 0"]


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


def _dim(size: Any, symbols: Mapping[str, Any]) -> Any:
    match size:
        case int() if not isinstance(size, bool):
            return size
        case Expr("symbol", (name,)) if name in symbols:
            return symbols[name]
        case Expr("**", (base, int() as exponent)) if exponent >= 0:
            return _dim(base, symbols) ** exponent
        case Expr(op, operands) if op in _FUNCTIONS:
            return functools.reduce(_FUNCTIONS[op], (_dim(operand, symbols) for operand in operands))
    raise _Inexpressible(f"JAX cannot express the size {size}; export the model with that dim fixed")
