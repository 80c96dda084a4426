"""With a half type, products have half operands and float32 sums, in every derivative too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import exjax
from exjax.backends import make_target
from exjax.ir import InputKind, ProgramBuilder, TensorType
from exjax.kernels import Registry, TensorMeta
from exjax.passes.pipeline import run_passes
from tests.devices import faults
from tests.devices.absent import lowered_for
from tests.selection import slow


class T(NamedTuple):
    """A parameter of this shape."""

    shape: tuple[int, ...]


def t(*shape):
    return T(shape)


def convolution(input, weight, outputs, stride=1, transposed=False, groups=1):
    return "convolution.default", input, weight, t(outputs), [stride], [1], [1], transposed, [0], groups


def recurrent(name, gates, state, *projection):
    weights = [t(gates, 3), t(gates, 2 if projection else 4), t(gates), t(gates), *projection]
    return f"{name}.input", t(5, 2, 3), state, weights, True, 1, 0.0, False, False, False


_HEADS = t(24, 8), t(24), t(8, 8), t(8)
CASES = {
    "linear": ("linear.default", t(2, 3, 8), t(5, 8), t(5)),
    "one row": ("linear.default", t(1, 8), t(5, 8)),
    "matmul": ("matmul.default", t(2, 1, 3, 8), t(4, 8, 5)),
    "bmm": ("bmm.default", t(2, 3, 8), t(2, 8, 5)),
    "addmm": ("addmm.default", t(5), t(3, 8), t(8, 5)),
    "addmv": ("addmv.default", t(3), t(3, 8), t(8)),
    "baddbmm": ("baddbmm.default", t(5), t(2, 3, 8), t(2, 8, 5)),
    "addbmm": ("addbmm.default", t(5), t(2, 3, 8), t(2, 8, 5)),
    "dot": ("dot.default", t(8), t(8)),
    "inner": ("inner.default", t(3, 8), t(5, 8)),
    "einsum": ("einsum.default", "aij,jk,kl->il", [t(2, 3, 8), t(8, 5), t(5, 4)]),
    "tensordot": ("tensordot.default", t(3, 4, 2), t(2, 4, 5), [1, 2], [1, 0]),
    "bilinear": ("bilinear.default", t(3, 4), t(3, 6), t(5, 4, 6), t(5)),
    "multi_dot": ("linalg_multi_dot.default", [t(3, 8), t(8, 5), t(5, 4)]),
    "convolution": convolution(t(2, 4, 6, 6), t(6, 4, 3, 3), 6, stride=2),
    "grouped": convolution(t(2, 4, 6), t(6, 2, 3), 6, groups=2),
    "transposed": convolution(t(2, 4, 3, 3, 3), t(4, 3, 3, 3, 3), 6, stride=2, transposed=True, groups=2),
    "pointwise": convolution(t(2, 4, 6, 6), t(6, 4, 1, 1), 6),
    "gru": recurrent("gru", 12, t(1, 2, 4)),
    "lstm": recurrent("lstm", 16, [t(1, 2, 2), t(1, 2, 4)], t(2, 4)),
    "cell": ("rnn_tanh_cell.default", t(2, 3), t(2, 4), t(4, 3), t(4, 4)),
    "heads": ("_native_multi_head_attention.default", *[t(2, 3, 8)] * 3, 8, 2, *_HEADS, None, True),
    "heads alone": ("_native_multi_head_attention.default", *[t(2, 3, 8)] * 3, 8, 2, *_HEADS, None, False),
}
QUICK = "linear", "einsum", "convolution", "cell"


def is_parameter(argument):
    return isinstance(argument, T)


def program_of(op, *args, fill=None, **kwargs):
    """One op on parameters, whose numbers both half types hold."""
    b, rng, values = ProgramBuilder(), np.random.default_rng(0), []

    def placeholder(argument):
        if not is_parameter(argument):
            return argument
        array = rng.integers(-32, 32, argument.shape) / 64 if fill is None else np.full(argument.shape, fill)
        values.append(b.placeholder(f"p{len(values)}", array.astype("f"), InputKind.PARAMETER))
        return values[-1]

    result = b.call_operator(f"aten.{op}", jax.tree.map(placeholder, args, is_leaf=is_parameter), kwargs)
    b.output(result[0] if isinstance(result, tuple | list) else result)
    return b.get_program()


def function_of(program, **options):
    apply, params, state = exjax.to_jax(program, **options)
    return lambda params: jax.tree.leaves(apply(params, state)[0])[0].astype("float32"), params


def products(function, *args):
    """The types of each product's operands, and whether it asks for more than the default precision."""
    text = jax.jit(function).lower(*args).as_text()
    return [(each.left.dtype, each.right.dtype, each.is_precise) for each in faults.products(text)]


