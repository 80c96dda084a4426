"""Filling inputs up to larger sizes, cutting the results back, and telling whether that changed them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax_ir.errors import InputError
from exjax_ir.graph import Argument
from exjax_ir.shape.sizes import substitute
from exjax_ir.types import ScalarType, TensorType, Type

# Of the largest result: sums are taken in another order at another size.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2


def checked_value(name: str, type: Type, value: Any) -> np.ndarray:
    if not isinstance(type, TensorType):
        raise InputError(f"pad= names `{name}`, which is not a tensor")
    if isinstance(value, numbers.Real | np.bool_):
        with np.errstate(all="ignore"):
            held = np.array(value if not value < -(2**63) and value < 2**63 else float(value)).astype(type.dtype)
        if type.is_floating or held == value:
            return held
    raise InputError(f"pad= gives `{name}` the value {value!r}, but it must be a number that {type.dtype.name} holds")


def shape_at(type: TensorType, sizes: Mapping[str, int]) -> tuple[Any, ...]:
    return tuple(substitute(size, sizes) for size in type.shape)


def padded(array: Any, shape: tuple[int, ...], value: np.ndarray) -> Any:
    """In NumPy, since JAX would compile for each size."""
    if array.shape == shape:
        return array
    larger = np.full(shape, value)
    larger[tuple(map(slice, array.shape))] = array
    return larger


def cut(result: Any, output: Argument, sizes: Mapping[str, int]) -> Any:
    """Sizes that depend on data are left as they are."""
    type = getattr(output, "type", None)
    if isinstance(type, ScalarType) and isinstance(number := substitute(type.expr, sizes), int):
        return number
    if not isinstance(type, TensorType) or result.shape == (shape := shape_at(type, sizes)):
        return result
    return np.asarray(result)[tuple(slice(size if isinstance(size, int) else None) for size in shape)]


def difference(results: Sequence[Any], expected: Sequence[Any]) -> str | None:
    """How the first result that differs does."""
    for index, (ours, theirs) in enumerate(zip(map(np.asarray, results), map(np.asarray, expected))):
        if ours.shape != theirs.shape:
            return f"output {index} has the shape {ours.shape}, not {theirs.shape}"
        if not jnp.issubdtype(ours.dtype, jnp.inexact):
            if not np.array_equal(ours, theirs):
                return f"output {index} has other values"
            continue
        tolerance = _TOLERANCE if ours.itemsize > 2 else _HALF_TOLERANCE
        ours, theirs = (array.astype(np.result_type(array.dtype, np.float32)) for array in (ours, theirs))
        # A stand-in for minus infinity would hide every other error.
        scale = np.abs(theirs).max(initial=0, where=np.abs(theirs) < 1e8) or 1e-30
        with np.errstate(all="ignore"):
            if not np.allclose(ours, theirs, tolerance, tolerance * scale, equal_nan=True):
                return f"output {index} moves by {np.abs(ours - theirs).max():.2g}, where its values reach {scale:.2g}"
    return None


def made_up(name: str, type: TensorType, sizes: Mapping[str, int], fill: np.ndarray | None) -> np.ndarray:
    """Unlike the padding, yet valid: noise, or for tokens and masks ones, or zeros where the padding has ones."""
    if type.is_floating and "mask" not in name.lower():
        return np.random.default_rng(0).standard_normal(shape_at(type, sizes), np.float32).astype(type.dtype)
    hides_by_adding = fill is not None and type.is_floating and fill < 0
    return np.full(shape_at(type, sizes), 0 if fill == 1 or hides_by_adding else 1, type.dtype)
