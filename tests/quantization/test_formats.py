"""Half weights and GGUF's formats reach the native kernels, which read them as they are stored."""

import numpy as np
import pytest

import exjax
from exjax.ir import InputKind, ProgramBuilder, ops
from exjax_ir.quantization import DEQUANTIZE, Quantization
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.narrow import ARRAYS, ROUND
from tests.native.formats import BFLOAT16, narrow_weight
from tests.selection import slow
from tests.support import ops_of

FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
IDS, VOCABULARY, WIDTH = np.array([[3, 0, 1055]]), 1056, 512


def blocks(dtype, bits, group, scales=FLOAT32, has_offsets=False):
    return Quantization(dtype, bits, block=(1, group), scale_dtype=scales, offset_dtype=scales if has_offsets else None)


# A weight's quantization, and that of its tables.
FORMATS = {
    "bfloat16": (Quantization(BFLOAT16), None),
    "float16": (Quantization(FLOAT16), None),
    "Q5_0": (blocks(np.int8, 5, 32, FLOAT16), None),
    "Q4_1": (blocks(np.uint8, 4, 32, FLOAT16, has_offsets=True), None),
    "Q2_K": (blocks(np.uint8, 2, 16, has_offsets=True), blocks(np.uint8, 4, 16, FLOAT16)),
    "Q3_K": (blocks(np.int8, 3, 16), blocks(np.int8, 6, 16, FLOAT16)),
    "Q4_K": (blocks(np.uint8, 4, 32, has_offsets=True), blocks(np.uint8, 6, 8, FLOAT16)),
    "Q6_K": (blocks(np.int8, 6, 16), blocks(np.int8, 8, 16, FLOAT16)),
}


def add_weight(b, name, rows, quantization, inner):
    """Its float32 value in the graph, and its floats."""
    arrays, floats = narrow_weight(np.random.default_rng(len(name)), quantization, rows, WIDTH, inner)
    present = {part: array for part, array in zip(ARRAYS, arrays) if array is not None}
    parts = {part: b.placeholder(f"{name}_{part}", array, InputKind.BUFFER) for part, array in present.items()}

    def dequantized(input, quantization, **tables):
        type = TensorType(FLOAT32, quantization.unpacked_shape(input.tensor.shape))
        return b.add(DEQUANTIZE, type, input=input, quantization=quantization, dtype=FLOAT32, **tables)

    if quantization.is_fixed:
        return b.cast(parts["weight"], FLOAT32), floats
    tables = {part: parts[part] for part in ("scales", "offsets") if part in parts}
    if inner:
        tables = {part: dequantized(table, inner, scales=parts[f"super_{part}"]) for part, table in tables.items()}
    return dequantized(parts["weight"], quantization, **tables), floats


@pytest.mark.parametrize("name", ["float16", "Q4_K", "Q6_K", *map(slow, ["bfloat16", "Q5_0", "Q4_1", "Q2_K", "Q3_K"])])
def test_a_tied_table_and_a_gated_pair_are_read_as_they_are_stored(name, on_cpu):
    b, is_half = ProgramBuilder(), FORMATS[name][0].is_fixed
    ids = b.placeholder("ids", IDS)
    sizes = {"table": VOCABULARY, "gate": WIDTH, "up": WIDTH}
    (table, rows), (gate, gates), (up, ups) = (add_weight(b, *pair, *FORMATS[name]) for pair in sizes.items())

    def layers(x, *weights):
        x = x if is_half else b.add(ROUND, x.type, self=x, bits=16, group_size=32)
        return tuple(b.call_operator(ops.aten.linear.default, (x, weight)) for weight in weights)

    x = b.call_operator(ops.aten.embedding.default, (table, ids))
    b.output(layers(b.call_operator(ops.aten.mul.Tensor, layers(x, gate, up)), table))
    program = b.get_program()
    run = exjax.compile(program)

    x = rows[IDS].astype(np.float64)
    expected = ((x @ gates.T) * (x @ ups.T)) @ rows.T
    tolerance = (2e-6 if is_half else 1e-4) * np.abs(expected).max()
    np.testing.assert_allclose(run(IDS), expected, rtol=0, atol=tolerance)
    assert ops_of(run.program).count("exjax.linear") == 2
    before, after = (sum(weight.nbytes for weight in each.weights.values()) for each in (program, run.program))
    assert after <= (1.2 if name == "Q2_K" else 1.05) * before  # a table's integers take a byte each
