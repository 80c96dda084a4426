"""PyTorch's rules for dtypes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Scalar = bool | int | float | complex
Operand = Array | Scalar

HALVES = np.dtype(np.float16), np.dtype(jnp.bfloat16)
FLOATS = np.dtype(np.float32), np.dtype(np.float64), *HALVES
_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)
_SCALAR_DTYPES = {bool: np.bool_, int: np.int64, float: np.float32, complex: np.complex64}


def canonical(dtype: Any) -> np.dtype:
    """`dtype`, narrowed to 32 bits when the caller of `to_jax` has x64 off."""
    return jax.dtypes.canonicalize_dtype(dtype)


def index_dtype() -> np.dtype:
    """PyTorch's int64."""
    return canonical(np.int64)


def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def lowest(dtype: np.dtype) -> float:
    """The number that no element of this dtype is below."""
    return -np.inf if is_inexact(dtype) else jnp.iinfo(dtype).min


def _category(dtype: np.dtype) -> int:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return _COMPLEX
    return _FLOAT if is_inexact(dtype) else _BOOL if dtype == np.bool_ else _INTEGER


def _is_symbolic(operand: Any) -> bool:
    """A size under `jax.export`, which stands for a Python int."""
    return jax.export.is_symbolic_dim(operand)


def can_cast(source: np.dtype, target: np.dtype) -> bool:
    """Whether PyTorch stores a result of `source` in a tensor of `target`: never a float in an integer, for example."""
    return _category(source) <= _category(target)


def result_type(*operands: Operand | None) -> np.dtype:
    """Tensors with dims outrank 0-d tensors, which outrank Python scalars; a lower rank gives only its category."""
    ranks: list[list[np.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Scalar):
            ranks[0].append(next(np.dtype(d) for kind, d in _SCALAR_DTYPES.items() if isinstance(operand, kind)))
        elif _is_symbolic(operand):
            ranks[0].append(np.dtype(np.int64))
        elif operand is not None:
            ranks[2 if operand.ndim else 1].append(operand.dtype)
    result, *higher = (functools.reduce(jnp.promote_types, dtypes) for dtypes in ranks if dtypes)
    for dtype in higher:
        if _category(dtype) >= _category(result):
            result = dtype
        elif _category(dtype) == _FLOAT:  # a float tensor keeps its width when it turns complex
            result = jnp.promote_types(dtype, np.complex64)
    return canonical(result)


def float_type(dtype: Any) -> np.dtype:
    """The result of an op such as `sin` or true division: integers and bools give float32."""
    return np.dtype(dtype if is_inexact(dtype) else np.float32)


def compute_type(dtype: Any) -> np.dtype:
    """What PyTorch computes in before it rounds to `dtype`: float32 for the narrower floats."""
    return np.dtype(np.float32 if is_inexact(dtype) and np.dtype(dtype).itemsize < 4 else dtype)


def cast(operand: Operand | np.ndarray, dtype: Any) -> Array:
    """A C-style cast of an array or a Python scalar; the result is never weakly typed."""
    dtype = canonical(dtype)
    if is_inexact(dtype) and dtype.itemsize == 1 and getattr(operand, "dtype", None) != dtype:
        return _to_float8(cast(operand, np.float32), dtype)
    if isinstance(operand, Scalar):
        with np.errstate(over="ignore", invalid="ignore"):
            return jnp.asarray(np.asarray(operand).astype(dtype))
    x = jnp.asarray(operand) if _is_symbolic(operand) else operand
    if dtype == np.bool_:
        return jnp.asarray(x if x.dtype == dtype else x != 0)
    if jnp.iscomplexobj(x) and _category(dtype) != _COMPLEX:
        x = x.real
    if is_inexact(x.dtype) and _category(dtype) == _INTEGER and dtype.itemsize < 4:
        x = jax.lax.convert_element_type(x, index_dtype())  # PyTorch wraps around where XLA would saturate
    elif x.dtype != dtype:
        x = jax.lax.convert_element_type(x, compute_type(dtype))  # PyTorch reaches a half type by way of float32
    return jax.lax.convert_element_type(x, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _to_float8(x: Array, dtype: np.dtype) -> Array:
    """Where XLA gives NaN, PyTorch saturates e4m3fn, and takes the exponent of any number for e8m0."""
    if dtype == jnp.float8_e4m3fn:
        x = jnp.clip(x, float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max))
    bits = (jnp.abs(x) if dtype == jnp.float8_e8m0fnu else x).astype(dtype).view(np.uint8)
    if dtype == jnp.float8_e8m0fnu:
        bits = jnp.where(x.view(np.uint32) << 1 == 0, 0, bits)
    # On a GPU, XLA would drop a narrowing that a widening follows.
    return jax.lax.optimization_barrier(bits).view(dtype)


_to_float8.defjvp(lambda dtype, primals, tangents: (_to_float8(*primals, dtype), tangents[0].astype(dtype)))


def promote(*operands: Operand) -> list[Array]:
    dtype = result_type(*operands)
    return [cast(operand, dtype) for operand in operands]


def widen(x: Array) -> Array:
    return cast(x, compute_type(x.dtype))


def promoting(*names: str, floating: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a formula, so that the arguments in `names` (by default the first) reach it promoted and widened.

    Results in that wide dtype are rounded to the promoted one. With `floating`, integers promote to float32.
    """

    def decorate(formula: Callable[..., Any]) -> Callable[..., Any]:
        parameters = list(inspect.signature(formula).parameters)

        @functools.wraps(formula)
        def promoted(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(parameters, args)) | kwargs
            operands = {name: given[name] for name in names or parameters[:1] if given.get(name) is not None}
            dtype = result_type(*operands.values())
            dtype = float_type(dtype) if floating else dtype
            results = formula(**given | {name: widen(cast(x, dtype)) for name, x in operands.items()})
            return jax.tree.map(lambda x: cast(x, dtype) if x.dtype == compute_type(dtype) else x, results)

        return promoted

    return decorate
