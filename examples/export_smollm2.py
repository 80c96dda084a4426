"""Export SmolLM2 with its key-value cache, for `generate.py`. This step needs torch and transformers."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.executorch import convert_and_export_with_cache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE_LENGTH = 256


def export(path):
    """Write the program to `path`, and its tokenizer beside it."""
    cache = {"batch_size": 1, "max_cache_len": CACHE_LENGTH}
    config = GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, generation_config=config).eval()
    torch.export.save(convert_and_export_with_cache(model), path)
    AutoTokenizer.from_pretrained(NAME).backend_tokenizer.save(str(path.with_suffix(".tokenizer.json")))


if __name__ == "__main__":
    export(Path(sys.argv[1] if len(sys.argv) > 1 else "smollm2.pt2"))
