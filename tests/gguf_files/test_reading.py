"""What is read from a GGUF file: its numbers, its configuration and its tokenizer. And what is refused."""

import struct
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import exjax
from exjax.frontends.gguf import read_gguf
from exjax.frontends.gguf.formats import Quantized, Tensor
from tests.gguf_files.written import (
    HEADS,
    QUANTIZED,
    TEMPLATE,
    TOKENS,
    WIDTH,
    floats_of,
    llama_tensors,
    random_tensor,
    write,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def values_of(table):
    """By the formula of `exjax.dequantize`."""
    if not isinstance(table, Quantized):
        return np.asarray(table, np.float32)
    integers, group = table.quantization.unpack(np.asarray(table.integers)), table.quantization.block[-1]
    offsets = 0 if table.offsets is None else values_of(table.offsets).repeat(group, -1)
    return integers * values_of(table.scales).repeat(group, -1) + offsets


def bytes_of(table):
    if isinstance(table, Quantized):
        return sum(map(bytes_of, (table.integers, table.scales, table.offsets)))
    return 0 if table is None else table.nbytes


@pytest.mark.parametrize("type", QUANTIZED, ids=lambda type: type.name)
def test_a_format_keeps_its_values_and_its_size(type):
    tensor = Tensor(*(written := random_tensor(type, 3, 130, 512)))
    np.testing.assert_array_equal(values_of(tensor.quantized()), floats_of(written), strict=True)
    np.testing.assert_array_equal(tensor.floats()[1:3], floats_of(written)[1:3], strict=True)
    assert bytes_of(tensor.quantized()) == tensor.data.nbytes


@pytest.mark.parametrize(("type", "dtype"), [(Type.F16, "float16"), (Type.BF16, "bfloat16"), (Type.Q3_K, "float32")])
def test_a_query_gets_its_rows_back_in_the_models_order(path, type, dtype):
    tensor = random_tensor(type, WIDTH, WIDTH)
    weight = read_gguf(write(path, tensors={"blk.0.attn_q.weight": tensor})).weights[
        "model.layers.0.self_attn.q_proj.weight"
    ]
    halves = floats_of(tensor).reshape(HEADS, -1, 2, WIDTH).swapaxes(1, 2)
    np.testing.assert_array_equal(np.asarray(weight, np.float32), halves.reshape(WIDTH, WIDTH))
    assert weight.dtype.name == dtype


def test_the_head_is_tied_unless_the_file_has_one(path):
    tied = read_gguf(write(path))
    assert (
        tied.config.tie_word_embeddings and tied.weights["lm_head.weight"] is tied.weights["model.embed_tokens.weight"]
    )
    head = random_tensor(Type.Q5_K, len(TOKENS), WIDTH)
    untied = read_gguf(write(path.with_stem("untied"), tensors={"output.weight": head}))
    assert not untied.config.tie_word_embeddings
    np.testing.assert_array_equal(np.asarray(untied.weights["lm_head.weight"]), floats_of(head))


def test_the_factors_of_rope_divide_its_frequencies(path):
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    factors = np.linspace(1, 8, 32, dtype=np.float32)
    config = read_gguf(write(path, {"rope.freq_base": 500.0}, {"rope_freqs.weight": (Type.F32, factors)})).config
    rope = LlamaRotaryEmbedding(config)
    np.testing.assert_allclose(rope.inv_freq, 500.0 ** -(np.arange(32) / 32) / factors, rtol=1e-6)
    assert rope.attention_scaling == 1


def test_keys_and_tensors_that_transformers_passes_over_are_applied(path):
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.scaling.original_context_length": 32}
    biases = {f"blk.0.ffn_{name}.bias": random_tensor(Type.F32, WIDTH) for name in ("gate", "up", "down")}
    config = read_gguf(write(path, keys, biases)).config
    yarn = {"rope_type": "yarn", "rope_theta": 10_000, "factor": 2, "original_max_position_embeddings": 32}
    assert (config.rope_parameters, config.mlp_bias, config.attention_bias) == (yarn, True, False)


def test_fused_queries_keys_and_values_are_taken_apart(path):
    rows = {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2}
    apart = {f"blk.0.attn_{x}.weight": random_tensor(Type.Q4_0, n, WIDTH, seed=ord(x)) for x, n in rows.items()}
    fused = {"blk.0.attn_qkv.weight": (Type.Q4_0, np.vstack([data for _, data in apart.values()]))}
    actual = read_gguf(write(path.with_stem("fused"), tensors=dict.fromkeys(apart) | fused)).weights
    for name, expected in read_gguf(write(path, tensors=apart)).weights.items():
        np.testing.assert_array_equal(np.asarray(actual[name]), np.asarray(expected), err_msg=name)


def test_a_split_file_is_read_from_any_of_its_parts(path):
    write(path, split_max_tensors=4)
    first, second, third = sorted(path.parent.iterdir())
    down = read_gguf(second).weights["model.layers.0.mlp.down_proj.weight"]
    np.testing.assert_array_equal(np.asarray(down), floats_of(llama_tensors()["blk.0.ffn_down.weight"]))
    third.unlink()
    with pytest.raises(exjax.FormatError, match=r"download the missing model-00003-of-00003\.gguf"):
        read_gguf(first)
    with pytest.raises(exjax.FormatError, match="one of a model's 3 parts"):
        read_gguf(first.rename(path))


def pieces(path, text, **settings):
    tokenizer = read_gguf(write(path, {f"tokenizer.ggml.{key}": value for key, value in settings.items()})).tokenizer
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text))


