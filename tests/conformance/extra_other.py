"""Samples for the other overloads that have a kernel, and that no sample of PyTorch's database reaches."""

import torch
import torch.nn.functional as F

from tests.conformance.own_samples import IDS, aten
from tests.conformance.own_samples import operator_with as extra

LABELS = torch.tensor([[1, 0, -1, 2], [3, -1, 0, 0]])


def _recurrent_weights(t, gates):
    """For 3 inputs and 2 hidden units, in the order of the schemas."""
    return t(2 * gates, 3), t(2 * gates, 2), t(2 * gates), t(2 * gates)


def _layer(t, gates, state):
    return [(t(4, 5, 3), state, [*_recurrent_weights(t, gates)], True, 1, 0.0, False, False, False)]


def _cell(t, gates, state):
    return [(t(5, 3), state, *_recurrent_weights(t, gates))]


def _first_result(op):
    """The others are scratch space for the backward pass."""
    return lambda *args: op(*args)[0]


def _grouped(t):
    return [(t(8, 8), t(3, 8, 8), torch.tensor([3, 3, 8], dtype=torch.int32))]


def _complex(op):
    return lambda x, *args: op(torch.view_as_complex(x), *args)


def _after_a_convolution(x, weight, vector):
    """Only there is a tensor channels-last, and each of these ops has a kernel of its own for that."""
    y = F.conv2d(x, weight)
    filters = [("nearest", False), ("nearest-exact", False), ("lanczos", True)]
    filters += [(mode, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)]
    return [
        *(F.interpolate(y, (4, 9), mode=mode, antialias=antialias) for mode, antialias in filters),
        F.adaptive_avg_pool2d(y, (2, 3)),
        F.avg_pool2d(y, 3, 2, 1),
        F.max_pool2d(y, 3, 2, 1),
        F.pad(y, (1, 0, 2, 1), value=0.5),
        F.batch_norm(y, vector, vector.exp(), vector, vector),
        F.group_norm(y, 2, vector, vector),
        *aten.native_group_norm(y.contiguous(), vector, vector, 2, 4, 35, 2, 1e-5),
    ]


