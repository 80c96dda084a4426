"""The tester's checks can fail, and its stages come in order."""

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config
from executorch.exir.dialects._ops import ops as exir_ops
from torch import nn

import exjax
from exjax.testing import Export, Quantize, RunPasses, Tester
from exjax.testing.inputs import draw_inputs
from tests.support import Fn

X = torch.linspace(-1, 2, 24).reshape(2, 3, 4)


def serialized(tester):
    return tester.export().to_edge_transform_and_lower().to_executorch().serialize()


def with_kernel(op, fn):
    registry = exjax.kernels.Registry()
    registry.register(op)(fn)
    return registry


@pytest.fixture(scope="module")
def edge():
    model = Fn(lambda x: torch.addmm(x[0, 0, :3], x[0], F.pad(x[1].t(), (0, 0), value=1.0)) + 1)
    return Tester(model, (X,)).export().to_edge()


@pytest.mark.parametrize(
    "op",
    [
        *("aten.pad.default", "torch.ops.aten.pad.default", "aten::pad", "pad", "constant_pad_nd", "aten.add"),
        *("executorch_exir_dialects_edge__ops_aten_constant_pad_nd_default", "aten.slice_copy.Tensor"),
        *(torch.ops.aten.pad.default, torch.ops.aten.pad, exjax.ir.ops.aten.add.Tensor, exir_ops.edge.aten.add.Tensor),
    ],
    ids=lambda op: str(op)[:50],
)
def test_each_spelling_finds_its_one_op(edge, op):
    edge.check([op]).check_count({op: 1}).check_node_count({op: 1})
    with pytest.raises(AssertionError, match=r"expected 0 of .* but found 1"):
        edge.check_not([op])
    with pytest.raises(AssertionError, match="expected 2"):
        edge.check_count({op: 2})


def test_a_failed_check_shows_the_graph(edge):
    with pytest.raises(AssertionError, match=r"(?s)after to_edge\(\): expected aten.ad, but found none.*aten.addmm"):
        edge.check(["aten.ad"])


def test_an_op_that_stays_outside_the_delegates_is_seen():
    tester = Tester(Fn(lambda x: (x + 1).nonzero() * 2), (X,)).export().to_edge().partition()
    tester.check_count({torch.ops.higher_order.executorch_call_delegate: 2, "aten.nonzero": 1, "aten.mul": 0})
    tester.to_executorch().serialize().run_method_and_compare_outputs()


@pytest.mark.parametrize(
    "stages",
    ["serialize", "export export", "export quantize", "export to_executorch", "run_method_and_compare_outputs"],
)
def test_a_stage_out_of_order(stages):
    tester, (*sound, wrong) = Tester(nn.ReLU(), (X,)), stages.split()
    for stage in sound:
        getattr(tester, stage)()
    with pytest.raises(exjax.InputError, match=r"cannot come|has not run"):
        getattr(tester, wrong)()


def test_a_wrong_kernel_is_caught_unless_the_tolerance_allows_it():
    tester = serialized(
        Tester(nn.Tanh(), (X,), registry=with_kernel("aten.tanh.default", lambda self: jnp.tanh(self) + 0.01))
    )
    with pytest.raises(AssertionError, match="output 0 differs"):
        tester.run_method_and_compare_outputs()
    tester.run_method_and_compare_outputs(atol=0.02)


def test_the_last_stage_runs_what_was_loaded(monkeypatch):
    other = exjax.from_torch(nn.Sigmoid(), (X,))
    monkeypatch.setattr(exjax, "load", lambda path: other)
    tester = serialized(Tester(nn.Tanh(), (X,))).run_method_and_compare_outputs(stage="to_executorch")
    with pytest.raises(AssertionError, match="output 0 differs"):
        tester.run_method_and_compare_outputs()


def test_state_mutated_inputs_and_structure():
    def step(x, total):
        total += x.mul_(2)
        return {"z": total * 1, "a": [x.argmax(), None, x.shape[0]]}

    model, x = Fn(step, total=torch.ones(4)), torch.arange(4.0)
    serialized(Tester(model, (x,))).run_method_and_compare_outputs(num_runs=3).run_method_and_compare_outputs()
    assert (x.tolist(), model.total.tolist()) == ([0, 1, 2, 3], [1, 1, 1, 1])


def test_more_runs_draw_other_sizes():
    shapes = ({0: 2 * torch.export.Dim("half", max=9)},)
    tester = Tester(nn.Softmax(0), (torch.rand(4, 2),)).export(Export(shapes)).run_passes(RunPasses([lambda p: p]))
    sizes = {len(draw_inputs(tester.get_artifact(), (torch.rand(4, 2),), seed)[0]) for seed in range(40)}
    assert len(sizes) > 4
    assert sizes <= set(range(4, 19, 2))
    tester.run_method_and_compare_outputs(num_runs=2)


@pytest.mark.parametrize(
    ("op", "wrong"),
    [
        ("aten.tanh.default", lambda self: self),
        ("exjax.quantize", lambda input, quantization, **_: jnp.zeros(input.shape, quantization.dtype)),
    ],
)
def test_the_quantized_reference_does_not_use_our_kernels(op, wrong):
    torch.manual_seed(0)
    registry = with_kernel(op, wrong)
    tester = Tester(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), (X,), registry=registry).quantize()
    with pytest.raises(AssertionError, match="output 0 differs"):
        tester.run_method_and_compare_outputs()


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int8-weights", "int4-weights"])
def test_each_scheme(scheme):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(48, 4))
    tester = Tester(model, (X[None],)).quantize(Quantize(scheme=scheme)).check_count({"torch.ops.aten.conv2d": 1})
    serialized(tester).run_method_and_compare_outputs()


def test_pt2e_with_the_xnnpack_quantizer():
    stage = Quantize(quantization_config=get_symmetric_quantization_config())
    tester = Tester(Fn(lambda x, y: x * y), (X, -X)).quantize(stage)
    tester.check_node_count({torch.ops.quantized_decomposed.quantize_per_tensor.default: 3})
    serialized(tester).run_method_and_compare_outputs()


def test_quantization_ops_keep_their_names_after_to_edge():
    def by_token(x, scales, zero_points):
        integers = torch.ops.quantized_decomposed.quantize_per_token(x, scales, zero_points, -128, 127, torch.int8)
        return torch.ops.torchao.dequantize_affine(integers, [1, 1, 4], scales, None, torch.int8)

    tester = Tester(Fn(by_token), (X, torch.full((2, 3, 1), 0.02), torch.zeros(2, 3, 1))).export().to_edge()
    tester.check_count({"quantize_per_token": 1, "torchao.dequantize_affine": 1, "quantized_decomposed": 1})
    tester.partition().run_method_and_compare_outputs()
