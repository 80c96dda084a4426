"""The check at conversion finds what differs only at some lengths, and refuses only those that it must."""

import copy
import json

import pytest
import torch

import exjax
from tests.generation.models import greedy, prompts_of, tiny

slow = pytest.mark.slow


def settings_of(program):
    return json.loads(program.attachments["generation.json"])


def assert_greedy(generator, model, *lengths):
    """Each on a new copy, since a short prompt makes BigBird's attention dense for good."""
    prompts = prompts_of(*lengths)
    assert generator.generate(prompts, 6) == [greedy(copy.deepcopy(model), prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=slow), torch.bfloat16])
def test_a_small_difference_at_a_late_position_is_found(dtype):
    """The model's own cache forgets a few keys that its mask would show."""
    model = tiny("llama", num_hidden_layers=1, initializer_range=0.02, sliding_window=1015).to(dtype)
    with pytest.raises(exjax.UnsupportedError, match=r"other logits on a cache of 1,024 positions .* after 1,020"):
        exjax.from_transformers(model, max_length=1024)


@slow
def test_a_model_whose_logits_depend_on_the_chunks_is_refused():
    model = tiny("llama")
    model.model.norm.register_forward_hook(lambda _, args, states: states.cumsum(1))
    with pytest.raises(exjax.UnsupportedError, match="gives other logits"):
        exjax.from_transformers(model, max_length=16)


@slow
def test_a_choice_among_equal_keys_is_refused_only_where_there_is_one():
    """torch's `topk` breaks a tie by the length of the row."""
    model = tiny("doge", keep_window_size=20)
    assert_greedy(exjax.Generator(exjax.from_transformers(model, max_length=20)), model, 13)
    with pytest.raises(exjax.UnsupportedError, match="gives other logits"):
        exjax.from_transformers(model, max_length=96)


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["mixtral", "gemma2", "t5"])
def test_rounding_is_no_difference(kind, dtype):
    program = exjax.from_transformers(tiny(kind).to(dtype), max_length=300)
    assert settings_of(program)["default_length"] == 300


@slow
def test_block_sparse_attention_has_an_encoder_for_each_number_of_blocks():
    model = tiny("bigbird_pegasus")
    program = exjax.from_transformers(model, max_length=26)
    assert list(program.methods) == ["encode", "encode_24", "encode_26"]
    assert_greedy(exjax.Generator(program), model, 2, 21, 22, 24, 25)


@slow
def test_an_encoder_takes_its_own_path_for_middling_sources():
    model = tiny("bart", encoder_layers=1, decoder_layers=1)
    norm = model.model.encoder.layernorm_embedding
    norm.register_forward_hook(lambda _, args, states: -states if 40 < states.shape[1] < 50 else states)
    program = exjax.from_transformers(model, max_length=128)
    assert list(program.methods) == ["encode", "encode_40", "encode_49", "encode_128"]
    assert_greedy(exjax.Generator(program), model, 40, 41, 49, 50)


@slow
def test_sources_past_the_last_encoder_are_refused(monkeypatch):
    monkeypatch.setattr("exjax.frontends.transformers.encoder.MOST_SIZES", 1)
    generator = exjax.Generator(exjax.from_transformers(tiny("bigbird_pegasus"), max_length=30))
    with pytest.raises(exjax.InputError, match=r"22 tokens.* at most 21.* more than 1 exports"):
        generator.generate(prompts_of(22))


@slow
def test_only_the_prompts_that_steps_cannot_follow_are_refused():
    """BigBird's sparse attention is not causal, and it is used only for a long prompt."""
    model = tiny("big_bird", is_decoder=True, block_size=3, num_random_blocks=1, sep_token_id=1)
    generator = exjax.Generator(exjax.from_transformers(model, max_length=96))
    assert_greedy(generator, model, 3, 21)
    with pytest.raises(exjax.InputError, match=r"22 tokens.* at most 21.* BigBirdForCausalLM takes a path"):
        generator.generate(prompts_of(22))


@slow
def test_rope_has_its_short_frequencies_after_a_long_call():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny("llama", max_position_embeddings=24, rope_parameters=rope)
    model(torch.tensor(prompts_of(90)))
    assert_greedy(exjax.Generator(exjax.from_transformers(model)), model, 15)


@slow
def test_a_source_is_bounded_by_the_encoders_own_positions():
    model = tiny("bart", encoder_layers=1, decoder_layers=1, max_position_embeddings=40)
    table = model.model.encoder.embed_positions
    table.weight = torch.nn.Parameter(table.weight[: table.offset + 20].clone())
    program = exjax.from_transformers(model)
    assert [settings_of(program)[name] for name in ("source_positions", "positions")] == [20, 40]
