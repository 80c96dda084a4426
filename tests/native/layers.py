"""One use of each kernel, with enough work for several threads. Each maps a batch to a batch."""

import math
from unittest import mock

from exjax_kernels.native.gemm.epilogue import Epilogue, Step
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.layers import normalization, pooling
from exjax_kernels.native.layers.attention import attention
from exjax_kernels.native.layers.convolution import convolution, convolution_packing
from exjax_kernels.native.layers.depthwise import depthwise, depthwise_packing
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.expansion import Expansion, Stage, expansion
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.linear import LinearLayer, linear, linear_packing
from exjax_kernels.native.layers.transposed import transposed, transposed_packing
from tests.native.harness import normal

CHANNELS = 64
SAMPLE = 24, 28, CHANNELS
SILU = Epilogue(1, (Step("aten.silu.default", (("self", 0),)),), 1)


def weight(*shape):
    return normal(*shape) / math.sqrt(math.prod(shape[1:]))


def dense(cpu, x, matrix):
    packing = linear_packing(cpu, [matrix.shape])
    return linear(cpu, x, [LinearLayer(len(matrix), [packing.pack(matrix)], Finish(epilogue=SILU))], packing)[0]


def sliding(function, choose, shape, stride=1, groups=1):
    def layer(cpu, x):
        geometry = Geometry((stride, stride), ((1, 1), (1, 1)), (1, 1), groups)
        packing = choose(cpu, shape, geometry)
        return function(
            cpu, x, packing.pack(weight(*shape)), Finish([normal(CHANNELS)], SILU), shape, geometry, packing
        )

    return layer


def bottleneck(cpu, x, wide=2 * CHANNELS):
    def stage(shape, groups=1):
        geometry = Geometry((1, 1), ((shape[-1] // 2,) * 2,) * 2, (1, 1), groups)
        packing = depthwise_packing(cpu, shape) if groups > 1 else convolution_packing(cpu, shape, geometry)
        return Stage(packing.pack(weight(*shape)), Finish(epilogue=SILU), shape, geometry, packing)

    with mock.patch.object(Expansion, "pays", True):  # whatever the cache and the threads
        return expansion(
            cpu, x, stage((wide, CHANNELS, 1, 1)), stage((wide, 1, 3, 3), wide), stage((CHANNELS, wide, 1, 1))
        )


def self_attention(cpu, x):
    heads = x.reshape(len(x), 2, -1, CHANNELS)
    return attention(cpu, heads, heads, heads, is_causal=True)


LAYERS = {
    "linear": lambda cpu, x: dense(cpu, x, weight(70, CHANNELS)),
    "convolution": sliding(convolution, convolution_packing, (CHANNELS, CHANNELS, 3, 2), stride=2),
    "winograd": sliding(convolution, convolution_packing, (CHANNELS, CHANNELS, 3, 3)),
    "transposed": sliding(transposed, transposed_packing, (CHANNELS, CHANNELS, 3, 3), stride=2),
    "depthwise": sliding(
        depthwise, lambda cpu, shape, _: depthwise_packing(cpu, shape), (CHANNELS, 1, 3, 3), groups=CHANNELS
    ),
    "expansion": bottleneck,
    "attention": self_attention,
    "layer_norm": lambda cpu, x: normalization.layer_norm(cpu, x, normal(CHANNELS), None, 1e-5),
    "group_norm": lambda cpu, x: normalization.group_norm(cpu, x, 4, None, None, 1e-5),
    "softmax": normalization.softmax,
    "max_pool": lambda cpu, x: pooling.max_pool(cpu, x, (3,), (1,), (1,), (1,), False),
    "elementwise": lambda cpu, x: elementwise(cpu, x, SILU),
}
