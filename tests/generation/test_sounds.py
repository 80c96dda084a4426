"""Encoder-decoders that take a sound of any length."""

import numpy as np
import pytest

import exjax
from exjax.generation.methods import Sounds
from exjax_ir.shape.sizes import call, symbol
from tests.architectures.models import MAX_LENGTH, NEW_TOKENS, architectures, example, greedy
from tests.architectures.trial import MATCH, try_class


@pytest.mark.parametrize(
    ("length", "message"),
    [(8, "too short"), (1040, "takes at most 1,000"), (100, r"needs \(length % 80\) == 0")],
)
def test_a_length_that_the_export_does_not_stand_for_is_refused(length, message):
    n = symbol("s1")
    sounds = Sounds("s1", 80, 1000, [call("==", call("%", n, 80), 0)], call("//", n, 80))
    sounds.check(160)
    assert sounds.positions(160) == 2
    with pytest.raises(exjax.InputError, match=message):
        sounds.check(length)


@pytest.mark.slow
def test_a_saved_program_takes_waveforms_of_any_length(tmp_path):
    model, _, _ = example(architectures()["MoonshineForConditionalGeneration"])
    exjax.save(exjax.from_transformers(model, MAX_LENGTH), tmp_path / "model.exjax")
    generator, random = exjax.Generator(exjax.load(tmp_path / "model.exjax")), np.random.default_rng(0)
    sounds = [random.standard_normal(length, np.float32) for length in (150_001, 1_279, 20_011)]
    expected = [greedy(model, sound) for sound in sounds]
    assert generator.generate(sounds, NEW_TOKENS) == expected
    assert generator.generate(sounds[1][None], NEW_TOKENS) == [expected[1]]
    for shape, message in ((500_000, "at most"), (100, "too short"), ((2, 3, 4), r"shape \(length,\)")):
        with pytest.raises(exjax.InputError, match=message):
            generator.generate(np.zeros(shape, np.float32))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "CanaryForConditionalGeneration",  # squeezes its rows
        "MoonshineStreamingForConditionalGeneration",  # needs its mask, and whole frames
        "Speech2TextForConditionalGeneration",
    ],
)
def test_a_speech_model_gives_transformers_tokens(name):
    result = try_class(architectures()[name])
    assert result.outcome == MATCH, result.message
