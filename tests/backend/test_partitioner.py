"""Models lowered with JaxPartitioner, and run from the .pte file."""

import copy

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import exjax
from exjax.executorch import JaxPartitioner
from tests.support import Fn, assert_same, delegate_count, ops_of


@torch.library.custom_op("exjax_backend_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def lower(model, args, partitioner=None, **options):
    exported = torch.export.export(copy.deepcopy(model), args, **options)
    return to_edge_transform_and_lower(exported, partitioner=[partitioner or JaxPartitioner()])


def loaded(lowered, folder):
    (folder / "model.pte").write_bytes(lowered.to_executorch().buffer)
    return exjax.load(folder / "model.pte")


def calls(lowered):
    names = (node.target.__name__ for node in lowered.exported_program().graph.nodes if node.op == "call_function")
    return [name for name in names if name != "getitem"]


def test_a_model_is_one_delegate_that_keeps_whole_ops_and_names(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 4), nn.LayerNorm(4)).eval()
    x = torch.randn(2, 2, 4, 4)
    lowered = lower(model, (x,))
    assert calls(lowered) == ["executorch_call_delegate"]
    assert lowered.exported_program().graph_module.lowered_module_0.backend_id == "JaxBackend"
    program = loaded(lowered, tmp_path)
    assert {"aten.linear.default", "aten.layer_norm.default"} <= set(ops_of(program))
    assert exjax.to_jax(program)[1].keys() == dict(model.named_parameters()).keys()
    assert_same((run := exjax.compile(program))(x), model(x))
    assert delegate_count(run) == 1


def test_ops_outside_core_aten_and_copies_are_delegated_too(tmp_path):
    model = Fn(lambda x: (x.t().contiguous().logcumsumexp(1) % 2, torch.empty(2).fill_(1) + x.median()))
    x = torch.tensor([[3.0, -1.0], [2.0, 5.5]])
    lowered = lower(model, (x,))
    assert calls(lowered) == ["executorch_call_delegate"]
    assert_same(exjax.compile(loaded(lowered, tmp_path))(x), model(x))


def test_dynamic_sizes_are_checked_as_the_export_stated_them(tmp_path):
    model = Fn(lambda x, y: (x + y).reshape(x.shape[0] * 3, 1))
    rows = {0: torch.export.Dim("rows", min=3, max=8)}
    run = exjax.compile(
        loaded(lower(model, (torch.ones(4, 3), torch.ones(4, 3)), dynamic_shapes=((rows, rows),)), tmp_path)
    )
    x = torch.arange(15.0).reshape(5, 3)
    assert_same(run(x, x), model(x, x))
    for wrong in [(x, x[:1]), (x[:2], x[:2]), (x[:, :2], x[:, :2]), (torch.ones(9, 3), torch.ones(9, 3))]:
        with pytest.raises(exjax.InputError):
            run(*wrong)


def test_a_branch_that_tracing_took_stays_guarded(tmp_path):
    model = Fn(lambda x: x * 2 if x.shape[0] % 2 else -x)
    rows = {0: torch.export.Dim.DYNAMIC(max=9)}
    run = exjax.compile(loaded(lower(model, (torch.ones(5),), dynamic_shapes=((rows,),)), tmp_path))
    assert run(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(exjax.InputError, match="the export requires"):
        run(torch.ones(4))


@pytest.mark.filterwarnings("ignore:Mutation on a buffer", "ignore:the .pte file holds no initial value")
def test_state_and_a_branch(tmp_path):
    def step(x, total):
        total.copy_((total + torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: -x, (x,))) * 2)
        return total + 1

    model = Fn(step, total=torch.zeros(2))
    lowered = lower(model, (torch.ones(2),))
    assert calls(lowered) == ["executorch_call_delegate"]
    run = exjax.compile(loaded(lowered, tmp_path))
    for x in (torch.ones(2), torch.full((2,), -3.0)):
        assert_same(run(x), model(x))


def test_an_op_without_a_kernel_stays_outside_unless_the_registry_has_one(tmp_path):
    model, x = Fn(lambda x: (triple(x + 1).relu(), x.cos())), torch.tensor([-2.0, 1.0])
    delegate = "executorch_call_delegate"
    assert calls(lower(model, (x,))) == [delegate, "exjax_backend_test.triple.default", delegate]
    registry = exjax.kernels.Registry()
    registry.register("exjax_backend_test.triple.default")(lambda x: x * 3)
    program = loaded(lower(model, (x,), JaxPartitioner(registry)), tmp_path)
    assert_same(exjax.compile(program, registry=registry)(x), model(x))


def test_one_tensor_as_two_examples_is_refused():
    x = torch.ones(2)
    with pytest.raises(exjax.UnsupportedError, match="one tensor as both"):
        lower(Fn(torch.sub), (x, x))
