"""A sweep of OpInfo: write to each result of each op, and read its inputs."""

import contextlib
import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import exjax
from exjax.frontends.common.sharing import recorded
from exjax_ir.schema import op_names, torch_schema
from tests.support import Fn, assert_same

QUICK = {"einsum", "to", "contiguous", "ravel", "cartesian_prod", "sum_to_size", "nn.functional.dropout", "resize_"}
SAMPLES = 8


def test_every_view_of_a_schema_is_recorded():
    views = {op for op in op_names() if op.startswith("aten.") and torch_schema(op).is_view}
    assert views <= recorded().keys()


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def write_and_read(info, sample, tensors, is_transposed):
    """The op's inputs, after a write to each of its results."""
    copies = [x.mT.contiguous().clone().mT if is_transposed and x.ndim > 1 else x.clone() for x in tensors]
    remaining = iter(copies)
    call = (sample.input, *sample.args), sample.kwargs
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), call)
    for index, result in enumerate(tensors_of(info.op(*args, **kwargs))):
        result.fill_(index + 77)
    return copies


def draw_calls(info):
    """Some calls that share memory in eager PyTorch, and some that do not."""
    torch.manual_seed(0)
    calls = {True: [], False: []}
    for sample, is_transposed in itertools.product(info.sample_inputs("cpu", torch.float32), (False, True)):
        tensors = tensors_of((sample.input, sample.args, sample.kwargs))
        with contextlib.suppress(RuntimeError):
            after = write_and_read(info, sample, tensors, is_transposed)
            calls[not all(map(torch.equal, after, tensors))].append((sample, tensors, is_transposed))
    return [call for found in calls.values() for call in found[:: len(found) // SAMPLES + 1] if call[1]]


@pytest.mark.parametrize(
    "info",
    [
        pytest.param(info, id=info.full_name, marks=() if info.name in QUICK else pytest.mark.slow)
        for info in op_db
        if torch.float32 in info.dtypes and "sparse" not in info.name
    ],
)
def test_a_write_to_a_result_reaches_the_inputs_that_it_does_in_torch(info):
    calls = draw_calls(info)
    model = Fn(lambda *given: [write_and_read(info, s, tensors, flag) for (s, _, flag), tensors in zip(calls, given)])
    inputs = tuple([x.clone() for x in tensors] for _, tensors, _ in calls)
    try:
        exported, expected = torch.export.export(model, inputs), model(*inputs)
        torch.testing.assert_close(exported.module()(*inputs), expected, equal_nan=True)
    except Exception as error:
        pytest.skip(f"torch cannot export it: {str(error)[:100]}")
    assert_same(exjax.compile(exjax.from_torch(exported))(*inputs), expected)
