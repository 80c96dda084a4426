"""Each field of a `generation_config` gives transformers' greedy tokens, or is refused by name."""

import copy

import numpy as np
import pytest
import torch
import transformers

import exjax
from exjax.frontends.transformers.attachments import attachments
from exjax.generation.rules import rules_for
from exjax.generation.settings import Settings
from tests.generation.models import VOCABULARY, tiny

SOURCE = [3, 4, 5, 3, 6, 2, 7]
WHISPER = {
    "lang_to_id": {"<|en|>": 80, "<|de|>": 81},
    "task_to_id": {"transcribe": 82, "translate": 83},
    "no_timestamps_token_id": 96,
}


def configured(model, **fields):
    model = copy.copy(model)
    model.generation_config = copy.deepcopy(model.generation_config)
    vars(model.generation_config).update(fields)
    return model


def settings_of(model):
    return Settings.of(attachments(model, None, {"vocabulary": VOCABULARY}))


@pytest.fixture(scope="module", params=["llama", "bart"])
def model(request):
    return configured(tiny(request.param), forced_eos_token_id=None)


FIELDS = [
    {"sequence_bias": [[[3], 1.5], [[3, 4], -2.0], [[1, 3], 0.25], [[5, 3, 4], 9.0], [[3], 2.5]]},
    {"sequence_bias": {(4,): -1.0, (3, 5): float("inf")}},
    {"encoder_repetition_penalty": 1.7},
    {"repetition_penalty": 1.3},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 3},
    {"encoder_no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 3},
    {"bad_words_ids": [[2], [8], [3, 4], [4, 2]]},
    {"min_length": 9},
    {"min_length": 9, "min_new_tokens": 0},
    {"min_new_tokens": 3, "eos_token_id": [2, 9]},
    {"forced_bos_token_id": 0, "begin_suppress_tokens": [4, 500]},
    {"forced_eos_token_id": [9, 8], "suppress_tokens": [8]},
    {"remove_invalid_values": True},
    {"exponential_decay_length_penalty": (2, 1.5)},
]


@pytest.mark.parametrize("fields", [*FIELDS, {name: value for one in FIELDS for name, value in one.items()}])
def test_the_rules_give_transformers_scores(model, fields):
    """The model's logits are replaced by ones that favour a few tokens, so that phrases come again."""
    model, count = configured(model, **fields), 12
    logits = np.random.default_rng(0).standard_normal((count, VOCABULARY), np.float32)
    logits[:, 3:6] += 4
    logits[:, 2] -= 3
    logits[5, 20:23] = np.nan, np.inf, -np.inf
    rows = iter(torch.tensor(logits))
    with model.lm_head.register_forward_hook(lambda *_: next(rows)[None, None]):
        options = {"max_new_tokens": count, "output_scores": True, "return_dict_in_generate": True}
        theirs = model.generate(torch.tensor([SOURCE]), **options)
    tokens, start = theirs.sequences[0].numpy(), 1 if model.config.is_encoder_decoder else len(SOURCE)
    rules = list(rules_for(settings_of(model), np.array(SOURCE), start, start + count))
    assert len(theirs.scores) > 5
    for length, (ours, expected) in enumerate(zip(logits, theirs.scores), start):
        for rule in rules:
            if length in rule.lengths:
                with np.errstate(all="ignore"):
                    rule.apply(ours, tokens[:length])
        np.testing.assert_array_equal(ours, expected[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"guidance_scale": 1.5},
        {"guidance_scale": 0},
        {"watermarking_config": transformers.WatermarkingConfig()},
        {"token_healing": True},
        {"penalty_alpha": 0.6},
        {"dola_layers": "high"},
        {"force_words_ids": [[4]]},
        {"cache_implementation": "quantized"},
        {"stop_strings": ["a"]},  # without a tokenizer
    ],
)
def test_a_field_that_is_not_applied_is_refused_by_name(model, fields):
    with pytest.raises(exjax.ExjaxError, match=next(iter(fields))):
        settings_of(configured(model, **fields))


def test_a_field_of_a_later_transformers_is_refused_if_it_is_set(model):
    class Later(transformers.GenerationConfig):
        def __init__(self):
            super().__init__()
            self.new_penalty = None

    model = configured(model)
    model.generation_config.__class__ = Later
    assert settings_of(model).end_tokens == [2]
    with pytest.raises(exjax.UnsupportedError, match="new_penalty=2"):
        settings_of(configured(model, new_penalty=2))


def test_fields_that_leave_greedy_tokens_alone_are_accepted(model):
    fields = {"do_sample": True, "temperature": 0.6, "top_k": 1, "penalty_alpha": 0.6, "num_beams": 4}
    fields |= {"guidance_scale": 1.0, "token_healing": False, "cache_implementation": "hybrid"}
    fields |= {"chat_format": "chatml", "language": "de", "forced_decoder_ids": [[1, 9]]}  # which nothing reads
    assert settings_of(configured(model, **fields)) == settings_of(model)


def test_tokens_may_be_given_as_arrays(model):
    settings = settings_of(configured(model, eos_token_id=torch.tensor([3, 4]), suppress_tokens=np.array([5, 6])))
    assert (settings.end_tokens, settings.suppressed) == ([3, 4], [5, 6])


@pytest.fixture(scope="module")
def whisper():
    return configured(tiny("whisper"), **WHISPER)


@pytest.mark.parametrize("asked", [{}, {"language": "en"}, {"task": "transcribe"}])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"language": "german"},
        {"language": "<|de|>", "task": "translate"},
        {"task": "translate", "forced_decoder_ids": [[1, 81], [2, 82]]},
        {"forced_decoder_ids": [[1, None], [2, 83]]},
        {"forced_decoder_ids": [[1, 81], [2, 83], [3, 96]]},
        {"forced_decoder_ids": [[2, 83]]},
    ],
)
def test_whisper_opens_as_in_transformers(whisper, fields, asked, monkeypatch):
    model, detected = configured(whisper, **fields), 50
    monkeypatch.setattr(type(model), "detect_language", lambda *args, **options: torch.tensor([detected]))
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, **asked}
    expected = model.generate(torch.zeros(1, 8, 30), **options).sequences[0, :-1].tolist()
    opening = settings_of(model).opening_for(asked.get("language"), asked.get("task"))
    assert [detected if token is None else token for token in opening] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"return_timestamps": True},
        {"no_speech_threshold": 0.6},
        {"language": ["en", "de"]},
        {"forced_decoder_ids": [[1, 80], [3, 96]]},
    ],
)
def test_what_whisper_cannot_do_here_is_refused_by_name(whisper, fields):
    with pytest.raises(exjax.UnsupportedError, match=next(iter(fields))):
        settings_of(configured(whisper, **fields))
