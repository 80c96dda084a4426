"""Whatever a model keeps between calls is exported, on a cache whose length the generator chooses."""

import copy
import json

import pytest
import torch
from transformers import DynamicCache

import exjax
from exjax.frontends.transformers.memory import Kept, Memory
from tests.architectures.models import NEW_TOKENS, architectures, example, greedy
from tests.generation.models import prompts_of, tiny
from tests.selection import slow


def example_of(name):
    return example(architectures()[name])


def positions_of(program):
    return json.loads(program.attachments["generation.json"])["positions"]


def assert_greedy(generator, model, *lengths):
    prompts = prompts_of(*lengths)
    assert generator.generate(prompts, NEW_TOKENS) == [greedy(copy.deepcopy(model), prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("Lfm2ForCausalLM", ["forward_8"]),
        slow("MambaForCausalLM", ["forward_8"]),  # which goes on from a state only token by token
        slow("RecurrentGemmaForCausalLM", []),  # whose state is in its modules, and restarts with each chunk
        slow("MiniMaxForCausalLM", ["forward_8"]),  # with a class of cache of its own
        slow("Qwen4ExpForCausalLM", ["forward_8"]),  # with compressed keys, and a state that starts as end tokens
        slow("Gemma4ForCausalLM", []),  # whose layers share keys
        slow("OpenAIGPTLMHeadModel", []),  # which keeps nothing
    ],
)
def test_a_model_gives_its_own_tokens_beyond_the_length_it_was_converted_for(name, methods):
    model, _, _ = example_of(name)
    program = exjax.from_transformers(model, max_length=20)
    assert list(program.methods) == methods
    assert_greedy(exjax.Generator(program, max_length=48), model, 2, 35)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "Mamba2ForCausalLM"])
def test_a_chunk_is_one_scan_with_no_unrolled_loop(name):
    model, _, _ = example_of(name)
    program = exjax.from_transformers(model, max_length=130)
    assert list(program.methods) == ["forward_8", "forward_64"]
    assert len(program.methods["forward_64"].graph.nodes) < 4 * len(program.graph.nodes)
    assert_greedy(exjax.Generator(program), model, 83)


@pytest.mark.slow
def test_a_scan_does_not_pad_a_chunk_to_its_own_size():
    model = tiny("mamba2", num_hidden_layers=1, num_heads=8, n_groups=1, state_size=4, chunk_size=250)
    nodes = exjax.from_transformers(model, max_length=20).methods["forward_8"].graph.nodes
    assert not any(250 in getattr(type, "shape", ()) for node in nodes for type in node.types)


@pytest.mark.slow
def test_a_chunk_that_forgets_a_faint_state_is_not_used():
    """With these weights the state hardly shows in the logits."""
    model = tiny("mamba", num_hidden_layers=1, initializer_range=0.02)
    model.backbone.layers[0].mixer.x_proj.weight.data *= 1e-3
    chunk = exjax.compile(exjax.from_transformers(model, max_length=20).methods["forward_8"])
    arguments = torch.tensor(prompts_of(8)), torch.tensor([8]), torch.tensor([7]), []
    states = [[torch.zeros(1, 48, 4), torch.full((1, 48, 16), value)] for value in (0.0, 1.0)]
    without, with_state = (chunk(*arguments, state)[2][1] for state in states)
    assert abs(with_state - without).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Lfm2ForCausalLM", "Mamba2ForCausalLM"])
def test_a_state_in_a_half_type(name):
    model, [prompt, *_], _ = example_of(name)
    program = exjax.from_transformers(model.bfloat16(), max_length=20)
    assert list(program.methods) == ["forward_8"]
    assert exjax.Generator(program).generate(prompt, 1) == greedy(model, prompt)[:1]


@pytest.mark.slow
def test_weights_that_the_first_call_scales_are_scaled_once_and_in_a_copy():
    model = tiny("rwkv", rescale_every=1, attention_hidden_size=32, eos_token_id=None)
    before = copy.deepcopy(model.state_dict())
    generator = exjax.Generator(exjax.from_transformers(model, max_length=32))
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert_greedy(generator, model, 3, 11)


@pytest.mark.slow
def test_rows_that_change_each_other_take_turns():
    model = tiny("llama", num_hidden_layers=1, eos_token_id=None)
    model.model.norm.register_forward_hook(lambda _, args, states: states + states.mean(0))
    assert_greedy(exjax.Generator(exjax.from_transformers(model, max_length=32)), model, 3, 11)


def test_what_grows_outside_the_keys_is_refused():
    def sample(rows, tokens):
        cache = DynamicCache()
        cache.history = [torch.zeros(rows, tokens)]
        return Kept(cache)

    with pytest.raises(exjax.UnsupportedError, match=r"Model keeps cache\.history\.0, which is neither keys nor"):
        Memory("Model", sample(1, 6), sample)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("XLNetLMHeadModel", "filling in a token"),
        ("ReformerModelWithLMHead", "keeps its past neither in a cache"),
        ("MoshiForCausalLM", "depends on how the tokens are split"),
    ],
)
def test_a_refusal_names_the_cause(name, cause):
    with pytest.raises(exjax.UnsupportedError, match=cause):
        exjax.from_transformers(example_of(name)[0], max_length=32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "positions"),
    [
        ("llama", {"max_position_embeddings": 100_000}, 100_000),
        # Its cache forgets keys that its mask would show: within the positions that are compared, and beyond them.
        ("llama", {"sliding_window": 500, "initializer_range": 0.02}, 16),
        ("llama", {"sliding_window": 50_000, "max_position_embeddings": 100_000}, 50_000),
        ("big_bird", {"is_decoder": True, "block_size": 3, "num_random_blocks": 1, "sep_token_id": 1}, 22),
    ],
)
def test_the_positions_end_where_the_export_is_not_shown_to_be_right(kind, changes, positions):
    assert positions_of(exjax.from_transformers(tiny(kind, num_hidden_layers=1, **changes), max_length=16)) == positions


@pytest.mark.slow
def test_the_positions_end_with_a_table_that_is_shorter_than_stated():
    model = tiny("gpt2", n_layer=1, n_positions=40_000)
    model.transformer.wpe.weight = torch.nn.Parameter(model.transformer.wpe.weight[:30_000].clone())
    assert positions_of(exjax.from_transformers(model, max_length=16)) == 30_000