@pytest.mark.parametrize("case", [name if name in QUICK else slow(name) for name in CASES])
@pytest.mark.parametrize(("dtype", "platform"), [("bfloat16", "cuda"), slow("float16", "cpu")])
def test_every_derivative_has_half_operands(case, dtype, platform):
    function, params = function_of(program_of(*CASES[case]), dtype=dtype, platform=platform)
    gradient = jax.grad(lambda params: jnp.square(jax.checkpoint(function)(params)).sum())

    def second(params):
        return jax.jvp(gradient, (params,), (params,))

    found = products(jax.vmap(second), jax.tree.map(lambda array: np.stack([array] * 2), params))
    assert set(found) == {(*["bf16" if dtype == "bfloat16" else "f16"] * 2, False)}


@pytest.mark.slow
@pytest.mark.parametrize("case", [name for name in CASES if not name.startswith("heads")])
@pytest.mark.parametrize(("dtype", "platform"), [("bfloat16", "cpu"), ("float16", "cpu"), ("float16", "cuda")])
def test_values_and_gradients_are_torchs(case, dtype, platform):
    op, *args = CASES[case]
    function, params = function_of(program_of(op, *args), dtype=dtype, platform=platform)
    tensors = [torch.tensor(np.array(params[f"p{n}"]), requires_grad=True) for n in range(len(params))]
    given = iter(tensors)
    args = jax.tree.map(lambda x: next(given) if is_parameter(x) else x, args, is_leaf=is_parameter)
    expected = jax.tree.leaves(getattr(torch.ops.aten, op.split(".")[0])(*args))[0]
    expected.square().sum().backward()
    gradient = jax.grad(lambda params: jnp.square(function(params)).sum())
    value, gradients = jax.jit(lambda params: (function(params), gradient(params)))(params)
    for found, wanted in [(value, expected), *((gradients[f"p{n}"], x.grad) for n, x in enumerate(tensors))]:
        wanted = wanted.detach().numpy()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2 * float(jnp.finfo(dtype).eps) * abs(wanted).max())


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float16")])
@pytest.mark.parametrize(
    "case",
    [
        ("linear.default", t(4096, 1), t(2, 1), t(2)),
        slow(("bilinear.default", t(4096, 1), t(4096, 1), t(2, 1, 1), t(2))),
        slow(("convolution.default", t(1, 1, 4096), t(2, 1, 1), t(2), [1], [0], [1], False, [0], 1)),
        slow(("conv_transpose1d.default", t(1, 1, 4096), t(1, 2, 2), t(2))),
    ],
)
def test_a_gradient_of_many_terms_is_summed_in_float32(case, dtype):
    """In a half type, a sum of ones stops at 256 or 2048."""
    function, params = function_of(program_of(*case, fill=1), dtype=dtype)
    *_, weight, bias = jax.jit(jax.grad(lambda params: function(params).sum()))(params).values()
    np.testing.assert_array_equal(np.concatenate([weight.ravel(), bias]), 4096)


@pytest.mark.slow
def test_a_recurrent_weights_gradient_is_summed_over_time_in_float32():
    args = t(1024, 1, 1), t(1, 1, 1), [t(1, 1), t(1, 1), t(1), t(1)], True, 1, 0.0, False, False, False
    function, params = function_of(program_of("rnn_relu.input", *args, fill=1), dtype="bfloat16")
    params |= {name: 0 * params[name] for name in ("p3", "p4", "p5")}
    gradients = jax.jit(jax.grad(lambda params: function(params).sum()))(params)
    assert [gradients[name].item() for name in ("p2", "p3", "p4", "p5")] == [1024] * 4


@pytest.mark.parametrize("case", ["baddbmm", slow("addmm"), slow("addbmm"), slow("addmv")])
def test_a_small_float16_gradient_is_not_flushed(case):
    function, params = function_of(program_of(*CASES[case], fill=1024, alpha=2**-14, beta=0), dtype="float16")
    gradient = jax.jit(lambda p: jax.vjp(function, p)[1](jnp.full_like(function(p), 2**-14)))(params)[0]["p2"]
    np.testing.assert_array_equal(gradient, 3 * 2**-18)  # a subnormal


def test_a_policy_of_checkpointing_sees_the_products():
    function, params = function_of(program_of(*CASES["linear"]), dtype="bfloat16")
    saving = jax.checkpoint(lambda p: jnp.square(function(p)).sum(), policy=jax.checkpoint_policies.dots_saveable)
    assert len(products(jax.value_and_grad(saving), params)) == 3


