"""The kinds of RoPE that change their frequencies once a sequence is long, and with them the keys in a cache."""

from typing import Any


def rope_types(module: Any) -> dict[str, str]:
    """By the type of layer, which is empty where all have one kind."""
    kinds = getattr(module, "rope_type", None)
    if isinstance(kinds, str):
        return {"": kinds}
    return kinds if isinstance(kinds, dict) else {}


def changes_frequencies(kind: str) -> bool:
    return "dynamic" in kind or kind == "longrope"


def longest_with_fixed_frequencies(model: Any) -> int | None:
    """The most positions for which every RoPE keeps its first frequencies, or `None` if none ever changes them."""
    limits = []
    for module in model.modules():
        for layer_type, kind in rope_types(module).items():
            if changes_frequencies(kind):
                config = module.config
                parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
                original = parameters.get("original_max_position_embeddings") if kind == "longrope" else None
                limits.append(original or config.max_position_embeddings)
    return min(limits, default=None)


def fix_frequencies(module: Any) -> None:
    """Keeps those for short sequences, whatever the module was last called with."""
    for layer_type, kind in rope_types(module).items():
        if changes_frequencies(kind):
            prefix = f"{layer_type}_" if layer_type else ""
            setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq").clone())
            module.rope_type = {**module.rope_type, layer_type: "default"} if layer_type else "default"
