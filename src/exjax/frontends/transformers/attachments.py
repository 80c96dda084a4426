"""What a generator needs beside the graph, as texts that travel with the program."""

import json
from collections.abc import Mapping
from typing import Any


def attachments(model: Any, tokenizer: Any, facts: Mapping[str, Any]) -> dict[str, str]:
    """`generation.json` has the fields of `exjax.generation.settings.Settings`."""
    config = model.generation_config
    ends = config.eos_token_id
    settings = {
        **facts,
        "end_tokens": [ends] if isinstance(ends, int) else ends,
        "suppressed": config.suppress_tokens,
        "suppressed_first": config.begin_suppress_tokens,
        "banned_phrases": config.bad_words_ids,
        "forced_first": config.forced_bos_token_id,
        "forced_last": [last] if isinstance(last := config.forced_eos_token_id, int) else last,
        "min_length": config.min_length,
        "min_new_tokens": config.min_new_tokens,
        "no_repeat_ngram_size": config.no_repeat_ngram_size,
        "repetition_penalty": config.repetition_penalty,
        **(_opening(model) if model.config.is_encoder_decoder else {}),
    }
    texts = {}
    if tokenizer is not None:
        settings["special_tokens"] = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
        texts["tokenizer.json"] = tokenizer.backend_tokenizer.to_str()
        template = tokenizer.chat_template
        if template := template.get("default") if isinstance(template, dict) else template:
            texts["chat_template.jinja"] = template
    return {"generation.json": json.dumps({k: v for k, v in settings.items() if v is not None}), **texts}


def _opening(model: Any) -> dict[str, Any]:
    """The tokens that a decoder starts from. Whisper's name a language, with `None` to detect it, and a task."""
    config = model.generation_config
    starts = config.decoder_start_token_id, getattr(model.config, "decoder_start_token_id", None), config.bos_token_id
    forced = getattr(config, "forced_decoder_ids", None) or ()
    opening = [next((token for token in starts if token is not None), 0), *(token for _, token in forced)]
    languages = {name.strip("<|>"): token for name, token in getattr(config, "lang_to_id", {}).items()}
    if languages:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        languages |= {name: languages[code] for name, code in TO_LANGUAGE_CODE.items() if code in languages}
        opening += [None] * (len(opening) == 1)
    plain = getattr(config, "no_timestamps_token_id", None)
    opening += [plain] * (plain is not None and plain not in opening)
    opening = [token for token in opening if languages or token is not None]
    return {"opening": opening, "languages": languages, "tasks": getattr(config, "task_to_id", None)}
