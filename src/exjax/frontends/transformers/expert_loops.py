"""Experts that a model loops over in its own code, outside transformers' interface for them, with fixed sizes.

One kind of loop splits sorted tokens by their counts, multiplies each part by its matrix of a stack, and joins the
parts. That becomes a grouped product. The other finds the chosen experts with `nonzero` and their tokens with `where`,
and adds up their results. `expert_choices.py` makes grouped products of that.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from exjax.frontends.transformers.expert_choices import OneTurn, grouped_product


def fix_expert_loops(model: Any) -> None:
    """Changes the model, which must be a copy. The loops are in the innermost modules that know the experts' number."""
    for module in model.modules():
        counts = [getattr(part, "num_experts", None) for part in module.modules()]
        if isinstance(counts[0], int) and not any(counts[1:]) and not isinstance(module, PreTrainedModel):
            module.forward = _with_fixed_sizes(module, counts[0])


def _with_fixed_sizes(module: Any, count: int) -> Callable[..., Any]:
    forward = module.forward

    @wraps(forward)
    def fixed(*args: Any, **kwargs: Any) -> Any:
        with _Splitting(count), OneTurn(module, count):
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
        return NotImplemented  # having this method lets a part reach `_Splitting`


class _Splitting(TorchFunctionMode):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.experts = experts
        self.taken_from: dict[Tensor, tuple[Tensor, int]] = {}  # for the matrices of a stack

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match getattr(function, "__name__", ""), args:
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
                assert first.stack is not None
                return grouped_product(first.rows, first.stack.mT, first.counts)
        return function(*args, **kwargs)

    def _is_own(self, matrix: Tensor, part: _Part) -> bool:
        return matrix in self.taken_from and self.taken_from[matrix][1] == part.expert

    def _are_whole(self, parts: list[_Part]) -> bool:
        """Whether these are all the parts of one product, in their order."""
        rows, stack = parts[0].rows, parts[0].stack
        is_one_product = stack is not None and all(part.rows is rows and part.stack is stack for part in parts)
        return is_one_product and [part.expert for part in parts] == list(range(self.experts))
