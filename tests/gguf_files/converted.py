"""Tiny random models of each architecture, and the files that llama.cpp's own tools make of them."""

import io
import subprocess
import sys

import torch
import transformers

from benchmarks import llama_cpp

SOURCES = llama_cpp.FOLDER / f"llama_cpp_python-{llama_cpp.VERSION}/vendor/llama.cpp"
VOCABULARY = 320
_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
_PLAIN = {**_SIZES, "max_position_embeddings": 256}
_GROUPED = {**_PLAIN, "num_key_value_heads": 2, "rms_norm_eps": 1e-3, "rope_parameters": {"rope_theta": 300.0}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_GEMMA = {**_GROUPED, "head_dim": 128, "query_pre_attn_scalar": 128, "sliding_window": 4}
_HYBRID = {
    **_GROUPED,
    **{"head_dim": 64, "mtp_num_hidden_layers": 1},
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 64},
    "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
_FALCON = {**_SIZES, "num_kv_heads": 2, "new_decoder_architecture": True}
_T5 = {
    **{"d_model": 256, "d_ff": 512, "d_kv": 128, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 1},
    **{"relative_attention_num_buckets": 16, "layer_norm_epsilon": 1e-3, "decoder_start_token_id": 3},
}
_GEMMA_4 = {
    **_GROUPED,
    **{"head_dim": 64, "global_head_dim": 128, "sliding_window": 4, "final_logit_softcapping": 3.0},
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "rope_parameters": None},
}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **parameters}}


_SHORTER = {"original_max_position_embeddings": 64}
# Each differs from its class's defaults wherever a file can say so.
CONFIGS = {
    "llama": {**_GROUPED, "head_dim": 128},
    "llama/3": {
        **_GROUPED,
        **_rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORTER),
        "tie_word_embeddings": True,
    },
    "llama/biased": {**_GROUPED, **_rope("linear", factor=2.0), "attention_bias": True, "mlp_bias": True},
    "mistral": {**_GROUPED, "sliding_window": None},
    "mixtral": {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 3},
    "qwen2": {**_GROUPED, **_rope("yarn", factor=4.0, beta_fast=8.0, **_SHORTER)},
    "qwen3": {**_GROUPED, "head_dim": 64, "tie_word_embeddings": True},
    "qwen2_moe": {**_GROUPED, **_EXPERTS, "shared_expert_intermediate_size": 256},
    "qwen3_moe": {**_GROUPED, **_EXPERTS, "head_dim": 128, "norm_topk_prob": True},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 256},
    "gemma2": {**_GEMMA, "rope_parameters": None, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        **_GEMMA,
        "num_hidden_layers": 6,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 3000.0, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "gemma4_text": {
        **_GEMMA_4,
        **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 64},
    },
    "gemma4_text/experts": {
        **_GEMMA_4,
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256},
        **{"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    },
    "phi3": {
        **_GROUPED,
        **_rope("longrope", short_factor=[1.5] * 24, long_factor=[4.0] * 24, partial_rotary_factor=0.75),
        **{**_SHORTER, "sliding_window": 6},
    },
    "lfm2": {
        **_GROUPED,
        "layer_types": ["conv", "full_attention"],
        "norm_eps": 1e-3,
        "block_auto_adjust_ff_dim": False,
    },
    "minimax_m2": {**_GROUPED, "head_dim": 64, "rotary_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    "nemotron": {**_PLAIN, "num_key_value_heads": 2, "norm_eps": 1e-3, **_rope("default", partial_rotary_factor=0.25)},
    "stablelm": {
        **_PLAIN,
        **{"num_key_value_heads": 2, "use_qkv_bias": True, "use_parallel_residual": True},
        "partial_rotary_factor": 0.5,
    },
    "starcoder2": {**_PLAIN, "num_key_value_heads": 2, **_rope("default")},
    "falcon": {**_SIZES, "num_kv_heads": 1, "layer_norm_epsilon": 1e-3},
    "falcon/40b": {**_FALCON, "num_ln_in_parallel_attn": 2},
    "falcon/11b": {**_FALCON, "num_ln_in_parallel_attn": 1},
    "bloom": {"hidden_size": 256, "n_layer": 2, "n_head": 4},
    "gpt2": {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 128, "n_ctx": 128},
    "mamba": {"hidden_size": 256, "num_hidden_layers": 2, "state_size": 8},
    "t5": _T5,
    "t5/gated": {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}
# These are converted with `--fuse-qkv`.
CONFIGS |= {f"{name}/fused": CONFIGS[name] for name in ("llama/biased", "qwen3_5_text", "lfm2", "gemma4_text")}
# llama.cpp's converter takes only the tokenizers that it knows by heart, so each model gets our small one.
_CONVERT = """
import sys
from pathlib import Path
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
from conversion.base import TextModel, gguf

for folder in map(Path, sys.argv[1:]):
    cls = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
    cls.set_vocab = TextModel._set_vocab_sentencepiece
    cls(folder, gguf.LlamaFileType.ALL_F32, folder / "F32.gguf", fuse_qkv=folder.name.endswith("fused")).write()
"""


def tiny(name):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name.partition("/")[0], **tokens, **CONFIGS[name])
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    if CONFIGS[name].get("tie_word_embeddings") is False:  # T5's class ties its head even so
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    for weight in model.state_dict().values():  # so that no norm is all ones, and no bias zero
        weight += torch.randn_like(weight) * (0.05 if weight.ndim > 1 else 0.2)
    return model


def convert(root, names):
    """The folder of each model, with its `F32.gguf`."""
    import sentencepiece

    llama_cpp.build()
    text, tokenizer = iter(__doc__.split() + _CONVERT.split()), io.BytesIO()
    options = {"vocab_size": VOCABULARY, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=text, model_writer=tokenizer, **options)
    folders = {name: root / name.replace("/", "-") for name in names}
    for name, folder in folders.items():
        tiny(name).save_pretrained(folder)
        (folder / "tokenizer.model").write_bytes(tokenizer.getvalue())
    subprocess.run([sys.executable, "-B", "-c", _CONVERT, *folders.values()], cwd=SOURCES, check=True)
    return folders


def quantized(source, format, *options):
    path = source.with_stem(f"{source.stem}-{format}")
    command = [llama_cpp.tool("llama-quantize"), *options, source, path, format, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return path