CALLS = {
    "_add_relu.Tensor": lambda t: [(t(2, 3), t(3))],
    "_convolution.default": lambda t: [(t(1, 2, 6), t(3, 2, 3), t(3), [2], [1], [1], False, [0], 1, *[False] * 4)],
    "_dim_arange.default": lambda t: [(t(2, 3), 1)],
    "_euclidean_dist.default": lambda t: [(t(4, 3), t(5, 3))],
    "_log_softmax_backward_data.default": lambda t: [(t(2, 3), t(2, 3).log_softmax(1), 1, torch.float32)],
    "_neg_view.default": lambda t: [(t(3),)],
    "_pad_circular.default": lambda t: [(t(1, 2, 4), [2, 1])],
    "_prelu_kernel.default": lambda t: [(t(2, 3), t(1, 3))],
    "_reshape_alias.default": lambda t: [(t(2, 3), [3, 2], [2, 1])],
    "_sample_dirichlet.default": lambda t: [(t(2, 3).exp(),)],
    "_standard_gamma.default": lambda t: [(t(3).exp(),)],
    "_unique.default": lambda t: [(t(9).round(), True, True)],
    "_upsample_bicubic2d_aa.default": lambda t: [(t(1, 2, 9, 4), [4, 6], False)],
    "_upsample_bicubic2d_aa.vec": lambda t: [(t(1, 2, 9, 4), None, False, [0.5, 1.5])],
    "_upsample_lanczos2d_aa.default": lambda t: [(t(1, 2, 9, 4), [4, 6], False)],
    "_upsample_lanczos2d_aa.vec": lambda t: [(t(1, 2, 9, 4), [4, 6], False, None)],
    "_weight_norm.default": lambda t: [(t(3, 4), t(3, 1), 0)],
    "_weight_norm_interface.default": lambda t: [(t(3, 4), t(3, 1), 0)],
    "affine_grid_generator.default": lambda t: [(t(2, 2, 3), [2, 1, 3, 4], False), (t(1, 3, 4), [1, 1, 2, 3, 4], True)],
    "bartlett_window.periodic": lambda t: [(7, True), (6, False)],
    "binomial.default": lambda t: [(t(3).exp().ceil(), t(3).sigmoid())],
    "blackman_window.periodic": lambda t: [(7, True), (6, False)],
    "chain_matmul.default": lambda t: [([t(2, 3), t(3, 4), t(4, 2)],)],
    "fake_quantize_per_channel_affine.default": lambda t: [(t(6, 4), t(6).exp() / 9, IDS.int(), 0, 0, 15)],
    "fake_quantize_per_tensor_affine.default": lambda t: [(t(9), 0.1, 3, -8, 7)],
    "fft_fftfreq.default": lambda t: [(5, 0.5), (4,)],
    "fft_rfftfreq.default": lambda t: [(5, 0.5), (4,)],
    "fill_diagonal_.default": lambda t: [(t(3, 4), 1.5), (t(7, 3), 1.5, True)],
    "frobenius_norm.dim": lambda t: [(t(2, 3, 4), [0, 2])],
    "gelu_backward.default": lambda t: [(t(5), t(5))],
    "gru.input": lambda t: _layer(t, 3, t(1, 5, 2)),
    "gru_cell.default": lambda t: _cell(t, 3, t(5, 2)),
    "hamming_window.periodic_alpha_beta": lambda t: [(7, True, 0.6, 0.4)],
    "hann_window.default": lambda t: [(7,), (1,)],
    "isin.Scalar_Tensor": lambda t: [(3, IDS), (2, IDS)],
    "isin.Tensor_Scalar": lambda t: [(IDS, 3)],
    "kaiser_window.beta": lambda t: [(7, True, 5.0), (6, False, 12.0)],
    "linalg__powsum.default": lambda t: [(t(2, 3), 3, [1])],
    "lstm.input": lambda t: _layer(t, 4, [t(1, 5, 2), t(1, 5, 2)]),
    "lstm_cell.default": lambda t: _cell(t, 4, [t(5, 2), t(5, 2)]),
    "multilabel_margin_loss_forward.default": lambda t: [(t(2, 4), LABELS, 1)],
    "nll_loss2d_forward.default": lambda t: [(t(1, 5, 2, 3), IDS.view(1, 2, 3), t(5).exp(), 1, 3)],
    "nll_loss_forward.default": lambda t: [(t(6, 5), IDS, t(5).exp(), 1, 3)],
    "norm.ScalarOpt_dim": lambda t: [(t(2, 3), 3, [1], True)],
    "norm_except_dim.default": lambda t: [(t(2, 3, 4), 2, 1)],
    "nuclear_norm.dim": lambda t: [(t(2, 3, 4), [1, 2])],
    "pad_sequence.default": lambda t: [([t(2, 3), t(4, 3)], True, 0.5)],
    "poisson.default": lambda t: [(t(3).exp(),)],
    "rand_like.default": lambda t: [(t(3),)],
    "random.to": lambda t: [(t(3), 5)],
    "range.step": lambda t: [(1, 4, 0.5)],
    "resize_as.default": lambda t: [(t(2, 3), t(4))],
    "rnn_relu.input": lambda t: _layer(t, 1, t(1, 5, 2)),
    "rnn_relu_cell.default": lambda t: _cell(t, 1, t(5, 2)),
    "rnn_tanh.input": lambda t: _layer(t, 1, t(1, 5, 2)),
    "rnn_tanh_cell.default": lambda t: _cell(t, 1, t(5, 2)),
    "sigmoid_backward.default": lambda t: [(t(5), t(5))],
    "silu_backward.default": lambda t: [(t(5), t(5))],
    "tanh_backward.default": lambda t: [(t(5), t(5))],
    "tensor_split.indices": lambda t: [(t(5, 4), [1, 3]), (t(5, 4), [3, 1, -1], 1)],
    "threshold_backward.default": lambda t: [(t(5), t(5), 0.5)],
    "vander.default": lambda t: [(t(4),), (t(4), 3, True)],
    "view.dtype": lambda t: [(t(2, 3), torch.int32), (t(2, 3), torch.uint8), (t(3, 2), torch.int64)],
    "where.default": lambda t: [(t(3, 4) > 0,)],
}

if torch.__version__ < "2.13":  # as on a machine for `make gpu-check`
    CALLS = {name: calls for name, calls in CALLS.items() if hasattr(aten, name.partition(".")[0])}

OTHER_OVERLOADS = [
    *(extra(f"aten.{name}", calls) for name, calls in CALLS.items()),
    extra("aten._grouped_mm.default", lambda t: [(x.bfloat16(), w.bfloat16(), ends) for x, w, ends in _grouped(t)]),
    extra(
        "aten._batch_norm_no_update.default",
        lambda t: [(t(2, 3, 4), t(3), t(3), t(3), t(3).exp(), 0.1, 1e-5)],
        _first_result(aten._batch_norm_no_update.default),
    ),
    extra("aten.conv2d.channels_last", lambda t: [(t(2, 3, 7, 5), t(4, 3, 1, 1), t(4))], _after_a_convolution),
    extra("aten.log_sigmoid_forward.default", lambda t: [(t(5),)], _first_result(aten.log_sigmoid_forward.default)),
    extra("aten.imag.default", lambda t: [(t(3, 2),)], _complex(aten.imag.default)),
    extra("aten.istft.default", lambda t: [(t(5, 6, 2), 8, 2, 8, t(8).exp())], _complex(aten.istft.default)),
]
