"""What each of a method's slots holds as its instructions run, as values of the IR."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from exjax.frontends.pte.builder import MethodBuilder
from exjax.frontends.pte.container import Container
from exjax.frontends.pte.slots import References, TensorSlot
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import InputKind
from exjax_ir.types import TensorType


class Memory:
    """A static view has no instruction, so a slot that was never written stands for the last one at its address."""

    def __init__(self, container: Container, slots: list[Any], inputs: Sequence[int]) -> None:
        self.container, self.builder = container, MethodBuilder(container.size)
        self._slots = slots
        # By slot: what it held when the method started, and what it holds now.
        self.initial: dict[int, Value] = {}
        self._current: ChainMap[int, Argument] = ChainMap()
        self._aliases: dict[int, int] = {}
        # Weights and state come before the inputs; a later slot at one of their addresses is a view.
        self._weight_count = max(inputs, default=len(slots))
        self._owners: ChainMap[Any, int] = ChainMap()
        for index, slot in enumerate(slots[: self._weight_count]):
            if isinstance(slot, TensorSlot) and slot.address:
                self._owners.setdefault(slot.address, index)
        self.zeroed: list[str] = []

    def slot(self, index: int) -> Any:
        if not 0 <= index < len(self._slots):
            raise FormatError(f"the file is damaged: it uses value {index} of {len(self._slots)}")
        return self._slots[index]

    def tensor(self, index: int) -> TensorSlot:
        if not isinstance(slot := self.slot(index), TensorSlot):
            raise FormatError(f"the file is damaged: value {index} is not a tensor")
        return slot

    def type(self, index: int) -> TensorType:
        """The type for a new value of this slot. The file does not say which dims of a dynamic tensor vary."""
        slot = self.tensor(index)
        sizes = (self.builder.unknown() if slot.is_dynamic and size > 1 else size for size in slot.shape)
        return TensorType(slot.dtype, tuple(sizes))

    def read(self, index: int, kind: InputKind | None = None) -> Argument:
        """`kind` is what the value is declared as, if it is a weight."""
        slot = self.slot(index)
        if isinstance(slot, References):
            if any(item != -1 and isinstance(self.slot(item), References | tuple) for item in slot.indices):
                raise FormatError("the file is damaged: a list holds a list")
            return tuple(None if item == -1 else self.read(item) for item in slot.indices)
        if not isinstance(slot, TensorSlot):
            return self._current.get(index, slot)
        owner = self._owner(index)
        value = self._current[owner] if owner in self._current else self._initial(owner, kind)
        return value if owner == index or slot.is_dynamic else self.builder.view(value, slot.shape)

    def write(self, index: int, value: Argument) -> None:
        self._current[index] = value
        self._aliases.pop(index, None)
        if address := getattr(self.slot(index), "address", None):
            self._owners[address] = index

    def update(self, index: int, value: Value, result: int) -> None:
        """Write in place. The slot `result` is from now on another name for `index`."""
        owner = self._owner(index)
        if owner not in self._current.maps[0] and len(self._current.maps) > 1:
            raise UnsupportedError("a branch or a loop body writes to a tensor from outside it; clone that first")
        if owner not in self._current:
            self.builder.make_state(self._initial(owner, InputKind.BUFFER))
        slot = self.tensor(owner)
        self._current[owner] = value if slot.is_dynamic else self.builder.view(value, slot.shape)
        if result != owner:
            self._aliases[result] = owner
            if address := self.tensor(result).address:
                self._owners[address] = owner

    def changed(self) -> dict[int, Value]:
        """The new value of each input and weight that has been written."""
        now = {index: self._current.get(index, before) for index, before in self.initial.items()}
        return {index: value for index, value in now.items() if value is not self.initial[index]}

    @contextmanager
    def nested(self) -> Iterator[list[Node]]:
        """For a branch or a loop body: gives its nodes, and forgets its writes afterwards."""
        outer = self._current, self._owners
        self._current, self._owners = self._current.new_child(), self._owners.new_child()
        with self.builder.nested() as nodes:
            yield nodes
        self._current, self._owners = outer

    def _owner(self, index: int) -> int:
        slot = self.tensor(index)
        if index in self._aliases:
            return self._aliases[index]
        if index in self._current or (slot.data is not None and index < self._weight_count):
            return index
        owner = self._owners.get(slot.address, index)
        if (self.tensor(owner).dtype, self.tensor(owner).size) == (slot.dtype, slot.size):
            return owner
        return index

    def _initial(self, index: int, kind: InputKind | None) -> Value:
        if index not in self.initial:
            slot = self.tensor(index)
            if slot.data is not None:
                self.initial[index] = self.builder.weight(slot.data, kind, slot.name)
            elif not slot.size:
                self.initial[index] = self.builder.weight(np.zeros(slot.shape, slot.dtype), InputKind.CONSTANT_TENSOR)
            elif index < self._weight_count and slot.address:
                zeros = np.broadcast_to(np.zeros((), slot.dtype), slot.shape)
                self.initial[index] = self.builder.weight(zeros, InputKind.BUFFER, slot.name)
                self.zeroed.append(self.initial[index].name)
            else:
                raise FormatError(
                    f"value {index}, of sizes {slot.shape}, is read before it is written. The exporter does this when "
                    "a loop body reshapes its input; export with ExecutorchBackendConfig(remove_view_copy=False)"
                )
        return self.initial[index]
