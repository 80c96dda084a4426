"""Sizes that no kernel should get, and sizes past 32 bits."""

import ctypes
import math
import mmap
from dataclasses import replace

import numpy as np
import pytest

from exjax_kernels.native.gemm.epilogue import Epilogue, Step
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.language.emitter import Module
from exjax_kernels.native.language.scratch import scratch_floats
from exjax_kernels.native.language.values import Int, Vector
from exjax_kernels.native.layers import normalization, pooling
from exjax_kernels.native.layers.attention import attention
from exjax_kernels.native.layers.convolution import DenseConvolution, convolution_packing
from exjax_kernels.native.layers.depthwise import DepthwiseConvolution, depthwise_packing
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.linear import LinearLayer, LinearLayers, linear_packing
from exjax_kernels.native.layers.transposed import TransposedConvolution, transposed_packing
from exjax_kernels.native.runtime import cpu, jit, linking
from tests.native.harness import HOST, assert_close, compile_kernel, intercept, normal
from tests.native.layers import LAYERS, SAMPLE

X = normal(1, 9, 16)


def sliding(kind, choose, shape, groups=1):
    """The weight is packed for the usual geometry."""

    def layer(stride=1, low=1, high=1, dilation=1, window=shape[-1], **more):
        packing = choose(HOST, shape, Geometry((1,), ((1, 1),), (1,), groups))
        more = {name: (value,) for name, value in more.items()}
        geometry = Geometry((stride,), ((low, high),), (dilation,), groups, **more)
        return kind(packing.pack(normal(*shape)), Finish(), (*shape[:2], window), geometry, packing)(HOST, X)

    return layer


def dense(columns):
    packing = linear_packing(HOST, [(1, 16)])
    return LinearLayers([LinearLayer(columns, [packing.pack(normal(1, 16))], Finish())], packing)(HOST, X)


def max_pool(size=3, stride=1, padding=1, dilation=1):
    return pooling.max_pool(HOST, X, (size,), (stride,), (padding,), (dilation,), False)


_SLIDING = {
    "convolution": sliding(DenseConvolution, convolution_packing, (16, 16, 1)),
    "depthwise": sliding(
        DepthwiseConvolution, lambda cpu, shape, _: depthwise_packing(cpu, shape), (16, 1, 1), groups=16
    ),
    "transposed": sliding(TransposedConvolution, transposed_packing, (16, 16, 1)),
}
# Each takes one size, for which 1 is right.
USES = {
    **{
        f"{name} {option}": lambda size, layer=layer, option=option: layer(**{option: size})
        for name, layer in _SLIDING.items()
        for option in ("stride", "low", "high", "dilation", "window")
    },
    **{
        f"pooling {option}": lambda size, option=option: max_pool(**{option: size})
        for option in ("size", "stride", "padding", "dilation")
    },
    "transposed output_padding": lambda size: _SLIDING["transposed"](output_padding=size),
    "linear columns": dense,
    "group_norm groups": lambda size: normalization.GroupNorm(size, None, None, 1e-5)(HOST, X),
    "layer_norm axes": lambda size: normalization.row_norm(HOST, X, None, None, 1e-5, size),
}
NOT_SIZES = [1.0, 1.5, math.nan, True, np.int32(1), "1", "1\nret void", None, -1, -(2**63), 2**62, 2**64 + 1]


class Reached(Exception):
    pass


def stop_at_llvm(kernel, *arrays):
    jit.source(kernel)
    raise Reached


@pytest.mark.parametrize("use", USES)
def test_only_integers_in_range_reach_llvm(use):
    def outcome(size):
        try:
            with intercept(stop_at_llvm):
                USES[use](size)
        except (TypeError, ValueError, Reached) as error:
            return type(error)

    assert outcome(1) is Reached
    assert [size for size in NOT_SIZES if outcome(size) not in (TypeError, ValueError)] == []


@pytest.mark.parametrize("width", [4, 20])
def test_panels_that_fit_no_tile_are_refused(width):
    packing = Panels(width)
    with intercept(stop_at_llvm), pytest.raises(ValueError, match="Panels"):
        LinearLayers([LinearLayer(5, [packing.pack(normal(5, 16))], Finish())], packing)(cpu.AVX2, X)


@pytest.mark.parametrize("x", [X[..., 1:], X.astype(np.float16), X.astype(np.int32)], ids=["narrow", "half", "int"])
def test_operands_of_another_shape_or_dtype_are_refused(x):
    with intercept(stop_at_llvm), pytest.raises(TypeError, match="takes arrays, float32 unless named, of"):
        normalization.row_norm(HOST, x, normal(16), None, 1e-5)


