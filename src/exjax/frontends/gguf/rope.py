"""A file's RoPE, in transformers' terms."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from exjax.frontends.gguf.container import GgufFile
from exjax_ir.errors import FormatError, UnsupportedError

# These divide each frequency: always, or for long and short sequences.
FACTORS, LONG, SHORT = ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_BASE = 10_000.0
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor", "truncate": "truncate"}
_STILL = 1e29  # a frequency that is divided by this turns nothing


def rope_parameters(file: GgufFile, keys: Mapping[str, Any], defaults: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Fields of the configuration. `given` has the parameters that transformers' own table has read."""
    width = keys.get("attention.key_length") or keys["embedding_length"] // keys["attention.head_count"]
    turned = keys.get("rope.dimension_count", width)
    present = [name for name in ROPE_TENSORS if name in file.tensors]
    tables = {name: np.asarray(file.tensors[name].floats(), np.float32) for name in present}
    for table in tables.values():
        if table.shape != (turned // 2,):
            raise FormatError(f"its RoPE has {table.size} factors for {turned // 2} frequencies")
    rope = given | {"rope_theta": keys.get("rope.freq_base", _BASE)} | _scaling(tables, keys)
    if "partial_rotary_factor" in defaults.rope_parameters or turned != width:
        # transformers multiplies this by the width again, and rounds down.
        part = turned / width
        rope["partial_rotary_factor"] = part if int(width * part) == turned else math.nextafter(part, 2)
    fields: dict[str, Any] = {"rope_parameters": rope}
    if "full_attention" in defaults.rope_parameters:
        if keys.get("rope.dimension_count_swa") != keys.get("attention.key_length_swa"):
            raise UnsupportedError("its layers with a window turn only a part of each head")
        windowed = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", _BASE)}
        fields["rope_parameters"] = {"full_attention": rope, "sliding_attention": windowed}
    original = keys.get("rope.scaling.original_context_length")
    if hasattr(defaults, "original_max_position_embeddings"):  # which overrides the one among the parameters
        fields["original_max_position_embeddings"] = original or keys["context_length"]
    return fields


def _scaling(tables: dict[str, np.ndarray], keys: Mapping[str, Any]) -> dict[str, Any]:
    kind, length = keys.get("rope.scaling.type", "linear"), keys["context_length"]
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    original = keys.get("rope.scaling.original_context_length") or length
    keys.get("rope.scaling.finetuned")  # which only says how the model was trained
    is_plain = kind == "none" or (kind == "linear" and factor == 1)

    if not tables and is_plain:
        return {"rope_type": "default"}
    if not tables and kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    if not tables and kind == "yarn":
        stated = {name: keys[key] for short, name in _YARN.items() if (key := f"rope.scaling.yarn_{short}") in keys}
        return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **stated}
    if set(tables) == {FACTORS} and is_plain:
        factors = tables[FACTORS]
        turning = np.count_nonzero(factors < _STILL)
        if turning < len(factors) and (factors[:turning] == 1).all():
            return {"rope_type": "proportional", "partial_rotary_factor": (turning + 0.5) / len(factors)}
        # The file has the factors that Llama 3's formula gave, and LongRoPE is the type that takes a list of them.
        return _long_rope(factors, factors, length, length, 1.0)
    if set(tables) == {LONG, SHORT} and (is_plain or kind == "longrope"):
        return _long_rope(tables[SHORT], tables[LONG], original, length, keys.get("rope.scaling.attn_factor", 1.0))
    raise UnsupportedError(f"its RoPE has the scaling {kind!r:.40} with the tensors {list(tables)}, which exjax lacks")


def _long_rope(short: np.ndarray, long: np.ndarray, original: int, length: int, scale: float) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": original,
        "factor": max(length / original, 1.0),
        "attention_factor": scale,
    }


def check_turned_width(file: GgufFile, model: Any) -> None:
    """Most classes turn the whole of a head, whatever their configuration says."""
    turned = file.metadata.get(f"{file.architecture}.rope.dimension_count")
    widths = {2 * len(buffer) for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    if turned and widths and turned not in widths:
        raise UnsupportedError(
            f"its RoPE turns {turned} of a head's dims, but transformers' {type(model).__name__} turns {max(widths)}"
        )
