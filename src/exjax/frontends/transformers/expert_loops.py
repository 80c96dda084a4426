"""Experts that a model loops over in its own code, outside transformers' interface for them, with fixed sizes.

One kind of loop splits sorted tokens by their counts, multiplies each part by its matrix of a stack, and joins the
parts. That becomes a grouped product. The other finds the chosen experts with `nonzero` and their tokens with `where`,
and adds up their results. There every expert gets every token, and the results that were not asked for are left out.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel


def fix_expert_loops(model: Any) -> None:
    """Changes the model, which must be a copy. The loops are in the innermost modules that know the experts' number."""
    for module in model.modules():
        counts = [getattr(part, "num_experts", None) for part in module.modules()]
        if isinstance(counts[0], int) and not any(counts[1:]) and not isinstance(module, PreTrainedModel):
            module.forward = _with_fixed_sizes(module.forward, counts[0])


def _with_fixed_sizes(forward: Callable[..., Any], count: int) -> Callable[..., Any]:
    @wraps(forward)
    def fixed(*args: Any, **kwargs: Any) -> Any:
        with _FixedSizes(count):
            return forward(*args, **kwargs)

    return fixed


@dataclass(frozen=True, eq=False)
class _Count:
    """Stands for the number of an expert's rows."""

    rows: Tensor


@dataclass(frozen=True, eq=False)
class _Part:
    """One expert's share of the rows, and the stack whose matrix it has been multiplied by, if any."""

    rows: Tensor
    counts: Tensor
    expert: int
    stack: Tensor | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented  # having this method lets a part reach `_FixedSizes`


class _FixedSizes(TorchFunctionMode):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.experts = experts
        self.is_chosen: dict[Tensor, Tensor] = {}  # for the indices that stand for a mask's true items
        self.taken_from: dict[Tensor, tuple[Tensor, int]] = {}  # for the matrices of a stack

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match getattr(function, "__name__", ""), args:
            case "nonzero", [hit] if hit.ndim == 1:  # with perhaps a last item for no expert
                return [[expert] for expert in range(self.experts)]
            case "where", [mask] if not kwargs:
                return self._every_index(mask)
            case "index_add_" | "index_add", [target, 0, index, rows] if index in self.is_chosen:
                return function(target, 0, index, rows.masked_fill(~self.is_chosen[index][:, None], 0), **kwargs)
            case "tolist", [counts] if counts.shape == (self.experts,):
                return [_Count(count) for count in counts]
            case "item", [count] if count.dtype == torch.int64:  # which is how an export does `tolist`
                return _Count(count)
            case "split", [rows, [_Count(), *_] as counts] if kwargs.get("dim", 0) == 0:
                stacked = torch.stack([count.rows for count in counts])
                return [_Part(rows, stacked, expert) for expert in range(len(counts))]
            case "__getitem__", [stack, int(expert)] if stack.ndim == 3:
                self.taken_from[matrix := stack[expert]] = stack, expert
                return matrix
            case "linear", [_Part(stack=None) as part, matrix] if self._is_own(matrix, part) and not kwargs:
                return replace(part, stack=self.taken_from[matrix][0])
            case "cat", [[_Part() as first, *_] as parts] if self._are_whole(parts) and kwargs.get("dim", 0) == 0:
                return _grouped_product(first)
        return function(*args, **kwargs)

    def _every_index(self, mask: Tensor) -> tuple[Tensor, ...]:
        ranges = [torch.arange(size, device=mask.device) for size in mask.shape]
        indices = tuple(grid.flatten() for grid in torch.meshgrid(ranges, indexing="ij"))
        self.is_chosen |= dict.fromkeys(indices, mask.flatten().bool())
        return indices

    def _is_own(self, matrix: Tensor, part: _Part) -> bool:
        return matrix in self.taken_from and self.taken_from[matrix][1] == part.expert

    def _are_whole(self, parts: list[_Part]) -> bool:
        """Whether these are all the parts of one product, in their order."""
        rows, stack = parts[0].rows, parts[0].stack
        is_one_product = stack is not None and all(part.rows is rows and part.stack is stack for part in parts)
        return is_one_product and [part.expert for part in parts] == list(range(self.experts))


def _grouped_product(part: _Part) -> Tensor:
    assert part.stack is not None
    importlib.import_module("transformers.integrations.moe")  # which registers the op
    return torch.ops.transformers.grouped_mm_fallback(part.rows, part.stack.mT, part.counts.cumsum(0).int())
