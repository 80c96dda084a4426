"""One function as both an op's fallback and its NHWC kernel: they differ only in `channel_axis`, 1 or -1."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array

from exjax_kernels.dtypes import FLOATS
from exjax_kernels.registry import kernel, keys

NHWC = (0, 2, 3, 1)


def register_channels_last(fn: Callable[..., Any], *names: str, vectors: int = 0) -> None:
    """Register `fn` for an NHWC image that is followed by up to `vectors` tensors with one item per channel."""
    signatures = [[NHWC, *[(0,)] * count] for count in range(vectors + 1)]
    kernel(*names, keys=keys(FLOATS, *signatures))(partial(fn, channel_axis=-1))


def spatial_axes(x: Array, rank: int, channel_axis: int = 1) -> tuple[int, ...]:
    """Counted from the end, since the batch axis is optional."""
    end = x.ndim - (channel_axis == -1)
    return tuple(range(end - rank, end))


def along(vector: Any, axis: int, ndim: int) -> Any:
    """`vector`, shaped to broadcast along `axis` of an array with `ndim` axes."""
    return vector.reshape(vector.size, *[1] * (ndim - 1 - axis % ndim))