def test_text_is_split_by_the_files_rule(path):
    assert pieces(path, "12ok", pre="smollm") == ["1", "2", "o", "k"]
    assert pieces(path, "12ok", pre="gpt-2") == ["12", "o", "k"]
    assert pieces(path, "12ok", pre="llama-bpe") == ["<s>", "12", "ok"]
    assert pieces(path, "12ok", pre="llama-bpe", add_bos_token=False) == ["12", "ok"]
    assert pieces(path, "e\u0301", pre="qwen2") == pieces(path, "é", pre="qwen2")
    with pytest.warns(UserWarning, match="does not say how to split text"):
        assert pieces(path, "12", pre=None) == ["12"]


def test_the_tokenizer_has_the_files_tokens_and_no_others(path):
    model = read_gguf(write(path))
    assert model.tokenizer.get_vocab() == {token: number for number, token in enumerate(TOKENS)}
    assert model.tokenizer.tokenize("<｜User｜>hi   <|im_end|>") == ["<｜User｜>", "hi", "   ", "<|im_end|>"]
    assert model.tokenizer.chat_template == TEMPLATE
    assert [TOKENS[token] for token in model.generation_config.eos_token_id] == ["</s>", "<|im_end|>"]


@pytest.mark.parametrize(("prefix", "expected"), [(None, ["<s>", "▁a"]), (False, ["<s>", "a"])])
def test_sentencepiece_adds_a_space_unless_the_file_says_not_to(path, prefix, expected):
    vocabulary = {"tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a"], "token_type": [2, 3, 3, 1, 1, 1], "merges": None}
    settings = {"model": "llama", "scores": [0.0] * 6, "bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": prefix}
    assert pieces(path, "a", **vocabulary, **settings) == expected


@pytest.mark.parametrize("setting", ["pre", "model"])
def test_an_unknown_tokenizer_is_refused_only_when_it_is_needed(path, setting):
    model = read_gguf(write(path, {f"tokenizer.ggml.{setting}": "novel"}))
    with pytest.raises(exjax.UnsupportedError, match=r"'novel'.*tokenizer="):
        _ = model.tokenizer


def test_a_file_may_have_no_tokenizer(path):
    assert read_gguf(write(path, {"tokenizer.ggml.tokens": None})).tokenizer is None


