"""Tensors made from sizes and numbers: constants, ranges and windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.dtypes import Operand, Scalar, canonical, cast, index_dtype, is_inexact, result_type
from exjax_kernels.registry import kernel
from exjax_kernels.xla.spellings import renamed
from exjax_kernels.xla.tables import aten

Shape = Sequence[int]
DType = np.dtype | None

FLOAT32 = np.dtype(np.float32)


def _or(dtype: DType, default: Any) -> np.dtype:
    return np.dtype(default if dtype is None else dtype)


@kernel("aten.full.default")
def full(size: Shape, fill_value: Operand, dtype: DType = None) -> Array:
    return jnp.broadcast_to(cast(fill_value, _or(dtype, result_type(fill_value))), size)


@kernel("aten.full_like.default")
def full_like(self: Array, fill_value: Operand, dtype: DType = None) -> Array:
    return full(self.shape, fill_value, _or(dtype, self.dtype))


@kernel("aten.new_full.default")
def new_full(self: Array, size: Shape, fill_value: Operand, dtype: DType = None) -> Array:
    return full(size, fill_value, _or(dtype, self.dtype))


kernel("aten.fill.Scalar", "aten.fill.Tensor")(renamed(full_like, value="fill_value"))


@kernel("aten.scalar_tensor.default")
def scalar_tensor(s: Scalar, dtype: DType = None) -> Array:
    return full((), s, _or(dtype, FLOAT32))


def _register_constant(value: int, new: str, like: str, new_like: str) -> None:
    """The forms of `zeros`, `zeros_like` and `new_zeros`. Strides and layouts do not show in a value."""

    @kernel(*aten(new))
    def constant(size: Shape, dtype: DType = None, stride: Shape = (), physical_layout: Shape = ()) -> Array:
        return full(size, value, _or(dtype, FLOAT32))

    @kernel(*aten(like))
    def constant_like(self: Array, dtype: DType = None) -> Array:
        return full_like(self, value, dtype)

    @kernel(*aten(new_like))
    def new_constant(self: Array, size: Shape, dtype: DType = None, stride: Shape = ()) -> Array:
        return new_full(self, size, value, dtype)


_register_constant(1, "ones", "ones_like", "new_ones")
_register_constant(0, "zeros _efficientzerotensor", "zeros_like zero", "new_zeros")
_register_constant(0, "empty.memory_format empty_strided empty_permuted", "empty_like", "new_empty new_empty_strided")


@kernel("aten.eye.default", "aten.eye.m")
def eye(n: int, m: int | None = None, dtype: DType = None) -> Array:
    return jnp.eye(n, m, dtype=_or(dtype, FLOAT32))


def _in_doubles(make: Callable[[np.dtype], Array], dtype: np.dtype) -> Array:
    """What `make` gives in the widest float, as `dtype`. On a TPU, float32 will do for floats no wider than that."""
    narrow, wide = map(canonical, (np.complex64, np.complex128) if dtype.kind == "c" else (np.float32, np.float64))
    if wide in (narrow, dtype) or not is_inexact(dtype):
        return cast(make(wide), dtype)
    return lax.platform_dependent(tpu=lambda: cast(make(narrow), dtype), default=lambda: cast(make(wide), dtype))


def _progression(start: Any, step: Any, length: int, dtype: np.dtype) -> Array:
    def make(wide: np.dtype) -> Array:
        return cast(start, wide) + cast(step, wide) * lax.iota(wide, length)

    return _in_doubles(make, dtype) if is_inexact(dtype) else cast(make(canonical(np.int64)), dtype)


@kernel("aten.arange.default", "aten.arange.start", "aten.arange.start_step")
def arange(end: Any, start: Any = 0, step: Any = 1, dtype: DType = None) -> Array:
    # For this dtype alone, PyTorch truncates the arguments before it counts.
    if dtype is not None and dtype == index_dtype():
        start, end, step = (int(number) if isinstance(number, float) else number for number in (start, end, step))
    if any(isinstance(number, float) for number in (start, end, step)):
        return _progression(start, step, math.ceil((end - start) / step), _or(dtype, FLOAT32))
    return _progression(start, step, -((start - end) // step), _or(dtype, index_dtype()))


@kernel("aten.range.default", "aten.range.step")
def range_(start: float, end: float, step: float = 1, dtype: DType = None) -> Array:
    return _progression(start, step, int((end - start) / step + 1), _or(dtype, FLOAT32))


@kernel("aten._dim_arange.default")
def dim_arange(like: Array, dim: int) -> Array:
    return arange(like.shape[dim])


def _spaced(start: Operand, end: Operand, steps: int, dtype: np.dtype, wide: np.dtype) -> Array:
    """Each half counts from its own end, so both ends are exact. The ends are first rounded to `dtype`."""
    first, last = (cast(cast(lax.stop_gradient(bound), dtype), wide) for bound in (start, end))
    if steps == 1:
        return first[None]
    position = lax.iota(np.int32, steps)
    step = (last - first) / lax.optimization_barrier(cast(steps - 1, wide))
    rising, falling = first + step * cast(position, wide), last - step * cast(steps - 1 - position, wide)
    return jnp.where(position < steps // 2, rising, falling)


def _spaced_type(start: Operand, end: Operand, dtype: DType) -> np.dtype:
    return _or(dtype, np.complex64 if jnp.iscomplexobj(start) or jnp.iscomplexobj(end) else FLOAT32)


_BOUNDS = ("default", "Scalar_Tensor", "Tensor_Scalar", "Tensor_Tensor")


@kernel(*(f"aten.linspace.{overload}" for overload in _BOUNDS))
def linspace(start: Operand, end: Operand, steps: int, dtype: DType = None) -> Array:
    dtype = _spaced_type(start, end, dtype)
    return cast(_spaced(start, end, steps, dtype, dtype if is_inexact(dtype) else canonical(np.float64)), dtype)


@kernel(*(f"aten.logspace.{overload}" for overload in _BOUNDS))
def logspace(start: Operand, end: Operand, steps: int, base: float = 10.0, dtype: DType = None) -> Array:
    dtype = _spaced_type(start, end, dtype)

    def make(wide: np.dtype) -> Array:
        return cast(base, wide) ** _spaced(start, end, steps, wide if steps == 1 else dtype, wide)

    return _in_doubles(make, dtype)


def _window(shape: Callable[[Array], Array], length: int, periodic: bool, dtype: DType) -> Array:
    """`shape` describes the window on [0, 1]. A periodic window lacks the last point."""
    if length <= 1:
        return full((length,), 1, _or(dtype, FLOAT32))
    return _in_doubles(lambda wide: shape(lax.iota(wide, length) / (length - 1 + periodic)), _or(dtype, FLOAT32))


@kernel("aten.hamming_window.default", "aten.hamming_window.periodic")
@kernel("aten.hamming_window.periodic_alpha", "aten.hamming_window.periodic_alpha_beta")
def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, dtype: DType = None
) -> Array:
    return _window(lambda x: alpha - beta * jnp.cos(2 * math.pi * x), window_length, periodic, dtype)


@kernel("aten.hann_window.default", "aten.hann_window.periodic")
def hann_window(window_length: int, periodic: bool = True, dtype: DType = None) -> Array:
    return hamming_window(window_length, periodic, 0.5, 0.5, dtype)


@kernel("aten.bartlett_window.default", "aten.bartlett_window.periodic")
def bartlett_window(window_length: int, periodic: bool = True, dtype: DType = None) -> Array:
    return _window(lambda x: 1 - jnp.abs(2 * x - 1), window_length, periodic, dtype)


@kernel("aten.blackman_window.default", "aten.blackman_window.periodic")
def blackman_window(window_length: int, periodic: bool = True, dtype: DType = None) -> Array:
    def shape(x: Array) -> Array:
        return 0.42 - 0.5 * jnp.cos(2 * math.pi * x) + 0.08 * jnp.cos(4 * math.pi * x)

    return _window(shape, window_length, periodic, dtype)


@kernel("aten.kaiser_window.default", "aten.kaiser_window.periodic", "aten.kaiser_window.beta")
def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, dtype: DType = None) -> Array:
    def shape(x: Array) -> Array:
        return jnp.i0(beta * 2 * jnp.sqrt(jnp.abs(x * (1 - x)))) / float(np.i0(beta))

    return _window(shape, window_length, periodic, dtype)
