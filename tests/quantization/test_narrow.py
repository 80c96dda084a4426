"""Narrow weights from any source reach the native kernels, and stay as small as they are."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from torch import nn

import exjax
from exjax.quantization.weights import to_int4
from exjax_ir.program import with_methods
from exjax_kernels.native.runtime.launch import call_through_xla
from exjax_kernels.xla.quantized.affine import dequantize
from tests.native.harness import intercept
from tests.selection import slow
from tests.support import Fn, assert_matches_torch, ops_of

pytest.importorskip("torchao.quantization")
pytest.importorskip("executorch.exir.passes._quant_patterns_and_replacements")
Q, AO, F = torch.ops.quantized_decomposed, torch.ops.torchao, nn.functional
INT4, INT8 = (-8, 7, torch.int8), (-128, 127, torch.int8)
LAYER = "exjax.linear"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def size(*programs):
    arrays = {id(weight): weight for program in programs for weight in program.weights.values()}
    return sum(weight.nbytes for weight in arrays.values())


def error(actual, expected):
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def dequantized(integers, quantization, *tables):
    return dequantize(integers, quantization, np.float32, *tables)


def by_token(x):
    scales, zeros = Q.choose_qparams_per_token_asymmetric(x, torch.int8)
    integers = Q.quantize_per_token(x, scales, zeros, *INT8)
    return Q.dequantize_per_token(integers, scales, zeros, *INT8, torch.float32)


def grouped(w, s, z):
    return Q.dequantize_per_channel_group(w, s, z, *INT4, 32, torch.float32)


# Each has a weight of 64 × 128 in 4 bits, and scales and zero points of 64 × 4.
FORMS = {
    "groups": lambda x, w, s, z: F.linear(x, grouped(w, s, z)),
    "8da4w": lambda x, w, s, z: F.linear(by_token(x), grouped(w, s, None)),
    "channels": lambda x, w, s, z: x @ Q.dequantize_per_channel(w, s[:, 0], z[:, 0], 0, *INT4).t(),
    "tensor": lambda x, w, s, z: F.linear(x, Q.dequantize_per_tensor(w, 0.01, 3, *INT4)),
    "torchao": lambda x, w, s, z: F.linear(x, AO.dequantize_affine(w, (1, 32), s.half(), z, torch.int8, -8, 7)),
    "table": lambda x, w, s, z: F.linear(x + F.embedding((x[..., 0] > 0) * 63, t := grouped(w, s, z)), t),
}


def four_bits(fn, low=-8):
    weight, zeros = torch.randint(low, 8, (64, 128), dtype=torch.int8), torch.randint(-3, 3, (64, 4), dtype=torch.int8)
    return Fn(fn, w=weight, s=torch.rand(64, 4) / 50, z=zeros)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", FORMS)
def test_four_bits_take_half_a_byte(name, native, on_cpu):
    run = assert_matches_torch(four_bits(FORMS[name]), torch.randn(2, 5, 128), native=native, rtol=1e-5, atol=1e-5)
    assert size(run.program) < 0.7 * 64 * 128
    assert (LAYER in ops_of(run.program)) == native


def test_a_weight_outside_its_declared_range_is_not_cut_to_it():
    assert_matches_torch(four_bits(FORMS["groups"], low=-20), torch.randn(3, 128), rtol=1e-5, atol=1e-5)


def test_a_bfloat16_model_is_served_and_holds_a_tied_table_once(on_cpu):
    model = nn.Sequential(nn.Embedding(64, 48), nn.Linear(48, 64)).bfloat16()
    model[1].weight = model[0].weight
    run = assert_matches_torch(model, torch.randint(64, (2, 7)))
    assert LAYER in ops_of(run.program) and size(run.program) == 2 * 64 * 49


class Block(nn.Module):
    """A tied table, layers on one input of which two are small, and a gate."""

    def __init__(self, vocabulary=256):
        super().__init__()
        self.table, self.head = nn.Embedding(vocabulary, 64), nn.Linear(64, vocabulary, bias=False)
        self.head.weight = self.table.weight
        self.q, self.k, self.v = nn.Linear(64, 64), nn.Linear(64, 32), nn.Linear(64, 32)
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, ids):
        x = self.table(ids)
        x = x + self.q(x).flip(-1) * torch.cat([self.k(x), self.v(x)], -1)
        return self.head(x + self.down(F.silu(self.gate(x)) * self.up(x)))


@pytest.mark.parametrize(("scheme", "launches"), [slow("int8-weights", 4), ("int8-dynamic", 4), ("int4-weights", 5)])
def test_a_scheme_runs_in_merged_products_and_means_the_same_without_them(scheme, launches, on_cpu):
    ids = torch.randint(256, (9,))
    small = exjax.quantize(exjax.from_torch(Block(), (ids,)), None, scheme, report=None)
    run = exjax.compile(small)
    assert ops_of(run.program).count(LAYER) == launches
    assert size(run.program) < 1.1 * size(small)  # rows are padded, but the table is not held twice
    assert error(run(ids), exjax.compile(small, native=False)(ids)) < (2e-3 if scheme == "int8-dynamic" else 1e-4)


@pytest.mark.parametrize("scheme", ["int8-weights", "int4-weights"])
def test_convolutions_run_natively_on_their_integers(scheme, on_cpu):
    sizes = [(3, 32, 3, 1), (32, 64, 3, 1), (64, 64, 1, 1), (64, 96, 1, 1), (96, 96, 3, 96), (96, 32, 1, 1)]
    layers = [(nn.Conv2d(a, b, k, padding=k // 2, groups=g), nn.ReLU()) for a, b, k, g in sizes]
    x = torch.randn(2, 3, 6, 7)
    small = exjax.quantize(exjax.from_torch(nn.Sequential(*sum(layers, ())), (x,)), None, scheme, report=None)
    run = exjax.compile(small)
    assert ops_of(run.program).count("exjax.convolution") == 4 and size(run.program) < 1.1 * size(small)
    assert error(run(x), exjax.compile(small, native=False)(x)) < 1e-4


def test_a_grouped_transposed_filter_in_4_bits_is_not_read_as_a_plain_one():
    x, layer = torch.randn(1, 32, 3, 3), nn.ConvTranspose2d(32, 16, 2, 2, groups=2)
    small = exjax.quantize(exjax.from_torch(layer, (x,)), None, "int4-weights", report=None)
    assert small.weights["weight_int"].shape == (32, 16)
    assert error(exjax.compile(small)(x), exjax.compile(small, native=False)(x)) < 1e-5


@pytest.mark.parametrize(
    ("form", "bits", "tolerance"), [("int8-weights", 8, 0.02), ("int4-weights", 4, 0.3), (None, 16, 0.02)]
)
def test_every_kind_of_convolution_reads_its_narrow_filter_in_one_launch(form, bits, tolerance, on_cpu):
    layers = [
        nn.Conv2d(64, 64, 2, groups=2),
        nn.Conv2d(64, 64, (4, 8), padding=4, groups=64),
        nn.ConvTranspose2d(64, 24, 2, 2),
    ]
    dtype = torch.float32 if form else torch.bfloat16
    model, x = nn.Sequential(*layers).to(dtype), torch.randn(1, 64, 5, 6, dtype=dtype)
    program = exjax.from_torch(model, (x,))
    run, launched = exjax.compile(exjax.quantize(program, None, form, report=None) if form else program), []

    def record(kernel, *arrays):
        launched.append(kernel.weights.microkernel.quantization.bits)
        return call_through_xla(kernel, *arrays)

    with intercept(record):
        result = run(x)
    assert launched == [bits] * 3
    assert error(result, model(x).detach().float()) < tolerance


def test_int4_leaves_8_bits_to_a_vocabulary_and_to_small_siblings():
    reports = []
    exjax.quantize(exjax.from_torch(Block(8192), (torch.arange(3),)), None, "int4-weights", report=reports.append)
    assert {row.name for row in reports[0] if row.form == "int8-weights"} == {"table", "head", "k", "v"}


def test_an_outlier_spoils_only_its_own_group():
    model, x = nn.Linear(256, 64, bias=False), torch.randn(1, 256)
    model.weight.data[:, :32], x[0, 0] = 0, 30000
    small = exjax.quantize(exjax.from_torch(model, (x,)), None, "int8-dynamic", report=None)
    assert error(exjax.compile(small)(x), model(x).detach()) < 0.01
    apply, params, state = exjax.to_jax(small)
    gradient = jax.grad(lambda x: apply(params, state, x)[0].sum())(x.numpy())
    assert error(gradient, model.weight.detach().sum(0)) < 0.01


@pytest.mark.parametrize("scheme", ["int8", slow("int4-weights")])
def test_methods_still_share_their_weights(scheme, tmp_path):
    model, calls = Block(), {"forward": torch.arange(9), "other": torch.arange(6).view(2, 3)}
    first, other = (exjax.from_torch(model, (ids,)) for ids in calls.values())
    program = with_methods(first, [replace(other, name="other", weights=first.weights)])
    program = replace(program, attachments={"note": "kept"})
    small = exjax.quantize(program, [(calls["forward"],)], scheme, skip="down", report=None)
    assert size(small, small.method("other")) == size(small) < 0.45 * size(program)
    exjax.save(small, tmp_path / "small.exjax")
    loaded = exjax.load(tmp_path / "small.exjax")
    assert loaded.attachments == {"note": "kept"}
    for name, ids in calls.items():
        assert error(exjax.compile(loaded).method(name)(ids), model(ids).detach()) < (0.05 if scheme == "int8" else 0.2)


@pytest.mark.parametrize("shape", [(64, 256), (64, 16, 4, 4)], ids=["matrix", "filters"])
def test_int4_is_closer_than_plain_rounding_at_any_magnitude(shape):
    weight = np.random.default_rng(0).standard_normal(shape, np.float32)
    extremes = np.take_along_axis(groups := weight.reshape(-1, 32), abs(groups).argmax(1)[:, None], 1) / -8
    plain = error(np.clip(np.rint(groups / extremes), -8, 7) * extremes, groups)
    for scale in (1, 1e-30, 1e37):
        assert error(np.reshape(dequantized(*to_int4(weight * scale)), shape) / scale, weight) < 0.97 * plain
    assert not dequantized(*to_int4(0 * weight)).any()
