"""The ops that take a model's large weights, on a block of a stored tensor at a time.

Read whole, the head of a vocabulary of 150,000 tokens would take 2 GB in float32.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# transformers exports the second, except in bfloat16.
_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_PART = 2**24  # items that are read before their pages are released
_BLOCK = 2**19  # items that are widened and multiplied while they are in the processor's cache


def in_blocks(op: Any, args: Sequence[Any], kwargs: dict[str, Any], stored: type) -> Any:
    """The op's result, or `None` if it needs the whole of its operands of the class `stored`."""

    def is_large(x: Any) -> bool:
        return isinstance(x, stored) and x.numel() > _BLOCK  # type: ignore[attr-defined]

    match args:
        case x, weight if op is aten.mm.default and is_large(weight):
            return _product(x, weight).to(x.dtype)
        case bias, x, weight if op is aten.addmm.default and is_large(weight) and not kwargs:
            return (_product(x, weight) + bias).to(x.dtype)
        case x, weights if op is aten.bmm.default and is_large(weights) and len(x) == len(weights):
            return torch.stack([rows @ weight for rows, weight in zip(x, weights)])
        case x, weights, ends if op.name() in _GROUPED and is_large(weights) and not kwargs:
            return _grouped_product(x, weights, ends) if (x.ndim, weights.ndim) == (2, 3) else None
        case table, ids, *_ if op is aten.embedding.default and is_large(table):
            return _rows(table, ids, least=0)
        case table, int(0), ids if op is aten.index_select.default and is_large(table):
            return _rows(table, ids.reshape(-1), least=0)
        case table, [Tensor() as ids] if op is aten.index.Tensor and is_large(table):
            return None if ids.dtype in (torch.bool, torch.uint8) else _rows(table, ids, least=-len(table))
        case a, b if op is aten.equal.default and is_large(a) and is_large(b):
            pairs = zip(_parts(a, _PART), _parts(b, _PART))
            return a.array is b.array or (a.shape == b.shape and all(x.read().equal(y.read()) for x, y in pairs))
    return None


def _parts(matrix: Any, size: int) -> Sequence[Any]:
    return matrix.split(max(size * len(matrix) // matrix.numel(), 1))


def _product(x: Tensor, weight: Any) -> Tensor:
    """Summed in float32 at least, as torch sums half types. The blocks are rows of the weight as it lies."""
    if x.dtype != weight.dtype or x.shape[1] != len(weight):
        raise RuntimeError(f"{x.dtype}{list(x.shape)} cannot be multiplied by {weight.dtype}{list(weight.shape)}")
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    has_output_rows = weight.stride(0) < weight.stride(1)  # as a linear layer's has
    return _by_outputs(x, weight.t()) if has_output_rows else _by_inputs(x, weight)


def _by_outputs(x: Tensor, matrix: Any) -> Tensor:
    if repeated := matrix.repeated_rows():
        distinct, choices = repeated
        return (x @ distinct.to(x.dtype).t())[:, choices]
    return torch.cat([x @ block.t() for block in _blocks(matrix, x.dtype)], 1)


def _by_inputs(x: Tensor, matrix: Any) -> Tensor:
    if repeated := matrix.repeated_rows():
        distinct, choices = repeated
        return x.new_zeros(len(x), len(distinct)).index_add_(1, choices, x) @ distinct.to(x.dtype)
    total, start = x.new_zeros(len(x), matrix.shape[1]), 0
    for block in _blocks(matrix, x.dtype):
        total.addmm_(x[:, start : start + len(block)], block)
        start += len(block)
    return total


def _blocks(matrix: Any, dtype: torch.dtype) -> Iterator[Tensor]:
    for part in _parts(matrix, max(_PART, matrix.least_read)):
        yield from (block.to(dtype) for block in _parts(part.peek(), _BLOCK))
        part.release()


def _grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Only the experts that have rows are read."""
    result, bounds = x.new_zeros(len(x), weights.shape[2]), [0, *ends.tolist()]
    for expert, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start < end:
            result[start:end] = x[start:end] @ weights[expert]
    return result


def _rows(table: Any, ids: Tensor, least: int) -> Tensor:
    distinct, places = ids.unique(return_inverse=True)
    rows = torch.empty(len(distinct), *table.shape[1:], dtype=table.dtype)
    for place, row in enumerate(distinct.tolist()):
        if not least <= row < len(table):
            raise IndexError(f"index {row} is out of range for a table of {len(table)} rows")
        rows[place] = table[row].read()
    return rows[places]
