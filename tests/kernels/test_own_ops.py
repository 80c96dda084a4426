"""Kernels of exjax's own ops that few programs reach, since most get a native or a more specific one."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exjax
from exjax.backends.cpu.kernels import training
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax_ir.graph import Node, Value
from exjax_ir.quantization import Quantization
from exjax_ir.types import TensorType
from exjax_kernels import call
from exjax_kernels.context import Context
from exjax_kernels.registry import default_registry
from tests.support import Fn, assert_matches_torch, assert_same, ops_of

SCALE, ZERO_POINT = 0.125, 3


def result_of(kernel, ctx=None, **args):
    arrays = {name: x.numpy() for name, x in args.items() if torch.is_tensor(x)}
    return jax.jit(lambda arrays: call.call_kernel(kernel, args | arrays, ctx or Context()))(arrays)


def plain(op):
    return default_registry.candidates(op)[0]


def random_bytes(*shape):
    return torch.randint(-100, 100, shape, dtype=torch.int8)


def dequantized(x):
    return (x.float() - ZERO_POINT) * SCALE


def quantized_layer(*shape):
    """The arguments that hold a weight of this shape, and the weight that they stand for."""
    weight, scales = random_bytes(*shape), torch.rand(shape[0]) / 100
    sums = weight.flatten(1).sum(1, dtype=torch.int32)
    args = {"weight": weight, "scales": scales, "sums": sums, "bias": torch.randn(shape[0]), "output": None}
    return args, weight * scales.view(-1, *[1] * (len(shape) - 1))


def test_a_linear_layer_on_bytes():
    x, (args, weight) = random_bytes(3, 8), quantized_layer(4, 8)
    result = result_of(plain("exjax.quantized_linear"), input=x, scale=SCALE, zero_point=ZERO_POINT, **args)
    assert_same(result, F.linear(dequantized(x), weight, args["bias"]))


def test_a_linear_layer_that_splits_floats_into_bytes():
    x, (args, weight) = torch.randn(3, 8), quantized_layer(4, 8)
    kernels = {k.variant: k for k in default_registry.kernels("exjax.quantized_linear") if "digits" in k.variant}
    for kernel in filter(lambda kernel: kernel.runs_here(), kernels.values()):
        with jax.default_device(jax.devices("cpu")[0]):
            assert_same(result_of(kernel, input=x, scale=1.0, zero_point=0, **args), F.linear(x, weight, args["bias"]))


def test_a_convolution_on_bytes_in_pytorchs_order():
    x, (args, weight) = random_bytes(2, 3, 5, 6), quantized_layer(4, 3, 3, 2)
    args |= {"input": x, "stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 1}
    values = {name: Value(name, TensorType(np.dtype("int8"), args[name].shape)) for name in ("input", "weight")}
    ctx = Context(node=Node("layer", "exjax.quantized_convolution", args | values, []))
    result = result_of(plain(ctx.node.op), ctx, scale=SCALE, zero_point=ZERO_POINT, **args)
    assert_same(result, F.conv2d(dequantized(x), weight, args["bias"], (2, 1), (1, 0), (1, 2)))


WINDOWS = {"kernel_size": (2, 2), "stride": (2, 2), "padding": (1, 0), "ceil_mode": False, "count_include_pad": True}


@pytest.mark.parametrize(
    ("name", "args"),
    [("avg_pool2d", WINDOWS | {"divisor_override": None}), ("adaptive_avg_pool2d", {"output_size": (2, 3)})],
)
def test_averages_of_bytes_in_pytorchs_order(name, args):
    x, output = random_bytes(2, 3, 4, 6), Quantization(np.int8, scale=0.25, zero_point=-2)
    op = plain(f"exjax.quantized_{name}")
    result = result_of(op, self=x, scale=SCALE, zero_point=ZERO_POINT, output=output, **args)
    assert_same(result, ((getattr(F, name)(dequantized(x), **args) / 0.25).round() - 2).to(torch.int8))


def test_four_bits_are_unpacked_high_nibble_first():
    result = result_of(plain("exjax.unpack_int4"), packed=torch.tensor([[0x0F, 0x98]], dtype=torch.uint8))
    assert_same(result, torch.tensor([[-8, 7, 1, 0]], dtype=torch.int8))


def test_a_linear_layer_with_a_scale_for_each_group():
    x, weight, scales, bias = torch.randn(3, 8), random_bytes(4, 8), torch.rand(4, 2) / 100, torch.randn(4)
    quantization = Quantization(np.int8).with_tables((1, 4), scales.numpy(), None)
    args = {"weight": weight, "quantization": quantization, "scales": scales, "zero_points": None, "bias": bias}
    result = result_of(plain("exjax.narrow_linear"), input=x, input_bits=None, input_group=4, steps=None, **args)
    assert_same(result, F.linear(x, weight * scales.repeat_interleave(4, 1), bias))


def test_attention_that_a_model_spells_out():
    (query, key, value), mask = torch.randn(3, 1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool).tril()
    result = result_of(
        plain("exjax.attention"), query=query, key=key, value=value, attn_mask=mask, scale=0.5, safe=True
    )
    assert_same(result, F.scaled_dot_product_attention(query, key, value, mask, scale=0.5))


def test_attention_to_a_range_of_the_cache():
    query, (key, value) = torch.randn(1, 4, 2, 8), torch.randn(2, 1, 2, 6, 8)
    first, stop = torch.tensor([[0, 2]], dtype=torch.int32), torch.tensor([[3, 4]], dtype=torch.int32)
    seen = (torch.arange(6) >= first.T) & (torch.arange(6) < stop.T)
    args = {"first": first, "stop": stop, "bias": None, "scale": 0.5, "softcap": None, "sinks": None}
    result = result_of(plain("exjax.cached_attention"), query=query, key=key, value=value, **args)
    assert_same(result, F.scaled_dot_product_attention(query, key, value, seen, scale=0.5, enable_gqa=True))


def test_folding_a_batch_norm():
    x, filter, (filter_bias, weight, bias, mean) = torch.randn(2, 3, 5), torch.randn(4, 3, 2), torch.randn(4, 4)
    norm = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": torch.rand(4) + 0.5, "eps": 1e-3}
    folded = result_of(plain("exjax.fold_batch_norm"), filter=filter, filter_bias=filter_bias, **norm)
    actual = F.conv1d(x, *(torch.tensor(np.asarray(array)) for array in folded))
    torch.testing.assert_close(actual, F.batch_norm(F.conv1d(x, filter, filter_bias), **norm))


def test_putting_some_elements():
    x, index, source = torch.randn(2, 3), torch.tensor([4, 0, 2], dtype=torch.int32), torch.randn(3)
    mask = torch.tensor([True, False, True])
    result = result_of(plain("exjax.put_where"), self=x, index=index, source=source, mask=mask)
    assert_same(result, x.put(index[mask].long(), source[mask]))


@pytest.mark.parametrize(("rows", "expected"), [(1, 1.0), (2, 0.0)])
def test_a_choice_by_sizes(rows, expected):
    args = {"cases": [[(0, 1), (1, 3)], [(1, 4)]], "then": torch.ones(()), "otherwise": torch.zeros(())}
    assert_same(result_of(plain("exjax.if_sizes"), self=torch.ones(rows, 3), **args), torch.tensor(expected))


def test_a_fused_node_without_its_backend_runs_the_graph_that_it_holds(on_cpu):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()), torch.randn(3, 8)
    lowered = exjax.compile(exjax.from_torch(model, (x,))).program
    assert "exjax.linear" in ops_of(lowered)
    arrays = [lowered.weights.get(value.name, x.numpy()) for value in lowered.graph.inputs]
    assert_same(Evaluator(Target(), Context()).run(lowered.graph, *arrays), [model(x)])


def test_weights_are_rearranged_in_numpy():
    module = Fn(lambda x, weight: x + weight.t().reshape(2, 6), weight=torch.randn(3, 4))
    assert ops_of(assert_matches_torch(module, torch.randn(2, 6)).program) == ["aten.add.Tensor"]


def test_attention_that_a_model_spells_out_has_a_native_gradient(on_cpu, monkeypatch):
    monkeypatch.setattr(training, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(training, "FEWEST_PRODUCTS", 1)
    module, args = Fn(lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v), tuple(torch.randn(1, 2, 5, 4) for _ in "qkv")
    apply, params, state = exjax.to_jax(exjax.from_torch(module, args))
    gradient = jax.jit(jax.grad(lambda args: (apply(params, state, *args)[0] ** 2).sum()))
    arrays = [x.numpy() for x in args]
    assert "custom_call" in gradient.lower(arrays).as_text()
    assert_same(gradient(arrays), torch.func.grad(lambda args: module(*args).square().sum())(args))
