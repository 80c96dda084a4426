"""Fourier transforms."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast, compute_type, float_type
from exjax_kernels.registry import kernel
from exjax_kernels.xla.shape import padding
from exjax_kernels.xla.shape.strided import unfold
from exjax_kernels.xla.shape.views import roll

Dims = Sequence[int]

# ATen's `normalization` is twice the power of the signal's size that the result is divided by.
_UNSCALED, _BY_ROOT, _BY_SIZE = range(3)


def _scaled(x: Array, size: int, normalization: int) -> Array:
    return x * cast(jnp.asarray(size), x.real.dtype) ** (-normalization / 2) if normalization else x


def _size(x: Array, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in dim)


@kernel("aten._fft_c2c.default")
def complex_to_complex(self: Array, dim: Dims, normalization: int, forward: bool) -> Array:
    x = self
    for start in range(0, len(dim), 3):  # XLA transforms at most three dims at once
        axes = dim[start : start + 3]
        x = jnp.fft.fftn(x, axes=axes) if forward else jnp.fft.ifftn(x, axes=axes, norm="forward")
    return _scaled(x, _size(self, dim), normalization)


@kernel("aten._fft_r2c.default")
def real_to_complex(self: Array, dim: Dims, normalization: int, onesided: bool) -> Array:
    if not onesided:
        return complex_to_complex(self, dim, normalization, True)
    half = complex_to_complex(jnp.fft.rfft(self, axis=dim[-1]), dim[:-1], _UNSCALED, True)
    return _scaled(half, _size(self, dim), normalization)


@kernel("aten._fft_c2r.default")
def complex_to_real(self: Array, dim: Dims, normalization: int, last_dim_size: int) -> Array:
    x = jnp.fft.irfft(complex_to_complex(self, dim[:-1], _UNSCALED, False), last_dim_size, dim[-1], "forward")
    return _scaled(x, _size(x, dim), normalization)


def _resized(x: Array, dim: int, size: int) -> Array:
    return padding.constant_pad(x, [0, 0] * (x.ndim - 1 - dim % x.ndim) + [0, size - x.shape[dim]])


def _register(name: str, forward: bool, real_input: bool = False, real_output: bool = False) -> None:
    """The 1-d, 2-d and n-d forms of a transform of `torch.fft`."""

    @kernel(f"aten.fft_{name}2.default", f"aten.fft_{name}n.default")
    def over_dims(self: Array, s: Dims | None = None, dim: Dims | None = None, norm: str | None = None) -> Array:
        dim = tuple(range(-len(self.shape if s is None else s), 0)) if dim is None else dim
        s = [-1] * len(dim) if s is None else s
        x = cast(self, compute_type(float_type(self.dtype)))
        sizes = [x.shape[axis] if size == -1 else size for axis, size in zip(dim, s)]
        if real_output:
            length = 2 * (sizes[-1] - 1) if s[-1] == -1 else sizes[-1]
            sizes[-1] = length // 2 + 1
        for axis, size in zip(dim, sizes):
            x = _resized(x, axis, size)
        normalization = _BY_ROOT if norm == "ortho" else _BY_SIZE if (norm == "forward") == forward else _UNSCALED
        # Conjugation turns a transform around.
        if real_output:
            return complex_to_real(x.conj() if forward else x, dim, normalization, length)
        if real_input:
            half = real_to_complex(x, dim, normalization, True)
            return half if forward else half.conj()
        return complex_to_complex(cast(x, jnp.promote_types(x.dtype, np.complex64)), dim, normalization, forward)

    @kernel(f"aten.fft_{name}.default")
    def over_dim(self: Array, n: int | None = None, dim: int = -1, norm: str | None = None) -> Array:
        return over_dims(self, None if n is None else [n], [dim], norm)


_register("fft", forward=True)
_register("ifft", forward=False)
_register("rfft", forward=True, real_input=True)
_register("ihfft", forward=False, real_input=True)
_register("hfft", forward=True, real_output=True)
_register("irfft", forward=False, real_output=True)


def _shift(sign: int, self: Array, dim: Dims | None = None) -> Array:
    dims = range(self.ndim) if dim is None else dim
    return roll(self, [sign * (self.shape[axis] // 2) for axis in dims], dims)


kernel("aten.fft_fftshift.default")(partial(_shift, 1))
kernel("aten.fft_ifftshift.default")(partial(_shift, -1))


def _frequencies(cycles: Array, period: float, dtype: np.dtype | None) -> Array:
    return cast(cycles, np.float32 if dtype is None else dtype) * (1 / period if period else math.inf)


@kernel("aten.fft_fftfreq.default")
def fftfreq(n: int, d: float = 1.0, dtype: np.dtype | None = None) -> Array:
    cycles = lax.iota(np.int32, n)
    return _frequencies(jnp.where(cycles < (n + 1) // 2, cycles, cycles - n), n * d, dtype)


@kernel("aten.fft_rfftfreq.default")
def rfftfreq(n: int, d: float = 1.0, dtype: np.dtype | None = None) -> Array:
    return _frequencies(lax.iota(np.int32, n // 2 + 1), n * d, dtype)


def _centered_window(window: Array | None, length: int | None, n_fft: int, dtype: np.dtype) -> Array:
    window = jnp.ones(length or n_fft, dtype) if window is None else window
    missing = n_fft - window.size
    return padding.constant_pad(window, (missing // 2, missing - missing // 2))


@kernel("aten.stft.default", "aten.stft.center")
def stft(
    self: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    center: bool = False,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Array:
    if center:
        self = padding.pad(self, [n_fft // 2] * 2, pad_mode)
    elif align_to_window:
        self = padding.pad(self, [(n_fft - (win_length or n_fft)) // 2] * 2, pad_mode)
    frames = unfold(self, -1, n_fft, hop_length or n_fft // 4) * _centered_window(window, win_length, n_fft, self.dtype)
    is_complex = jnp.iscomplexobj(frames)
    spectra = real_to_complex(frames, [-1], int(normalized), not is_complex if onesided is None else onesided).mT
    as_complex = is_complex if return_complex is None else return_complex
    return spectra if as_complex else jnp.stack([spectra.real, spectra.imag], -1)


@kernel("aten.istft.default")
def istft(
    self: Array,
    n_fft: int,
    ctx: Context,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Array:
    """Frames are added where they overlap, and divided by the same sum of the squared window."""
    normalization, hop, count = _BY_ROOT if normalized else _BY_SIZE, hop_length or n_fft // 4, self.shape[-1]
    if return_complex:
        frames = complex_to_complex(self.mT, [-1], normalization, False)
    else:
        frames = complex_to_real(self.mT[..., : n_fft // 2 + 1], [-1], normalization, n_fft)
    window = _centered_window(window, win_length, n_fft, self.real.dtype)
    positions = hop * lax.iota(np.int32, count)[:, None] + lax.iota(np.int32, n_fft)
    total, margin = n_fft + hop * (count - 1), n_fft // 2 if center else 0

    def overlap_add(x: Array) -> Array:
        summed = jnp.zeros((*x.shape[:-2], total), x.dtype).at[..., positions].add(x)
        return summed[..., margin : total - margin if length is None else margin + length]

    envelope = overlap_add(jnp.broadcast_to(window**2, positions.shape))
    ctx.check(jnp.abs(envelope) >= 1e-11, "the windows leave a gap in the signal, so it cannot be restored")
    signal = overlap_add(frames * window) / envelope
    return signal if length is None else _resized(signal, -1, length)