UP = "blk.0.ffn_up.weight"
REFUSED = {
    r"IQ4_NL, such as 'blk.0.ffn_up.weight'.*Q4_K_M": {"tensors": {UP: random_tensor(Type.IQ4_NL, WIDTH, WIDTH)}},
    "TQ2_0": {"tensors": {UP: random_tensor(Type.TQ2_0, WIDTH, WIDTH)}},
    "MXFP4.*original checkpoint": {"tensors": {UP: random_tensor(Type.MXFP4, WIDTH, WIDTH)}},
    "architecture 'rwkv7'.*original checkpoint": {"architecture": "rwkv7"},
    "architecture 't5encoder'": {"architecture": "t5encoder"},
    "architecture 'gpt-oss'.*original checkpoint": {"architecture": "gpt-oss"},
    "its type is 'adapter'": {"keys": {"general.type": "adapter"}},
    "big-endian": {"endianess": gguf.GGUFEndian.BIG, "tensors": dict.fromkeys(llama_tensors())},
    f"it lacks {UP}": {"tensors": {UP: None}},
    "it lacks the tensor token_embd": {"tensors": {"token_embd.weight": None}},
    "it has blk.0.attn_sinks.weight, for": {"tensors": {"blk.0.attn_sinks.weight": random_tensor(Type.F32, 4)}},
    rf"{UP} has the shape \(8, 256\)": {"tensors": {UP: random_tensor(Type.Q4_0, 8, WIDTH)}},
    "attn_v.weight has the shape": {"tensors": {"blk.0.attn_v.weight": random_tensor(Type.Q4_0, WIDTH, 128)}},
    "no place for its llama.logit_scale=8": {"keys": {"logit_scale": 8.0}},
    "no place for its llama.attention.causal=False": {"keys": {"attention.causal": False}},
    "RoPE has the scaling 'novel'": {"keys": {"rope.scaling.type": "novel"}},
    "RoPE turns 32 of": {"keys": {"rope.dimension_count": 32}, "architecture": "qwen2"},
    "RoPE has 5 factors": {"tensors": {"rope_freqs.weight": random_tensor(Type.F32, 5)}},
    "lacks 'embedding_length'": {"keys": {"embedding_length": None}},
    "describes no model": {"keys": {"attention.head_count": "four"}},
    "describes [0-9,]+ weights, but it holds": {"keys": {"feed_forward_length": 4_000_000_000}},
    "states 4000000000 layers": {"keys": {"block_count": 4_000_000_000}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_we_cannot_follow_is_refused_by_name(path, message):
    with pytest.raises((exjax.FormatError, exjax.UnsupportedError), match=f"model.gguf.*{message}"):
        read_gguf(write(path, **REFUSED[message]))


def test_a_cut_off_file_is_refused(path):
    whole = write(path).read_bytes()
    for size in (2, 20, 100, 3000, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        with pytest.raises(exjax.FormatError, match="is cut off"):
            read_gguf(path)


def test_a_damaged_header_is_refused(path):
    whole = write(path).read_bytes()
    tokens, up = whole.index(b"tokenizer.ggml.tokens") + 21, whole.index(UP.encode()) + len(UP)
    damages = {
        "not a GGUF file": (0, b"GGML"),
        "version 7": (4, struct.pack("<I", 7)),
        "entries, past the limit": (tokens + 8, struct.pack("<Q", 2**60)),
        "damaged in its header": (tokens + 16, struct.pack("<Q", 2**60)),
        "a value of the type 77": (tokens, struct.pack("<I", 77)),
        "has 9 dims": (up, struct.pack("<I", 9)),
        "impossible shape": (up + 4, struct.pack("<Q", 33)),
        "ggml's type 200": (up + 20, struct.pack("<I", 200)),
        "impossible shape or place": (up + 24, struct.pack("<Q", 32)),
    }
    for message, (at, replacement) in damages.items():
        path.write_bytes(whole[:at] + replacement + whole[at + len(replacement) :])
        with pytest.raises(exjax.ExjaxError, match=message):
            read_gguf(path)


def test_without_the_package_the_error_says_to_install_it(path, monkeypatch):
    write(path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "exjax.frontends.gguf.container", raising=False)
    with pytest.raises(exjax.UnsupportedError, match="pip install gguf"):
        read_gguf(path)


def test_load_points_to_from_transformers(path):
    with pytest.raises(exjax.FormatError, match=r"GGUF file.*from_transformers"):
        exjax.load(write(path))
