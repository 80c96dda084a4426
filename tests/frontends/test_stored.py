"""Tensors that are read from an array only while an op needs them."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import exjax
from exjax._support.deferred import Deferred
from exjax.frontends.pt2 import streaming
from exjax.frontends.pt2.stored import RepeatedRows, StoredTensor, stored
from exjax.frontends.transformers.widening import Widened


def watched(*shape, dtype=torch.float32):
    """A stored tensor of bfloat16 values, an ordinary one that equals it, and the ranges of rows that are read."""
    values, reads = np.random.default_rng(0).normal(size=shape).astype(ml_dtypes.bfloat16), []
    values.flags.writeable = False

    def rows(start, stop):
        reads.append((start, stop))
        return values[start:stop]

    return stored(Deferred(shape, values.dtype, rows), dtype), torch.tensor(values.astype("f4"), dtype=dtype), reads


REARRANGEMENTS = {
    "chunk": lambda x: x.chunk(3)[1],
    "columns": lambda x: x.split([1, 3], 1)[1].contiguous(),
    "transpose": lambda x: x.transpose(0, 2).contiguous(),
    "interleave": lambda x: x.reshape(3, 2, 4, 5).transpose(0, 1).reshape(x.shape),
    "experts": lambda x: torch.cat([torch.stack(x.unbind()[:3]), torch.stack(x.unbind()[3:])], 1),
    "rows": lambda x: torch.cat([x[4:], x[:1], x[2:]]),
    "last axis": lambda x: torch.stack([x, x], -1),
    "cast": lambda x: x.mT.half().float(),
}


@pytest.mark.parametrize("change", REARRANGEMENTS.values(), ids=REARRANGEMENTS)
def test_a_rearrangement_reads_nothing_and_gives_any_rows(change):
    tensor, plain, reads = watched(6, 4, 5)
    actual, expected = change(tensor), change(plain)
    array = actual.array
    assert not reads and array.dtype.itemsize == 2 and actual.dtype == expected.dtype
    assert torch.equal(actual.read(), expected)
    for start, stop in [(0, 1), (1, 2), (1, len(expected))]:
        np.testing.assert_array_equal(array[start:stop].astype("f4"), expected[start:stop])


def test_a_row_of_a_stack_reads_only_its_own_tensors():
    parts = [watched(4, 5) for _ in range(3)]
    torch.stack([tensor for tensor, _, _ in parts]).array[1:2]
    assert [reads for _, _, reads in parts] == [[], [(0, 4)], []]


IDS = torch.tensor([[3, 39], [3, 0]])
STREAMED = {
    "linear": lambda w, x: functional.linear(x, w),
    "bias": lambda w, x: functional.linear(x[0], w, x.new_ones(40)),
    "untransposed": lambda w, x: x.repeat(1, 1, 5) @ w,
    "batched": lambda w, x: x.bmm(w.view(2, 20, 8).mT),
    "grouped": lambda w, x: functional.grouped_mm(x[0], w.view(2, 20, 8).mT, offs=torch.tensor([1, 3]).int()),
    "embedding": lambda w, x: functional.embedding(IDS, w),
    "index": lambda w, x: w[-IDS],
    "index_select": lambda w, x: w.index_select(0, IDS[0]),
    "equal": lambda w, x: torch.tensor([w.equal(w), w[1:].equal(w[:-1])]),
}


@pytest.mark.parametrize("op", STREAMED.values(), ids=STREAMED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_weight_is_never_read_whole(op, dtype, monkeypatch):
    monkeypatch.setattr(streaming, "_PART", 56)
    monkeypatch.setattr(streaming, "_BLOCK", 24)
    (tensor, plain, reads), x = watched(40, 8, dtype=dtype), torch.randn(2, 3, 8).to(dtype)
    with Widened():
        actual = op(tensor, x)
    torch.testing.assert_close(actual, op(plain.float(), x.float()))
    assert max(stop - start for start, stop in reads) <= 7


def test_an_index_past_a_large_table_is_an_index_error(monkeypatch):
    monkeypatch.setattr(streaming, "_BLOCK", 24)
    for index in (40, -1):
        with pytest.raises(IndexError):
            functional.embedding(torch.tensor([index]), watched(40, 8)[0])


def test_a_write_reaches_the_views_and_neither_the_array_nor_earlier_copies():
    tensor, plain, _ = watched(3, 4)
    row, before = tensor[1], [copy.deepcopy(tensor), tensor.double(), plain.clone()]
    for x in (tensor, plain):
        x.div_(3)
        x[:, 2] = 7
    assert torch.equal(tensor, plain) and row.tolist() == plain[1].tolist()
    assert torch.equal(before[0], before[2]) and torch.equal(before[1].float(), before[2])
    tensor.data = torch.ones(2)
    assert tensor.tolist() == [1, 1]


def test_a_program_holds_the_arrays_themselves_except_those_that_it_writes():
    model, weight = torch.nn.BatchNorm1d(3), np.array([1, 2, 3], np.float16)
    model.weight = torch.nn.Parameter(stored(weight, torch.float32))
    model.running_mean = stored(weight, torch.float32)
    assert isinstance(model.weight, StoredTensor)
    program = exjax.from_torch(model, (torch.ones(2, 3),))
    assert program.weights["weight"] is weight and program.weights["running_mean"].dtype == np.float32


@pytest.mark.parametrize("op", STREAMED.values(), ids=STREAMED)
def test_repeated_rows_act_as_the_matrix_that_they_stand_for(op, monkeypatch):
    monkeypatch.setattr(streaming, "_BLOCK", 24)
    distinct, choices, x = torch.randn(3, 8), torch.randint(3, [40]), torch.randn(2, 3, 8)
    tensor = stored(RepeatedRows(distinct.numpy(), choices.numpy()))
    torch.testing.assert_close(op(tensor, x), op(distinct[choices], x))
