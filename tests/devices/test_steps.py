"""The checks of `make gpu-compile`, on the lowered text of small programs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import exjax
from exjax.ir import InputKind, ProgramBuilder
from tests.devices import faults
from tests.devices.absent import GPU, TPU
from tests.devices.compiling import decoding, operators, training
from tests.devices.compiling.case import Case
from tests.generation import toy
from tests.selection import slow_except

TOKENS = 4096
ACCELERATORS = pytest.mark.parametrize("accelerator", [GPU, TPU], ids=["gpu", "tpu"])


@pytest.fixture(scope="module")
def attention():
    """A table, causal attention with a padding mask that may be left out, and a sum."""
    b, rng = ProgramBuilder(), np.random.default_rng(0)
    ids, mask = (b.placeholder(name, np.ones((1, TOKENS), np.int64)) for name in ("input_ids", "attention_mask"))
    table = b.placeholder("table", rng.standard_normal((16, 8), np.float32), InputKind.PARAMETER)

    def call(op, *args, **kwargs):
        return b.call_operator(f"aten.{op}", args, kwargs)

    x = call("unsqueeze.default", call("embedding.default", table, ids), 1)
    causal = call("tril.default", call("ones.default", [TOKENS, TOKENS], dtype=np.dtype(bool)))
    seen = call("bitwise_and.Tensor", causal, call("_to_copy.default", mask, dtype=np.dtype(bool)))
    b.output(call("sum.default", call("scaled_dot_product_attention.default", x, x, x, seen)))
    program = b.get_program()
    return replace(program, call=replace(program.call, defaults={"attention_mask": 1}))


@ACCELERATORS
@pytest.mark.parametrize("padded", [False, True])
def test_a_gradient_is_half_and_stores_no_scores(attention, accelerator, padded):
    apply, params, state = exjax.to_jax(attention, platform=accelerator.platform, dtype="bfloat16")
    gradient = jax.value_and_grad(lambda params, *args: apply(params, state, *args)[0].astype("f"))
    built = accelerator.build(gradient, params, *[np.ones((1, TOKENS), "i")] * (1 + padded))
    assert not Case("", None, is_half=True, may_loop=padded, tokens=TOKENS).faults(accelerator, built)
    assert not faults.squares(built, TOKENS)
    assert ("fmhaSoftmaxBackward" in built.text) == (accelerator is GPU)


@pytest.fixture(scope="module")
def lookup():
    b = ProgramBuilder()
    ids, weights = b.placeholder("ids", np.ones(2, np.int64)), b.placeholder("weights", np.ones((2, 1), "f"))
    table = b.placeholder("table", np.arange(3, dtype="f")[:, None], InputKind.PARAMETER)
    b.output(b.call_operator("aten.mul.Tensor", (b.call_operator("aten.embedding.default", (table, ids)), weights)))
    program = b.get_program()
    return replace(program, call=replace(program.call, defaults={"weights": 3}))


def test_each_call_gets_its_own_argument_or_the_default(lookup):
    apply, params, state = exjax.to_jax(lookup, native=False)
    ids, weights = np.array([1, 2]), np.full((2, 1), 5, "f")
    for args, kwargs, factor in [((), {}, 3), ((weights,), {}, 5), ((None,), {}, 3), ((), {"weights": weights}, 5)]:
        np.testing.assert_array_equal(apply(params, state, ids, *args, **kwargs)[0], factor * ids[:, None])


def test_a_gpu_shows_a_failed_check_with_no_loop(lookup):
    apply, params, state = exjax.to_jax(lookup, platform="cuda")
    both = jax.jit(jax.value_and_grad(lambda params, ids: apply(params, state, ids)[0].sum()))
    assert both(params, np.array([1, 2]))[0] == 9
    loss, gradients = both(params, np.array([1, 7]))
    assert jnp.isnan(loss) and jnp.isnan(gradients["table"]).any()
    assert not faults.loops(GPU.build(both, params, np.array([1, 2])))


def test_a_decoding_step_suits_a_tpu():
    with TPU.building() as built:
        decoding.build_step(exjax.Generator(toy.program(state=True))._model, 8, 512)
    (step,) = built
    assert not faults.loops(step) and not faults.beyond_a_tpu(step.text)


OPERATORS = "aten.range.step", "linalg.eigvals", "histogram", "hash_tensor", "linalg.matrix_rank", "logspace"


@pytest.mark.parametrize("name", slow_except(OPERATORS, *OPERATORS[:2]))
def test_an_operator_suits_a_tpu_or_is_refused(name):
    (case,) = (case for case in operators.cases() if case.name == f"float32 {name}")
    functions = case.functions(TPU)
    assert bool(functions) != case.is_refused_on_a_tpu
    assert not [fault for built in functions for fault in case.faults(TPU, built)]


@pytest.fixture(scope="module")
def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=128, max_position_embeddings=TOKENS)
    return exjax.from_transformers(transformers.LlamaForCausalLM(config).eval(), generate=False)


@pytest.mark.slow
@ACCELERATORS
@pytest.mark.parametrize("options", [{}, {"padded": True, "scan": True, "remat": True}], ids=["plain", "padded"])
def test_a_llamas_training_step(llama, accelerator, options):
    built = training.build_step(accelerator, llama, TOKENS, **options)
    assert not Case("", None, is_half=True, may_loop=bool(options), tokens=TOKENS).faults(accelerator, built)
