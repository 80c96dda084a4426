"""Exported models past the length that they were converted with, while their caches grow and shrink."""

import pytest
import torch

import exjax
from tests.generation.models import greedy, prompts_of, tiny

pytestmark = pytest.mark.slow

_HYBRID = {"layer_types": ["conv", "full_attention"], "max_position_embeddings": 1000}


@pytest.mark.parametrize(
    ("kind", "sizes", "native"),
    [("gemma2", {}, False), ("bloom", {}, True), ("lfm2", _HYBRID, True), ("t5", {}, True)],
)
def test_a_longer_length_at_load_gives_transformers_tokens(kind, sizes, native):
    model = tiny(kind, eos_token_id=None, **sizes)
    program = exjax.from_transformers(model, max_length=32)
    generator = exjax.Generator(program, max_length=520, native=native)
    short, middling, long = prompts_of(3, 250, 500)
    for prompts in ([middling], [long, short], [short]):
        count = 260 if kind == "t5" and prompts == [short] else 12
        assert generator.generate(prompts, count) == [greedy(model, prompt, count) for prompt in prompts]


def test_an_encoder_decoder_has_its_length_within_its_positions():
    model = tiny("bart", encoder_layers=1, decoder_layers=1, max_position_embeddings=40, forced_eos_token_id=None)
    program, [prompt] = exjax.from_transformers(model, max_length=64), prompts_of(40)
    with pytest.raises(exjax.InputError, match=r"40 tokens, and max_length is 16; .* up to 40"):
        exjax.Generator(program, max_length=16).generate(prompt)
    assert exjax.Generator(program, max_length=40).generate(prompt, 99) == greedy(model, prompt, 39)
    with pytest.raises(exjax.InputError, match="max_length is 41, and this program has 40 positions"):
        exjax.Generator(program, max_length=41)


def test_a_half_cache_is_cleared_copied_and_grown():
    """A generator with a past must answer as a new one does, which holds exactly in any type."""
    program = exjax.from_transformers(tiny("llama", num_hidden_layers=1, eos_token_id=None).to(torch.bfloat16))
    generator, prompts = exjax.Generator(program), prompts_of(250, 5)
    first = generator.generate(prompts, 12)
    generator.generate(prompts_of(200, 100), 12)
    assert generator.generate(prompts, 12) == first
    assert first[1][:3] == exjax.Generator(program).generate(prompts[1], 3)
