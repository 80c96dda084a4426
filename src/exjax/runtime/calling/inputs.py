"""Checking a call's inputs by name, dtype and shape."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from exjax_ir.arrays import is_torch, to_dtype, to_numpy
from exjax_ir.errors import InputError
from exjax_ir.program import Program
from exjax_ir.shape.check import check_sizes
from exjax_ir.shape.sizes import substitute
from exjax_ir.types import FixedType, ScalarType, TensorType, Type
from exjax_kernels.dtypes import canonical

_SCALARS: dict[str, Any] = {"int": int, "float": float, "bool": bool}
_ABSTRACT: dict[str, Any] = {"int": numbers.Integral, "float": numbers.Real, "bool": (bool, np.bool_)}


class InputChecker:
    def __init__(self, program: Program) -> None:
        self._inputs = [(name, value.type) for name, value in program.user_inputs.items()]
        self._masks = program.call.defaults.keys()
        self.is_dynamic = any(is_dynamic(type) for _, type in self._inputs)

        @functools.lru_cache(maxsize=1024)
        def check(shapes: tuple[Any, ...]) -> dict[str, int]:
            return check_sizes(program, dict(zip(program.user_inputs, shapes)))

        self._check_sizes = check

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaves as NumPy arrays, JAX arrays and Python scalars of exactly the program's types."""
        values = [
            checked(name, type, _as_numbers(name, type, leaf) if name in self._masks else leaf)
            for (name, type), leaf in zip(self._inputs, leaves)
        ]
        if self.is_dynamic:
            self.sizes(values)
        return values

    def sizes(self, values: Sequence[Any]) -> Mapping[str, int]:
        """What each symbol is in a call."""
        return self._check_sizes(tuple([getattr(value, "shape", value) for value in values]))

    def shapes(self, sizes: Mapping[str, int]) -> tuple[Any, ...]:
        """The other way round: each tensor's shape, and each other input's value if that follows."""

        def shape(type: Type) -> Any:
            if isinstance(type, TensorType):
                return tuple([substitute(size, sizes) for size in type.shape])
            return type.value if isinstance(type, FixedType) else substitute(type.expr, sizes)

        return tuple([shape(type) for _, type in self._inputs])

    def allows(self, sizes: Mapping[str, int]) -> bool:
        try:
            self._check_sizes(self.shapes(sizes))
        except InputError:
            return False
        return True


def is_dynamic(type: Type) -> bool:
    return not type.is_static if isinstance(type, TensorType) else isinstance(type, ScalarType)


def _as_numbers(name: str, type: Type, value: Any) -> Any:
    """An argument that has a default is a mask of ones and zeros, which may also come as bools."""
    if not isinstance(type, TensorType):
        return value
    array = value if isinstance(value, jax.Array) else _as_array(name, type, value)
    return array.astype(canonical(type.dtype)) if array.dtype == bool and not _is_deleted(array) else array


def checked(name: str, type: Type, value: Any) -> Any:
    if isinstance(type, TensorType):
        return _checked_tensor(name, type, value)
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(type, FixedType):
        if not isinstance(value, bool | int | float | str | None) or (
            value != type.value and repr(value) != repr(type.value)
        ):
            if isinstance(value, jax.core.Tracer):
                raise InputError(
                    f"the export fixed `{name}` at {type.value!r}; under jit, leave it out or make it static"
                )
            found = "an array" if hasattr(value, "shape") else repr(value)
            raise InputError(
                f"the export fixed `{name}` at {type.value!r}, but it is {found}; export again to change it"
            )
        return type.value
    if not isinstance(value, _ABSTRACT[type.kind]) and not jax.export.is_symbolic_dim(value):
        raise InputError(
            f"`{name}` must be a Python {type.kind}, not {value.__class__.__name__}; under jit, make it static"
        )
    return _SCALARS[type.kind](value) if isinstance(value, _ABSTRACT[type.kind]) else value


def _checked_tensor(name: str, type: TensorType, value: Any) -> Any:
    array = value if value.__class__ is np.ndarray or isinstance(value, jax.Array) else _as_array(name, type, value)
    if array.__class__ is not np.ndarray and _is_deleted(array):
        raise InputError(f"`{name}` is an array that has been deleted, or donated to an earlier call")
    if array.dtype != type.dtype and array.dtype != canonical(type.dtype):
        array = _cast(name, array, type.dtype)
    if array.shape != type.shape:
        if array.ndim != type.rank:
            raise InputError(f"`{name}` has the shape {array.shape}, with {array.ndim} dims, but must be {type}")
        for dim, (actual, expected) in enumerate(zip(array.shape, type.shape)):
            if isinstance(expected, int) and actual != expected:
                raise InputError(
                    f"dim {dim} of `{name}` is {actual}, but must be {expected}: its shape is {array.shape}, and the "
                    f"program takes {type}. For other sizes, export with dynamic_shapes"
                )
    return array


def _is_deleted(array: Any) -> bool:
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.is_deleted()


def _as_array(name: str, type: TensorType, value: Any) -> Any:
    try:
        array = jax.dlpack.from_dlpack(value.detach().contiguous()) if _stays_on_gpu(value) else to_numpy(value)
    except (InputError, ValueError, TypeError, RuntimeError, BufferError) as error:
        raise InputError(f"`{name}` must be an array, {type}: {error}") from error
    if array.dtype.kind in "OSUMm":
        raise InputError(f"`{name}` must be an array, {type}, not {value.__class__.__name__}")
    return array


def _stays_on_gpu(value: Any) -> bool:
    """A CPU tensor reaches XLA through NumPy with no copy. With x64 off, DLPack would narrow a 64-bit one."""
    if not is_torch(value) or not value.is_cuda or jax.default_backend() != "gpu":
        return False
    return canonical(to_dtype(value.dtype)) == to_dtype(value.dtype)


def _cast(name: str, array: Any, dtype: np.dtype) -> Any:
    """Casts are from NumPy's defaults, float64 and int64, and from the int32 that JAX has in place of int64."""
    given = array.dtype.newbyteorder("=")
    from_default = given == np.float64 and "float" in dtype.name
    between_integers = {given.name, dtype.name} <= {"int32", "int64"}
    if given != dtype and not from_default and not between_integers:
        raise InputError(f"`{name}` is {given.name}, but must be {dtype.name}; convert it with .astype({dtype.name!r})")
    if between_integers and dtype.itemsize < given.itemsize:
        _check_fits(name, array, dtype)
    return array.astype(dtype)


def _check_fits(name: str, array: Any, dtype: np.dtype) -> None:
    if isinstance(array, jax.core.Tracer):
        raise InputError(f"`{name}` is {array.dtype.name}, but must be {dtype.name}; convert it with .astype()")
    if array.size and not np.iinfo(dtype).min <= int(array.min()) <= int(array.max()) <= np.iinfo(dtype).max:
        raise InputError(f"`{name}` holds a value that does not fit in {dtype.name}")
