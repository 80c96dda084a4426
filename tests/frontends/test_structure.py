import collections
import dataclasses
import types

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import exjax
from tests.support import Fn, assert_same, save

Pair = collections.namedtuple("Pair", "low high")
pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")
X = torch.tensor([1.0, -2.0])


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    hidden: torch.Tensor
    loss: torch.Tensor = None


torch.export.register_dataclass(Output, serialized_type_name="not_installed.Output")


class Nested(torch.nn.Module):
    def forward(self, x, extras, *, scale, use_cache=True):
        total = x + extras["a"] + extras["b"][1]
        return {"z": Output(total * scale, -x), "a": [Pair(x, total), None, 3, 2.5]}


ARGS, KWARGS = (X, {"b": (X + 1, X + 2), "a": X + 3}), {"use_cache": False, "scale": X * 2}


@pytest.fixture(scope="module", params=["file", "module"])
def run(request, tmp_path_factory):
    if request.param == "module":
        return exjax.compile(exjax.from_torch(Nested(), ARGS, KWARGS))
    return exjax.compile(exjax.load(save(Nested(), ARGS, tmp_path_factory.mktemp("nested") / "m.pt2", KWARGS)))


def test_results_have_the_models_structure(run):
    result = run(*ARGS, **KWARGS)
    assert_same(result, Nested()(*ARGS, **KWARGS))
    assert list(result) == ["z", "a"]
    assert result["a"][0]._fields == ("low", "high")
    record = result["z"]
    assert record.hidden is record["hidden"] is record[1] is record[-1]
    assert jax.tree.map(np.sum, record).hidden == 1


def test_arguments_go_by_name_in_any_order_and_fixed_ones_may_be_left_out(run):
    assert_same(run(scale=X * 2, extras={"a": X + 3, "b": [X + 1, X + 2]}, x=X), Nested()(*ARGS, **KWARGS))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (ARGS, {**KWARGS, "use_cache": True}, "fixed `use_cache` at False, but it is True"),
        (ARGS, {}, "`scale`.*is missing"),
        ((*ARGS, X), {}, "2 positional arguments, not 3; pass `use_cache`, `scale` by keyword"),
        (ARGS, {**KWARGS, "x": X}, "`x` is given both"),
        (ARGS, {**KWARGS, "scael": X}, "no argument `scael`"),
        ((X, {"a": X, "b": (X,)}), KWARGS, r"`extras\['b'\]` must be a tuple of 2"),
        ((X, X), KWARGS, "`extras` must be a dict"),
    ],
)
def test_a_wrong_call_is_explained(run, args, kwargs, message):
    with pytest.raises(exjax.InputError, match=message):
        run(*args, **kwargs)


def test_torchs_named_results_keep_their_fields():
    assert exjax.compile(exjax.from_torch(Fn(lambda x: x.max(0)), (X,)))(X).indices.item() == 0


def test_a_program_from_a_module_owns_its_weights():
    model = torch.nn.Linear(2, 2)
    program, expected = exjax.from_torch(model, (X,)), model(X)
    torch.nn.init.zeros_(model.weight)
    assert_same(exjax.compile(program)(X), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exjax.from_torch("model.pt2"), "takes a torch.nn.Module"),
        (lambda: exjax.from_torch(Fn(lambda x: x if x.sum() > 0 else -x), (X,)), "torch cannot export Fn"),
        (lambda: exjax.from_torch(torch.nn.ReLU(), (X,))(X), r"run = exjax.compile\(program\)"),
        (lambda: exjax.load(torch.nn.ReLU()), "use exjax.from_torch"),
        (lambda: exjax.compile(torch.nn.ReLU()), "expected a Program"),
        (lambda: exjax.compile(exjax.from_torch(torch.nn.ReLU(), (X,)), device="abacus"), "no device 'abacus'"),
        (lambda: exjax.compile(exjax.from_torch(torch.nn.ReLU(), (X,)), precision="low"), "precision must be one of"),
    ],
)
def test_misuse_of_the_api_is_explained(call, message, capsys):
    with pytest.raises(exjax.ExjaxError, match=message):
        call()
    assert "def forward" not in capsys.readouterr().err  # torch's graph so far


@pytest.mark.parametrize("kind", [Output, types.SimpleNamespace, dict])
def test_a_field_that_was_none_in_the_export_cannot_be_given(kind, tmp_path):
    model = Fn(lambda given: given.logits if given.loss is None else given.loss)
    exjax.save(exjax.load(save(model, (Output(X, X + 1),), tmp_path / "m.pt2")), tmp_path / "m.exjax")
    run = exjax.compile(exjax.load(tmp_path / "m.exjax"))
    assert_same(run(kind(logits=X, hidden=X, loss=None)), X)
    with pytest.raises(exjax.InputError, match=r"fixed `args_0.loss` at None"):
        run(kind(logits=X, hidden=X, loss=X))


def test_a_class_that_torch_can_flatten_is_taken():
    class Box:
        def __init__(self, items):
            self._items = items

    pytree.register_pytree_node(
        Box,
        lambda box: (box._items, None),
        lambda items, _: Box(items),
        flatten_with_keys_fn=lambda box: ([(pytree.SequenceKey(i), x) for i, x in enumerate(box._items)], None),
    )
    run = exjax.compile(exjax.from_torch(lambda box: box._items[0] - box._items[1], (Box([X, X + 1]),)))
    assert_same(run(Box([X * 3, X])), X * 2)
