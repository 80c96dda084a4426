"""Masks, sentinels and offsets must not cost the ordinary values beside them their steps, nor hide that they did."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import exjax
from exjax.quantization.errors import histogram_of, relative_error
from tests.quantization.test_quantize import error


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.a, self.b = fn, nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def quantized(model, calls, scheme="int8", calibrated=True):
    reports = []
    program = exjax.from_torch(model, calls[0])
    small = exjax.quantize(program, calls if calibrated else None, scheme, report=reports.append)
    return exjax.compile(small), reports[0]


def masked_calls(share):
    return [(torch.randn(16, 32), (torch.rand(16, 32) < share).float()) for _ in range(2)]


@pytest.mark.parametrize("share", [0.01, 0.5, 0.995])
@pytest.mark.parametrize("huge", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf, np.nan, "spread"])
def test_the_measure_sees_ordinary_values_beside_huge_ones(huge, share):
    random = np.random.default_rng(0)
    ordinary, is_huge = random.standard_normal(4096, np.float32), random.random(4096) < share
    huge = 1e5 * random.standard_normal(4096, np.float32) if huge == "spread" else np.float32(huge)
    expected = np.where(is_huge, huge, ordinary)
    assert relative_error(histogram_of(np.where(is_huge, huge, 0), expected)) > 0.5
    assert 0.005 < relative_error(histogram_of(np.where(is_huge, huge, ordinary * 1.01), expected)) < 0.011


def test_the_measure_passes_over_tails_but_not_over_a_new_nan():
    probabilities = torch.softmax(8 * torch.randn(64, 100), -1).numpy()
    assert relative_error(histogram_of(np.round(probabilities * 255) / 255, probabilities)) < 0.03
    assert relative_error(histogram_of(np.array([1, np.nan], "f"), np.ones(2, "f"))) == 1


HIDDEN = {
    "sum": (0.5, lambda m, x, mask: m.a(x) + mask * -1e9),
    "mostly_masked": (0.97, lambda m, x, mask: m.a(x) + mask * -1e4),
    "pad": (0, lambda m, x, mask: F.pad(m.a(x), (0, 1), value=-1e9)),
    "pool": (0.3, lambda m, x, mask: F.max_pool2d(m.a(x).masked_fill(mask > 0, -1e4)[None], 2)),
    "sentinel_rows": (0.9, lambda m, x, mask: m.a(torch.where(mask[:, :1] > 0, 1e20 * x, x))),
}


@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "pad",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("mostly_masked", "pool", "sentinel_rows")),
    ],
)
def test_values_beside_huge_ones_keep_their_precision(name):
    share, fn = HIDDEN[name]
    model, calls = Net(fn), masked_calls(share)
    run, report = quantized(model, calls)
    expected = model(*calls[0])
    ordinary = expected.abs() < 100
    assert error(np.asarray(run(*calls[0]))[ordinary], expected[ordinary]) < 0.02
    assert [row.op for row in report] == ["linear"] and report[0].form != "float"
    assert 0 < report.results[0].error < 0.03


@pytest.mark.slow
def test_a_mask_that_calibration_never_saw_is_not_clipped():
    model, (x, mask) = Net(lambda m, x, mask: m.a(x) + mask * -1e9), masked_calls(0.5)[0]
    run, _ = quantized(model, [(x, torch.zeros_like(mask))])
    np.testing.assert_allclose(run(x, mask), model(x, mask).detach(), atol=0.05, rtol=1e-6)


def test_a_small_term_survives_in_a_result():
    model, (x, offset) = Net(lambda m, x, offset: m.a(x) + offset), (torch.randn(16, 32), 300 + torch.rand(16, 32))
    run, _ = quantized(model, [(x, offset)])
    assert error(run(x, offset) - offset.numpy(), model.a(x)) < 0.02


@pytest.mark.slow
def test_a_huge_bias_does_not_hide_an_outlier_from_the_choice_of_a_form():
    model, x = nn.Linear(32, 32), torch.randn(16, 32) * torch.tensor([1e3] + [1] * 31)
    model.bias.data[0], model.weight.data[:, 0] = 1e9, 0
    run, report = quantized(model, [(x,)], "int8-dynamic")
    assert report[0].form == "int8-weights"
    assert error(run(x)[:, 1:], model(x)[:, 1:]) < 0.03


def test_a_layer_whose_error_is_magnified_later_stays_float():
    def fn(m, x):
        return m.b(m.a(x) - 100 * x)

    model, x = Net(fn), torch.randn(16, 32)
    model.a.weight.data = 100 * torch.eye(32) + torch.randn(32, 32)
    run, report = quantized(model, [(x,)])
    assert {row.name: row.form for row in report} == {"a": "float", "b": "int8"}
    assert error(run(x), model(x)) < 0.02


@pytest.mark.parametrize("scheme", ["int8-dynamic", "int4-weights"])
def test_a_table_of_masks_stays_float_without_samples(scheme):
    model, ids = nn.Embedding(8, 32), torch.arange(8)
    model.weight.data[:, ::2] = -1e9
    run, report = quantized(model, [(ids,)], scheme, calibrated=False)
    np.testing.assert_array_equal(run(ids), model(ids).detach())
    assert report.results == () and "%" not in str(report)


def test_results_are_reported_by_name_and_a_changed_order_is_no_fault():
    def fn(m, x):
        scores = m.a(x)
        order = scores.ravel().argsort()
        return {"scores": scores, "order": order, "sorted": x.ravel()[order]}

    model, x = Net(fn), torch.randn(16, 32)
    run, report = quantized(model, [(x,)])
    errors = dict(report.results)
    assert report[0].form == "int8" and list(errors) == ["scores", "order", "sorted"]
    assert errors["scores"] == pytest.approx(error(run(x)["scores"], model(x)["scores"]), rel=0.3)
    assert errors["order"] == pytest.approx(np.mean(np.asarray(run(x)["order"]) != model(x)["order"].numpy()))
    assert f"Error of the result scores: {errors['scores']:.2%}" in str(report)
