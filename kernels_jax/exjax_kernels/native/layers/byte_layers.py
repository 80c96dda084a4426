"""Linear layers and convolutions of bytes, with int8 weights."""

from typing import Any

import jax
import numpy as np
from jax import Array

from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.quantized.packing import BytePanels
from exjax_kernels.native.gemm.quantized.product import ByteProduct
from exjax_kernels.native.gemm.quantized.screened import ScreenedProduct
from exjax_kernels.native.gemm.rows import Matrix, Rows
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.language.kernel import Shape, shape_of
from exjax_kernels.native.layers.convolution import FEW_CHANNELS, Windows
from exjax_kernels.native.layers.depthwise import launch_depthwise
from exjax_kernels.native.layers.geometry import Axis, Geometry
from exjax_kernels.native.layers.winograd.integers import ByteWinograd
from exjax_kernels.native.layers.winograd.patches import suits_winograd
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


def _product(cpu: Cpu, x: Any, weight: Any, finish: Finish, rows: Rows, shape: Shape, packing: BytePanels) -> Array:
    if packing.is_unsigned != byte_packing(cpu, shape[-1:], x.dtype, finish.scaling.zero_point).is_unsigned:
        raise ValueError(f"This product cannot read a weight in {packing}")
    sizes = rows, packing.width, finish.output(shape)
    kernel = ScreenedProduct(*sizes, packing.is_unsigned, cpu=cpu) if _screens(cpu) else ByteProduct(*sizes, cpu=cpu)
    return launch(kernel, x, weight, *finish.arrays)[0]


def linear(cpu: Cpu, x: Any, weight: Any, finish: Finish, packing: BytePanels) -> Array:
    """Of (..., K). `weight` is packed."""
    return _product(
        cpu, x, weight, finish, Matrix(shape_of(x)), (*x.shape[:-1], len(finish.scaling.weight_sums)), packing
    )


def convolution(
    cpu: Cpu, x: Any, weight: Any, finish: Finish, shape: Shape, geometry: Geometry, packing: BytePanels
) -> Array:
    """Of (batch, *space, channels), padded with the zero point. `shape` is the weight's, before it was packed."""
    groups, axes = geometry.groups, geometry.axes(x.shape[1:-1], shape[2:])
    if x.shape[-1] != shape[1] * groups or shape[0] % groups or packing.groups != groups:
        raise ValueError(f"An input {x.shape} and a weight {shape} in {packing} do not make a convolution {geometry}")
    if x.shape[-1] < FEW_CHANNELS and any(axis.is_padded for axis in axes):
        pads = [(0, 0, 0), *((axis.low, axis.high, 0) for axis in axes), (0, 0, 0)]
        x, axes = (
            jax.lax.pad(x, x.dtype.type(finish.scaling.zero_point), pads),
            tuple(axis.after_padding() for axis in axes),
        )
    result = x.shape[0], *(axis.outputs for axis in axes), shape[0]
    if suits_winograd(axes, groups):
        winograd = ByteWinograd(shape_of(x), axes, finish.output(result), packing.width, packing.is_unsigned, cpu=cpu)
        if winograd.pays:
            return launch(winograd, x, weight, *finish.arrays)[0]
    is_matrix = groups == 1 and all(axis == Axis(axis.size, 1) for axis in axes)
    rows: Rows = Matrix(shape_of(x)) if is_matrix else Windows(shape_of(x), axes, groups, finish.scaling.zero_point)
    return _product(cpu, x, weight, finish, rows, result, packing)


def depthwise_packing(shape: Shape) -> Panels:
    """For a weight (outputs, 1, *window)."""
    return Panels(shape[0])


def depthwise(
    cpu: Cpu, x: Any, weight: Any, finish: Finish, shape: Shape, geometry: Geometry, packing: Panels
) -> Array:
    """Like `convolution`, for a group to each channel of the input, and a window of at most `MOST_TAPS`."""
    return launch_depthwise(cpu, x, weight, finish, shape, geometry, packing)
