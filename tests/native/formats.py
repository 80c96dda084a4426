"""Draws a format for weights that multiply floats, and weights in it."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm.microkernels.base import FLOAT32
from exjax_kernels.native.gemm.microkernels.narrow import Bfloat16Pairs, Narrow
from exjax_kernels.native.gemm.microkernels.rounded import input_groups, narrow_microkernel
from exjax_kernels.xla.quantized.narrow import ARRAYS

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
    microkernel, depth = draw_narrow(draw, format)
    return replace(microkernel, stripe_width=draw.one_of(draw.lanes, draw.lanes, 0)), depth


def draw_narrow(draw, format):
    if format in ("halves", "bfloat16 pairs"):
        depth = draw.size(200, 1)
        if format == "halves":
            return Narrow(Quantization(draw.one_of(BFLOAT16, np.float16)), depth), depth
        return Bfloat16Pairs(Quantization(BFLOAT16), depth), depth
    if format.endswith("bits"):
        return draw_any_bits(draw, int(format[0]))
    kind = draw.one_of("int8", "int4") if format == "narrow" else format.removeprefix("rounded ")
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


def draw_any_bits(draw, bits):
    """Signed or not, perhaps with offsets, and with tables that may be quantized, as GGUF's formats are."""
    group, supers, per_super = draw.one_of(16, 32, 32, 96), draw.one_of(1, 3), draw.one_of(4, 8)
    inner = None
    if draw.one_of(True, True, False):
        dtype, table_bits = draw.one_of((np.uint8, 6), (np.int8, 6), (np.uint8, 4), (np.int8, 8))
        inner = Quantization(dtype, table_bits, block=(1, per_super), scale_dtype=np.dtype(np.float16))
    floats, depth = np.dtype(np.float32 if inner else np.float16), group * supers * per_super
    tables = {"scale_dtype": floats, "offset_dtype": draw.one_of(floats, None)}
    quantization = Quantization(draw.one_of(np.int8, np.uint8), bits, block=(1, group), **tables)
    input_bits, input_group = draw.one_of(16, 16, 8, None), draw.one_of(*input_groups(quantization, depth))
    return narrow_microkernel(draw.cpu, quantization, depth, input_bits, input_group, False, inner), depth


def draw_for_filter(draw, format, depth):
    """A filter's groups may have any size."""
    if format == "float32" or not depth:
        return FLOAT32
    bits = draw.one_of(8, 16) if depth % 2 else draw.one_of(4, 4, 8, 16)
    group = draw.one_of(None, *(size for size in range(1, depth) if depth % size == 0))
    half = Quantization(draw.one_of(BFLOAT16, np.float16))
    return Narrow(half if bits == 16 else draw_integers(draw, bits, group), depth)


def narrow_weight(rng, quantization, columns, depth, inner=None):
    """A matrix's `ARRAYS`, and the floats that they stand for, which are about `depth ** -0.5`."""
    if quantization.is_fixed:
        weight = (rng.standard_normal((columns, depth)) * depth**-0.5).astype(quantization.dtype)
        return [weight], weight.astype(np.float32)
    shape, arrays = quantization.counts((columns, depth)), {}

    def table(name, size, dtype):
        """Its floats, for each weight."""
        if inner and name != "zero_points":
            (arrays[name], arrays[f"super_{name}"], *_), floats = narrow_weight(rng, inner, *shape)
            arrays[f"super_{name}"] *= np.float16(2.0 ** np.round(np.log2(size)) * 4)
            floats = np.float32(inner.unpack(arrays[name])) * arrays[f"super_{name}"].repeat(inner.block[1], 1)
        else:
            floats = arrays[name] = rng.uniform(-size, size, shape).astype(dtype)
        return np.float32(floats).repeat(depth // shape[1], 1)

    stored = rng.integers(0, 256, quantization.stored_shape((columns, depth)), np.uint8)
    arrays["weight"] = stored.view(quantization.stored_dtype)
    floats = np.float32(quantization.unpack(arrays["weight"]))
    scales = table("scales", 2.0 ** (3 - quantization.bits) * depth**-0.5, quantization.scale_dtype)
    if quantization.zero_point_dtype is not None:
        floats -= table("zero_points", 8, quantization.zero_point_dtype)
    floats *= scales
    if quantization.offset_dtype is not None:
        floats += table("offsets", depth**-0.5, quantization.offset_dtype)
    return [arrays.get(name) for name in ARRAYS], floats


def draw_weight(draw, microkernel, shape, meets_zeros=False):
    """Its arrays, and its floats. Whether padding times an infinity is NaN differs among PyTorch's own backends."""
    depth = math.prod(shape[1:])
    if microkernel == FLOAT32:
        weight = draw.array(*shape, scale=max(depth, 1) ** -0.5, **{"specials": ()} if meets_zeros else {})
        return [weight], weight
    arrays, floats = narrow_weight(draw.rng, microkernel.quantization, shape[0], depth, microkernel.table_quantization)
    return arrays, floats.reshape(shape)


def packed(microkernel, packing, arrays):
    return [layout.pack(array) for layout, array in zip(microkernel.packings(packing), arrays) if array is not None]
