"""One use of each kernel, with enough work for several threads. Each maps a batch to a batch."""

import math
from unittest import mock

from exjax_kernels.native.gemm.epilogue import Epilogue, Step
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.layers import normalization, pooling
from exjax_kernels.native.layers.attention import attention
from exjax_kernels.native.layers.convolution import DenseConvolution, convolution_packing
from exjax_kernels.native.layers.depthwise import DepthwiseConvolution, depthwise_packing
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.expansion import ConvolutionChain, Expansion
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.linear import LinearLayer, LinearLayers, linear_packing
from exjax_kernels.native.layers.transposed import TransposedConvolution, transposed_packing
from tests.native.harness import normal

CHANNELS = 64
SAMPLE = 24, 28, CHANNELS
SILU = Epilogue(1, (Step("aten.silu.default", (("self", 0),)),), 1)


def weight(*shape):
    return normal(*shape) / math.sqrt(math.prod(shape[1:]))


def dense(cpu, x, matrix):
    packing = linear_packing(cpu, [matrix.shape])
    return LinearLayers([LinearLayer(len(matrix), [packing.pack(matrix)], Finish(epilogue=SILU))], packing)(cpu, x)[0]


def sliding(kind, choose, shape, stride=1, groups=1):
    def layer(cpu, x):
        geometry = Geometry((stride, stride), ((1, 1), (1, 1)), (1, 1), groups)
        packing = choose(cpu, shape, geometry)
        return kind(packing.pack(weight(*shape)), Finish([normal(CHANNELS)], SILU), shape, geometry, packing)(cpu, x)

    return layer


def bottleneck(cpu, x, wide=2 * CHANNELS):
    def stage(shape, groups=1):
        geometry = Geometry((1, 1), ((shape[-1] // 2,) * 2,) * 2, (1, 1), groups)
        packing = depthwise_packing(cpu, shape) if groups > 1 else convolution_packing(cpu, shape, geometry)
        kind = DepthwiseConvolution if groups > 1 else DenseConvolution
        return kind(packing.pack(weight(*shape)), Finish(epilogue=SILU), shape, geometry, packing)

    chain = ConvolutionChain(stage((wide, CHANNELS, 1, 1)), stage((wide, 1, 3, 3), wide), stage((CHANNELS, wide, 1, 1)))
    with mock.patch.object(Expansion, "pays", True):  # whatever the cache and the threads
        return chain(cpu, x)


def self_attention(cpu, x):
    heads = x.reshape(len(x), 2, -1, CHANNELS)
    return attention(cpu, heads, heads, heads, is_causal=True)


LAYERS = {
    "linear": lambda cpu, x: dense(cpu, x, weight(70, CHANNELS)),
    "convolution": sliding(DenseConvolution, convolution_packing, (CHANNELS, CHANNELS, 3, 2), stride=2),
    "winograd": sliding(DenseConvolution, convolution_packing, (CHANNELS, CHANNELS, 3, 3)),
    "transposed": sliding(TransposedConvolution, transposed_packing, (CHANNELS, CHANNELS, 3, 3), stride=2),
    "depthwise": sliding(
        DepthwiseConvolution, lambda cpu, shape, _: depthwise_packing(cpu, shape), (CHANNELS, 1, 3, 3), groups=CHANNELS
    ),
    "expansion": bottleneck,
    "attention": self_attention,
    "layer_norm": lambda cpu, x: normalization.row_norm(cpu, x, normal(CHANNELS), None, 1e-5),
    "group_norm": lambda cpu, x: normalization.GroupNorm(4, None, None, 1e-5)(cpu, x),
    "softmax": normalization.softmax,
    "max_pool": lambda cpu, x: pooling.max_pool(cpu, x, (3,), (1,), (1,), (1,), False),
    "elementwise": lambda cpu, x: elementwise(cpu, x, SILU),
}