@pytest.mark.parametrize(
    ("op", "options", "expected"),
    [
        ("aten.linear.default", {}, "bfloat16"),
        ("user.linear.default", {}, "bfloat16"),
        ("aten.linear.default", {"key": [TensorMeta("bfloat16", (0, 1))] * 2}, "bfloat16"),
        ("user.linear.default", {"key": [TensorMeta("bfloat16", (0, 1))] * 2}, "bfloat16"),
        ("aten.linear.default", {"key": [TensorMeta("float32", (0, 1))] * 2}, "float32"),
        ("user.linear.default", {"key": [TensorMeta("float32", (0, 1))] * 2}, "float32"),
    ],
)
def test_a_users_kernel_gets_half_operands_unless_it_asks_for_others(op, options, expected):
    b, registry, seen = ProgramBuilder(), Registry(), set()
    x, weight = b.placeholder("x", np.ones((2, 3), "f")), b.placeholder("w", np.ones((4, 3), "f"), InputKind.PARAMETER)
    args = {"input": x, "weight": weight} | ({"bias": None} if op.startswith("aten") else {})
    b.output(b.add_node(op, args, [TensorType("float32", (2, 4))]).outputs)

    @registry.register(op, **options)
    def linear(input, weight):
        seen.update([input.dtype.name, weight.dtype.name])
        return input @ weight.T

    apply, params, state = exjax.to_jax(b.get_program(), dtype="bfloat16", registry=registry)
    jax.eval_shape(apply, params, state, np.ones((2, 3), "f"))
    assert seen == {expected}
    if op.startswith("user") and options and expected == "bfloat16":
        with pytest.raises(exjax.UnsupportedError, match=r"no kernel(.|\n)*user.linear.default on \(float16"):
            exjax.to_jax(b.get_program(), dtype="float16", registry=registry)


def test_an_op_keeps_its_spelling_for_a_users_kernel_that_takes_only_halves():
    registry = Registry()
    key = [TensorMeta("bfloat16", (0, 1, 2))] * 2
    registry.register("aten.conv1d.default", key=key)(lambda input, weight: jnp.full((1, 2, 3), 7.0))
    function, params = function_of(program_of("conv1d", t(1, 2, 3), t(2, 2, 1)), dtype="bfloat16", registry=registry)
    np.testing.assert_array_equal(jax.jit(function)(params), 7)


@pytest.mark.parametrize("op", ["linear", "addmm", "mm", "matmul"])
def test_a_gpu_holds_a_weight_with_a_row_for_each_output(op):
    b, x, weight = ProgramBuilder(), np.arange(3, dtype="f")[None], np.arange(6, dtype="f").reshape(3, 2)
    args = b.placeholder("x", x), b.placeholder("w", weight.T if op == "linear" else weight, InputKind.PARAMETER)
    bias = [b.placeholder("bias", np.ones(2, "f"), InputKind.PARAMETER)] if op == "addmm" else []
    b.output(b.call_operator(f"aten.{op}.default", (*bias, *args)))
    held = run_passes(b.get_program(), make_target(None, "gpu")).weights.values()
    np.testing.assert_array_equal(next(array for array in held if array.ndim == 2), weight.T)
    with lowered_for("gpu"):
        np.testing.assert_array_equal(exjax.compile(b.get_program())(x), x @ weight + len(bias))


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return self.model(x, labels=labels).loss


def training_step(name):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    sizes, ids = sizes | {"num_hidden_layers": 2, "use_cache": False}, torch.randint(128, (2, 16))
    if name == "llama":
        return Loss(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=2))), (ids, ids)
    if name == "bert":
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        return Loss(transformers.BertForMaskedLM(config)), (ids, ids)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=8)
    return Loss(transformers.ResNetForImageClassification(config)), (torch.randn(8, 3, 32, 32), torch.arange(8))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert", "resnet"])
def test_a_models_training_step_is_half_and_as_close_as_autocast(name):
    module, args = training_step(name)
    apply, params, state = exjax.to_jax(exjax.from_torch(module, args), dtype="bfloat16", platform="cuda")
    step = jax.grad(lambda params: apply(params, state, *(arg.numpy() for arg in args))[0])
    wide = [found for found in products(step, params) if found != ("bf16", "bf16", False)]
    assert len(wide) <= (name == "llama")  # its table of rotations

    def gradients(is_half):
        with torch.autocast("cpu", enabled=is_half):
            loss = module(*args)
        return np.concatenate([g.ravel() for g in torch.autograd.grad(loss, list(module.parameters()))])

    found, exact = jax.jit(step)(params), gradients(False)
    ours = np.concatenate([found[name].ravel() for name, _ in module.named_parameters()])
    assert np.linalg.norm(ours - exact) < 1.5 * np.linalg.norm(gradients(True) - exact)
