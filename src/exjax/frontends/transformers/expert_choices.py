"""A loop that finds the chosen experts with `nonzero` and their tokens with `where`, as one turn for all experts.

In that turn the rows are all the tokens' choices, sorted by expert. The first expert's matrices stand for the stacks
of all, and so each product with one is a grouped product.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from jax.tree import leaves
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from exjax.frontends import torch_private
from exjax_ir.errors import UnsupportedError


def grouped_product(rows: Tensor, stack: Tensor, counts: Tensor) -> Tensor:
    """The first `counts[0]` rows times the first K × N matrix of the stack, and so on."""
    importlib.import_module("transformers.integrations.moe")  # which registers the op
    return torch.ops.transformers.grouped_mm_fallback(rows, stack, counts.cumsum(0).int())


class _Every(int):
    """The loop's variable. As a number, which picks a module of a list, it is the first expert's."""

    experts: int

    def __new__(cls, experts: int) -> _Every:
        every = super().__new__(cls)
        every.experts = experts
        return every

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("a loop over experts computes with the expert's number, so it is no grouped product")

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __floordiv__ = __truediv__ = __mod__ = _refuse

    def __eq__(self, other: Any) -> bool:
        """A loop may skip the number after the last expert's, which stands for none."""
        return False if other == self.experts else self._refuse()

    def __ne__(self, other: Any) -> bool:
        return not self == other


@dataclass(frozen=True, eq=False)
class _Each:
    """What the loop takes to be one expert's tensor. Those of all the experts are along the stack's first axis."""

    stack: Tensor

    @property
    def T(self) -> _Each:
        return _Each(self.stack.mT)

    def squeeze(self, dim: int) -> _Each:
        return _Each(self.stack.squeeze(dim + 1 if dim >= 0 else dim))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented  # having this method lets it reach `OneTurn`


class _Choices(NamedTuple):
    """Sorted by expert. Those that no expert takes, as when it is full, come last."""

    indices: tuple[Tensor, ...]  # of each choice in the mask
    experts: Tensor
    is_taken: Tensor
    counts: Tensor  # for each expert


def _sorted_choices(mask: Tensor) -> _Choices:
    """The mask has [experts, a token's choices, tokens]."""
    taken = mask.flatten(1).bool().long()
    takers = taken.sum(0)
    torch_private.assert_async((takers <= 1).all(), "a token's choice goes to several experts")
    experts = taken.argmax(0)
    order = torch.where(takers > 0, experts, len(mask)).argsort(stable=True)
    tokens = mask.shape[2]
    return _Choices((order // tokens, order % tokens), experts[order], takers[order] > 0, taken.sum(1))


class OneTurn(TorchFunctionMode):
    """For one call of the module that has the loop."""

    def __init__(self, module: nn.Module, experts: int) -> None:
        super().__init__()
        self._module, self._name, self._experts = module, type(module).__name__, experts
        self._alike: dict[Tensor, list[Tensor]] = {}  # for a weight of the first expert, those of all
        self._choices: _Choices | None = None
        self._has_product = self._has_sum = False

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        # `total[token] += rows` would keep only one of a token's choices, now that all come in one turn.
        if self._choices and not self._has_sum and not kind:
            raise UnsupportedError(
                f"{self._name} loops over its experts, and does not add up their results with `index_add_(0, tokens, "
                "rows)`, which exjax needs in order to make grouped products"
            )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        match name, args:
            case "nonzero", [hit] if hit.ndim == 1:
                self._alike = self._weights_alike()
                return [[_Every(self._experts)]]
            case "__getitem__", [stack, _Every()]:
                return _Each(stack[: self._experts] if len(stack) > self._experts else stack)  # one more is for none
            case "__getitem__", [stack, [_Every()]]:
                return _Each(stack[: self._experts, None])
            case "where", [_Each(mask)] if mask.ndim == 3 and not self._choices:
                self._choices = _sorted_choices(mask)
                return self._choices.indices
            case "__get__", _ if not isinstance(result := function(*args), Tensor):  # such as a weight's dtype
                return result
        if (choices := self._choices) and (result := self._on_rows(choices, function, args, kwargs)) is not None:
            return result
        if any(isinstance(x, _Each | _Every) or self._is_first_experts(x) for x in leaves((args, kwargs))):
            raise UnsupportedError(
                f"{self._name} loops over its experts, and calls `{name}` on what differs among them, "
                "which exjax cannot make a grouped product of"
            )
        return function(*args, **kwargs)

    def _on_rows(self, choices: _Choices, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        def product(rows: Tensor, stack: Tensor) -> Tensor:
            self._has_product = True
            return grouped_product(rows, stack, choices.counts)

        name = getattr(function, "__name__", "")
        match name, [_Each(torch.stack(self._alike[x])) if self._is_first_experts(x) else x for x in args]:
            case "matmul", [Tensor(ndim=2) as rows, _Each(stack)] if not kwargs:
                return product(rows, stack)
            case "linear", [Tensor(ndim=2) as rows, _Each(stack), None] if not kwargs:
                return product(rows, stack.mT)
            case "linear", [Tensor(ndim=2) as rows, _Each(stack), _Each(biases)] if not kwargs:
                return product(rows, stack.mT) + biases[choices.experts]
            case "index_add_" | "index_add", [target, 0, index, Tensor() as rows] if index is choices.indices[-1]:
                if not self._has_product:  # so every token went to whichever module the loop took for the first
                    raise UnsupportedError(f"exjax cannot find the matrices of the experts of {self._name}")
                self._has_sum = True
                return function(target, 0, index, rows.masked_fill(~choices.is_taken[:, None], 0), **kwargs)
        return None

    def _is_first_experts(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) and operand in self._alike

    def _weights_alike(self) -> dict[Tensor, list[Tensor]]:
        """Where each expert is a module of its own."""
        alike = {}
        for holder in self._module.modules():
            children = list(holder.children()) if isinstance(holder, nn.ModuleList | nn.ModuleDict) else []
            # The list may end with something else, such as a dropout.
            if len(experts := [child for child in children if type(child) is type(children[0])]) == self._experts:
                if len({repr(expert) for expert in experts}) > 1:
                    raise UnsupportedError(f"the experts of {self._name} differ in their layers")
                for weights in zip(*([*expert.parameters(), *expert.buffers()] for expert in experts)):
                    alike[weights[0]] = list(weights)
        return alike
