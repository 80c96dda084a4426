"""Result types, found by tracing the op's kernel: there is no second set of shape rules."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from exjax.lowering.target import Target
from exjax_ir.errors import ExecutionError, SpecViolationError, UnsupportedError
from exjax_ir.graph import Argument, Graph, Node, Value, map_args
from exjax_ir.shape.manager import SymbolicDimManager
from exjax_ir.shape.parse import parse_size
from exjax_ir.shape.sizes import Size, substitute, symbols_of
from exjax_ir.types import NONE, ScalarType, TensorType, Type
from exjax_kernels.context import Context, Effects
from exjax_kernels.registry import Ability
from exjax_kernels.settings import standard_settings

_CACHED = 4096
_dtypes: dict[tuple[str, str], list[np.dtype | None]] = {}
_RESHAPES = {"aten.view.default": "size", "aten.reshape.default": "shape", "aten.view_copy.default": "size"}


class NotInferableError(SpecViolationError):
    """No kernel of ours can be traced for the op, whether its arguments are right or not."""


def infer_types(op: str, args: Mapping[str, Argument]) -> Sequence[Type]:
    described = map_args(lambda v: v.type.with_layout(()) if isinstance(v.type, TensorType) else v.type, args)
    # 1, 1.0 and True are equal as keys, yet give different dtypes: their text tells them apart.
    return _infer(op, tuple(described.items()), repr(described))


def infer_dtypes(op: str, args: Mapping[str, Argument]) -> Sequence[np.dtype | None]:
    """The dtype of each tensor result; nothing where no kernel can tell. Calls that differ in sizes share a trace."""
    key = op, repr([_without_sizes(argument) for argument in args.values()])
    if key not in _dtypes:
        try:
            types = infer_types(op, args)
        except SpecViolationError:
            return ()
        if len(_dtypes) == _CACHED:
            _dtypes.clear()
        _dtypes[key] = [type.dtype if isinstance(type, TensorType) else None for type in types]
    return _dtypes[key]


def _without_sizes(argument: Argument) -> object:
    match argument:
        case Value(type=TensorType() as tensor):
            return tensor.dtype, tensor.rank
        case Value(type=ScalarType(kind)):
            return kind
        case Value(type=fixed):
            return fixed
        case tuple():
            return [_without_sizes(item) for item in argument]
        case Graph():
            return [getattr(output, "type", output) for output in argument.outputs]
    return type(argument) if type(argument) in (int, float, complex) else argument


@functools.lru_cache(maxsize=_CACHED)
def _infer(op: str, described: tuple[tuple[str, Any], ...], _text: str) -> Sequence[Type]:
    # The readers import this module, but most files need no inference, and a start from the cache no evaluator.
    from exjax.lowering.evaluator import Evaluator

    def stand_in(item: Any) -> Argument:
        if isinstance(item, tuple):
            return tuple(map(stand_in, item))
        return Value("", item) if isinstance(item, Type) else item

    node = Node("new", op, {name: stand_in(item) for name, item in described}, [])
    target = Target(needs=Ability.ALL)
    if op in _RESHAPES and not (input := node.args["self"].tensor).is_static:
        sizes = map_args(lambda value: getattr(value.type, "expr", None), node.args)[_RESHAPES[op]]
        if shape := SymbolicDimManager().resolve_reshape(input.shape, sizes):
            return [input.with_shape(shape)]
    kernel = target.select(node)
    if kernel is None or kernel.host:
        raise NotInferableError(f"the result of {op} cannot be inferred from a kernel; state it with types=")
    scope = jax.export.SymbolicScope()
    types: list[Type] = []

    def trace(key: jax.Array) -> None:
        env = {value: _example(value.type, scope) for value in node.inputs}
        results, _ = Evaluator(target, Context(effects=Effects(key))).call(node, kernel, env)
        types.extend(map(_type_of, results))

    try:
        with jax.enable_x64(True), standard_settings():
            jax.eval_shape(trace, jax.ShapeDtypeStruct((2,), "uint32"))
    except Exception as error:
        operands = ", ".join(str(value.type) for value in node.inputs)
        kind = NotInferableError if isinstance(error, UnsupportedError | ExecutionError) else SpecViolationError
        raise kind(f"{op} cannot be applied to ({operands}): {error}") from error
    return types


def to_jax_size(size: Size, scope: jax.export.SymbolicScope) -> Any:
    """A size as one of JAX's symbolic dims."""
    return substitute(size, {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in symbols_of(size)})


def _example(type: Type, scope: jax.export.SymbolicScope) -> Any:
    if isinstance(type, TensorType):
        return jax.numpy.zeros([to_jax_size(size, scope) for size in type.shape], type.dtype)
    if not isinstance(type, ScalarType):
        return type.value
    return {"float": 1.0, "bool": True}.get(type.kind, 1) if type.expr is None else to_jax_size(type.expr, scope)


def _type_of(result: Any) -> Type:
    def size(dim: Any) -> Size:
        return dim if isinstance(dim, int) else parse_size(str(dim).replace("^", "**"))

    if isinstance(result, jax.Array):
        return TensorType(result.dtype, tuple(map(size, result.shape)))
    if isinstance(result, bool | float):
        return ScalarType("bool" if isinstance(result, bool) else "float")
    return NONE if result is None else ScalarType("int", size(result))
