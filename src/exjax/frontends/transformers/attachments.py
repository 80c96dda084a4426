"""What a generator needs beside the graph, as texts that travel with the program."""

import json
from collections.abc import Mapping
from typing import Any

from exjax.frontends.transformers.generation_config import generation_settings
from exjax_ir.errors import InputError


def attachments(model: Any, tokenizer: Any, facts: Mapping[str, Any]) -> dict[str, str]:
    """`generation.json` has the fields of `exjax.generation.settings.Settings`."""
    settings, texts = {**facts, **generation_settings(model)}, tokenizer_texts(tokenizer)
    if tokenizer is not None:
        settings |= _text_settings(tokenizer, texts.get("chat_template.jinja", ""))
    elif settings["stop_strings"]:
        raise InputError("the model's generation_config has stop_strings, which need a tokenizer; give tokenizer=")
    given = {name: value for name, value in settings.items() if value is not None}
    # A configuration may hold numbers and lists as NumPy's or torch's.
    return {"generation.json": json.dumps(given, default=lambda value: value.tolist()), **texts}


def tokenizer_texts(tokenizer: Any) -> dict[str, str]:
    if tokenizer is None:
        return {}
    texts, template = {"tokenizer.json": tokenizer.backend_tokenizer.to_str()}, tokenizer.chat_template
    if template := template.get("default") if isinstance(template, dict) else template:
        texts["chat_template.jinja"] = template
    return texts


def _text_settings(tokenizer: Any, template: str) -> dict[str, Any]:
    """What transformers does around the tokenizer that `tokenizer.json` describes."""
    added = tokenizer.added_tokens_decoder
    settings = {
        "special_tokens": {key: name for key, name in tokenizer.special_tokens_map.items() if isinstance(name, str)},
        "splits_special_tokens": tokenizer.split_special_tokens,
        "cleans_up_spaces": _cleans_up_spaces(tokenizer),
    }
    if pattern := getattr(tokenizer, "timestamp_pat", None):
        settings["timestamps"] = [number for number, token in added.items() if pattern.fullmatch(token.content)]
    if getattr(tokenizer, "sanitize_control_tokens", False):
        named = tokenizer.chat_control_tokens
        if named is None:
            named = [token.content for token in added.values() if token.content.strip() and token.content in template]
        settings["control_tokens"] = [t.content for t in added.values() if t.special or t.content in named]
    return settings


def _cleans_up_spaces(tokenizer: Any) -> bool:
    """Where transformers has the second option, it ignores the first for BPE, whose spaces are the text's own."""
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    insists = getattr(tokenizer, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", True)
    return bool(tokenizer.clean_up_tokenization_spaces and (insists or not is_bpe))
