"""Programs that hold a GGUF file's integers."""

import numpy as np
import pytest
import torch
import transformers
import transformers.integrations.moe  # which defines the grouped product
from gguf import GGMLQuantizationType as Type

import exjax
from exjax.cli import main
from exjax.frontends.gguf import read_gguf
from exjax.frontends.gguf.formats import Tensor
from exjax.frontends.gguf.integers import with_integers
from exjax.frontends.gguf.weights import Moves, Weight
from exjax.ir import InputKind, ProgramBuilder
from exjax_ir.quantization import DEQUANTIZE, Quantization
from exjax_ir.types import TensorType
from tests.gguf_files.written import QUANTIZED, TOKENS, WIDTH, floats_of, random_tensor, write
from tests.support import Fn

IDS = [5, 80, 31, 200, 7]


def weight_of(*tensors, **moves):
    return Weight.of([Tensor(*tensor) for tensor in tensors], Moves(**moves))


def with_weights(fn, weights, *args):
    """The program with the weights' integers, and what torch makes of their floats."""
    module = Fn(fn, **{name: torch.tensor(np.asarray(weight.floats())) for name, weight in weights.items()})
    program = with_integers(exjax.from_torch(module, args), weights)
    assert weights.keys().isdisjoint(program.weights)
    return program, module(*args)


def test_moved_and_joined_weights_keep_their_integers():
    order = np.roll(np.arange(WIDTH), 64)
    weights = {
        "permuted": weight_of(random_tensor(Type.Q4_K, WIDTH, WIDTH), rows=order[::-1], columns=order),
        "transposed": weight_of(random_tensor(Type.Q5_1, 32, WIDTH), transposes=True),
        "stack": weight_of(random_tensor(Type.Q2_K, 2, 8, WIDTH), random_tensor(Type.Q8_0, 2, 8, WIDTH)),
    }

    def forward(x, ends, permuted, transposed, stack):
        hidden = torch.nn.functional.linear(x, permuted)
        grouped = torch.ops.transformers.grouped_mm_fallback(hidden, stack.mT, ends)
        return hidden @ transposed, grouped, permuted[:2], transposed[:2], stack[1]

    args = torch.randn(3, WIDTH), torch.tensor([1, 3], dtype=torch.int32)
    program, expected = with_weights(forward, weights, *args)
    results = exjax.compile(program, native=False)(*args)
    for actual, wanted in zip(results[:2], expected[:2]):
        np.testing.assert_allclose(actual, wanted, atol=1e-3)
    for actual, wanted in zip(results[2:], expected[2:]):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("type", QUANTIZED, ids=lambda type: type.name)
def test_a_tied_table_has_the_files_values_exactly(type):
    tensor, ids = random_tensor(type, len(TOKENS), WIDTH), torch.tensor(IDS)

    def forward(ids, table):
        rows = torch.nn.functional.embedding(ids, table)
        return rows, torch.nn.functional.linear(rows, table)

    program, (_, expected) = with_weights(forward, {"table": weight_of(tensor)}, ids)
    rows, logits = exjax.compile(program)(ids)
    np.testing.assert_array_equal(rows, floats_of(tensor)[IDS], strict=True)
    np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_offsets_count_beside_a_scale_for_each_channel():
    """Without them, such a weight would suit integer sums."""
    rng, b = np.random.default_rng(0), ProgramBuilder()
    x, integers = rng.normal(size=(2, 32)).astype(np.float32), rng.integers(-127, 128, (8, 32), np.int8)
    scales, offsets = rng.uniform(0.01, 0.02, (2, 8, 1)).astype(np.float32)
    arrays = {"input": integers, "scales": scales, "offsets": offsets}
    args = {name: b.placeholder(name, array, InputKind.BUFFER) for name, array in arrays.items()}
    args |= {"quantization": Quantization(np.int8).with_tables((1, None), scales, None, offsets), "dtype": x.dtype}
    weight = b.add(DEQUANTIZE, TensorType(x.dtype, integers.shape), **args)
    b.output(b.call_operator("aten.linear.default", (b.placeholder("x", x), weight)))
    np.testing.assert_allclose(exjax.compile(b.get_program())(x), x @ (integers * scales + offsets).T, atol=1e-4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture(scope="module")
def saved(path):
    assert not main(["convert", str(path), "-o", str(path.with_suffix(".exjax")), "--max-length", "16"])
    return path.with_suffix(".exjax")


@pytest.fixture(scope="module")
def model(path):
    file = read_gguf(path)
    model = transformers.AutoModelForCausalLM.from_config(file.config).eval().requires_grad_(False)
    model.load_state_dict({name: torch.tensor(np.asarray(array)) for name, array in file.weights.items()})
    return model


def test_a_converted_file_is_as_small_and_generates_as_its_floats_do(path, saved, model):
    program = exjax.load(saved)
    assert sum(weight.nbytes for weight in program.weights.values()) < path.stat().st_size
    assert {"tokenizer.json", "chat_template.jinja"} <= program.attachments.keys()
    expected = model.generate(torch.tensor([IDS]), max_new_tokens=3, do_sample=False)[0, len(IDS) :]
    assert list(exjax.Generator(program).generate(IDS, max_new_tokens=3)) == expected.tolist()


def test_quantize_rounds_only_what_was_in_floats(saved):
    program = exjax.load(saved)
    quantized = exjax.quantize(program, None, "int4-weights", report=None)
    assert set(program.weights) - set(quantized.weights) == {"model.layers.0.self_attn.k_proj.weight"}
    for name in program.weights.keys() & quantized.weights.keys():
        np.testing.assert_array_equal(quantized.weights[name], program.weights[name], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.25)])
def test_the_plain_forward_gives_the_logits(path, model, dtype, tolerance):
    program = exjax.from_transformers(path, generate=False, dtype=dtype)
    assert max(weight.nbytes for weight in program.weights.values()) < 4 * WIDTH * WIDTH / 2
    logits = exjax.compile(program)(np.array([IDS])).logits
    np.testing.assert_allclose(np.float32(logits), model(torch.tensor([IDS])).logits, atol=tolerance)
