"""Small files, written with the `gguf` package."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, HEADS, KEY_HEADS = 256, 4, 2
# Where a block has its float16 numbers, and the size that makes its weights about 0.1.
_HALVES = {
    Type.Q8_0: {0: 1e-3},
    Type.Q4_0: {0: 2e-2},
    Type.Q4_1: {0: 2e-2, 2: -0.15},
    Type.Q5_0: {0: 1e-2},
    Type.Q5_1: {0: 1e-2, 2: -0.15},
    Type.Q2_K: {80: 8e-3, 82: 1.2e-2},
    Type.Q3_K: {108: 2e-3},
    Type.Q4_K: {0: 5e-4, 2: 4e-3},
    Type.Q5_K: {0: 2.5e-4, 2: 4e-3},
    Type.Q6_K: {208: 7e-5},
}
QUANTIZED = list(_HALVES)
SPECIAL = ["<s>", "</s>", "<|im_end|>", "<｜User｜>"]
MERGES = ["1 2", "h i", "Ġ Ġ"]
TOKENS = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES), "ok", "   ", *SPECIAL]
TEMPLATE = "{% for m in messages %}<｜User｜>{{ m.content }}<|im_end|>{% endfor %}"
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3 if token in SPECIAL else 4 if token == "   " else 1 for token in TOKENS],
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.bos_token_id": TOKENS.index("<s>"),
    "tokenizer.ggml.eos_token_id": TOKENS.index("</s>"),
    "tokenizer.chat_template": TEMPLATE,
}
KEYS = {
    "block_count": 1,
    "context_length": 64,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KEY_HEADS,
    "attention.layer_norm_rms_epsilon": 1e-3,
}


def random_tensor(type, *shape, seed=0):
    """Its type and its bytes. Every bit of a block is random, but for the size of its scales."""
    rng = np.random.default_rng([seed, type.value, *shape])
    if type in (Type.F32, Type.F16, Type.BF16):
        floats = rng.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        return type, gguf.quantize(floats, type).view(np.uint8)
    size, size_in_bytes = gguf.GGML_QUANT_SIZES[type]
    blocks = rng.integers(0, 256, (np.prod(shape) // size, size_in_bytes), np.uint8)
    for at, scale in _HALVES.get(type, {}).items():
        blocks[:, at : at + 2] = np.float16(scale * rng.uniform(0.5, 1.5, (len(blocks), 1))).view(np.uint8)
    return type, blocks.reshape(*shape[:-1], -1)


def floats_of(tensor):
    type, data = tensor
    return gguf.dequantize(data, type)


def llama_tensors():
    """One layer, in most of the formats, with a tied head."""
    keys = WIDTH // HEADS * KEY_HEADS
    layer = {
        "attn_norm": random_tensor(Type.F32, WIDTH),
        "attn_q": random_tensor(Type.Q4_K, WIDTH, WIDTH),
        "attn_k": random_tensor(Type.F16, keys, WIDTH),
        "attn_v": random_tensor(Type.Q8_0, keys, WIDTH),
        "attn_output": random_tensor(Type.Q5_0, WIDTH, WIDTH),
        "ffn_norm": random_tensor(Type.F32, WIDTH, seed=1),
        "ffn_gate": random_tensor(Type.Q4_0, WIDTH, WIDTH),
        "ffn_up": random_tensor(Type.Q4_0, WIDTH, WIDTH, seed=1),
        "ffn_down": random_tensor(Type.Q4_K, WIDTH, WIDTH, seed=1),
    }
    return {
        "token_embd.weight": random_tensor(Type.Q6_K, len(TOKENS), WIDTH),
        "output_norm.weight": random_tensor(Type.F32, WIDTH, seed=2),
        **{f"blk.0.{name}.weight": tensor for name, tensor in layer.items()},
    }


def write(path, keys=(), tensors=(), architecture="llama", **options):
    """The Llama, with these keys and tensors changed. `None` leaves one out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in {**KEYS, **TOKENIZER, **dict(keys)}.items():
        if value is not None:
            name = key if key.startswith(("tokenizer.", "general.")) else f"{architecture}.{key}"
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, kind)
    for name, tensor in {**llama_tensors(), **dict(tensors)}.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[1], raw_dtype=tensor[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
