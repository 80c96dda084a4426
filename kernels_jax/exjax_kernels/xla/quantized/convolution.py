"""A convolution with int8 filters. Its input is bytes with a scale and a zero point, or floats."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.graph import Node
from exjax_ir.quantization import Quantization
from exjax_kernels.context import Context
from exjax_kernels.dtypes import cast
from exjax_kernels.registry import KernelKey, kernel
from exjax_kernels.xla.nn import convolution as floats
from exjax_kernels.xla.nn.convolution import Ints, shifted_windows
from exjax_kernels.xla.quantized.layers import BYTES, finish, layer_key
from exjax_kernels.xla.quantized.product import byte_kernel, byte_product, operand
from exjax_kernels.xla.windows import per_axis

CONVOLUTION = "exjax.quantized_convolution"
# With fewer channels, as in an image's three, gathering the patches costs more than integers save.
_FEWEST_CHANNELS = 16
_MOST_TAPS = 49


def _keys(*dtypes: Any) -> list[KernelKey]:
    orders = [orders for orders in floats.CHANNELS_LAST if len(orders) == 2]
    return [layer_key(dtype, input, filter) for dtype in dtypes for input, filter in orders]


@kernel(CONVOLUTION)
def in_logical_order(input: Array, weight: Array, ctx: Context, **args: Any) -> Array:
    result = in_float(jnp.moveaxis(input, 1, -1), jnp.moveaxis(weight, (0, 1), (-1, -2)), ctx=ctx, **args)
    return jnp.moveaxis(result, -1, 1)


@kernel(CONVOLUTION, keys=_keys(*BYTES, np.float32))
def in_float(
    input: Array,
    weight: Array,
    scales: Array,
    sums: Array,
    bias: Array,
    scale: float,
    zero_point: int,
    output: Quantization | None,
    ctx: Context,
    **geometry: Any,
) -> Array:
    """Float32 holds these integers, and their sums up to 2²⁴, exactly. The padding is zero once they are centred."""
    assert ctx.node
    convolve: Any = floats.general
    if ctx.platform == "cpu" and floats.is_depthwise(ctx.node):
        convolve = floats.depthwise
    elif ctx.platform == "cpu" and floats.is_one_by_one(ctx.node):
        convolve = floats.one_by_one
    centred, filter = cast(input, np.float32) - zero_point, cast(weight, np.float32)
    total = convolve(centred, filter, None, transposed=False, output_padding=(0,), ctx=ctx, **geometry)
    return finish(total, scales, bias, output, scale)


def _suits_a_product(node: Node) -> bool:
    _, channels, *taps = node.args["weight"].tensor.shape
    count = math.prod(taps)
    return node.args["groups"] == 1 and (count == 1 or (channels >= _FEWEST_CHANNELS and count <= _MOST_TAPS))


@byte_kernel(CONVOLUTION, keys=_keys(*BYTES), variant="matmul", condition=_suits_a_product, platforms=["cpu"])
def in_integers(
    input: Array,
    weight: Array,
    sums: Array,
    zero_point: int,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    byte: Any,
    **scaling: Any,
) -> Array:
    """One product of the patches and the filters. The padding is the zero point, which stands for 0."""
    taps = weight.shape[:-2]
    input, zero_point = operand(input, zero_point, byte)
    pads = [(0, 0, 0), *((pad, pad, 0) for pad in per_axis(padding, len(taps))), (0, 0, 0)]
    # Without the barrier, XLA computes the layer before this one again for every tap.
    padded = lax.optimization_barrier(lax.pad(input, cast(zero_point, input.dtype), pads))
    patches = jnp.concatenate([window for _, window in shifted_windows(padded, taps, stride, (0,), dilation)], -1)
    *pixels, depth = patches.shape
    total = byte_product(patches.reshape(math.prod(pixels), depth), weight.reshape(depth, len(sums)), 0)
    return finish(total - zero_point * sums, **scaling).reshape(*pixels, len(sums))
