"""Programs that PyTorch quantized run in integers, and agree with its reference."""

import chex
import jax
import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import exjax
from exjax.backends import make_target
from exjax_kernels.features import FEATURES, has_vnni
from exjax_kernels.registry import KernelKey
from tests.selection import slow
from tests.support import Fn, assert_matches_torch, assert_same, ops_of

Q = torch.ops.quantized_decomposed
F = nn.functional
INT8, UINT8 = (-128, 127, torch.int8), (0, 255, torch.uint8)
XLA = make_target(None, "cpu", native=False)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def keyed_nodes(run):
    """The ops for which int8 or uint8 operands chose a kernel."""
    nodes = [node for node in run.program.graph.walk() if node.tensors and not node.subgraphs]
    return [n.op for n in nodes if KernelKey.of(n)[0].dtype.itemsize == 1 and XLA.select(n).key]


def fused_ops(run):
    (delegate,) = run.program.graph.nodes
    return [node.op for node in delegate.args["graph"].nodes if node.op != "exjax.reorder"]


def both_ways(module, x):
    """On XLA's kernels, within a step of PyTorch; and the ops on the native ones, which give the same bytes."""
    program = exjax.from_torch(module, (x,))
    run, native = exjax.compile(program, native=False), exjax.compile(program, device="cpu")
    assert_same(run(x), module(x), rtol=0, atol=1)
    chex.assert_trees_all_equal(*jax.device_get([native(x), run(x)]), strict=True)
    return run, fused_ops(native)


@pytest.mark.parametrize(
    ("options", "decomposed"),
    [slow({}, False), ({"is_per_channel": True}, True), ({"is_per_channel": True, "is_dynamic": True}, False)],
)
def test_a_pt2e_file(tmp_path, options, decomposed):
    x = torch.randn(2, 3, 24)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(**options))
    prepared = prepare_pt2e(torch.export.export(nn.Linear(24, 8), (x,)).module(), quantizer)
    prepared(x)
    module = convert_pt2e(prepared)
    exported = torch.export.export(module, (x,))
    torch.export.save(exported.run_decompositions() if decomposed else exported, tmp_path / "model.pt2")
    program = exjax.load(tmp_path / "model.pt2")
    run, native = exjax.compile(program, native=False), exjax.compile(program, device="cpu")
    step = 1e-5 if options.get("is_dynamic") else program.graph.outputs[0].node.args["scale"] * 1.001
    for each in (run, native):
        np.testing.assert_allclose(each(x * 1.1), module(x * 1.1).detach(), rtol=0, atol=step)
    assert keyed_nodes(run) == ["exjax.quantized_linear"]
    assert fused_ops(native).count("exjax.linear") == 1


def layer(op, weight_shape, bounds=INT8, axis=0):
    """Bytes to bytes through a layer and a ReLU, with zero points that are not zero."""
    zero = 21 if bounds is INT8 else 100

    def fn(x, weight, scales, bias):
        weight = Q.dequantize_per_channel(weight, scales, None, axis, *INT8)
        y = op(Q.dequantize_per_tensor(x, 0.02, zero, *bounds), weight, bias)
        return Q.quantize_per_tensor(y.relu(), 0.05, zero, *bounds)

    channels = weight_shape[axis]
    scales = (torch.rand(channels) + 0.5) / 64 / (np.prod(weight_shape) / channels) ** 0.5
    weight = torch.randint(-127, 128, weight_shape, dtype=torch.int8)
    return Fn(fn, weight=weight, scales=scales.float(), bias=torch.randn(channels))


LAYERS = {
    "linear": (F.linear, (2, 3, 40), (8, 40)),
    "one row": (F.linear, (40,), (8, 40)),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), (3, 40), (40, 8), INT8, 1),
    "uint8": (F.linear, (3, 40), (8, 40), UINT8),
    "padded": (lambda *a: F.conv2d(*a, (2, 1), (2, 1), (1, 2)), (2, 16, 7, 8), (8, 16, 3, 2)),
    "1x1": (lambda *a: F.conv2d(*a, 2, 1), (1, 4, 5, 5), (8, 4, 1, 1), UINT8),
    "stem": (lambda *a: F.conv2d(*a, 2, 3), (1, 3, 9, 9), (8, 3, 7, 7)),
    "depthwise": (lambda *a: F.conv2d(*a, 1, 1, 1, 4), (1, 4, 5, 5), (4, 1, 3, 3)),
    "grouped": (lambda *a: F.conv2d(*a, 1, 1, 1, 2), (1, 4, 5, 5), (6, 2, 3, 3)),
    "1d": (lambda *a: F.conv1d(*a, 1, 1), (1, 16, 9), (8, 16, 3)),
}


