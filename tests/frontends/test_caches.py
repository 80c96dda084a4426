"""Hugging Face's own ways to export a model with its key-value cache."""

import copy

import pytest
import torch
from torch.export import Dim
from transformers import DynamicCache, GenerationConfig, LlamaConfig, LlamaForCausalLM
from transformers.integrations.executorch import convert_and_export_with_cache

import exjax
from tests.support import assert_same

IDS = torch.tensor([[3, 4, 5, 6, 7]])
CONFIG = LlamaConfig(vocab_size=20, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)


@pytest.fixture
def model():
    torch.manual_seed(0)
    with torch.no_grad():
        yield LlamaForCausalLM(CONFIG).eval()


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_static_cache_is_state(model, strict, tmp_path):
    cache = {"batch_size": 1, "max_cache_len": 16}
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    shapes = {"input_ids": {1: (n := Dim("n", max=15))}, "cache_position": {0: n}}
    exported = convert_and_export_with_cache(model, IDS[:, :3], torch.arange(3), dynamic_shapes=shapes, strict=strict)
    torch.export.save(exported, tmp_path / "m.pt2")
    run, expected = exjax.compile(exjax.load(tmp_path / "m.pt2")), model(IDS, use_cache=False).logits
    for start, end in (0, 4), (4, 5):
        assert_same(run(input_ids=IDS[:, start:end], cache_position=torch.arange(start, end)), expected[:, start:end])
    assert {"key_cache_0", "value_cache_0"} <= run.state.keys()


def test_a_dynamic_cache_is_taken_and_what_comes_back_can_be_passed_again(model):
    cache = model(IDS[:, :2], cache=DynamicCache(config=CONFIG), use_cache=True).cache
    sizes = {"input_ids": None, "cache": [[{2: Dim.DYNAMIC}]] * 2, "use_cache": None}
    kwargs = {"cache": copy.deepcopy(cache), "use_cache": True}
    run = exjax.compile(exjax.from_torch(model, (IDS[:, 2:3],), kwargs, sizes))
    expected = model(IDS, use_cache=False).logits
    for position in 2, 3, 4:
        out = run(IDS[:, position : position + 1], cache=cache)
        assert_same(out.logits, expected[:, position : position + 1])
        cache = out.cache
