import operator

import pytest
import torch

from exjax_ir.op_def import find_schema
from exjax_ir.schema import functional_schema, op_names
from exjax_kernels.registry import default_registry
from tests.support import assert_matches_torch, needs_recent_torch

OPS = sorted(name for name in default_registry.names() if "._foreach_" in name)


def sample(parameter, tensors):
    if parameter.name == "scalars" and parameter.type == "Tensor":
        return None
    by_type = {
        "Tensor[]": [x.flip(0) for x in tensors],
        "Scalar": 1.5,
        "Scalar[]": [0.5, 2],
        "Tensor": tensors[0][0, 0],
    }
    return by_type.get(parameter.type, parameter.default)


def test_every_foreach_op_has_a_kernel():
    schemas = (find_schema(name) for name in op_names() if "._foreach_" in name and not name.endswith("out"))
    assert {(functional_schema(schema) if schema.written else schema).op for schema in schemas} == set(OPS)


@needs_recent_torch
def test_every_overload_matches_pytorch():
    def everything(*tensors):
        results = []
        for name in OPS:
            args = {key: sample(parameter, tensors) for key, parameter in find_schema(name).parameters.items()}
            if args.get("scalars", 0) is not None:  # torch cannot export a tensor of scalars
                results.append(operator.attrgetter(name)(torch.ops)(args.pop("self"), **args))
        return results

    torch.manual_seed(0)
    assert_matches_torch(everything, torch.rand(2, 2), torch.rand(3, 3), native=False, atol=1e-5, rtol=1e-5)


def test_integers_are_promoted_item_by_item():
    assert_matches_torch(lambda *xs: torch._foreach_div(xs, 2), torch.arange(3), torch.ones(2, dtype=torch.float16))


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_optimizer_step_writes_its_lists(decomposed):
    def step(flat, bias, grad):
        parameters, grads = [flat[:2], flat[2:], bias], [grad[:2] * 1, grad[2:] * 1, grad.sum()]
        torch._foreach_mul_(grads, 1 / torch.stack(torch._foreach_norm(grads)).norm())
        torch._foreach_addcdiv_(parameters, grads, torch._foreach_exp(grads), [-0.1, -0.2, -0.3])
        torch._foreach_zero_(grads)
        return grads

    assert_matches_torch(step, torch.randn(5), torch.randn(()), torch.randn(5), decomposed=decomposed, calls=2)


def test_items_that_overlap_are_written_in_turn():
    def twice(x):
        torch._foreach_add_([x, x[1:], x], 1)
        return x * 2

    assert_matches_torch(twice, torch.zeros(3))
