"""Draws a format for weights that multiply floats, and weights in it."""

import math

import jax.numpy as jnp
import numpy as np

from exjax_ir.quantization import Quantization, unpack
from exjax_kernels.native.gemm.microkernels.base import FLOAT32
from exjax_kernels.native.gemm.microkernels.narrow import Bfloat16Pairs, Narrow
from exjax_kernels.native.gemm.microkernels.rounded import input_groups, narrow_microkernel

BFLOAT16 = np.dtype(jnp.bfloat16)


def integers(bits, group=None, scales=BFLOAT16, zero_points=None):
    dtypes = {"scale_dtype": np.dtype(scales), "zero_point_dtype": zero_points and np.dtype(zero_points)}
    return Quantization(np.int8, bits, block=(1, group), **dtypes)


def draw_integers(draw, bits, group):
    return integers(bits, group, draw.one_of(np.float32, BFLOAT16, np.float16), draw.one_of(None, np.int8, np.float32))


def draw_for_matrix(draw, format):
    """A microkernel, and a depth that fits it."""
    if format == "float32":
        return FLOAT32, draw.size(150)
    kind = draw.one_of("int8", "int4", "bfloat16") if format == "narrow" else format.removeprefix("rounded ")
    if kind.startswith("bfloat16"):
        depth = draw.size(200, 1)
        return (Narrow if format == "narrow" else Bfloat16Pairs)(Quantization(BFLOAT16), depth), depth
    bits, groups = int(kind[-1]), draw.one_of(1, 2, 5)
    group = draw.one_of(32, 16, 64, 96, 128) if groups > 1 else None
    depth = groups * group if group else draw.size(200, 1)
    depth += depth % (8 // bits)
    quantization = draw_integers(draw, bits, group)
    if format == "narrow":
        return Narrow(quantization, depth), depth
    input_bits, input_group = draw.one_of(16, 8), draw.one_of(*input_groups(quantization, depth))
    has_scales = input_bits == 16 and draw.one_of(False, False, True)
    return narrow_microkernel(draw.cpu, quantization, depth, input_bits, input_group, has_scales), depth


def draw_for_filter(draw, format, depth):
    """A filter's groups may have any size."""
    if format == "float32" or not depth:
        return FLOAT32
    bits = draw.one_of(8, 16) if depth % 2 else draw.one_of(4, 4, 8, 16)
    group = draw.one_of(None, *(size for size in range(1, depth) if depth % size == 0))
    return Narrow(Quantization(BFLOAT16) if bits == 16 else draw_integers(draw, bits, group), depth)


def narrow_weight(rng, quantization, columns, depth):
    """A matrix with its scales and zero points, and the floats that they stand for, which are about `depth ** -0.5`."""
    if quantization.is_fixed:
        weight = (rng.standard_normal((columns, depth)) * depth**-0.5).astype(BFLOAT16)
        return [weight], weight.astype(np.float32)
    bits, tables = quantization.bits, quantization.counts((columns, depth))
    weight = rng.integers(0, 256, (columns, depth * bits // 8), np.uint8).view(quantization.stored_dtype)
    scales = (rng.uniform(-1, 1, tables) * 2.0 ** (3 - bits) * depth**-0.5).astype(quantization.scale_dtype)
    arrays, floats = [weight, scales], np.float32(unpack(weight, 4) if bits == 4 else weight)
    if quantization.zero_point_dtype is not None:
        arrays.append(rng.uniform(-8, 8, tables).astype(quantization.zero_point_dtype))
        floats -= np.float32(arrays[-1]).repeat(depth // tables[1], 1)
    return arrays, floats * np.float32(scales).repeat(depth // tables[1], 1)


def draw_weight(draw, microkernel, shape, meets_zeros=False):
    """Its arrays, and its floats. Whether padding times an infinity is NaN differs among PyTorch's own backends."""
    depth = math.prod(shape[1:])
    if microkernel == FLOAT32:
        weight = draw.array(*shape, scale=max(depth, 1) ** -0.5, **{"specials": ()} if meets_zeros else {})
        return [weight], weight
    arrays, floats = narrow_weight(draw.rng, microkernel.quantization, shape[0], depth)
    return arrays, floats.reshape(shape)


def packed(microkernel, packing, arrays):
    return [layout.pack(array) for layout, array in zip(microkernel.packings(packing), arrays)]
