"""Which weights lie in which stack. All the methods of a program share its weights, and so its stacks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from exjax._support.deferred import Stacked
from exjax_ir.stacks import as_range, stack_name
from exjax_ir.types import TensorType


@dataclass
class Stacks:
    """`places` has, by the name of each stacked weight, that of its stack and its index there."""

    places: dict[str, tuple[str, int]] = field(default_factory=dict)

    def copy(self) -> "Stacks":
        return Stacks(dict(self.places))

    def claim(self, names: Sequence[str]) -> bool:
        """Makes a stack of these weights, unless they are a slice of one already. False if neither can be."""
        if places := [self.places[name] for name in names if name in self.places]:
            stacks, indices = zip(*places)
            return len(places) == len(names) and len(set(stacks)) == 1 and as_range(indices) is not None
        if stack := stack_name(names):
            self.places.update({name: (stack, index) for index, name in enumerate(names)})
        return stack is not None


def stacked_type(type: TensorType, length: int) -> TensorType:
    return TensorType(type.dtype, (length, *type.shape), (0, *(dim + 1 for dim in type.dim_order)))


def row_type(stack: TensorType) -> TensorType:
    return TensorType(stack.dtype, stack.shape[1:], tuple(dim - 1 for dim in stack.dim_order if dim))


def stacked_weight(weights: Sequence[Any], dtype: np.dtype) -> Stacked:
    """It takes no memory until it is read. It stays in the type that the weights are stored in, if they agree."""
    return Stacked(weights, weights[0].dtype if len({weight.dtype for weight in weights}) == 1 else dtype)
