"""A GPU reads narrow weights as they lie, and a token only its own experts. The values are computed on the CPU."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import exjax
from exjax.backends import make_target
from exjax.backends.gpu import experts, reductions
from exjax.ir import InputKind, ProgramBuilder, ops
from exjax.passes.pipeline import run_passes
from exjax_ir.quantization import DEQUANTIZE
from exjax_ir.types import TensorType
from exjax_kernels.context import Context
from exjax_kernels.xla.linalg.grouped import GROUPED_LINEAR
from exjax_kernels.xla.quantized import product
from exjax_kernels.xla.quantized.narrow import ARRAYS, ROUND, round_groups
from tests.devices import faults
from tests.devices.absent import GPU, TPU, lowered_for
from tests.native.formats import BFLOAT16, integers, narrow_weight
from tests.quantization.test_formats import FLOAT16, FLOAT32, blocks
from tests.quantization.test_formats import FORMATS as HALVES_AND_GGUF
from tests.selection import slow
from tests.support import ops_of

COLUMNS, DEPTH, EXPERTS = 12, 256, 4
FORMATS = HALVES_AND_GGUF | {
    "int8": (integers(8, scales=FLOAT32), None),
    "int4": (integers(4, 32), None),
    "int4 by row": (integers(4), None),
    "int8 with zero points": (integers(8, zero_points=np.int8), None),
    "int4 with zero points": (integers(4, 64, zero_points=FLOAT32), None),
    "uint8 with offsets": (blocks(np.uint8, 8, None, has_offsets=True), None),
    "Q8_0": (blocks(np.int8, 8, 32, FLOAT16), None),
    "groups within a word": (integers(4, 2), None),
}
TOLERANCES = {FLOAT32: 1e-5, FLOAT16: 2e-3, BFLOAT16: 2e-2}


@pytest.fixture(autouse=True)
def large_enough(monkeypatch):
    monkeypatch.setattr(reductions, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(experts, "_LEAST_HEIGHT", 1)


def normal(*shape, dtype=FLOAT32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def add_weight(b, name, dtype, *rows):
    """Its value in the graph, and its floats."""
    quantization, inner = FORMATS[name]
    arrays, floats = narrow_weight(np.random.default_rng(0), quantization, int(np.prod(rows)), DEPTH, inner)
    present = {part: array.reshape(*rows, -1) for part, array in zip(ARRAYS, arrays) if array is not None}
    parts = {part: b.placeholder(part, array, InputKind.BUFFER) for part, array in present.items()}

    def dequantized(input, quantization, **tables):
        type = TensorType(FLOAT32, quantization.unpacked_shape(input.tensor.shape))
        quantization = replace(quantization, block=(1,) * (len(rows) - 1) + quantization.block)
        return b.add(DEQUANTIZE, type, input=input, quantization=quantization, dtype=FLOAT32, **tables)

    tables = {part: parts[part] for part in ("scales", "zero_points", "offsets") if part in parts}
    if inner:
        tables = {part: dequantized(table, inner, scales=parts[f"super_{part}"]) for part, table in tables.items()}
    weight = dequantized(parts["weight"], quantization, **tables) if tables else parts["weight"]
    return b.cast(weight, dtype), np.float64(floats).reshape(*rows, DEPTH)


def linear_layers(name, dtype, counts, bits=16):
    """A program with a layer for each number of rows, its arguments, and its results."""
    b, xs = ProgramBuilder(), [normal(count, DEPTH, dtype=dtype) for count in counts]
    inputs = [b.placeholder(f"x{len(x)}", x) for x in xs]
    (weight, floats), bias = add_weight(b, name, dtype, COLUMNS), normal(COLUMNS, dtype=dtype)
    held = b.placeholder("bias", bias, InputKind.PARAMETER)
    inputs = [b.add(ROUND, x.type, self=x, bits=bits, group_size=32) for x in inputs]
    b.output(tuple(b.call_operator(ops.aten.linear.default, (x, weight, held)) for x in inputs))
    rounded = [np.asarray(round_groups(x, 8, 32)) if bits == 8 else x for x in xs]
    return b.get_program(), xs, [np.float64(x) @ floats.T + np.float64(bias) for x in rounded]


def grouped_product(x, stack, ends):
    ends = np.maximum.accumulate(np.clip(ends, 0, len(x)))
    parts = [x[start:stop] @ matrix.T for start, stop, matrix in zip((0, *ends), ends, stack)]
    return jnp.concatenate([*parts, jnp.zeros((len(x) - ends[-1], stack.shape[1]))])


def routings(count):
    """Even, all to one expert, uneven with rows left over, and ends that are out of order and range."""
    even, uneven = np.arange(1, 5) * count // 4, [1, 1, count // 2 + 1, count - 1]
    return [np.array(ends, np.int32) for ends in (even, [0, 0, 0, count], uneven, [-3, count - 1, 1, 2**31 - 1])]


def grouped_layer(name, dtype, count):
    b, x = ProgramBuilder(), normal(count, DEPTH, dtype=dtype)
    input, ends = b.placeholder("x", x), b.placeholder("ends", routings(count)[0])
    stack, floats = add_weight(b, name, dtype, EXPERTS, COLUMNS)
    b.output(b.add(GROUPED_LINEAR, TensorType(dtype, (count, COLUMNS)), input=input, weight=stack, ends=ends))
    return b.get_program(), x, floats


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype
    np.testing.assert_allclose(np.float64(actual), expected, rtol=0, atol=TOLERANCES[dtype] * np.abs(expected).max())


def compiled(program, **options):
    with lowered_for("gpu"):
        return exjax.compile(program, **options)


def products_of(function, *args):
    """The operands' types in each product of the function, which must have no loop."""
    built = GPU.build(function, *args)
    assert not faults.loops(built) and "ragged" not in built.text
    return [(each.left.dtype, each.right.dtype) for each in faults.products(built.text)]


