"""Reading size expressions, in sympy's `srepr` or in Python's syntax. Nothing is ever executed."""

import ast
import hashlib
from collections.abc import Callable
from typing import Any

from exjax_ir.errors import FormatError
from exjax_ir.limits import MAX_EXPRESSION_NESTING
from exjax_ir.shape.sizes import FUNCTIONS, Size, call, symbol

MAX_LENGTH = 100_000

_SPELLINGS = {
    "+": "Add",
    "*": "Mult Mul",
    "-": "Sub",
    "/": "Div Rational IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv floordiv",
    "%": "Mod PythonMod mod",
    "**": "Pow PowByNatural FloatPow pow",
    "==": "Eq Equality",
    "!=": "NotEq Ne Unequality",
    "<": "Lt StrictLessThan",
    "<=": "LtE Le LessThan",
    ">": "Gt StrictGreaterThan",
    ">=": "GtE Ge GreaterThan",
    "and": "And",
    "or": "Or",
    "not": "Not sym_not",
    "where": "Where sym_ite",
    "max": "Max sym_max",
    "min": "Min sym_min",
    "abs": "Abs",
    "floor": "FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "TruncToInt TruncToFloat int sym_int",
    "round": "RoundToInt RoundDecimal",
    "sqrt": "OpaqueUnaryFn_sqrt _sym_sqrt",
    "float": "ToFloat sym_float",
}
_OPS = {name: name for name in FUNCTIONS} | {name: op for op, names in _SPELLINGS.items() for name in names.split()}
_CONSTANTS = {"true": True, "false": False, "oo": float("inf"), "int_oo": float("inf")}


class UnknownFunctionError(FormatError):
    """The expression is well formed, but uses something that has no meaning here."""


def parse_or_name(text: str) -> Size:
    """A size with no meaning here gets a symbol of its own, named after its text so that it equals only itself."""
    try:
        return parse_size(text)
    except UnknownFunctionError:
        return symbol(f"opaque_{hashlib.sha256(text.encode()).hexdigest()[:16]}")


def parse_size(text: str, lookup: Callable[[str], Any] = lambda text: None) -> Any:
    """A number or an `Expr`. `lookup` gives the meaning of a subscript such as `L['x'].size()[0]`, or `None`."""

    def read(node: ast.AST, depth: int) -> Any:
        if depth > MAX_EXPRESSION_NESTING:
            raise FormatError(f"a size expression nests more than {MAX_EXPRESSION_NESTING} deep")

        def apply(name: str, *operands: ast.AST) -> Any:
            if name not in _OPS:
                raise UnknownFunctionError(f"the size expression {text[:200]!r} uses {name}, which is not supported")
            return call(_OPS[name], *(read(operand, depth + 1) for operand in operands))

        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name):
                return _CONSTANTS.get(name, symbol(name))
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str() as name)]):
                return symbol(name)
            case ast.Call(ast.Name("Float"), [ast.Constant(str() as digits)]):
                return float(digits)
            case ast.Call(ast.Name("Integer" | "Identity"), [operand]) | ast.UnaryOp(ast.UAdd(), operand):
                return read(operand, depth + 1)
            case ast.Subscript() | ast.Attribute() | ast.Call() if (meaning := lookup(ast.unparse(node))) is not None:
                return meaning
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return apply(name, *operands)
            case ast.UnaryOp(ast.USub(), operand):
                return apply("*", ast.Constant(-1), operand)
            case ast.UnaryOp(op, operand):
                return apply(type(op).__name__, operand)
            case ast.BinOp(left, op, right):
                return apply(type(op).__name__, left, right)
            case ast.BoolOp(op, operands):
                return apply(type(op).__name__, *operands)
            case ast.Compare(left, [op], [right]):
                return apply(type(op).__name__, left, right)
            case ast.Compare(left, [op, *ops], [middle, *rest]):
                return apply("and", ast.Compare(left, [op], [middle]), ast.Compare(middle, ops, rest))
            case ast.IfExp(condition, then, otherwise):
                return apply("where", condition, then, otherwise)
        raise UnknownFunctionError(f"cannot tell what {ast.unparse(node)[:200]!r} means in a size expression")

    if len(text) > MAX_LENGTH:
        raise FormatError(f"a size expression is longer than {MAX_LENGTH} characters")
    try:
        return read(ast.parse(text.strip(), mode="eval").body, 0)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError) as error:
        raise FormatError(f"the size expression {text[:80]!r} is malformed or nests too deep: {error}") from error
