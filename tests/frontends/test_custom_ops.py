"""Custom ops that write to their arguments."""

import sys
from functools import partial

import numpy as np
import pytest
import torch

import exjax
from exjax.kernels import Registry
from tests.support import Fn, assert_same, save

X = torch.tensor([1.0, 2.0])


@torch.library.custom_op("writing::remember", mutates_args=("store",))
def remember(x: torch.Tensor, store: torch.Tensor) -> torch.Tensor:
    store += x
    return store * 2


@torch.library.custom_op("writing::scale", mutates_args=("tensors", "count"))
def scale(tensors: list[torch.Tensor], by: torch.Tensor, count: torch.Tensor | None = None) -> None:
    for tensor in tensors:
        tensor *= by
    if count is not None:
        count += 1


remember.register_fake(lambda x, store: torch.empty_like(x))


def remember_in_jax(x, store):
    return (store + x) * 2, store + x


def scale_in_jax(tensors, by, count=None):
    return [[tensor * by for tensor in tensors], *([] if count is None else [count + 1])]


def registry_of(remember=remember_in_jax, writes=("store",), scale_writes=("tensors", "count"), host=False):
    registry = Registry()
    registry.register("writing.remember.default", writes=writes, host=host)(remember)
    registry.register("writing.scale.default", writes=scale_writes, host=host)(scale_in_jax)
    return registry


def model():
    def forward(x, store, count):
        y = remember(x, store[1])
        remember(y, store[:, 0])
        scale([store[:1], store[1:]], x, count)
        scale([y], x)
        return y, store * 1, count * 1

    return Fn(forward, store=torch.ones(2, 2), count=torch.zeros(()))


def assert_runs_as_in_torch(run, module):
    assert_same([run(X), run(X)], [module(X), module(X)])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The model's `.pt2` file, by whether it is decomposed."""
    folder = tmp_path_factory.mktemp("custom")
    return {flag: save(model(), (X,), folder / f"{flag}.pt2", decomposed=flag) for flag in (False, True)}


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("options", [{}, {"host": True}, {"writes": None, "scale_writes": None}])
def test_kernels_return_what_their_ops_write(files, decomposed, options, tmp_path):
    exjax.save(exjax.load(files[decomposed]), tmp_path / "m.exjax")
    assert_runs_as_in_torch(exjax.compile(exjax.load(tmp_path / "m.exjax"), registry=registry_of(**options)), model())


def test_a_kernel_that_drops_a_write_is_refused():
    run = exjax.compile(exjax.from_torch(model(), (X,)), registry=registry_of(lambda x, store: x, writes=None))
    with pytest.raises(exjax.UnsupportedError, match="writes `store`, so its kernel must return 2 values"):
        run(X)


def test_without_the_ops_definition_a_write_is_made_or_refused(files, tmp_path, monkeypatch):
    silent = Fn(lambda x, store: (scale([store], x), store * 1)[1], store=torch.ones(2))
    paths = [
        save(silent, (X,), tmp_path / "silent.pt2"),
        files[True],
        save(Fn(remember, store=torch.ones(2)), (X,), tmp_path / "returning.pt2"),
    ]
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        programs = list(map(exjax.load, paths))
        runs = [exjax.compile(program, registry=registry_of()) for program in programs[:2]]
        with pytest.raises(exjax.UnsupportedError, match=r"returns nothing.*writes=\[...\], of tensors, by"):
            exjax.compile(programs[0], registry=registry_of(scale_writes=None))
        with pytest.raises(exjax.UnsupportedError, match="writes `store`, and the export does not record that"):
            exjax.compile(programs[2], registry=registry_of())
        with pytest.raises(exjax.UnsupportedError, match=r"writing.remember.default.* takes a buffer"):
            exjax.compile(programs[2], registry=registry_of(writes=None))
    # The op's definition is there now, and tells what the file did not.
    for lower in (exjax.compile, exjax.to_jax, partial(exjax.to_jax, trainable=False), exjax.to_stablehlo):
        with pytest.raises(exjax.UnsupportedError, match="writes `store`, and the export does not record that"):
            lower(programs[2], registry=registry_of(writes=None))
    assert_runs_as_in_torch(runs[0], silent)
    assert_runs_as_in_torch(runs[1], model())
    np.testing.assert_array_equal(X, [1, 2])
