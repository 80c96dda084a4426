"""The gradient of a padded transformers model has nothing as large as the scores, and is PyTorch's."""

import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import exjax

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpu")]

LENGTH = 1100  # which is no other size of the models, and more than one block
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": ("llama", "sdpa", {"num_key_value_heads": 2}),
    "mistral": ("mistral", "sdpa", {"num_key_value_heads": 2, "sliding_window": 100}),
    "bert": ("bert", "sdpa", {}),
    "eager llama": ("llama", "eager", {"num_key_value_heads": 2}),
}


class Hidden(torch.nn.Module):
    def __init__(self, kind, attention, options):
        super().__init__()
        config = transformers.AutoConfig.for_model(
            kind, **SIZES, **options, max_position_embeddings=2048, initializer_range=0.2, use_cache=False
        )
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def torch_gradients(model, ids, mask, target):
    (model(ids, mask).float() * target).mean().backward()
    return {name: p.grad.float().numpy() for name, p in model.named_parameters() if p.grad is not None}


def error(found, expected):
    found, expected = (np.concatenate([np.ravel(x[name]) for name in expected]) for x in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_gradient(name):
    model, ids, target = Hidden(*MODELS[name]), torch.randint(3, 50, (2, LENGTH)), torch.randn(2, LENGTH, 32)
    mask = torch.ones_like(ids)
    mask[0, -70:] = mask[1, :130] = 0
    program = exjax.from_torch(model, (ids, mask))
    in_half = torch_gradients(copy.deepcopy(model).bfloat16(), ids, mask, target)
    expected = torch_gradients(model, ids, mask, target)
    for dtype, limit in [(None, 1e-5), ("bfloat16", 1.5 * error(in_half, expected))]:
        apply, params, state = exjax.to_jax(program, dtype=dtype)

        def loss(params, ids, mask, apply=apply, state=state):
            return (apply(params, state, ids, mask)[0].astype(jnp.float32) * target.numpy()).mean()

        lowered = jax.jit(jax.grad(loss)).lower(params, ids.numpy(), mask.numpy())
        assert not re.search(rf"[<x]\d*{LENGTH}x{LENGTH}x|[<x]{2 * LENGTH}x{LENGTH}x", lowered.as_text())
        assert error(lowered.compile()(params, ids.numpy(), mask.numpy()), expected) < limit
