import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exjax
from exjax.runtime.execution import executor, table
from tests.support import Fn, assert_same, delegate_count, needs_recent_torch, save


class Sizes(nn.Module):
    def forward(self, ids, mask, longer, doubled):
        length = ids.shape[1]
        scaled = (ids * mask).reshape(-1, length) / length**0.5
        return scaled + longer[1:] + doubled[::2] + torch.arange(length), ids.shape[0] * length // 2


def inputs(batch=2, length=5, mask=None, longer=None, doubled=None):
    shapes = (batch, length), (batch, mask or length), (longer or length + 1,), (doubled or 2 * length,)
    return tuple(map(torch.randn, shapes))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    batch, length = Dim("batch"), Dim("length", min=3, max=16)
    shapes = ({0: batch, 1: length}, {0: batch, 1: length}, {0: length + 1}, {0: 2 * length})
    return exjax.load(save(Sizes(), inputs(), tmp_path_factory.mktemp("sizes") / "m.pt2", dynamic_shapes=shapes))


@pytest.fixture
def compilations(monkeypatch):
    calls, original = [], executor.Region._compile
    monkeypatch.setattr(executor.Region, "_compile", lambda *args: calls.append(1) or original(*args))
    return calls


def test_each_shape_compiles_once_into_a_bounded_cache(program, compilations, monkeypatch):
    monkeypatch.setattr(table, "CACHED_SHAPES", 2)
    run, counts = exjax.compile(program), []
    for sizes in [(1, 3), (4, 16), (1, 3), (2, 5), (1, 3), (4, 16)]:
        args = inputs(*sizes)
        assert_same(run(*args), Sizes()(*args))
        counts.append(len(compilations))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_shapes_can_be_compiled_ahead(program, compilations):
    run, args = exjax.compile(program), inputs(3, 7)
    run.warm_up(*(jax.ShapeDtypeStruct(tuple(arg.shape), "float32") for arg in args))
    assert len(compilations) == 1
    assert_same(run(*args), Sizes()(*args))
    assert len(compilations) == 1


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"length": 9, "mask": 7}, "dim 1 of `mask` is 7, but must equal dim 1 of `ids`, 9"),
        ({"length": 17}, "dim 1 of `ids` is 17, but must be at most 16"),
        ({"length": 2}, "dim 1 of `ids` is 2, but must be at least 3"),
        ({"longer": 5}, r"dim 0 of `longer` is 5, but must be s\d+ \+ 1, where s\d+ is dim 1 of `ids`, 5"),
        ({"doubled": 11}, r"dim 0 of `doubled` is 11, but must be 2 \* s\d+"),
    ],
)
def test_a_broken_constraint_names_the_input_the_dim_and_the_rule(program, sizes, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.compile(program)(*inputs(**sizes))


def test_a_symbol_is_found_from_a_derived_size():
    shapes = {"args": ({0: 2 * Dim("half", max=4)},)}
    run = exjax.compile(exjax.from_torch(Fn(lambda x: x.view(2, -1)), (torch.ones(6),), dynamic_shapes=shapes))
    assert run(np.ones(8)).shape == (2, 4)
    for size, message in [(7, "for a whole number"), (10, "at most 8")]:
        with pytest.raises(exjax.InputError, match=message):
            run(np.ones(size))


def test_guards_are_checked():
    module, shapes = Fn(lambda a, b: a.flatten() + b), {"args": ({0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO})}
    run = exjax.compile(exjax.from_torch(module, (torch.ones(2, 3), torch.ones(6)), dynamic_shapes=shapes))
    assert run(np.ones((4, 2)), np.ones(8)).tolist() == [2] * 8
    with pytest.raises(exjax.InputError, match=r"dim \d of `args_\d`"):
        run(np.ones((4, 2)), np.ones(1))


def test_a_branch_on_a_size_is_guarded():
    module, shapes = Fn(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1), {"args": ({0: Dim.AUTO},)}
    run = exjax.compile(exjax.from_torch(module, (torch.ones(6),), dynamic_shapes=shapes))
    assert run(np.ones(3)).tolist() == [2] * 3
    with pytest.raises(exjax.InputError, match=r"requires .* % 3.*dim 0 of `args_0`, 4"):
        run(np.ones(4))


def test_an_integer_input_may_be_dynamic():
    module, shapes = Fn(lambda x, n: x.repeat(n)), {"args": (None, Dim.DYNAMIC)}
    run = exjax.compile(exjax.from_torch(module, (torch.ones(2), 3), dynamic_shapes=shapes))
    assert [run(np.ones(2), n).shape for n in (2, 5)] == [(4,), (10,)]


@pytest.mark.parametrize("decomposed", [False, True])
@needs_recent_torch
def test_convolution_and_pooling_sizes_are_dynamic(tmp_path, decomposed):
    class Net(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return F.interpolate(y, scale_factor=2), F.adaptive_avg_pool2d(y, 1).flatten(1)

    model = Net(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, groups=4), nn.MaxPool2d(2)).eval()
    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    path = save(model, (torch.ones(2, 3, 20, 24),), tmp_path / "m.pt2", decomposed=decomposed, dynamic_shapes=shapes)
    run = exjax.compile(exjax.load(path))
    for x in (torch.randn(1, 3, 17, 30), torch.randn(3, 3, 26, 19)):
        assert_same(run(x), model(x))
    assert delegate_count(run) == 1
