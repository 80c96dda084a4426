"""Padding and pooling of bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from exjax_kernels.dtypes import cast
from exjax_kernels.registry import kernel, keys
from exjax_kernels.xla.channels_last import NHWC
from exjax_kernels.xla.nn.pooling import adaptive_avg_pool, avg_pool, max_pool
from exjax_kernels.xla.quantized.affine import quantize
from exjax_kernels.xla.quantized.layers import BYTES
from exjax_kernels.xla.shape.padding import constant_pad_channels_last

# The fused op for each average.
AVERAGES = {
    "aten.avg_pool2d.default": "exjax.quantized_avg_pool2d",
    "aten.adaptive_avg_pool2d.default": "exjax.quantized_adaptive_avg_pool2d",
    "aten._adaptive_avg_pool2d.default": "exjax.quantized_adaptive_avg_pool2d",
}
_CHANNELS_LAST = keys(BYTES, [NHWC])


def average(pool: Callable[..., Array], self: Array, scale: float, zero_point: int, output: Any, **args: Any) -> Array:
    """The sums of the centred bytes are exact in float32."""
    return quantize(pool(cast(self, np.float32) - zero_point, **args) * scale, output)


_POOLS: dict[str, Callable[..., Array]] = {
    "exjax.quantized_avg_pool2d": avg_pool,
    "exjax.quantized_adaptive_avg_pool2d": adaptive_avg_pool,
}
for _op, _pool in _POOLS.items():
    kernel(_op)(partial(average, _pool))
    kernel(_op, keys=_CHANNELS_LAST)(partial(average, partial(_pool, channel_axis=-1)))

kernel("aten.max_pool2d.default", keys=_CHANNELS_LAST)(partial(max_pool, channel_axis=-1))
kernel("aten.constant_pad_nd.default", keys=_CHANNELS_LAST)(constant_pad_channels_last)
