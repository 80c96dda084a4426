"""Checkpoints of real shapes with random weights: `python -m benchmarks.checkpoints NAME [--gguf]`."""

import argparse
import json
import runpy
import sys
from pathlib import Path

from benchmarks import llama_cpp, models

FOLDER = models.CACHE.parent / "large"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tinyllama": ("llama", (2048, 5632, 22, 32, 4), {"vocab_size": 32000}),  # 1.1 billion weights
    "mistral": ("mistral", (4096, 14336, 32, 32, 8), {"vocab_size": 32000, "sliding_window": None}),  # 7.2 billion
    "olmoe": ("olmoe", (2048, 1024, 16, 16, 16), {"num_experts": 64, "num_experts_per_tok": 8}),  # 6.9 billion
}
_LLAMA_3 = {"vocab_size": 128256, "max_position_embeddings": 8192}
FOR_A_GPU = {
    "llama-1b": ("llama", (2048, 8192, 16, 32, 8), _LLAMA_3 | {"tie_word_embeddings": True}),  # as Llama 3.2
    "llama-8b": ("llama", (4096, 14336, 32, 32, 8), _LLAMA_3),
    "llama-tiny": ("llama", (128, 256, 2, 4, 2), {"vocab_size": 512}),
}
_SHARD_BYTES = 2**30


def write_checkpoint(name, parent):
    """In bfloat16 and in shards, with each expert apart, as such models are published."""
    import torch
    import transformers
    from safetensors.torch import save_file

    kind, sizes, others = (SHAPES | FOR_A_GPU)[name]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes)), **others, dtype="bfloat16")
    config.eos_token_id = None  # so that every answer has the length that is asked for
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    shards, size = [{}], 0
    for key, shape in _shapes(model):
        if (size := size + 2 * shape.numel()) > _SHARD_BYTES:
            shards, size = [*shards, {}], 2 * shape.numel()
        shards[-1][key] = shape
    torch.manual_seed(0)
    # Each weight is a run of these numbers: drawing billions would take minutes.
    count, device = (
        2 * max(shape.numel() for _, shape in _shapes(model)),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    pool, folder, index = torch.empty(count, dtype=torch.bfloat16, device=device).normal_(std=0.02), parent / name, {}

    def weight(shape):
        start = int(torch.randint(count - shape.numel(), ()))
        run = pool[start : start + shape.numel()].view(shape)
        return (run + (len(shape) == 1)).cpu()  # a norm's weights are about 1

    folder.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({key: weight(shape) for key, shape in shard.items()}, folder / file, {"format": "pt"})
        index |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    config.save_pretrained(folder)


def _shapes(model):
    for key, weight in model.named_parameters():  # a tied weight once
        if weight.ndim < 3:
            yield key, weight.shape
            continue
        experts, _, matrices = key.rpartition(".")
        parts = matrices.split("_")[:-1]  # gate and up, or down
        for expert in range(len(weight)):
            yield from (
                (f"{experts}.{expert}.{part}_proj.weight", weight[0].chunk(len(parts))[0].shape) for part in parts
            )


def write_gguf(name, parent):
    """With llama.cpp's own converter, which is told that there is no tokenizer."""
    sys.path[:0] = [str(llama_cpp.SOURCES), str(llama_cpp.SOURCES / "gguf-py")]
    import conversion

    architecture = json.loads((parent / name / "config.json").read_text())["architectures"][0]
    converter = conversion.get_model_class(architecture)
    converter.set_vocab = lambda self: (
        self._set_vocab_none(),
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"]),
    )
    sys.argv[1:] = [str(parent / name), "--outtype", "bf16", "--outfile", str(parent / f"{name}-bf16.gguf")]
    runpy.run_path(str(llama_cpp.SOURCES / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("name", choices=SHAPES | FOR_A_GPU)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the checkpoint's own folder is made")
    parser.add_argument("--gguf", action="store_true", help="convert the checkpoint, which must have been written")
    args = parser.parse_args()
    (write_gguf if args.gguf else write_checkpoint)(args.name, args.folder)