QUICK = [("int4", BFLOAT16), ("int8", FLOAT32)]
CASES = [case if case in QUICK else slow(*case) for name in FORMATS for case in [(name, FLOAT32), (name, BFLOAT16)]] + [
    slow(name, FLOAT16) for name in ("float16", "int8", "Q4_K")
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_linear_layers(name, dtype):
    counts = (1, 17) if (name, dtype) in QUICK else (1, 3, 8, 17)
    program, xs, expected = linear_layers(name, dtype, counts)
    run = compiled(program)
    for actual, wanted in zip(run(*xs), expected, strict=True):
        assert_near(actual, wanted, dtype)
    assert ops_of(run.program) == ["exjax.narrow_linear"] * len(counts)
    if not FORMATS[name][0].is_fixed or dtype == FLOAT32:
        assert run.program.weights["weight"].dtype == program.weights["weight"].dtype


@pytest.mark.parametrize("name", ["Q4_K", *map(slow, ["int8", "int4", "Q5_0"])])
def test_a_small_matrix_is_read_a_weight_at_a_time(name, monkeypatch):
    monkeypatch.undo()
    program, xs, (expected,) = linear_layers(name, FLOAT32, [2])
    assert_near(compiled(program)(*xs), expected, FLOAT32)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
def test_an_input_is_still_rounded_to_bytes(dtype):
    program, xs, expected = linear_layers("int8", dtype, [1, 5], bits=8)
    for actual, wanted in zip(compiled(program)(*xs), expected, strict=True):
        assert_near(actual, wanted, dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "precision"), [("int8", BFLOAT16, "highest"), slow("int4", FLOAT32, "bfloat16")]
)
def test_under_vmap_a_row_goes_to_tensor_cores_in_half(name, dtype, precision):
    program, (x,), (expected,) = linear_layers(name, dtype, [1])
    apply, params, state = exjax.to_jax(program, platform="cuda", trainable=False, precision=precision)
    batched = jax.vmap(lambda x: apply(params, state, x)[0])
    assert products_of(batched, np.stack([x, x])) == [("bf16", "bf16")]
    assert_near(jax.jit(batched)(np.stack([x, x]))[1].astype(BFLOAT16), expected, BFLOAT16)


@pytest.mark.parametrize("dtype", [BFLOAT16, slow(FLOAT16)])
def test_a_tpu_multiplies_int8_weights_in_half(dtype):
    b, x, weight = ProgramBuilder(), normal(3, DEPTH, dtype=dtype), normal(64, DEPTH, dtype=dtype)
    operands = b.placeholder("x", x), b.placeholder("weight", weight, InputKind.PARAMETER)
    b.output(b.call_operator(ops.aten.linear.default, operands))
    program = exjax.quantize(b.get_program(), scheme="int8-weights", report=None)
    expected = np.float64(exjax.compile(program, native=False)(x))
    with TPU.building(runs=True) as built:
        run = exjax.compile(program)
        assert_near(run(x), expected, dtype)
    assert "exjax.quantized_linear" in ops_of(run.program)
    assert faults.products(built[0].text) and not faults.wide_products(built[0].text)


@pytest.mark.parametrize(
    ("name", "dtype", "count"),
    [
        ("int4", BFLOAT16, 3),
        *(slow(name, FLOAT32, count) for name in FORMATS for count in (3, 70)),
        *(slow(name, BFLOAT16, count) for name in ("bfloat16", "int8", "Q4_K") for count in (3, 70)),
    ],
)
def test_narrow_experts(name, dtype, count):
    program, x, floats = grouped_layer(name, dtype, count)
    run = compiled(program)
    for ends in routings(count):
        assert_near(run(x, ends), grouped_product(np.float64(x), floats, ends), dtype)
    assert ops_of(run.program) == ["exjax.narrow_grouped_linear"]


@pytest.mark.parametrize(
    ("count", "depth", "axis"), [(2, 2048, 1), slow(3, 768, 0), slow(200, 1024, 1), slow(2, 1001, 0)]
)
def test_products_of_bytes_are_exact_in_floats(count, depth, axis):
    x, weight = (np.random.default_rng(size).integers(100, 128, (size, depth), np.int8) for size in (count, 5))
    actual = jax.jit(product._in_floats, static_argnums=2)(x, weight if axis else weight.T, axis)
    np.testing.assert_array_equal(actual, np.int32(x) @ np.int32(weight).T)


