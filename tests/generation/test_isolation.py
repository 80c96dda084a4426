"""A NaN in one prompt's keys and values reaches no other prompt."""

import pytest
import torch

import exjax
from tests.generation.models import greedy, prompts_of, tiny
from tests.selection import slow

BAD = 0  # also what a generator gives to a row that rests
CASES = [
    ("gpt_neo", True, {"num_layers": 1, "attention_types": [[["local"], 1]]}),
    *(slow(kind, True, {}) for kind in ("gpt_neo", "bloom", "llama", "mixtral", "gemma2", "t5", "bart")),
    *(slow(kind, False, {}) for kind in ("bloom", "llama", "t5")),
]


@pytest.mark.parametrize(("kind", "native", "sizes"), CASES)
def test_a_nan_stays_in_its_own_prompt(kind, native, sizes):
    model = tiny(kind, tie_word_embeddings=False, decoder_start_token_id=1, **sizes)
    model.get_output_embeddings().weight = torch.nn.Parameter(model.get_output_embeddings().weight.clone())
    model.generation_config.suppress_tokens = [BAD]
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings == model.config.vocab_size:
                module.weight[BAD] = torch.inf
    generator = exjax.Generator(exjax.from_transformers(model, max_length=40), native=native)
    short, long, other = prompts_of(3, 33, 3 + 33)
    spoiled, alike = [*long[:20], BAD, *long[21:]], [*long[:18], 7]
    clean = [short, alike, other[:3], other[-3:]]
    expected = [greedy(model, prompt, 6) for prompt in clean]
    for prompt, tokens in zip(clean[:2], expected):  # over its stale positions, and from its beginning
        generator.generate(spoiled, 2)
        assert generator.generate(prompt, 6) == tokens
    assert generator.generate([[BAD, 5, 6], short, other[:3]], 6)[1:] == expected[::2]
    generator.generate([spoiled] * 3, 4)
    assert generator.generate(clean, 6) == expected


@pytest.mark.slow
def test_a_nan_in_the_padding_of_a_chunk_does_not_reach_the_prompt():
    model = tiny("gpt2")
    model.transformer.wpe.weight.data[12] = torch.nan
    [prompt] = prompts_of(4)
    generator = exjax.Generator(exjax.from_transformers(model, max_length=16))
    assert generator.generate(prompt, 6) == greedy(model, prompt, 6)
