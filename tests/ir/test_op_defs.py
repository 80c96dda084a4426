import numpy as np
import pytest

from exjax.kernels import default_registry
from exjax.lowering.infer import infer_types
from exjax_ir.graph import Value
from exjax_ir.op_def import listed, op_def
from exjax_ir.schema import REQUIRED, op_names
from exjax_ir.traits import MEMBERS, ROLES, Trait
from exjax_ir.types import TensorType


@pytest.mark.parametrize("names", [*MEMBERS.values(), *ROLES.values()], ids=map(str, [*MEMBERS, *ROLES]))
def test_every_listed_op_exists(names):
    stems = {name.rpartition(".")[0] for name in op_names()}
    assert [name for name in listed(names) if name not in stems and op_def(name).is_custom] == []


@pytest.mark.parametrize(("trait", "dtype"), [(Trait.KEEPS_DTYPE, "float16"), (Trait.KEEPS_INTEGERS, "int16")])
def test_the_ops_that_are_said_to_keep_their_dtype_do(trait, dtype):
    """The readers take the trait's word for it, and do not ask the kernel."""
    type = TensorType(np.dtype(dtype), (2,))
    required = {"Tensor": Value("x", type), "Scalar": 2, "float": 0.5, "bool": False, "str?": "floor"}
    ops = [op for op in default_registry.names() if op_def(op).has(trait)]
    assert "aten.add.Tensor" in ops
    for op in ops:
        schema = op_def(op).schema
        given = {name: required[p.type] for name, p in schema.parameters.items() if p.default is REQUIRED}
        if required["Tensor"] in given.values():
            assert infer_types(op, schema.bind((), given)) == [type], op


def test_every_kernel_of_ours_is_for_a_defined_op():
    custom = {name for name in default_registry.names() if op_def(name).is_custom}
    # These are PyTorch's and transformers' own custom ops, which a file declares.
    assert {name.partition(".")[0] for name in custom - {"exjax.running_statistics.default"}} == {
        "torch_nn",
        "torchvision",
        "transformers",
    }


def test_roles_name_arguments_of_their_op():
    for definition in map(op_def, default_registry.names()):
        if roles := definition.roles:
            assert {roles.activation, roles.weight, roles.bias} - {None} <= definition.schema.parameters.keys()


@pytest.mark.parametrize(
    ("op", "trait", "holds"),
    [
        ("aten.conv_transpose2d.input", Trait.CONVOLUTION, True),
        ("aten.convolution_backward.default", Trait.CONVOLUTION, False),
        ("mine.convolution.default", Trait.CONVOLUTION, False),
        ("exjax.quantized_linear", Trait.PRODUCT, True),
        ("aten.upsample_linear1d.vec", Trait.PRODUCT, False),
        ("aten.add.Tensor", Trait.POINTWISE, True),
        ("aten.add_.Tensor", Trait.MUTATING, True),
        ("aten.slice.Tensor", Trait.VIEW, True),
        ("aten.rand.default", Trait.RANDOM, True),
        ("aten.where.default", Trait.HOST, True),
        ("aten.where.self", Trait.HOST, False),
    ],
)
def test_traits_do_not_follow_from_spelling(op, trait, holds):
    assert op_def(op).has(trait) == holds
