"""`scan=True` on tiny forms of transformers' models: which blocks it stacks, and that the gradients are PyTorch's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf

import exjax
from exjax_ir.stacks import unstacked
from tests.jax_native.models import gradients

pytestmark = pytest.mark.slow

DECODER = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "use_cache": False}
GROUPED = {**DECODER, "num_key_value_heads": 1, "head_dim": 8}
EXPERTS = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}


def text():
    ids = torch.randint(1, 32, (2, 8))
    return {"input_ids": ids, "attention_mask": (torch.arange(8) < torch.tensor([[8], [6]])).long(), "labels": ids + 0}


def images():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 1, 0])}


def gemma():
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(**GROUPED, num_hidden_layers=4, sliding_window=3)).eval(), text()


def gpt2():
    sizes = {"vocab_size": 32, "n_embd": 16, "n_head": 2, "n_layer": 3, "n_positions": 8, "use_cache": False}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, scale_attn_by_inverse_layer_idx=True)).eval(), text()


def t5():
    config = hf.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=24, num_layers=3, num_heads=2, use_cache=False)
    config.decoder_start_token_id = 0
    return hf.T5ForConditionalGeneration(config).eval(), text()


def deepseek():
    layers = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 2}
    config = hf.DeepseekV3Config(**DECODER, **EXPERTS, **LATENT, **layers, experts_implementation="batched_mm")
    return hf.DeepseekV3ForCausalLM(config).eval(), text()


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[3, 3])
    return hf.ResNetForImageClassification(config).train(), images()


def stacks_of(params):
    return {name[: name.index(".", name.index(":"))] for name in params if ":" in name}


def gradient(program, inputs, **options):
    apply, params, state = exjax.to_jax(program, **options)
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return jax.jit(jax.value_and_grad(lambda params: apply(params, state, **arrays)[0].loss))(params)


@pytest.mark.parametrize(
    ("build", "stacks"),
    [
        (gemma, {"model.layers.0:3:2", "model.layers.1:4:2"}),
        (gpt2, {"transformer.h.0:3"}),
        (t5, {"encoder.block.1:3", "decoder.block.1:3"}),
        (deepseek, {"model.layers.1:3"}),
        (resnet, {"resnet.encoder.stages.0.layers.1:3", "resnet.encoder.stages.1.layers.1:3"}),
    ],
)
def test_gradients_are_pytorchs(build, stacks):
    model, inputs = build()
    program = exjax.from_torch(model, (), inputs)
    loss, grads = gradient(program, inputs, scan=True, remat=build in (gemma, resnet))
    assert stacks_of(grads) == stacks
    expected = model(**inputs).loss
    expected.backward()
    np.testing.assert_allclose(loss, expected.item(), rtol=1e-5)
    wanted = {name: gradient.numpy() for name, gradient in gradients(model).items()}
    chex.assert_trees_all_close(dict(unstacked(grads, wanted)), wanted, atol=2e-4, rtol=1e-3)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With any batch and length, and an overload that takes labels."""
    config = hf.LlamaConfig(**GROUPED | {"hidden_size": 32, "intermediate_size": 64}, num_hidden_layers=3)
    hf.LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return exjax.from_transformers(folder, generate=False)


@pytest.mark.parametrize(("scheme", "dtype"), [(None, "bfloat16"), ("int4-weights", None)])
def test_an_overload_in_a_half_type_or_with_quantized_weights(llama, scheme, dtype):
    program, inputs = exjax.quantize(llama, scheme=scheme, report=None) if scheme else llama, text()
    (loss, grads), unrolled = (gradient(program, inputs, scan=scan, dtype=dtype) for scan in (True, False))
    assert stacks_of(grads) == {"model.layers.0:3"}
    ours = loss, dict(unstacked(grads, program.weights))
    chex.assert_trees_all_close(ours, unrolled, atol=5e-3 if dtype else 1e-5, rtol=1e-3)


@pytest.mark.parametrize("remat", [False, jax.checkpoint_policies.dots_saveable])
def test_a_scan_makes_neither_the_mask_nor_the_scores(llama, remat):
    apply, params, state = exjax.to_jax(llama, scan=True, native=False, remat=remat)
    ids = jnp.ones((1, 4100), np.int32)
    step = jax.jit(jax.grad(lambda params, ids: apply(params, state, ids, ids, labels=ids)[0].loss))
    assert "4100x4100" not in step.lower(params, ids).as_text()