def check_layer(name):
    op, input_shape, weight_shape, *rest = LAYERS[name]
    low, high, dtype = rest[0] if rest else INT8
    x = torch.randint(low, high + 1, input_shape, dtype=dtype)
    module = layer(op, weight_shape, *rest)
    run, native_ops = both_ways(module, x)
    assert np.mean(np.asarray(run(x)) != module(x).numpy()) < 0.05
    assert [op for op in ops_of(run.program) if op != "exjax.reorder"] == keyed_nodes(run) != []
    assert native_ops == ["exjax.linear" if len(weight_shape) == 2 else "exjax.convolution"]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_becomes_one_integer_op(name):
    check_layer(name)


@pytest.mark.parametrize("name", ["one row", "uint8", "padded"])
def test_on_the_other_kind_of_cpu(name, monkeypatch):
    monkeypatch.setitem(FEATURES, "vnni", lambda: not has_vnni())
    check_layer(name)


def test_sums_pads_and_pools_stay_in_bytes():
    conv = layer(F.conv2d, (4, 4, 1, 1))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = conv

        def forward(self, x):
            def step(op, q, scale, zero_point):
                return Q.quantize_per_tensor(op(Q.dequantize_per_tensor(q, 0.05, 21, *INT8)), scale, zero_point, *INT8)

            padded = step(lambda y: F.pad(y, (1, 2, 0, 1), value=2.3), self.conv(x), 0.05, 21)
            pooled = step(lambda y: F.max_pool2d(y, 3, 1, 1), padded, 0.05, 21)
            return (
                step(lambda y: F.hardtanh(y + y, 0.5, 6), pooled, 0.031, -100),
                step(lambda y: F.avg_pool2d(y, 3, 2, 1), pooled, 0.03, -7),
                step(lambda y: F.adaptive_avg_pool2d(y, 1), pooled, 0.03, -7),
            )

    x = torch.randint(-128, 128, (1, 4, 5, 5), dtype=torch.int8)
    run, native_ops = both_ways(Block(), x)
    assert [op for op in ops_of(run.program) if op != "exjax.reorder"] == keyed_nodes(run)
    assert len(keyed_nodes(run)) == 6
    assert "exjax.pointwise" in native_ops


@pytest.mark.parametrize(("fill", "launches"), [(0.0, 1), (1.0, 2)])
@pytest.mark.parametrize("rounds_first", [False, True])
def test_a_native_layer_takes_in_its_zeros_and_its_residual(fill, launches, rounds_first):
    def rounded(y, scale, zero_point):
        return Q.dequantize_per_tensor(Q.quantize_per_tensor(y, scale, zero_point, *INT8), scale, zero_point, *INT8)

    def block(x, weight):
        x = Q.dequantize_per_tensor(x, 0.25, 21, *INT8)
        padded = rounded(F.pad(x, (0, 2, 1, 1), value=fill), 0.25, 21)
        y = F.conv2d(padded, Q.dequantize_per_tensor(weight, 2**-10, 0, *INT8))
        return Q.quantize_per_tensor(((rounded(y, 0.5, 3) if rounds_first else y) + x).relu(), 0.3, -100, *INT8)

    x, weight = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(2, 9, 5, 6), (9, 9, 3, 3)])
    _, ops = both_ways(Fn(block, weight=weight), x)
    assert ops[-1] == "exjax.convolution"
    assert len([op for op in ops if op != "exjax.pointwise"]) == launches


@pytest.mark.parametrize(("native", "op"), [(False, "exjax.quantized_linear"), (True, "exjax.linear")])
@pytest.mark.parametrize("rows", [1, 40])
def test_float_inputs_keep_their_precision(rows, native, op, on_cpu):
    weight, scales = torch.randint(-127, 128, (8, 64), dtype=torch.int8), torch.rand(8) / 100
    module = Fn(lambda x, w, s: F.linear(x, Q.dequantize_per_channel(w, s, None, 0, *INT8)), w=weight, s=scales)
    x = torch.randn(rows, 64)
    run = assert_matches_torch(module, x, native=native, rtol=1e-5, atol=1e-5)
    assert [name for name in ops_of(run.program) if name != "exjax.narrow_linear"] == [op]
    assert not np.asarray(run(x * 0)).any()
    x[0, 5] = torch.nan
    assert np.isnan(run(x)[0]).all()


def test_a_weight_with_a_zero_point_stays_small_and_right():
    def fn(x, weight, zeros):
        return F.linear(x, Q.dequantize_per_channel(weight, torch.full((64,), 0.01), zeros, 0, *INT8))

    module = Fn(fn, weight=torch.randint(-128, 128, (64, 64), dtype=torch.int8), zeros=torch.arange(64) % 8)
    run = assert_matches_torch(module, torch.randn(2, 64))
    assert sum(weight.nbytes for weight in run.program.weights.values()) < 2 * 64 * 64
