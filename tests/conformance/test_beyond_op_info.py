"""Ops that no OpInfo sample can hold: those on sizes, assertions, packed sequences, and some of ExecuTorch's."""

import math
import operator

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import exjax
from exjax_ir.op_def import find_schema
from exjax_kernels import call
from exjax_kernels.context import Context
from exjax_kernels.registry import default_registry
from tests.support import Fn, assert_matches_torch, assert_same

aten = torch.ops.aten
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def kernel(op):
    """The op's plain kernel, as a function of the arguments in its schema."""

    def run(*args, **kwargs):
        arrays = [jnp.array(x.numpy()) if torch.is_tensor(x) else x for x in args]
        named = dict(zip(find_schema(op).parameters, arrays)) if args else {}
        return call.call_kernel(default_registry.candidates(op)[0], named | kwargs, Context())

    return run


@pytest.mark.parametrize("name", BINARY + COMPARISONS)
@pytest.mark.parametrize(("a", "b"), [(7, 3), (-7, 2), (3, 3)])
def test_arithmetic_on_sizes_is_pythons(name, a, b):
    actual, expected = kernel(f"operator.{name}")(a=a, b=b), getattr(operator, name)(a, b)
    assert type(actual) is type(expected)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("a", [2.5, 7])
def test_functions_of_a_number_are_pythons(a):
    functions = [abs, float, int, round, operator.neg, operator.not_, math.ceil, math.floor, math.trunc]
    for function in [*functions, math.sqrt, math.log2]:
        assert_same(kernel(f"operator.{function.__name__.rstrip('_')}")(a=a), function(a))
    for function in (min, max):
        assert_same(kernel(f"operator.{function.__name__}")(a=a, b=3), function(a, 3))


def test_sign_and_choice_of_sizes():
    np.testing.assert_equal(kernel("operator.pos")(a=-3), -3)
    np.testing.assert_equal([kernel("operator.ite")(b=b, t=4, f=5) for b in (True, False)], [4, 5])


def export_asking(op, *args, x):
    """The exporter answers such questions from sizes alone, so the op is put in place of a `sym_size` afterwards."""
    shapes = {"args": ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)}
    exported = torch.export.export(Fn(lambda x: x.shape[1]), (x,), dynamic_shapes=shapes)
    (node,) = [n for n in exported.graph.find_nodes(op="call_function", target=aten.sym_size.int) if n.args[1] == 1]
    node.target, node.args = op, (node.args[0], *args)
    node.meta["val"] = op(node.args[0].meta["val"], *args)
    return exported


@pytest.mark.parametrize(("op", "args"), [(aten.sym_numel.default, ()), (aten.sym_stride.int, (0,))])
def test_questions_about_a_dynamic_tensor(op, args):
    run = exjax.compile(exjax.from_torch(export_asking(op, *args, x=torch.zeros(3, 4, 2))))
    x = torch.zeros(5, 6, 2)
    assert_same(run(x), op(x, *args))


def test_a_question_that_the_export_has_answered_is_saved_and_verified(tmp_path):
    program = exjax.from_torch(Fn(lambda x: aten.sym_is_contiguous(x[x > 0])), (torch.randn(9),))
    exjax.save(program, tmp_path / "m.exjax")
    loaded = exjax.load(tmp_path / "m.exjax")
    assert [node.types for node in loaded.graph.nodes if node.op == "aten.sym_is_contiguous.default"] == [()]
    assert exjax.compile(loaded)(torch.ones(9)) is True
    assert_same(kernel("aten.sym_is_contiguous.default")(torch.ones(9)), True)


def test_the_stride_of_a_transposed_tensor_is_refused():
    with pytest.raises(exjax.UnsupportedError, match="contiguous"):
        exjax.from_torch(export_asking(aten.sym_stride.int, 1, x=torch.zeros(4, 3).T))


