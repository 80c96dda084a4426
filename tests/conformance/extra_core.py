"""Samples for the core ATen overloads that no sample of PyTorch's database reaches."""

from functools import partial

import torch
from torch.testing._internal.common_dtype import floating_types_and, integral_types_and

from tests.conformance.own_samples import IDS, aten, operator_with

INTEGERS = integral_types_and(torch.bool)
extra = partial(operator_with, dtypes=floating_types_and(torch.float16, torch.bfloat16))


def _convolution_backward(t):
    every = [True, True, True]
    return [
        (t(2, 4, 3, 5), t(2, 3, 5, 5), t(4, 3, 3, 3), [4], [2, 1], [1, 1], [1, 1], False, [0, 0], 1, every),
        (t(2, 4, 3), t(2, 4, 7), t(4, 2, 3), None, [1], [0], [2], False, [0], 2, [True, True, False]),
        (t(1, 2, 8, 8), t(1, 3, 4, 4), t(3, 2, 3, 3), [2], [2, 2], [1, 1], [1, 1], True, [1, 1], 1, every),
    ]


def _layer_norm_backward(t):
    x, weight, bias = t(2, 3, 4), t(3, 4), t(3, 4)
    statistics = aten.native_layer_norm(x, [3, 4], weight, bias, 1e-5)[1:]
    return [
        (t(2, 3, 4), x, [3, 4], *statistics, weight, bias, [True, True, True]),
        (t(2, 3, 4), x, [3, 4], *statistics, None, None, [True, False, False]),
    ]


def _group_norm_backward(t):
    x, weight, sizes = t(2, 6, 4), t(6), (2, 6, 4, 3)
    statistics = aten.native_group_norm(x, weight, None, *sizes, 1e-5)[1:]
    return [
        (t(2, 6, 4), x, *statistics, weight, *sizes, [True, True, True]),
        (t(2, 6, 4), x, *statistics, None, *sizes, [True, False, False]),
    ]


def _embedding_bag_result(*args):
    """The other three results are scratch space for the backward pass, whose sizes vary with the code path."""
    return aten._embedding_bag.default(*args)[0]


CORE_OVERLOADS = [
    extra(
        "aten._adaptive_avg_pool2d_backward.default",
        lambda t: [(t(2, 3, 2, 3), t(2, 3, 5, 7)), (t(3, 4, 4), t(3, 2, 8))],
    ),
    extra(
        "aten.avg_pool2d_backward.default",
        lambda t: [
            (t(1, 2, 2, 3), t(1, 2, 4, 6), [2, 2], [], [0, 0], False, True, None),
            (t(1, 2, 4, 4), t(1, 2, 6, 6), [3, 3], [2, 2], [1, 1], True, False, None),
        ],
    ),
    extra("aten.convolution_backward.default", _convolution_backward),
    extra(
        "aten.embedding_dense_backward.default", lambda t: [(t(6, 3), IDS, 5, -1, False), (t(6, 3), IDS, 5, 1, True)]
    ),
    extra("aten.native_group_norm_backward.default", _group_norm_backward),
    extra("aten.native_layer_norm_backward.default", _layer_norm_backward),
    extra(
        "aten._embedding_bag.default",
        lambda t: [(t(5, 3), IDS, torch.tensor([0, 2, 2]), False, mode) for mode in range(3)],
        op=_embedding_bag_result,
    ),
    extra("aten.atan2.out", lambda t: [(t(2, 3), t(3), t(2, 3))], op=lambda y, x, out: aten.atan2.out(y, x, out=out)),
    extra("aten.bitwise_and.Scalar", lambda t: [(t(6), 6), (t(6), True)], dtypes=INTEGERS),
    extra("aten.bitwise_or.Scalar", lambda t: [(t(6), 6), (t(6), True)], dtypes=INTEGERS),
    extra("aten.bitwise_xor.Scalar", lambda t: [(t(6), 6), (t(6), True)], dtypes=INTEGERS),
    extra(
        "aten.col2im.default",
        lambda t: [
            (t(2, 8, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1]),
            (t(6, 9), [5, 5], [2, 3], [2, 1], [1, 1], [2, 2]),
        ],
    ),
    extra(
        "aten.div.Scalar_mode",
        lambda t: [(t(9), 0.3, "floor"), (t(9), -0.3, "trunc"), (t(9), 3, None)],
        op=lambda x, y, mode: aten.div.Scalar_mode(x, y, rounding_mode=mode),
    ),
    extra("aten.randperm.default", lambda t: [(7,)], dtypes=integral_types_and()),
    extra("aten.reflection_pad1d.default", lambda t: [(t(2, 5), [2, 1]), (t(1, 2, 5), [-1, 3])]),
    extra("aten.reflection_pad2d.default", lambda t: [(t(2, 4, 5), [2, 1, 0, 3])]),
    extra("aten.reflection_pad3d.default", lambda t: [(t(2, 3, 4, 5), [2, 1, 0, 3, 1, 1])]),
    extra("aten.replication_pad2d.default", lambda t: [(t(2, 4, 5), [6, 1, 0, -1])]),
    extra("aten.replication_pad3d.default", lambda t: [(t(2, 3, 4, 5), [2, 1, 0, 3, 1, 1])]),
    extra("aten.scatter.value", lambda t: [(t(3, 5), 1, IDS.view(3, 2), 0.5)]),
    # Of a tensor with a static shape, the answer would be exported as a constant.
    extra("aten.sym_is_contiguous.default", lambda t: [(t(9),)], op=lambda x: aten.sym_is_contiguous(x[x > 0])),
]
