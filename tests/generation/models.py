"""Tiny random models, and transformers' own greedy tokens."""

import torch
import transformers

VOCABULARY = 97
_DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_DECODER, "num_key_value_heads": 2, "head_dim": 8}
_BOTH = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
} | {"d_model": 32, "init_std": 0.5, "decoder_start_token_id": 1}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma2": {**_GROUPED, **_SLIDING, "attn_logit_softcapping": 1.5, "tie_word_embeddings": False},
    "gemma3_text": {**_GROUPED, **_SLIDING, "tie_word_embeddings": False},
    "mistral": {**_GROUPED, "sliding_window": 5},
    "phi": _DECODER,
    "phi3": _DECODER,
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "gpt_oss": {**_GROUPED, **_SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {**_GROUPED, "attention_chunk_size": 7, "intermediate_size_mlp": 48, "num_local_experts": 2},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 300},
    "opt": {**_DECODER, "ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.5},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 12,
    },
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": _BOTH,
    "bigbird_pegasus": {**_BOTH, "encoder_layers": 1, "block_size": 3, "num_random_blocks": 1},
    "pegasus_x": {**_BOTH, "block_size": 8, "num_global_tokens": 4},
    "whisper": {**_BOTH, "num_mel_bins": 8, "max_source_positions": 15, "begin_suppress_tokens": [5, 7]},
}


def tiny(kind, **changes):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    options = {**tokens, "initializer_range": 0.5, **CONFIGS.get(kind, _GROUPED), **changes}
    if "attn_logit_softcapping" in options:  # which the default attention of transformers 5.17 ignores
        options["attn_implementation"] = "eager"
    config = transformers.AutoConfig.for_model(kind, **options)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = (transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else auto).from_config(config).eval()
    if kind == "t5":  # whose own weights repeat one token for ever
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.5 if weight.ndim > 1 else 1.0)
    return model


def prompts_of(*lengths):
    return [torch.randint(3, VOCABULARY, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in lengths]


def greedy(model, prompt, count, **options):
    given = torch.as_tensor(prompt)[None]
    if not given.is_floating_point():
        options["attention_mask"] = torch.ones_like(given)
    # Whisper's own `generate` cuts its tokens up into segments.
    tokens = transformers.GenerationMixin.generate(model, given, max_new_tokens=count, do_sample=False, **options)[0]
    return tokens[1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
