"""Padding. Widths come in pairs that start from the last dim, and a negative one crops."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim

from exjax_kernels.dtypes import FLOATS, Scalar, cast
from exjax_kernels.registry import kernel, keys
from exjax_kernels.xla.channels_last import NHWC


def _widths(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """(before, after) for every dim."""
    return [(0, 0)] * (rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]


def _pad_with(value: Scalar, x: Array, widths: Sequence[tuple[int, int]]) -> Array:
    return lax.pad(x, cast(value, x.dtype), [(before, after, 0) for before, after in widths])


@kernel("aten.constant_pad_nd.default")
def constant_pad(self: Array, pad: Sequence[int], value: Scalar = 0) -> Array:
    return _pad_with(value, self, _widths(pad, self.ndim))


@kernel("aten.constant_pad_nd.default", keys=keys(FLOATS, [NHWC]))
def constant_pad_channels_last(self: Array, pad: Sequence[int], value: Scalar = 0) -> Array:
    widths = _widths(pad, 4)
    return _pad_with(value, self, [widths[dim] for dim in NHWC])


def _extend(x: Array, pad: Sequence[int], mode: str) -> Array:
    """Grow first and crop then: a reflection can reach elements that the other side crops."""
    widths = _widths(pad, x.ndim)
    widths = [(max_dim(before, 0), max_dim(after, 0)) for before, after in widths]
    if all(isinstance(size, int) for sizes in (x.shape, *widths) for size in sizes):
        return _crop(jnp.pad(x, widths, mode), pad)
    # `jnp.pad` must prove that a symbolic size exceeds its padding, which the export took for granted.
    for dim, (size, (before, after)) in enumerate(zip(x.shape, widths)):
        if before != 0 or after != 0:
            at = jnp.arange(before + size + after) - before
            at = {"reflect": size - 1 - abs(size - 1 - abs(at)), "wrap": at % size, "edge": at}[mode]
            x = jnp.take(x, at, dim, mode="clip")
    return _crop(x, pad)


def _crop(x: Array, pad: Sequence[int]) -> Array:
    return constant_pad(x, [min_dim(width, 0) for width in pad])


@kernel(*(f"aten.reflection_pad{rank}d.default" for rank in (1, 2, 3)))
def reflection_pad(self: Array, padding: Sequence[int]) -> Array:
    return _extend(self, padding, "reflect")


@kernel(*(f"aten.replication_pad{rank}d.default" for rank in (1, 2, 3)))
def replication_pad(self: Array, padding: Sequence[int]) -> Array:
    return _extend(self, padding, "edge")


@kernel("aten._pad_circular.default")
def circular_pad(self: Array, pad: Sequence[int]) -> Array:
    return _extend(_crop(self, pad), [max_dim(width, 0) for width in pad], "wrap")


# In the order of PyTorch's enum, whose last member is "constant".
_MODES: dict[str, Callable[[Array, Sequence[int]], Array]] = {
    "reflect": reflection_pad,
    "replicate": replication_pad,
    "circular": circular_pad,
}


@kernel("aten.pad.default", "aten._pad_enum.default")
def pad(self: Array, pad: Sequence[int], mode: str | int = "constant", value: float | None = None) -> Array:
    name = mode if isinstance(mode, str) else [*_MODES, "constant"][mode]
    return constant_pad(self, pad, 0 if value is None else value) if name == "constant" else _MODES[name](self, pad)


@kernel("aten.pad_sequence.default")
def pad_sequence(
    sequences: Sequence[Array], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Array:
    longest = functools.reduce(max_dim, (sequence.shape[0] for sequence in sequences))

    def padded(x: Array) -> Array:
        missing = longest - x.shape[0]
        widths = [(0, missing) if padding_side == "right" else (missing, 0)] + [(0, 0)] * (x.ndim - 1)
        return _pad_with(padding_value, cast(x, sequences[0].dtype), widths)

    return jnp.stack([padded(sequence) for sequence in sequences], 0 if batch_first else 1)
