"""Linear layers and convolutions of bytes, with int8 weights."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.quantized.finish import Terms
from exjax_kernels.native.gemm.quantized.packing import BytePanels
from exjax_kernels.native.gemm.quantized.product import ByteProduct
from exjax_kernels.native.gemm.quantized.screened import ScreenedProduct
from exjax_kernels.native.gemm.rows import Matrix, Rows
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.language.kernel import Shape, shape_of
from exjax_kernels.native.layers.byte_depthwise import MOST_TAPS, ByteDepthwise
from exjax_kernels.native.layers.convolution import FEW_CHANNELS, Windows
from exjax_kernels.native.layers.geometry import Axis, Geometry
from exjax_kernels.native.layers.winograd.integers import ByteWinograd
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch

# A zero point so low, as after a SiLU, costs the screen less than it would to keep room for negative values.
_NEAR_ZERO = 20


def byte_packing(cpu: Cpu, shape: Shape, dtype: np.dtype, zero_point: Any, groups: int = 1) -> BytePanels:
    """For a weight (outputs, inputs / groups, *window), and an input of this dtype and zero point."""
    has_signs = not isinstance(zero_point, int) or zero_point > np.iinfo(dtype).min + _NEAR_ZERO
    return BytePanels(panel_width(cpu, [shape[0] // groups]), groups, _screens(cpu) and has_signs)


def _screens(cpu: Cpu) -> bool:
    return cpu.is_x86 and not cpu.byte_dot


def _product(cpu: Cpu, x: Any, weight: Any, terms: Terms, rows: Rows, shape: Shape, packing: BytePanels) -> Array:
    if packing.is_unsigned != byte_packing(cpu, shape[-1:], x.dtype, terms.zero_point).is_unsigned:
        raise ValueError(f"This product cannot read a weight in {packing}")
    sizes = rows, packing.width, terms.finish(shape)
    kernel = ScreenedProduct(*sizes, packing.is_unsigned, cpu=cpu) if _screens(cpu) else ByteProduct(*sizes, cpu=cpu)
    return launch(kernel, x, weight, *terms.arrays)[0]


def linear(cpu: Cpu, x: Any, weight: Any, terms: Terms, packing: BytePanels) -> Array:
    """Of (..., K). `weight` is packed."""
    return _product(cpu, x, weight, terms, Matrix(shape_of(x)), (*x.shape[:-1], len(terms.sums)), packing)


def convolution(
    cpu: Cpu, x: Any, weight: Any, terms: Terms, shape: Shape, geometry: Geometry, packing: BytePanels
) -> Array:
    """Of (batch, *space, channels), padded with the zero point. `shape` is the weight's, before it was packed."""
    groups, axes = geometry.groups, geometry.axes(x.shape[1:-1], shape[2:])
    if x.shape[-1] != shape[1] * groups or shape[0] % groups or packing.groups != groups:
        raise ValueError(f"An input {x.shape} and a weight {shape} in {packing} do not make a convolution {geometry}")
    if x.shape[-1] < FEW_CHANNELS and any(axis.is_padded for axis in axes):
        pads = [(0, 0, 0), *((axis.low, axis.high, 0) for axis in axes), (0, 0, 0)]
        x, axes = jax.lax.pad(x, x.dtype.type(terms.zero_point), pads), tuple(axis.after_padding() for axis in axes)
    result = x.shape[0], *(axis.outputs for axis in axes), shape[0]
    if (winograd := ByteWinograd(shape_of(x), axes, packing, terms.finish(result), cpu=cpu)).pays:
        return launch(winograd, x, weight, *terms.arrays)[0]
    is_matrix = groups == 1 and all(axis == Axis(axis.size, 1) for axis in axes)
    rows: Rows = Matrix(shape_of(x)) if is_matrix else Windows(shape_of(x), axes, groups, terms.zero_point)
    return _product(cpu, x, weight, terms, rows, result, packing)


def depthwise_packing(shape: Shape) -> Panels:
    """For a weight (outputs, 1, *window)."""
    return Panels(shape[0])


def depthwise(cpu: Cpu, x: Any, weight: Any, terms: Terms, shape: Shape, geometry: Geometry, packing: Panels) -> Array:
    """Like `convolution`, for a group to each channel of the input, and a window of at most `MOST_TAPS`."""
    channels, axes = x.shape[-1], geometry.axes(x.shape[1:-1], shape[2:])
    if (shape[1], geometry.groups) != (1, channels) or shape[0] % channels or math.prod(shape[2:]) > MOST_TAPS:
        raise ValueError(f"An input {x.shape} and a weight {shape} do not make a depthwise convolution {geometry}")
    x = x if shape[0] == channels else x.repeat(shape[0] // channels, -1)
    finish = terms.finish((x.shape[0], *(axis.outputs for axis in axes), shape[0]))
    return launch(ByteDepthwise(shape_of(x), axes, finish, cpu=cpu), x, weight, *terms.arrays)[0]
