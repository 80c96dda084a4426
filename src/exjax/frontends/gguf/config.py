"""A transformers configuration from a file's metadata.

transformers' tables pass over many keys, such as the width of a head or the scaling of RoPE, and its defaults then
apply. Here each key is applied, or is shown by the tensors' shapes, or is refused.
"""

import re
from typing import Any

import transformers
from gguf import MODEL_ARCH_NAMES
from transformers.integrations import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS

from exjax.frontends.gguf.container import GgufFile
from exjax.frontends.gguf.rope import rope_parameters
from exjax_ir.errors import FormatError, UnsupportedError, some_of

ADVICE = "convert the model's original checkpoint with exjax instead"
_EPSILONS = "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon"
# The names that configurations have for each key.
_FIELDS = {
    "context_length": "max_position_embeddings",
    "decoder_block_count": "num_decoder_layers",
    "attention.layer_norm_epsilon": _EPSILONS,
    "attention.layer_norm_rms_epsilon": _EPSILONS,
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
# For these fields, a file's zero means "none".
_OPTIONAL = "sliding_window", "attn_logit_softcapping", "final_logit_softcapping"
# The tensors show these, or they change no logit.
_HARMLESS = """context_length vocab_size feed_forward_length expert_feed_forward_length attention.head_count_kv
attention.value_length attention.value_length_swa use_parallel_residual tensor_data_layout pooling_type"""
# A file does not state the scale of attention. llama.cpp knows by their depth the two whose scale is not a head's.
_SCALED_BY_HIDDEN_SIZE = ("gemma2", 46), ("gemma3", 62)
# transformers' table for its experts names tensors that llama.cpp does not write.
_WRONG_TABLES = ("gpt-oss",)


class _Noting(dict[str, Any]):
    """Metadata that notes which keys are read."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__(metadata)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def config_fields(file: GgufFile) -> tuple[type, dict[str, Any]]:
    """The class of the configuration, and its arguments."""
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise UnsupportedError(f"it is not a model: its type is {kind!r:.40}. Give the model's own file")
    prefix = f"{file.architecture}."
    stated = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    if file.architecture in GGUF_CONFIG_ARCHS:
        metadata = _Noting({"tokenizer.ggml.tokens": [], **file.metadata})
        fields = GGUF_CONFIG_ARCHS[file.architecture](metadata, tuple(file.tensors))
        cls, read = transformers.CONFIG_MAPPING[fields.pop("model_type")], metadata.read
        applied = {key.removeprefix(prefix) for key in read}
    else:
        name = _name_in_tables(file.architecture)
        # llama.cpp calls Mixtral a Llama with experts.
        cls = transformers.MixtralConfig if name == "llama" and stated.get("expert_count") else _text_config(name)
        table = {key: field for key, field in GGUF_CONFIG_MAPPING[name].items() if field and key in stated}
        fields = GGUF_CONFIG_DEFAULTS_MAPPING.get(name, {}) | {field: stated[key] for key, field in table.items()}
        applied = set(table)
    for layers in stated["block_count"], stated.get("decoder_block_count", 1):
        if not 0 < layers <= len(file.tensors):
            raise FormatError(f"it states {layers} layers, and has {len(file.tensors)} tensors")
    if "token_embd.weight" not in file.tensors:
        raise FormatError("it lacks the tensor token_embd.weight; download or convert it again")

    defaults, keys = cls(bos_token_id=0, eos_token_id=0), _Noting(stated)
    fields |= _plain_fields(keys, defaults) | _variant(file, keys, defaults)
    fields |= _vocabulary(file) | _heads(file, keys, defaults) | _layer_types(file, keys, defaults)
    if isinstance(widths := fields.get("intermediate_size"), list):  # the tensors show which layers are wider
        fields["intermediate_size"] = min(widths)
    if getattr(defaults, "rope_parameters", None):
        fields.pop("rope_theta", None)
        fields |= rope_parameters(file, keys, defaults, fields.get("rope_parameters", {}))

    # A flag or a size that is zero is off.
    passed_over = {key for key, value in stated.items() if value != (key == "attention.causal")}
    if unknown := sorted(passed_over - applied - keys.read - set(_HARMLESS.split())):
        settings = some_of(f"{prefix}{key}={stated[key]!r:.40}" for key in unknown)
        raise UnsupportedError(f"transformers' {cls.__name__} has no place for its {settings}; {ADVICE}")
    return cls, fields


def _name_in_tables(architecture: str) -> str:
    known = _known_names()
    if architecture not in known:
        raise UnsupportedError(
            f"its architecture {architecture!r:.60} is not among those that exjax reads with the GGUF tables of "
            f"transformers {transformers.__version__} ({', '.join(sorted({*known, *GGUF_CONFIG_ARCHS}))}); {ADVICE}"
        )
    return known[architecture]


def _known_names() -> dict[str, str]:
    """transformers' name for each of llama.cpp's, which may differ in hyphens and underscores."""
    theirs = {name.replace("_", ""): name for name in GGUF_CONFIG_MAPPING if name in transformers.CONFIG_MAPPING}
    pairs = ((name, theirs.get(re.sub("[-_]", "", name))) for name in MODEL_ARCH_NAMES.values())
    return {name: other for name, other in pairs if other and name not in _WRONG_TABLES}


def _text_config(name: str) -> type:
    """A file has only the decoder of a model that also sees or hears."""
    cls = transformers.CONFIG_MAPPING[name]
    return cls.sub_configs.get("text_config", cls)


def _plain_fields(keys: _Noting, defaults: Any) -> dict[str, Any]:
    pairs = [(key, name) for key, names in _FIELDS.items() for name in names.split()]
    fields = {name: keys[key] for key, name in pairs if key in keys and hasattr(defaults, name)}
    if hasattr(defaults, "enable_moe_block"):
        fields["enable_moe_block"] = bool(fields.get("num_experts"))
    return fields | {name: None for name in _OPTIONAL if fields.get(name) == 0}


def _variant(file: GgufFile, keys: _Noting, defaults: Any) -> dict[str, Any]:
    """Where one architecture has several forms of layer, llama.cpp tells them apart by their tensors."""
    if hasattr(defaults, "feed_forward_proj"):
        return {"feed_forward_proj": "gated-gelu" if "enc.blk.0.ffn_gate.weight" in file.tensors else "relu"}
    if hasattr(defaults, "new_decoder_architecture"):  # which has the older as its case of one norm and one key head
        return {
            "new_decoder_architecture": True,
            "num_kv_heads": keys.get("attention.head_count_kv") or keys["attention.head_count"],
            "num_ln_in_parallel_attn": 2 if "blk.0.attn_norm_2.weight" in file.tensors else 1,
        }
    return {}


def _vocabulary(file: GgufFile) -> dict[str, Any]:
    """The embedding may have more rows than there are tokens."""
    size = file.tensors["token_embd.weight"].shape[0]
    fields: dict[str, Any] = {"vocab_size": size, "tie_word_embeddings": "output.weight" not in file.tensors}
    if table := file.tensors.get("per_layer_token_embd.weight"):
        fields["vocab_size_per_layer_input"] = table.shape[0]
    for name, key in ("bos", "bos"), ("eos", "eos"), ("pad", "padding"):
        token = file.metadata.get(f"tokenizer.ggml.{key}_token_id")
        fields[f"{name}_token_id"] = token if token in range(size) else None
    return fields


def _heads(file: GgufFile, keys: _Noting, defaults: Any) -> dict[str, Any]:
    """Where layers with a window have narrower heads, theirs are the configuration's plain ones."""
    if not (heads := keys.get("attention.head_count")):
        return {}
    fields: dict[str, Any] = {}
    share = keys["embedding_length"] // heads
    width = keys.get("attention.key_length_swa") or keys.get("attention.key_length")
    if width and not isinstance(getattr(type(defaults), "head_dim", None), property):
        fields["head_dim"] = width
    if hasattr(defaults, "query_pre_attn_scalar"):
        is_exception = (file.architecture, keys["block_count"]) in _SCALED_BY_HIDDEN_SIZE
        fields["query_pre_attn_scalar"] = share if is_exception else width or share
    key_heads, windows = keys.get("attention.head_count_kv", heads), keys.get("attention.sliding_window_pattern")
    if isinstance(key_heads, list) and isinstance(windows, list):
        by_window = dict(zip(windows, key_heads, strict=True))
        fields |= {"num_key_value_heads": by_window[True], "num_global_key_value_heads": by_window[False]}
    elif "attention.head_count_kv" not in keys and hasattr(defaults, "num_key_value_heads"):
        fields["num_key_value_heads"] = heads
    return fields


def _layer_types(file: GgufFile, keys: _Noting, defaults: Any) -> dict[str, Any]:
    kinds, layers = set(getattr(defaults, "layer_types", None) or ()), keys["block_count"]
    layers -= keys.get("nextn_predict_layers", 0)
    if "linear_attention" in kinds and "attention.recurrent_layers" in keys:
        kind, marks = "linear_attention", keys["attention.recurrent_layers"]
    elif "sliding_attention" in kinds and (marks := keys.get("attention.sliding_window_pattern")) is not None:
        kind = "sliding_attention"
        if not isinstance(marks, list):  # every so many layers, one has no window
            marks = [not marks or (layer + 1) % marks for layer in range(layers)]
    elif "sliding_attention" in kinds and not keys.get("attention.sliding_window"):
        if file.architecture == "gemma2":  # the one whose usual window llama.cpp takes for granted
            return {}
        kind, marks = "sliding_attention", [False] * layers
    else:
        return {}
    return {"layer_types": [kind if mark else "full_attention" for mark in marks[:layers]]}
