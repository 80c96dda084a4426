"""A stack of experts is multiplied as it is stored, by a native kernel or by XLA."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import exjax
from exjax._support.deferred import Deferred
from exjax.ir import InputKind, ProgramBuilder, ops
from exjax.passes import stacks
from exjax_ir.quantization import DEQUANTIZE, Quantization
from exjax_ir.types import TensorType
from exjax_kernels.native.layers.experts import Experts, Stacked
from exjax_kernels.xla.linalg.grouped import GROUPED_LINEAR
from exjax_kernels.xla.quantized.narrow import ARRAYS, ROUND, round_groups
from tests.generation.models import prompts_of, tiny
from tests.native.formats import BFLOAT16, integers, narrow_weight
from tests.native.harness import assert_close, normal
from tests.native.test_experts import grouped_product
from tests.selection import slow
from tests.support import assert_same, ops_of

EXPERTS, COLUMNS, DEPTH = 5, 19, 256
FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
X, ENDS = normal(23, DEPTH), np.array([1, 1, 17, 19, 21])
# A weight's quantization, that of its tables, and the bits to which its input is rounded.
FORMATS = {
    "float32": (None, None, None),
    "bfloat16": (Quantization(BFLOAT16), None, None),
    "int8": (integers(8), None, 16),
    "int8-dynamic": (integers(8), None, 8),
    "int4": (integers(4, 32), None, 16),
    "Q4_K": (
        Quantization(np.uint8, 4, block=(1, 32), scale_dtype=FLOAT32, offset_dtype=FLOAT32),
        Quantization(np.uint8, 6, block=(1, 8), scale_dtype=FLOAT16),
        16,
    ),
    "groups too short for a native kernel": (integers(8, 4), None, None),
}


def add_stack(b, name, quantization, inner, columns=COLUMNS):
    """Its float32 value in the graph, and its floats."""
    if quantization is None:
        floats = normal(EXPERTS, columns, DEPTH, seed=len(name)) / 16
        return b.placeholder(name, floats, InputKind.PARAMETER), floats
    arrays, floats = narrow_weight(np.random.default_rng(len(name)), quantization, EXPERTS * columns, DEPTH, inner)
    parts = {
        part: b.placeholder(f"{name}_{part}", array.reshape(EXPERTS, columns, -1), InputKind.BUFFER)
        for part, array in zip(ARRAYS, arrays)
        if array is not None
    }

    def dequantized(input, quantization, **tables):
        type = TensorType(FLOAT32, quantization.unpacked_shape(input.tensor.shape))
        quantization = replace(quantization, block=(1, *quantization.block))
        return b.add(DEQUANTIZE, type, input=input, quantization=quantization, dtype=FLOAT32, **tables)

    tables = {part: parts[part] for part in ("scales", "offsets") if part in parts}
    if inner:
        tables = {part: dequantized(table, inner, scales=parts[f"super_{part}"]) for part, table in tables.items()}
    stack = dequantized(parts["weight"], quantization, **tables) if tables else b.cast(parts["weight"], FLOAT32)
    return stack, floats.reshape(EXPERTS, columns, DEPTH)


def gated_experts(name):
    """A program, and its result for `X` and `ENDS`."""
    quantization, inner, bits = FORMATS[name]
    b = ProgramBuilder()
    x, ends = b.placeholder("x", X), b.placeholder("ends", ENDS)
    x = b.add(ROUND, x.type, self=x, bits=bits, group_size=32) if bits else x
    weights, floats = zip(*(add_stack(b, part, quantization, inner) for part in ("gate", "up")))
    type = TensorType(FLOAT32, (len(X), COLUMNS))
    gate, up = (b.add(GROUPED_LINEAR, type, input=x, weight=stack, ends=ends) for stack in weights)
    b.output(b.call_operator(ops.aten.add.Tensor, (b.call_operator(ops.aten.mul.Tensor, (gate, up)), 1.0)))
    rounded = np.asarray(round_groups(X, 8, 32)) if bits == 8 else X
    gates, ups = (grouped_product(rounded, stack, ENDS) for stack in floats)
    return b.get_program(), gates * ups + 1


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", [name if name in ("float32", "Q4_K") else slow(name) for name in FORMATS])
def test_a_stack_is_never_widened(name, native, on_cpu):
    program, expected = gated_experts(name)
    run = exjax.compile(program, native=native)
    assert_close(np.asarray(run(X, ENDS)), expected, 1e-4 if FORMATS[name][2] == 16 else 1e-5)
    names = ops_of(run.program)
    assert not {DEQUANTIZE, "aten._to_copy.default"} & set(names)
    assert names.count("exjax.linear") == (native and "short" not in name)


@pytest.mark.parametrize("name", [name if name == "Q4_K" else slow(name) for name in FORMATS if "short" not in name])
def test_a_joined_gate_is_fused_and_its_stack_is_packed_a_few_experts_at_a_time(name, monkeypatch, on_cpu):
    quantization, inner, _ = FORMATS[name]
    b = ProgramBuilder()
    x, ends = b.placeholder("x", X), b.placeholder("ends", ENDS)
    stack, floats = add_stack(b, "gate_up", quantization, inner, 2 * COLUMNS)
    joined = b.add(GROUPED_LINEAR, TensorType(FLOAT32, (len(X), 2 * COLUMNS)), input=x, weight=stack, ends=ends)
    halves = b.call_operator(ops.aten.chunk.default, (joined, 2, -1))
    b.output(b.call_operator(ops.aten.sub.Tensor, tuple(halves)))
    program, counts = b.get_program(), []

    def deferred(weight):
        def rows(start, stop):
            counts.append(stop - start)
            return weight[start:stop]

        return Deferred(weight.shape, weight.dtype, rows)

    key, largest = max(program.weights.items(), key=lambda item: item[1].nbytes)
    monkeypatch.setattr(stacks, "BLOCK_BYTES", largest.nbytes // 2)
    run = exjax.compile(replace(program, weights={**program.weights, key: deferred(largest)}))
    assert counts == [2, 2, 1]
    assert [node.op for node in run.program.graph.nodes[0].args["graph"].nodes] == ["exjax.linear"]
    assert_close(np.asarray(run(X, ENDS)), np.subtract(*np.split(grouped_product(X, floats, ENDS), 2, 1)), 1e-5)


def test_experts_that_lie_apart_are_never_all_stacked(monkeypatch, on_cpu):
    b, floats, counts = ProgramBuilder(), normal(EXPERTS, COLUMNS, DEPTH) / 16, []
    x, ends = b.placeholder("x", X), b.placeholder("ends", ENDS)
    matrices = [b.placeholder(f"expert_{index}", matrix, InputKind.PARAMETER) for index, matrix in enumerate(floats)]
    stack = b.call_operator(ops.aten.stack.default, (matrices,))
    b.output(b.add(GROUPED_LINEAR, TensorType(FLOAT32, (len(X), COLUMNS)), input=x, weight=stack, ends=ends))
    write = Stacked.write
    monkeypatch.setattr(stacks, "BLOCK_BYTES", floats.nbytes // 2)
    monkeypatch.setattr(Stacked, "write", lambda *args: counts.append(len(args[-1])) or write(*args))
    assert_close(np.asarray(exjax.compile(b.get_program())(X, ENDS)), grouped_product(X, floats, ENDS), 1e-5)
    assert counts == [2, 2, 1]


@pytest.mark.slow
def test_a_lowered_program_is_saved_and_lowered_again(tmp_path, on_cpu):
    program, expected = gated_experts("int4")
    for native in (False, True, True):
        run = exjax.compile(program, native=native)
        assert_close(np.asarray(run(X, ENDS)), expected, 1e-4)
        assert ("exjax.linear" in ops_of(run.program)) == native
        exjax.save(run.program, tmp_path / f"{id(run)}.exjax")
        program = exjax.load(tmp_path / f"{id(run)}.exjax", verify=True)


def native_stacks(run):
    return sum(isinstance(getattr(node.plan, "layer", None), Experts) for node in run.program.graph.walk())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("gpt_oss", "float32"), ("mixtral", "bfloat16")])
def test_a_models_experts_are_native_in_every_format(kind, dtype, on_cpu):
    model = tiny(kind, intermediate_size=64, initializer_range=0.1).to(getattr(torch, dtype))
    program, ids = exjax.from_transformers(model, generate=False, dtype=dtype), torch.tensor(prompts_of(9))
    tolerance = {"atol": 1e-4 if dtype == "float32" else 0.05, "rtol": 0}
    run = exjax.compile(program)
    assert native_stacks(run) == 4
    assert_same(run(input_ids=ids)["logits"], model(ids).logits.detach(), **tolerance)
    for scheme in ("int4-weights", "int8-dynamic"):
        quantized = exjax.quantize(program, None, scheme)
        native, plain = (exjax.compile(quantized, native=native) for native in (True, False))
        assert native_stacks(native) == 4
        assert ops_of(plain.program).count("exjax.narrow_grouped_linear") == 4
        logits = [np.float32(run(input_ids=ids)["logits"]) for run in (native, plain)]
        np.testing.assert_allclose(*logits, rtol=0, atol=0.05)
