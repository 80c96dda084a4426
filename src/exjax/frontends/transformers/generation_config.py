"""A model's `generation_config`: each field is applied, refused, or known to leave greedy tokens as they are."""

from collections.abc import Iterator, Mapping
from typing import Any

from exjax_ir.errors import UnsupportedError

# The generator's setting for each field that it applies.
_APPLIED = {
    "eos_token_id": "end_tokens",
    "stop_strings": "stop_strings",
    "max_new_tokens": "max_new_tokens",
    "max_length": "max_length",
    "max_time": "max_time",
    "sequence_bias": "sequence_bias",
    "encoder_repetition_penalty": "encoder_repetition_penalty",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size": "encoder_no_repeat_ngram_size",
    "bad_words_ids": "banned_phrases",
    "min_length": "min_length",
    "min_new_tokens": "min_new_tokens",
    "forced_bos_token_id": "forced_first",
    "forced_eos_token_id": "forced_last",
    "remove_invalid_values": "remove_invalid_values",
    "exponential_decay_length_penalty": "length_decay",
    "suppress_tokens": "suppressed",
    "begin_suppress_tokens": "suppressed_first",
}
_OPENING = ["bos_token_id", "decoder_start_token_id"]
# The other values that turn a field off, beside `None`. Any field that is listed nowhere has only `False`.
_OFF = {"guidance_scale": 1, "penalty_alpha": 0}

_SAMPLING = "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff num_return_sequences"
_BEAMS = "num_beams early_stopping length_penalty num_beam_groups diversity_penalty low_memory renormalize_logits"
# The model checks each token that a draft proposes.
_DRAFTS = """use_mtp speculation_type num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind"""
_RUNNING = """use_cache cache_implementation cache_config max_cache_len prefill_chunk_size compile_config
disable_compile continuous_batching_config pad_token_id transformers_version"""
_RESULTS = "output_attentions output_hidden_states output_scores output_logits return_dict_in_generate"
_HARMLESS = " ".join([_SAMPLING, _BEAMS, _DRAFTS, _RUNNING, _RESULTS]).split()


def generation_settings(model: Any) -> dict[str, Any]:
    """Fields of `exjax.generation.settings.Settings`, with `None` for those that are not set."""
    config = model.generation_config
    if refused := list(_refused(model)):
        fields = ", ".join(f"{name}={getattr(config, name)!r:.60}" for name in refused)
        raise UnsupportedError(
            f"the model's generation_config has {fields}, which can change its tokens and which exjax does not "
            f"apply; to generate without that, set model.generation_config.{refused[0]} = None before converting"
        )
    settings = {setting: getattr(config, name, None) for name, setting in _APPLIED.items()}
    for name in ("end_tokens", "forced_last", "stop_strings"):
        settings[name] = _as_list(settings[name])
    if isinstance(biases := settings["sequence_bias"], Mapping):
        settings["sequence_bias"] = list(biases.items())
    if model.config.is_encoder_decoder:
        settings["opening"] = [_start_token(model)]
    if _is_whisper(model):
        settings |= _whisper_settings(model)
    return settings


def _refused(model: Any) -> Iterator[str]:
    """The fields that are set, and neither applied nor harmless. That takes in those of a later transformers.

    An entry that the class does not declare is a checkpoint's own, which only Whisper's `generate` reads.
    """
    config, known = model.generation_config, {*_APPLIED, *_OPENING, *_HARMLESS}
    for name, default in vars(type(config)()).items():
        if name in known or name.startswith("_"):
            continue
        is_set = getattr(config, name, None) not in (None, default, _OFF.get(name, False))
        if name == "penalty_alpha":  # contrastive search needs candidates, and gives way to beams
            is_set = is_set and config.top_k not in (0, 1) and config.num_beams in (None, 1)
        if is_set:
            yield name
    if config.cache_implementation == "quantized":
        yield "cache_implementation"
    if model.config.is_encoder_decoder and len(_as_list(config.decoder_start_token_id)) > 1:  # one for each prompt
        yield "decoder_start_token_id"
    if _is_whisper(model):
        if getattr(config, "return_timestamps", None):
            yield "return_timestamps"
        if getattr(config, "no_speech_threshold", None) is not None:
            yield "no_speech_threshold"
        if len(_as_list(getattr(config, "language", None))) > 1:
            yield "language"


def _as_list(value: Any) -> list[Any]:
    """Of a field that holds one item, several or `None`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _start_token(model: Any) -> int:
    config = model.generation_config
    starts = [config.decoder_start_token_id, config.bos_token_id, getattr(model.config, "decoder_start_token_id", None)]
    return next((token for start in starts for token in _as_list(start)), 0)


def _is_whisper(model: Any) -> bool:
    """Whether the model has Whisper's own `generate`."""
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

    return isinstance(model, WhisperGenerationMixin)


def _whisper_settings(model: Any) -> dict[str, Any]:
    """Its decoder starts from a language, a task, and a token that turns timestamps off."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    config = model.generation_config
    languages = {name.strip("<|>"): token for name, token in (getattr(config, "lang_to_id", None) or {}).items()}
    languages |= {name: languages[code] for name, code in TO_LANGUAGE_CODE.items() if code in languages}
    language = next(iter(_as_list(getattr(config, "language", None))), None)
    task = getattr(config, "task", None)

    opening: list[int | None] = [_start_token(model)]
    if language is None and task is None:
        opening += _forced_tokens(model)
    detects_language = bool(languages) and opening[1:2] in ([], [None])
    opening = [token for token in opening if token is not None]
    if detects_language:
        opening.insert(1, None)
    no_timestamps = getattr(config, "no_timestamps_token_id", None)
    if no_timestamps is not None and opening[-1] != no_timestamps:
        opening.append(no_timestamps)

    return {
        "opening": opening,
        "languages": languages,
        "tasks": getattr(config, "task_to_id", None),
        "language": language,
        "task": task,
        # Whisper's `max_length` does not count the opening.
        "max_new_tokens": config.max_length if config.max_new_tokens is None else config.max_new_tokens,
        "max_length": None,
    }


def _forced_tokens(model: Any) -> list[int | None]:
    """`forced_decoder_ids`, the older way to name a language and a task. Those that skip position 1 are ignored."""
    forced = getattr(model.generation_config, "forced_decoder_ids", None)
    if forced is None:
        forced = getattr(model.config, "forced_decoder_ids", None)
    if not forced or forced[0][0] != 1:
        return []
    if [position for position, _ in forced] != list(range(1, len(forced) + 1)):
        raise UnsupportedError(f"the model's forced_decoder_ids leave out a position: {forced!r:.80}")
    return [token for _, token in forced]
