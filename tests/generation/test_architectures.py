"""Greedy tokens equal transformers' own."""

import numpy as np
import pytest
import torch
import transformers

import exjax
from tests.architectures.models import architectures
from tests.architectures.trial import MATCH, try_class
from tests.generation.models import CONFIGS, greedy, prompts_of, tiny
from tests.selection import slow

# test_generator.py has Llama. An export takes time for each layer, and only Whisper's layers are all alike.
QUICK = [("gemma2", {}), ("t5", {}), ("whisper", {"encoder_layers": 1, "decoder_layers": 1})]


@pytest.mark.parametrize(("kind", "sizes"), [*QUICK, *(slow(kind, {}) for kind in CONFIGS if (kind, {}) not in QUICK)])
def test_a_tiny_model_gives_transformers_tokens(kind, sizes, tmp_path):
    model, prompts = tiny(kind, **sizes), prompts_of(1, 5, 20, 5)
    if kind == "whisper":
        prompts = list(np.random.default_rng(0).standard_normal((3, 8, 30), np.float32))
    expected = [greedy(model, prompt, 12) for prompt in prompts]
    assert len({token for tokens in expected for token in tokens}) > 5
    exjax.save(exjax.from_transformers(model, max_length=32), tmp_path / "model.exjax")
    generator = exjax.Generator(exjax.load(tmp_path / "model.exjax"))
    assert generator.generate(prompts, 12) == expected
    assert list(generator.stream(prompts[2], 12)) == expected[2]
    assert greedy(model, prompts[0], 12) == expected[0], "the model is left as it was"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "DbrxForCausalLM",
        "EncoderDecoderModel",
        "GitForCausalLM",
        "JetMoeForCausalLM",
        "LEDForConditionalGeneration",
        "MptForCausalLM",
        "SwitchTransformersForConditionalGeneration",
    ],
)
def test_code_that_reads_numbers_from_tensors_gives_transformers_tokens(name):
    result = try_class(architectures()[name])
    assert result.outcome == MATCH, result.message


@pytest.mark.slow
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2", "t5"])
def test_long_prompts_are_read_in_chunks(kind, native):
    model, prompts = tiny(kind), prompts_of(17, 70, 170, 290)
    generator = exjax.Generator(exjax.from_transformers(model, max_length=300), native=native)
    assert generator.generate(prompts, 10) == [greedy(model, prompt, 10) for prompt in prompts]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.nn.Linear(1, 1), {}, "not Linear"),
        (None, {"max_length": 1}, "max_length must be from 2"),
        (None, {"max_length": 2.5}, "max_length must be a whole number"),
    ],
)
def test_bad_arguments_are_refused(model, options, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.from_transformers(model, **options)


TEXTS = ["The capital of France is", "In a shocking finding, scientists discovered a herd of unicorns. " * 7, "Why"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"])
def test_a_pretrained_model_gives_transformers_text(name):
    auto = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model, tokenizer = auto.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"translate English to German: {text}" if "t5" in name else text for text in TEXTS]
    ids = tokenizer(prompts).input_ids
    if tokenizer.chat_template:
        prompts.append([{"role": "user", "content": "Why is the sky blue?"}])
        ids.append(tokenizer.apply_chat_template(prompts[-1], add_generation_prompt=True, return_dict=False))
    expected, generator = [greedy(model, row, 32) for row in ids], exjax.Generator(exjax.from_transformers(name))
    assert generator.generate(ids, 32) == expected
    assert generator.generate(prompts, 32) == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.slow
def test_pretrained_whisper_gives_transformers_text():
    name, time = "openai/whisper-tiny", np.arange(48000) / 16000
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    sounds = [np.sin(2 * np.pi * pitch * time * (1 + time)) * np.sin(9 * time) for pitch in (100, 400)]
    features = processor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    generator = exjax.Generator(exjax.from_transformers(name))
    for options in [{}, {"language": "german"}, {"language": "fr", "task": "translate"}]:
        expected = processor.batch_decode(
            model.generate(features, max_new_tokens=12, **options), skip_special_tokens=True
        )
        assert all(expected) and generator.generate(features, 12, **options) == expected


@pytest.mark.slow
def test_a_source_grows_at_load_to_the_models_positions():
    model, [prompt] = tiny("t5"), prompts_of(1500)
    generator = exjax.Generator(exjax.from_transformers(model, max_length=32), max_length=1600)
    assert generator.generate(prompt, 10) == greedy(model, prompt, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [("FSMTForConditionalGeneration", "has no causal mask"), ("XmodForCausalLM", "depends on a tensor's values")],
)
def test_a_refusal_begins_with_its_true_cause(name, cause):
    assert cause in try_class(architectures()[name]).message.splitlines()[0]
