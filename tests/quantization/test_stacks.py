"""Stacks of experts, in every scheme."""

import jax
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec
from torch import nn

import exjax
from exjax.runtime.sharding.rules import weight_shardings
from tests.quantization.test_large import quantized
from tests.quantization.test_quantize import SCHEMES, error, size
from tests.selection import slow

EXPERTS, WIDTH = 4, 64


class Mixture(nn.Module):
    """Each expert, and each of its rows, has weights of its own size."""

    def __init__(self, spelling):
        super().__init__()
        torch.manual_seed(0)
        self.spelling, self.router = spelling, nn.Linear(WIDTH, EXPERTS, bias=False)
        self.sizes = 10 ** (3 * torch.rand(EXPERTS, 96) - 3)
        stack = torch.randn(EXPERTS, 96, WIDTH) * self.sizes[..., None]
        self.stack = nn.Parameter(stack if spelling in ("grouped", "einsum") else stack.mT.contiguous())

    def forward(self, x):
        chosen = self.router(x).softmax(-1).topk(1).indices[:, 0]
        is_chosen = chosen == torch.arange(EXPERTS)[:, None]
        if self.spelling == "bmm":
            return (torch.bmm(x * is_chosen[..., None], self.stack) / self.sizes[:, None]).sum(0)
        if self.spelling == "einsum":
            return (torch.einsum("etk,enk->etn", x * is_chosen[..., None], self.stack) / self.sizes[:, None]).sum(0)
        chosen, order = chosen.sort(stable=True)
        ends = is_chosen.sum(1).cumsum(0).int()
        rows = torch._grouped_mm(x[order], self.stack.mT if self.spelling == "grouped" else self.stack, ends)
        return rows / self.sizes[chosen]


def exported(model):
    """torch traces its grouped product only in bfloat16, so this one is transformers' for float32."""
    import transformers.integrations.moe  # noqa: F401

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "_grouped_mm", torch.ops.transformers.grouped_mm_fallback)
        return exjax.from_torch(model, (torch.randn(40, WIDTH),), dynamic_shapes=({0: torch.export.Dim.AUTO},))


QUICK = {("grouped", "int4-weights"), ("bmm", "int8-dynamic")}
CASES = [(spelling, scheme) for spelling in ("grouped", "transposed", "bmm") for scheme in SCHEMES]


@pytest.mark.parametrize(("spelling", "scheme"), [case if case in QUICK else slow(*case) for case in CASES])
def test_each_row_of_each_expert_has_its_own_scale(spelling, scheme):
    model, (seen, x) = Mixture(spelling), torch.randn(2, 33, WIDTH)
    program = exported(model)
    small, report = quantized(program, [(seen,)] if scheme == "int8" else None, scheme)
    rows = {row.op: row.form for row in report if row.op in ("linear", "grouped_linear")}
    assert rows == {"linear": "float", "grouped_linear": "int8-dynamic" if scheme == "int8" else scheme}
    assert small.weights["stack_int"].shape == (EXPERTS, 96, WIDTH // 2 if scheme == "int4-weights" else WIDTH)
    assert "left in float" not in str(report)
    run = exjax.compile(small)
    assert size(run.program) < 0.33 * size(program)
    assert error(run(x), model(x)) < SCHEMES[scheme]


class Matrix(nn.Module):
    """K × N, for a linear layer or a plain product."""

    def __init__(self, spelling):
        super().__init__()
        self.spelling, self.stack = spelling, nn.Parameter(torch.randn(WIDTH, 96))

    def forward(self, x):
        return nn.functional.linear(x, self.stack.T) if self.spelling == "linear" else x @ self.stack


@pytest.mark.parametrize("spelling", ["bmm", *map(slow, ["grouped", "transposed", "linear", "matmul"])])
def test_a_pattern_for_a_mesh_speaks_of_the_dims_that_pytorch_has(spelling):
    model = Matrix(spelling) if spelling in ("linear", "matmul") else Mixture(spelling)
    small = exjax.quantize(exported(model), scheme="int4-weights", report=None)
    by_outputs = PartitionSpec(*("model" if size == 96 else None for size in model.stack.shape))
    mesh = jax.make_mesh((1,), ("model",), devices=jax.devices()[:1])
    specs = weight_shardings(small, mesh, {"stack": by_outputs}).specs
    for name in "stack_int", "stack_scale":
        assert small.weights[name].shape[tuple(specs[name]).index("model")] == 96


@pytest.mark.slow
def test_a_stack_that_another_op_reads_has_such_scales_too():
    model, x = Mixture("einsum"), torch.randn(33, WIDTH)
    small, _ = quantized(exported(model), None, "int4-weights", skip="router")
    assert small.weights["stack_scale"].shape == (EXPERTS, 96, WIDTH // 32)
    assert error(exjax.compile(small)(x), model(x)) < SCHEMES["int4-weights"]


@pytest.mark.parametrize("spelling", ["grouped", slow("transposed"), slow("bmm")])
def test_samples_improve_the_experts_that_saw_them_and_leave_the_others(spelling):
    model, basis = Mixture(spelling), torch.randn(8, WIDTH)
    seen, x = torch.randn(2, 400, 8) @ basis + 0.1 * torch.randn(2, 400, WIDTH)
    seen = seen[model.router(seen).argmax(1) != 0]
    program = exported(model)
    plain, fitted = (exjax.quantize(program, calls, "int4-weights", report=None) for calls in (None, [(seen,)]))
    np.testing.assert_array_equal(fitted.weights["stack_int"][0], plain.weights["stack_int"][0])
    x = x[model.router(x).argmax(1) != 0]
    assert error(exjax.compile(fitted)(x), model(x)) < 0.6 * error(exjax.compile(plain)(x), model(x))
