"""Language models of real widths, with two layers and random weights."""

import functools

import exjax

_SHARED = {"num_hidden_layers": 2, "vocab_size": 32000, "tie_word_embeddings": True, "max_position_embeddings": 8192}
_SHARED |= {"num_key_value_heads": 8, "head_dim": 64}
# The widths of Llama 3.2 1B, and of Granite 3.0 1B with its experts.
CONFIGS = {
    "llama": _SHARED | {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32},
    "mixtral": _SHARED
    | {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16}
    | {"num_local_experts": 32, "num_experts_per_tok": 8},
}


@functools.lru_cache(1)
def converted(kind, dtype, generate):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    return exjax.from_transformers(model.eval(), config.max_position_embeddings, generate=generate)