@pytest.mark.parametrize("op", [aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default])
def test_a_constrained_range_is_checked(op):
    def constrained(x):
        op(size := x.item(), min=3, max=9)
        return torch.ones(size)

    run = exjax.compile(exjax.from_torch(Fn(constrained), (torch.tensor(4),)))
    assert_same(run(torch.tensor(9)), torch.ones(9))
    with pytest.raises(exjax.ExecutionError):
        run(torch.tensor(10))


@pytest.mark.parametrize("batch_first", [False, True])
def test_packing_and_padding_sequences(batch_first):
    x, lengths = torch.randn(4, 4, 2), torch.tensor([3, 3, 2, 1])
    packed = aten._pack_padded_sequence(x, lengths, batch_first)
    ours = kernel("aten._pack_padded_sequence.default")(x.numpy(), lengths.numpy(), batch_first)
    padded = kernel("aten._pad_packed_sequence.default")(*ours, batch_first, 0.5, 5)
    for actual, expected in zip([*ours, *padded], [*packed, *aten._pad_packed_sequence(*packed, batch_first, 0.5, 5)]):
        np.testing.assert_array_equal(actual, expected)


def test_a_failed_factorization_raises():
    def checked(info):
        aten._linalg_check_errors(info, "linalg.cholesky", is_matrix=True)
        return info + 1

    run = exjax.compile(exjax.from_torch(Fn(checked), (torch.tensor(0, dtype=torch.int32),)))
    np.testing.assert_array_equal(run(np.zeros((), np.int32)), 1)
    with pytest.raises(exjax.ExecutionError, match="positive definite"):
        run(np.full((), 2, np.int32))


def test_quantized_add_of_a_scalar():
    operands = {"qa": jnp.array([10, 0, 127], "int8"), "a_scale": 0.5, "a_zero_point": 2, "b": 1.5}
    output = {"out_scale": 0.5, "out_zero_point": -3, "out_quant_min": -128, "out_quant_max": 120}
    # The sums are 5.5, 0.5 and 64.
    result = kernel("quantized_decomposed.add.scalar")(**operands, **output, out_dtype=np.dtype("int8"))
    np.testing.assert_array_equal(result, [8, -2, 120])


def test_narrow_from_a_tensor():
    for start in map(torch.tensor, (1, -3)):
        args = [torch.randn(3, 4), 1, start, 2]
        assert_same(kernel("aten.narrow.Tensor")(*args), aten.narrow.Tensor(*args))


def test_one_hot_counts_its_own_classes():
    """torch cannot export this form."""
    (on_host,) = (kernel for kernel in default_registry.kernels("aten.one_hot.default") if kernel.host)
    classes = torch.tensor([[3, 0], [1, 1]])
    result = call.call_kernel(on_host, {"self": classes.numpy(), "num_classes": -1}, Context())
    np.testing.assert_array_equal(result, aten.one_hot(classes))


@pytest.mark.parametrize(("name", "flags"), [("convolution", []), ("_convolution", [False] * 4)])
def test_a_convolution_that_no_pass_has_laid_out(name, flags):
    args = [torch.randn(2, 4, 6), torch.randn(6, 2, 3), torch.randn(6), [2], [1], [1], False, [0], 2, *flags]
    assert_same(kernel(f"aten.{name}.default")(*args), getattr(aten, name)(*args))


def test_batch_norm_with_update_before_it_is_made_functional():
    args = [torch.randn(4, 3, 2), torch.randn(3), torch.randn(3), torch.zeros(3), torch.ones(3), 0.1, 1e-5]
    actual = kernel("aten._batch_norm_with_update.default")(*args)
    assert_same(actual[:3], aten._batch_norm_with_update(*args)[:3])


