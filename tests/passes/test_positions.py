"""A position from `.item()` stays on the device, unless something needs it on the host."""

import copy

import pytest
import torch

import exjax
from tests.support import Fn, assert_same


def bounded(at):
    start = at.item()
    torch._check(start >= 0)
    torch._check(start <= 4)
    return start


def write_slice(x, at, table):
    start = bounded(at)
    table[start : start + 2] = x
    return table * 2


def write_row(x, at, table):
    table[bounded(at)] += x[0]
    return table[bounded(at) + 1]


ON_DEVICE = {
    "slice": lambda x, at, table: table[(start := bounded(at)) : start + 2] * x,
    "narrow": lambda x, at, table: table.narrow(0, bounded(at), 2) * x,
    "write a slice": write_slice,
    "write a row": write_row,
}
ON_HOST = {
    "a size": lambda x, at, table: table[: bounded(at)].sum() + x,
    "a result too": lambda x, at, table: (table[start := bounded(at)], start),
    "perhaps past the end": lambda x, at, table: table[(start := bounded(at)) : start + 4].sum() + x,
}


@pytest.mark.parametrize("name", [*ON_DEVICE, *ON_HOST])
def test_positions(name):
    module, x = Fn((ON_DEVICE | ON_HOST)[name], table=torch.arange(18.0).view(6, 3)), torch.arange(6.0).view(2, 3)
    program = exjax.from_torch(copy.deepcopy(module), (x, torch.tensor(1)))
    run = exjax.compile(program)
    for at in map(torch.tensor, (0, 4, 2)):
        assert_same(run(x, at), module(x, at))
        with pytest.raises(exjax.ExecutionError, match="<= 4"):
            run(x, torch.tensor(5))
    is_one_function = [len(region.executables) for region in run._loaded.tables] == [1]
    assert is_one_function == (name in ON_DEVICE)