def test_a_k_by_n_weight_is_transposed_once_and_torch_s_own_int8_product_is_served():
    b, x, weight, bias = ProgramBuilder(), normal(1, 8), normal(8, 4), normal(4)
    integers, scales = np.arange(-6, 6, dtype=np.int8).reshape(3, 4), normal(3)
    arrays = {"bias": bias, "weight": weight, "integers": integers, "scales": scales}
    input, held = b.placeholder("x", x), [b.placeholder(*pair, InputKind.BUFFER) for pair in arrays.items()]
    hidden = b.call_operator(ops.aten.addmm.default, (held[0], input, held[1]))
    b.output(b.call_operator(ops.aten._weight_int8pack_mm.default, (hidden, *held[2:])))
    run = compiled(b.get_program())
    assert_near(run(x), (x @ weight + bias) @ integers.T * scales, FLOAT32)
    assert ops_of(run.program) == ["aten.linear.default", "aten._weight_int8pack_mm.default"]
    assert sorted(array.shape for array in run.program.weights.values()) == [(3,), (3, 4), (4,), (4, 8)]


def test_a_tpu_multiplies_narrow_experts_in_half():
    program, x, floats = grouped_layer("int4", BFLOAT16, 3)
    with TPU.building(runs=True) as built:
        ends = routings(3)[2]
        assert_near(exjax.compile(program)(x, ends), grouped_product(np.float64(x), floats, ends), BFLOAT16)
    assert faults.product_types(built[0].text) == {("bf16", "bf16")}


def grouped_linear(x, stack, ends):
    return experts.grouped_linear(x, stack, ends, Context("gpu"))


@pytest.mark.parametrize(("count", "dtype"), [(70, FLOAT32), slow(70, BFLOAT16), slow(3, FLOAT32), slow(9, BFLOAT16)])
def test_the_gradients_of_experts(count, dtype):
    """Small whole numbers leave nothing to round."""
    shapes, rng = [(count, 5), (EXPERTS, 3, 5), (count, 3)], np.random.default_rng(0)
    x, stack, cotangent = (rng.integers(-1, 2, shape).astype(dtype) for shape in shapes)

    @jax.jit
    def ours(ends):
        rows = jnp.where(np.arange(count)[:, None] < ends.max(), x, np.nan)  # those of no expert may hold anything
        result, backward = jax.vjp(lambda x, stack: grouped_linear(x, stack, ends), rows, stack)
        return result, *backward(cotangent)

    for ends in routings(count):
        chosen = np.searchsorted(np.maximum.accumulate(ends), np.arange(count), "right")[:, None] == np.arange(EXPERTS)
        a, w, g = map(np.float32, (x, stack, cotangent))
        formulas = {"re,rk,enk->rn": (a, w), "re,rn,enk->rk": (g, w), "re,rn,rk->enk": (g, a)}
        for actual, (formula, operands) in zip(ours(ends), formulas.items(), strict=True):
            np.testing.assert_array_equal(np.float32(actual), np.einsum(formula, chosen, *operands))


def test_float32_experts_are_served():
    b, x, stack = ProgramBuilder(), normal(2, 8), normal(EXPERTS, 3, 8)
    args = {"input": b.placeholder("x", x), "ends": b.placeholder("ends", ends := routings(2)[0])}
    weight = b.placeholder("stack", stack, InputKind.PARAMETER)
    b.output(b.add(GROUPED_LINEAR, TensorType(FLOAT32, (2, 3)), weight=weight, **args))
    assert_near(compiled(b.get_program())(x, ends), grouped_product(x, stack, ends), FLOAT32)


def test_experts_are_trained_in_half_with_no_loop_and_twice_the_rows_work_at_most():
    shapes = [((4096, 64), BFLOAT16), ((16, 32, 64), BFLOAT16), ((16,), np.int32)]
    args = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    gradient = jax.grad(lambda *args: (grouped_linear(*args).astype(np.float32) ** 2).sum(), (0, 1))
    assert set(products_of(gradient, *args)) == {("bf16", "bf16")}
    assert jax.jit(grouped_linear).lower(*args).cost_analysis()["flops"] < 2.2 * (2 * 4096 * 32 * 64)


@pytest.mark.parametrize("platform", ["gpu", slow("tpu")])
def test_a_stack_that_a_mesh_splits_keeps_its_dims(platform):
    program, _, _ = grouped_layer("Q4_K", BFLOAT16, 3)
    graph = run_passes(program, make_target(None, platform, kept=frozenset(program.weights), delegates=False)).graph
    (node,) = (node for node in graph.nodes if node.op == "exjax.narrow_grouped_linear")
    assert {node.args[name] for name in ARRAYS if node.args[name]} == set(program.weight_inputs.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bfloat16", "int4", "Q4_K"])
def test_what_was_lowered_for_a_gpu_runs_on_the_cpu(name):
    program, xs, (expected,) = linear_layers(name, BFLOAT16, [2])
    assert_near(exjax.compile(compiled(program).program)(*xs), expected, BFLOAT16)