def test_quantized_add_relu():
    a, b = jnp.array([10, 0, 127], "int8"), jnp.array([4, -9, 127], "int8")
    operands = {"a": a, "a_scale": 0.5, "a_zero_point": 2, "b": b, "b_scale": 0.25, "b_zero_point": 0}
    output = {"out_scale": 0.5, "out_zero_point": -3, "out_quant_min": -128, "out_quant_max": 127}
    # The sums are 5, -3.25 and 94.25.
    np.testing.assert_array_equal(kernel("quantized_decomposed.add_relu.default")(**operands, **output), [7, -3, 127])


def test_products_with_int8_weights():
    x, weight = jnp.array([[1.0, -2.0]]), jnp.array([[3, 4], [-5, 6]], "int8")
    scales = jnp.array([0.5, 0.25])
    floats = weight * scales[:, None]
    product = kernel("quantized_decomposed.mixed_mm.default")(x, weight, scales, None)
    linear = kernel("quantized_decomposed.mixed_linear.default")(x, weight, scales, None, None)
    np.testing.assert_array_equal(product, x @ floats)
    np.testing.assert_array_equal(linear, x @ floats.T)


def test_quantized_cast():
    result = kernel("quantized_decomposed.convert_element_type.no_fuse")(jnp.array([1.75, -1.75]), np.dtype("int32"))
    np.testing.assert_array_equal(result, np.array([1, -1], np.int32), strict=True)


def test_a_storage_offset_is_pytorchs_or_refused():
    def fixed(x):
        return x + aten.sym_storage_offset.default(x[2])

    def from_data(x, row):
        torch._check((index := row.item()) >= 0)
        torch._check(index < 3)
        return x + aten.sym_storage_offset.default(x[index])

    assert_matches_torch(fixed, torch.ones(3, 4))
    assert_matches_torch(from_data, torch.ones(3, 4), torch.tensor(2))


@pytest.mark.parametrize(("name", "bits"), [("byte", 8), ("4bit", 4), ("2bit", 2)])
def test_quantized_embeddings_that_state_a_dtype(name, bits):
    """A pass replaces them in a program, unless their dtypes are odd."""
    pytest.importorskip("executorch.exir.passes._quant_patterns_and_replacements")
    table = torch.randint(256, (7, 8)).to(torch.int8 if bits == 8 else torch.uint8)
    args = table, torch.rand(7, 2), None, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, torch.tensor([6, 0, 2])
    expected = getattr(torch.ops.quantized_decomposed, f"embedding_{name}").dtype(*args, dtype=torch.float32)
    assert_same(kernel(f"quantized_decomposed.embedding_{name}.dtype")(*args, dtype=np.dtype("float32")), expected)


def test_checks_that_an_export_seldom_keeps():
    x = torch.ones(3)
    assert_same(kernel("aten.sym_storage_offset.default")(x), aten.sym_storage_offset(x))
    assert_same(kernel("aten.sym_constrain_range.default")(9, 3, 9), aten.sym_constrain_range(9, min=3, max=9))
    with pytest.raises(exjax.ExecutionError, match="10 is outside the range"):
        kernel("aten.sym_constrain_range.default")(10, 3, 9)


def test_an_assertion_on_a_tensor():
    def checked(x):
        torch._assert_async(x.sum() > 0, "the sum must be positive")
        return x + 1

    run = assert_matches_torch(checked, torch.ones(2))
    with pytest.raises(exjax.ExecutionError, match="the sum must be positive"):
        run(-torch.ones(2))


def test_ops_that_the_samples_reach_only_in_another_spelling():
    def results(x, scale, zero_point, enabled):
        fake_quantize = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        return [
            aten.mT(x),
            aten.resize(x, [2, 2]),
            aten.new_empty(x, [2]).fill_(1),
            aten.adaptive_avg_pool1d(x, [3]),
            aten.linalg_qr(x),
            fake_quantize(x, scale, zero_point, enabled, -8, 7),
        ]

    parameters = torch.tensor([0.1]), torch.tensor([2], dtype=torch.int32), torch.tensor([1])
    assert_matches_torch(results, torch.randn(3, 4), *parameters, native=False)
