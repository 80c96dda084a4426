"""Filling inputs up to larger sizes, and cutting the results back."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from exjax_ir.errors import InputError
from exjax_ir.graph import Argument
from exjax_ir.shape.sizes import substitute
from exjax_ir.types import ScalarType, TensorType, Type


def checked_value(name: str, type: Type, value: Any) -> np.ndarray:
    if not isinstance(type, TensorType):
        raise InputError(f"pad= names `{name}`, which is not a tensor")
    if isinstance(value, numbers.Real | np.bool_):
        with np.errstate(all="ignore"):
            held = np.array(value if not value < -(2**63) and value < 2**63 else float(value)).astype(type.dtype)
        if type.is_floating or held == value:
            return held
    raise InputError(f"pad= gives `{name}` the value {value!r}, but it must be a number that {type.dtype.name} holds")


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
    if isinstance(type, ScalarType) and isinstance(number := substitute(type.expr, sizes), int | float):
        return number
    if not isinstance(type, TensorType):
        return result
    shape = tuple(substitute(size, sizes) for size in type.shape)
    if result.shape == shape:
        return result
    return np.asarray(result)[tuple(slice(size if isinstance(size, int) else None) for size in shape)]
