"""One tensor as several examples."""

import dataclasses
import zipfile
from collections import namedtuple

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, ShapesCollection

import exjax
from exjax.frontends.pt2 import samples
from exjax.testing import Tester
from tests.support import assert_same, ops_of, save

X = torch.tensor([1.0, 2.0])
Both = namedtuple("Both", "a b")
torch.utils._pytree._register_namedtuple(Both, serialized_type_name="test_examples.Both")


@dataclasses.dataclass
class Pair:
    a: torch.Tensor
    b: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="test_examples.Pair")


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([3.0, 4.0]))

    def forward(self, a, b):
        return a - b * self.weight


class Nested(nn.Module):
    def forward(self, items, both, *, pair):
        return items[0]["a"] - items[1]["a"] * 2 + both.a * 4 + both.b * 8 + pair.a * 16 + pair.b * 32


def nested(a, b, c, d, e, f):
    return ([{"a": a}, {"a": b}], Both(c, d)), {"pair": Pair(e, f)}


def test_from_torch_keeps_examples_apart_in_any_container():
    args, kwargs = nested(*(X * i for i in range(6)))
    assert_same(
        exjax.compile(exjax.from_torch(Nested(), *nested(*[X] * 6)))(*args, **kwargs), Nested()(*args, **kwargs)
    )


def test_an_example_may_be_a_weight_and_have_sizes_by_its_identity():
    model, shapes, rows = Difference(), ShapesCollection(), X.expand(3, 2)
    shapes[rows] = {0: Dim("rows")}
    run = exjax.compile(exjax.from_torch(model, (rows, model.weight), dynamic_shapes=shapes))
    assert_same(run(X.repeat(5, 1), X), model(X.repeat(5, 1), X))


@pytest.mark.slow
def test_compare_the_tester_and_flax_keep_examples_apart():
    report = exjax.compare(Difference(), (X, X), gradients=True)
    assert report.ok and {"gradient of input a", "gradient of input b"} <= {node.name for node in report.nodes}
    Tester(Difference(), (X, X)).export().run_method_and_compare_outputs(inputs=(X * 5, X), num_runs=2)
    assert_same(exjax.to_flax(Difference(), (X, X))(X * 5, X), Difference()(X * 5, X))


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    return save(Difference(), (X,), tmp_path_factory.mktemp("merged") / "model.pt2", {"b": X})


def test_a_file_that_lost_an_input_runs_only_where_both_are_equal(merged, tmp_path):
    exjax.save(exjax.load(merged), tmp_path / "model.exjax")
    program, x = exjax.load(tmp_path / "model.exjax"), X.numpy() * 5
    run, (apply, params, state) = exjax.compile(program), exjax.to_jax(program)
    once = jax.jit(lambda x: apply(params, state, x, b=x)[0])
    assert_same([run(x, b=x.copy()), apply(params, state, x, b=x.copy())[0], once(x)], [Difference()(X * 5, X * 5)] * 3)
    for call in run, lambda a, b: apply(params, state, a, b=b), jax.jit(lambda a, b: apply(params, state, a, b=b)):
        with pytest.raises(exjax.ExjaxError, match="one tensor as both `a` and `b`"):
            call(x, b=-x)


def test_a_file_without_samples_loads_and_too_many_are_refused(merged, tmp_path, monkeypatch):
    with zipfile.ZipFile(merged) as old, zipfile.ZipFile(tmp_path / "model.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, b"" if "sample_inputs" in name else old.read(name))
    assert list(exjax.load(tmp_path / "model.pt2").user_inputs) == ["a", "b"]
    monkeypatch.setattr(samples, "MAX_PICKLE_BYTES", 10)
    with pytest.raises(exjax.FormatError, match="sample inputs is larger than the limit"):
        exjax.load(merged, verify=True)


def test_samples_without_checksums_are_read(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        path = save(Difference(), (X, X), tmp_path / "model.pt2")
    assert "exjax.require_equal" in ops_of(exjax.load(path))


def programs(model, args, kwargs, folder):
    torch.export.save(exported := torch.export.export(model, args, kwargs), folder / "model.pt2")
    return exjax.from_torch(exported), exjax.load(folder / "model.pt2")


@pytest.mark.parametrize("first, second", [(0, 5), pytest.param(2, 3, marks=pytest.mark.slow)])
def test_only_the_inputs_that_were_one_tensor_must_be_equal(first, second, tmp_path):
    examples, values = list(torch.ones(6, 2)), [X * i for i in range(6)]
    examples[first] = examples[second]
    args, kwargs = nested(*values)
    values[first] = values[second]
    equal_args, equal_kwargs = nested(*values)
    for run in map(exjax.compile, programs(Nested(), *nested(*examples), tmp_path)):
        assert_same(run(*equal_args, **equal_kwargs), Nested()(*equal_args, **equal_kwargs))
        with pytest.raises(exjax.ExecutionError, match="one tensor as both"):
            run(*args, **kwargs)


def test_an_export_on_a_weight_is_refused_for_other_values(tmp_path):
    model = Difference()
    for run in map(exjax.compile, programs(model, (model.weight, X), {}, tmp_path)):
        with pytest.raises(exjax.ExecutionError, match="both `weight` and `a`"):
            run(X, X)


class Second(nn.Module):
    def forward(self, a, b):
        return b.add_(1) * 1


@pytest.mark.slow
def test_an_unused_view_of_another_example_is_no_loss_and_a_written_twin_is(tmp_path):
    x = X.clone()
    for run in map(exjax.compile, programs(Second(), (x.detach(), x), {}, tmp_path)):
        assert_same(run(np.zeros(2, "f4"), X.clone()), X + 1)
    with pytest.raises(exjax.UnsupportedError, match="writes to `b`"):
        programs(Second(), (x, x), {}, tmp_path)
