"""Views, slices, joins, padding and creation, in the forms that op_db does not sample."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from exjax_kernels.registry import TensorMeta, default_registry
from tests.support import assert_matches_torch, needs_recent_torch

aten = torch.ops.aten


def ramp(*shape):
    return torch.arange(float(np.prod(shape))).view(shape)


def test_views():
    def views(x, scalar):
        return (
            x.swapaxes(0, -1),
            x.swapdims(0, 1),
            x.moveaxis(0, 2),
            x.movedim((0, 1), (-1, 0)),
            x.adjoint(),
            x.squeeze(()),
            x.view(torch.int32),
            x.view(torch.uint8),
            x.view(torch.float64),
            x.roll((7, -1), (2, 2)),
            x.expand(0, -1, -1, -1),
            x[:, :0].flatten(0, 1),
            x[:0].unflatten(2, (-1, 2)),
            aten._unsafe_view(x, (-1, 2)),
            aten._reshape_alias(x, (6, 4), (4, 1)),
            aten._reshape_copy(x, (4, 6)),
            aten.detach_copy(x),
            x.as_strided((4, 2, 3), (1, 12, 4)),
            x.unfold(2, 2, 2),
            x.unfold(1, 0, 1),
            scalar.flatten(),
            scalar.squeeze(-1),
            scalar.flip(0),
            scalar.roll(1),
            scalar.repeat_interleave(2),
            scalar.unfold(0, 1, 1),
        )

    assert_matches_torch(views, ramp(2, 3, 4), torch.tensor(3.0))


@needs_recent_torch
def test_slices_and_joins():
    def slices(x, whole):
        return (
            x[:, -100:100:2],
            x[:, 3:1],
            x[-1, -2:],
            x.narrow(1, -3, 2),
            x.slice_scatter(-x[:, ::3], 1, step=3),
            x.slice_scatter(whole[:, :2], -1, -2),
            x.select_scatter(whole[0], 0, -1),
            aten.select_copy(x, 1, 2),
            aten.slice_copy(x, 1, 1),
            *x.tensor_split([3, 1, -1], 1),
            *x.chunk(4, 1),
            *x[:0].chunk(2),
            *x[:0].split(2),
            *aten.split.sizes(x, [2, 1]),
            *torch.meshgrid(x[0], x[0, 0], indexing="xy"),
            torch.cat([whole, x.half(), whole.bool()]),
            torch.concat([x, whole.new_zeros(0, dtype=torch.float64)], -1),
            torch.concatenate([whole.to(torch.uint8), whole.to(torch.int8)]),
            torch.stack([x[0, 0].double(), whole[0, 0]]),
            torch.row_stack([x[0], x]),
        )

    assert_matches_torch(slices, ramp(3, 5), ramp(3, 5).long())


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_that_crops(mode):
    pads = [(-1, 2, 0, 0), (3, -2, 1, -1), (-2, 3, -1, 2), (-1, -1, -1, -1), (0, 0, 0, 0)]
    assert_matches_torch(lambda x: [F.pad(x, pad, mode) for pad in pads], ramp(1, 2, 4, 5))


@needs_recent_torch
def test_padding_values_and_sequences():
    def padded(x):
        return (
            F.pad(x, (1, 0), value=float("-inf")),
            F.pad(x.long(), (1, 1), value=2.7),
            F.pad(x > 2, (0, 1), value=True),
            aten._pad_circular(x[None], (3, 1)),
            aten._pad_enum(x, (1, 1), 1),
            torch.nn.utils.rnn.pad_sequence([x, x[:1]], padding_value=-1.0),
            torch.nn.utils.rnn.pad_sequence([x[:1], x], batch_first=True, padding_side="left"),
        )

    assert_matches_torch(padded, ramp(2, 3))


def test_channels_last_padding_takes_logical_widths():
    x, pad = ramp(2, 3, 4, 5), (1, 2, -1, 0, 0, 3)
    kernel = default_registry.get_op_function("aten.constant_pad_nd.default", [TensorMeta("float32", (0, 2, 3, 1))])
    result = kernel(jnp.asarray(x.permute(0, 2, 3, 1).numpy()), pad, 7.0)
    np.testing.assert_array_equal(result, F.pad(x, pad, value=7.0).permute(0, 2, 3, 1))


def test_creation():
    def created(x):
        return (
            torch.arange(0, 1, 0.1),
            torch.arange(1, 1.3, 0.1, dtype=torch.float64),
            torch.arange(10, -3, -4),
            torch.arange(0.5, 4.2, 1.5, dtype=torch.int64),
            torch.arange(0.5, 4.2, 1.5, dtype=torch.int32),
            torch.arange(2**53, 2**53 + 3),
            torch.arange(250, 270, dtype=torch.bfloat16),
            torch.linspace(0, 10, 7, dtype=torch.int64),
            torch.linspace(-1, 1, 1),
            torch.linspace(1j, 2, 4),
            torch.logspace(0, 3, 4, dtype=torch.int64),
            torch.full((2,), True),
            torch.full((2,), 2**40),
            torch.full((2,), 1j),
            torch.full_like(x, 2.9, dtype=torch.int8),
            x.clone().fill_(x[0, 1]),
            x.clone().fill_diagonal_(-1, wrap=True),
            x.clone().fill_diagonal_(-1),
            x.new_ones(2, 2, 2).fill_diagonal_(0),
            torch.fft.fftfreq(5, 0.5),
            torch.fft.rfftfreq(6, dtype=torch.float64),
            aten._dim_arange(x, 0),
        )

    assert_matches_torch(created, ramp(7, 3))


def test_windows():
    def windows(x):
        kinds = [torch.hann_window, torch.hamming_window, torch.bartlett_window, torch.blackman_window]
        return [
            *(kind(length) for kind in [*kinds, torch.kaiser_window] for length in (0, 1, 6)),
            *(kind(7, False, dtype=torch.float64) for kind in kinds),
            torch.hamming_window(5, True, 0.6, 0.3),
            torch.kaiser_window(8, False, 5.0),
        ]

    assert_matches_torch(windows, ramp(1))


def test_fourier_transforms_of_many_dims_and_short_times():
    def transforms(x, signal, window):
        spectrum = torch.stft(signal, 8, 2, 6, window, return_complex=True)
        two_sided = torch.stft(signal * 1j, 8, 2, 6, window, normalized=True, return_complex=True)
        return (
            torch.fft.fftn(x, norm="ortho"),
            torch.fft.irfftn(torch.fft.rfftn(x), (2, -1, 3, 5)),
            torch.stft(signal[0], 8, center=False, return_complex=False),
            torch.stft(signal, 8, 3, 6, window, center=False, return_complex=True, align_to_window=True),
            spectrum,
            two_sided,
        )

    torch.manual_seed(0)
    assert_matches_torch(transforms, torch.randn(2, 3, 2, 4), torch.randn(2, 20), torch.hamming_window(6))


@pytest.mark.parametrize("options", [{}, {"length": 15, "normalized": True}, {"return_complex": True}])
def test_inverse_short_time_transform(options):
    torch.manual_seed(0)
    spectrum = torch.randn(2, 8 if "return_complex" in options else 5, 9, dtype=torch.complex64)
    assert_matches_torch(lambda x, w: torch.istft(x, 8, 2, 6, w, **options), spectrum, torch.hamming_window(6))


@pytest.mark.parametrize("op", ["aten.detach.default", "aten.data.default"])
def test_detach_stops_the_gradient(op):
    detach = default_registry.get_op_function(op)
    assert jax.grad(lambda x: x * detach(x))(3.0) == 3.0
