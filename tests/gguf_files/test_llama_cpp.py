"""Files from llama.cpp's own tools, against the models that they were made from."""

import subprocess
import sys
import unicodedata
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import exjax
from benchmarks import llama_cpp, models
from exjax.backends import make_target
from exjax.frontends.gguf import read_gguf
from exjax.frontends.gguf.container import open_gguf
from exjax.frontends.gguf.tokenizer import read_tokenizer
from exjax.passes.pipeline import run_passes
from exjax_ir.quantization import DEQUANTIZE
from tests.gguf_files import converted

pytestmark = pytest.mark.slow
TOKENS = torch.randint(3, converted.VOCABULARY, (1, 20), generator=torch.Generator().manual_seed(0))
FORMATS = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return converted.convert(tmp_path_factory.mktemp("models"), converted.CONFIGS)


def in_torch(path):
    """The model with the file's weights, dequantized."""
    file = read_gguf(path)
    weights = {name: torch.tensor(np.asarray(array, np.float32)) for name, array in file.weights.items()}
    model = file.kind.from_pretrained(None, config=file.config, state_dict=weights)
    return model.requires_grad_(False)


def logits(model):
    with torch.no_grad():
        return model(TOKENS, **{"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}).logits


def as_floats(path):
    """A copy of the file in F32, by llama.cpp."""
    return converted.quantized(path, "F32", "--allow-requantize")


@pytest.mark.parametrize("name", converted.CONFIGS)
def test_a_file_gives_the_model_that_it_was_made_from(folders, name):
    actual, expected = logits(in_torch(folders[name] / "F32.gguf")), logits(converted.tiny(name))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "format"),
    [("llama", each) for each in FORMATS] + [(each, "Q4_K_M") for each in list(converted.CONFIGS)[1:]],
)
def test_quantized_weights_have_the_values_that_llama_cpp_gives_them(folders, name, format):
    path = converted.quantized(folders[name] / "F32.gguf", format)
    actual, expected = read_gguf(path).weights, read_gguf(as_floats(path)).weights
    assert actual.keys() == expected.keys()
    for key, weight in actual.items():
        np.testing.assert_array_equal(np.asarray(weight, np.float32), np.asarray(expected[key]), err_msg=key)


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("llama/3", "Q2_K", []),
        ("qwen3", "Q5_K_M", []),
        ("gemma3_text", "Q4_0", []),
        ("gpt2", "Q4_1", []),
        ("qwen3_moe", "Q4_K_M", []),
        ("mixtral", "Q3_K_M", ["--tensor-type", "ffn_up_exps=q8_0"]),
        ("qwen3_5_text", "Q4_K_M", []),
        ("llama/biased/fused", "Q4_K_M", []),
        ("falcon/40b", "Q4_0", []),
        ("t5/gated", "Q8_0", []),
    ],
)
def test_a_quantized_file_generates_as_its_floats_do(folders, tmp_path, name, format, options):
    path = converted.quantized(folders[name] / "F32.gguf", format, *options)
    program, model = exjax.from_transformers(path, 32), in_torch(path)
    matrices = [key for key, weight in program.weights.items() if weight.dtype == np.float32 and weight.size > 2**15]
    assert not matrices
    # Only an embedding's rows are dequantized: every layer reads its integers as they are.
    lowered = run_passes(replace(program, methods={}), make_target(None, "cpu"))
    assert not [node for node in lowered.graph.walk() if node.op == DEQUANTIZE and node.output.tensor.is_static]
    exjax.save(program, tmp_path / "model.exjax")
    generator = exjax.Generator(exjax.load(tmp_path / "model.exjax"))
    start = 1 if model.config.is_encoder_decoder else TOKENS.shape[1]
    expected = model.generate(TOKENS, max_new_tokens=8, do_sample=False)[0, start:].tolist()
    assert list(generator.generate(TOKENS[0].tolist(), max_new_tokens=8)) == expected


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "phi-3",
        "gemma-4",
        "gpt-2",
        "falcon",
        "starcoder",
        "mpt",
        "command-r",
        "deepseek-coder",
    ],
)
def test_a_tokenizer_gives_the_tokens_that_llama_cpp_expects(name):
    llama_cpp.build()
    path = converted.SOURCES / f"models/ggml-vocab-{name}.gguf"
    tokenizer = read_tokenizer(open_gguf(path))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    # We follow the model's tokenizer in transformers, which composes accents, and adds no space before a space.
    cases = {
        text: list(map(int, line.split()))
        for text, line in zip(texts, lines)
        if unicodedata.is_normalized("NFC", text) and not (name == "llama-spm" and text.startswith(" "))
    }
    assert len(cases) > 25
    assert {text: tokenizer.encode(text, add_special_tokens=False) for text in cases} == cases


def test_t5_translates_from_its_file(tmp_path):
    llama_cpp.build()
    folder = huggingface_hub.snapshot_download(
        "google-t5/t5-small", allow_patterns=["*.json", "*.model", "*.safetensors"]
    )
    script, path = converted.SOURCES / "convert_hf_to_gguf.py", tmp_path / "t5.gguf"
    subprocess.run([sys.executable, "-B", script, folder, "--outtype", "q8_0", "--outfile", path], check=True)
    text, original = "The ﬁrst  <extra_id_0> café, in 1969…", transformers.AutoTokenizer.from_pretrained(folder)
    assert read_gguf(path).tokenizer.encode(text) == original.encode(text)
    generator = exjax.Generator(exjax.from_transformers(path, 32))
    assert generator.generate("translate English to German: The house is wonderful.") == "Das Haus ist wunderbar."


def test_smollm2_chats_from_its_file(tmp_path):
    llama_cpp.build()
    path, original = llama_cpp.gguf("Q8_0"), tokenizers.Tokenizer.from_pretrained(models.DECODER_SOURCE)
    text = "In 1969,  12 people   said:\n\n“naïve café” isn't 3.14159 <|im_end|> 你好 🦙"
    assert read_gguf(path).tokenizer.encode(text) == original.encode(text).ids
    exjax.save(exjax.from_transformers(path), tmp_path / "model.exjax")
    assert (tmp_path / "model.exjax").stat().st_size < 1.03 * path.stat().st_size
    generator = exjax.Generator(exjax.load(tmp_path / "model.exjax"))
    answer = generator.generate([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=40)
    assert "Paris" in answer and "<|im_end|>" not in answer