ADD = Epilogue(2, (Step("aten.add.Tensor", (("other", 1), ("self", 0))),), 2)
HEADS = normal(2, 4, 3, 8)
MISFITS = {
    "a short extra": lambda: elementwise(HOST, X, ADD, [normal(15)]),
    "an extra with more axes": lambda: elementwise(HOST, X, ADD, [normal(2, 1, 9, 16)]),
    "an extra with a gap": lambda: elementwise(HOST, HEADS, ADD, [normal(2, 1, 3, 8)]),
    "no extra": lambda: elementwise(HOST, X, ADD),
    "more columns than weights": lambda: dense(100),
    "a short mask": lambda: attention(HOST, HEADS, HEADS, HEADS, normal(3, 2)),
    "fewer values than keys": lambda: attention(HOST, HEADS, HEADS, HEADS[:, :, :2]),
    "heads that do not divide": lambda: attention(HOST, HEADS, HEADS[:, :3], HEADS[:, :3]),
    "a window wider than the weight": lambda: _SLIDING["convolution"](window=2),
    "a window wider than the input": lambda: max_pool(size=20),
    "groups that do not divide": lambda: normalization.GroupNorm(3, None, None, 1e-5)(HOST, X),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_arrays_that_do_not_fit_together_are_refused(misfit):
    with intercept(stop_at_llvm), pytest.raises((TypeError, ValueError)):
        MISFITS[misfit]()


def test_the_largest_steps(machine):
    """Each window has its middle tap on the first position, and the others far out in the padding."""
    most, x = 2**31 - 1, normal(2, 3, 3, 16)
    for kind, groups in [(DenseConvolution, 1), (DepthwiseConvolution, 16)]:
        geometry, weight = (
            Geometry((most,) * 2, ((most, most),) * 2, (most,) * 2, groups),
            normal(16, 16 // groups, 3, 3),
        )
        with machine.running():
            packing = (
                convolution_packing(machine.cpu, weight.shape, geometry)
                if groups == 1
                else depthwise_packing(machine.cpu, weight.shape)
            )
            result = kind(packing.pack(weight), Finish(), weight.shape, geometry, packing)(machine.cpu, x)
        middle, first = weight[:, :, 1, 1].T, x[:, :1, :1]
        assert_close(result, first @ middle if groups == 1 else first * middle)
    with machine.running():
        result = pooling.max_pool(machine.cpu, x, (most,), (most,), (most // 2,), (1,), False)
    assert_close(result, x.max((1, 2), keepdims=True))


@pytest.mark.parametrize(("kind", "value"), [(Int, 1.0), (Int, "1"), (Int, 2**63), (Vector, "1.0"), (Vector, None)])
def test_the_language_writes_only_numbers(kind, value):
    with Module(cpu.AVX2).function("f"), pytest.raises((TypeError, OverflowError)):
        kind.of(value)


def sparse(shape):
    """Zeros that take no memory until they are written."""
    no_reserve = 0x4000
    return np.ndarray(shape, np.float32, mmap.mmap(-1, 4 * math.prod(shape) + 4, mmap.MAP_PRIVATE | no_reserve))


def run_last_items(kernel, *arrays):
    results, scratch = [sparse(shape) for shape in kernel.results], sparse([scratch_floats(kernel.scratch)])
    scratch[:1] = np.nan
    buffers = [np.ascontiguousarray(array) for array in (*arrays, *results)]
    table = (ctypes.c_void_p * len(buffers))(*(array.ctypes.data for array in buffers))
    name, code = compile_kernel(kernel)
    library = linking.link(code, [name])
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(library[name])
    for item in range(max(0, kernel.items - 128), kernel.items):
        work(table, item, scratch.ctypes.data)
    return results


def last_sample(name):
    """Alone, and at the end of a batch of over 2³² floats. Planning for many threads keeps the items small."""
    x = sparse((2**32 // math.prod(SAMPLE) + 2, *SAMPLE))
    x[-1] = normal(*SAMPLE)
    with intercept(run_last_items):
        alone = LAYERS[name](HOST, x[-1:])[0].copy()
        return LAYERS[name](replace(HOST, threads=1 << 14), x)[-1].copy(), alone


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "group_norm"])  # which hands XLA the whole batch
def test_offsets_past_32_bits(call, name):
    try:
        sparse([2**35])
    except OSError:
        pytest.skip("needs memory to be overcommitted")
    last, alone = call(last_sample, name)
    assert alone.any()
    assert_close(last, alone)
