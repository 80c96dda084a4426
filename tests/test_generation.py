import torch
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM
from transformers.integrations.executorch import convert_and_export_with_cache

import exjax
from examples.generate import generate


def test_greedy_decoding_gives_pytorchs_tokens(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.5, **sizes)).eval()
    tokens = [5, 17, 42]
    for _ in range(12):
        tokens.append(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item())
    cache = {"batch_size": 1, "max_cache_len": 16}
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    torch.export.save(convert_and_export_with_cache(model), tmp_path / "llama.pt2")
    run = exjax.compile(exjax.load(tmp_path / "llama.pt2"))
    assert len(set(tokens)) > 6
    assert list(generate(run, tokens[:3], 12)) == list(generate(run, tokens[:3], 12)) == tokens[3:]
