"""How an array holds a tensor's elements: with its axes in some order, or in a form that a kernel has asked for."""

from typing import Any, Protocol, TypeAlias, runtime_checkable

Order: TypeAlias = tuple[int, ...]


class Packing(Protocol):
    """A hashable form for weights. Its methods take NumPy and JAX arrays alike, and `shape` is PyTorch's."""

    def array_shape(self, shape: Any) -> tuple[int, ...]: ...

    def pack(self, weight: Any) -> Any: ...

    def unpack(self, array: Any, shape: Any) -> Any: ...


@runtime_checkable
class GroupedPacking(Packing, Protocol):
    """One in which a weight's first dim is cut into `groups`, which can be packed a few at a time."""

    @property
    def groups(self) -> int: ...

    def write(self, array: Any, groups: range, weight: Any) -> None:
        """Packs those groups, of which `weight` has the rows, into a NumPy array that started as zeros."""


# An order of another rank than the tensor's, such as `()`, stands for PyTorch's own.
Layout: TypeAlias = Order | Packing


def convert(array: Any, current: Layout, wanted: Layout, shape: Any = None) -> Any:
    """The array in another layout. Only a packed one needs its tensor's `shape`."""
    if current == wanted:
        return array
    if not isinstance(current, tuple):
        return convert(current.unpack(array, shape), (), wanted)
    if not isinstance(wanted, tuple):
        return wanted.pack(convert(array, current, ()))
    logical = tuple(range(array.ndim))
    current, wanted = (order if len(order) == array.ndim else logical for order in (current, wanted))
    return array if current == wanted else array.transpose([current.index(dim) for dim in wanted])
