"""A model in a half type is fused as one in float32 is, and still rounds where PyTorch does."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import exjax
from exjax.ir import ProgramBuilder
from exjax_ir.types import TensorType
from exjax_kernels.native.runtime.launch import call_through_xla
from tests.native.formats import BFLOAT16
from tests.native.harness import intercept
from tests.selection import slow
from tests.support import Fn, assert_matches_torch, ops_of, to_torch

F = nn.functional


def recording(launched):
    def record(kernel, *arrays):
        launched.append(type(kernel).__name__)
        return call_through_xla(kernel, *arrays)

    return intercept(record)


def whole_numbers(*shape, dtype):
    """Their products add up exactly in float32, in any order."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)], ids=str)
def test_every_step_rounds_as_pytorch_does(dtype):
    def steps(x, gate, up):
        hidden = (F.linear(x, gate) * 0.37 + 2048).relu() * F.linear(x, up)
        first, second = hidden.view(3, 4, 8).transpose(0, 1).chunk(2, -1)
        return torch.cat([-second, first], -1) / 3, hidden + 0.123

    model = Fn(
        steps, gate=whole_numbers(32, 48, dtype=dtype), up=whole_numbers(48, 32, dtype=dtype).T.contiguous() / 64
    )
    x = whole_numbers(1, 3, 48, dtype=dtype)
    run = exjax.compile(exjax.from_torch(model, (x,)))
    assert ops_of(run.program).count("exjax.linear") == (jax.default_backend() == "cpu")
    for result, expected in zip(run(x), model(x), strict=True):
        torch.testing.assert_close(to_torch(result), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "order", "is_native"),
    [
        (torch.bfloat16, (0, 2, 1, 3), True),
        slow(torch.float16, (0, 1, 2, 3), True),
        slow(torch.bfloat16, (0, 3, 1, 2), False),  # the halves of a row do not lie side by side
    ],
)
def test_a_rotary_embedding_is_one_kernel_that_rounds_as_pytorch_does(dtype, order, is_native, on_cpu):
    def rotary(x, cos, sin, weight):
        heads = F.linear(x, weight).view(2, 3, 4, 12).permute(order)
        half = heads.shape[-1] // 2
        rotated = torch.cat((-heads[..., half:], heads[..., :half]), -1)
        return (heads * cos.to(dtype) + rotated * sin.to(dtype)).float()

    model, x = Fn(rotary, weight=whole_numbers(48, 16, dtype=dtype)), whole_numbers(2, 3, 16, dtype=dtype)
    angles = torch.rand(2, 3, 1, 12).permute(order)
    inputs = x, angles.cos().contiguous(), angles.sin().contiguous()
    run, launched = exjax.compile(exjax.from_torch(model, inputs)), []
    with recording(launched):
        torch.testing.assert_close(to_torch(run(*inputs)), model(*inputs), rtol=0, atol=0)
    assert ("RotateHalf" in launched) == is_native
    assert not {"aten.cat.default", "aten.mul.Tensor"} & {n.op for n in run.program.graph.nodes[0].args["graph"].nodes}


def test_norms_and_attention_between_half_layers_are_native(on_cpu):
    def block(x, weight):
        heads = F.layer_norm(F.linear(x, weight), (32,)).view(1, 5, 2, 16).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).softmax(-1)

    torch.manual_seed(0)
    model, x = Fn(block, weight=torch.randn(32, 32).bfloat16()), torch.randn(1, 5, 32).bfloat16()
    run = assert_matches_torch(model, x, rtol=3e-2, atol=3e-3)
    nodes = {node.op: node for node in run.program.graph.walk()}
    for op in ("aten.layer_norm.default", "exjax.attention", "aten.softmax.int"):
        assert nodes[op].output.tensor.dtype == np.float32


def test_a_bfloat16_cache_is_written_by_a_native_kernel_that_spares_its_input(on_cpu):
    cache, new = np.ones((2, 3, 6, 5), BFLOAT16), np.arange(60).reshape(2, 3, 2, 5).astype(BFLOAT16)
    b = ProgramBuilder()
    inputs = {"cache": cache, "new": new, "start": np.array([4, 1])}
    values = {name: b.placeholder(name, array) for name, array in inputs.items()}
    b.output([b.add("exjax.update_cache", TensorType(BFLOAT16, cache.shape), **values), values["cache"]])
    run, launched = exjax.compile(b.get_program()), []
    with recording(launched):
        written, before = run(*inputs.values())
    expected = cache.copy()
    expected[0, :, 4:6], expected[1, :, 1:3] = new
    np.testing.assert_array_equal(written, expected)
    assert launched == ["CacheUpdate"] and (np.asarray(before) == 1).all()
    with pytest.raises(exjax.ExjaxError, match="do not fit in the cache"):
        run(cache, new, np.array([5, 0]))
