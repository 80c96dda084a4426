"""Which variable each of a method's slots stands for as its instructions run."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from exjax.frontends.common.variables import Variable
from exjax.frontends.pte.builder import MethodBuilder
from exjax.frontends.pte.container import Container
from exjax.frontends.pte.slots import References, TensorSlot
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import InputKind
from exjax_ir.types import TensorType

VIEW = "aten.view.default"


class Memory:
    """A static view has no instruction, so a slot that was never written is a view of the last one at its address."""

    def __init__(self, container: Container, slots: list[Any], inputs: Sequence[int]) -> None:
        self.container, self.builder = container, MethodBuilder(container.size)
        self.tensors = self.builder.tensors
        self._slots = slots
        self._numbers: ChainMap[int, Argument] = ChainMap()
        self._variables: ChainMap[int, Variable] = ChainMap()
        self._inputs: dict[int, Variable] = {}
        # The variables that were made in the branch or loop body that is being read; `None` outside one.
        self._local: set[Variable] | None = None
        # Weights and state come before the inputs; a later slot at one of their addresses is a view.
        self._weight_count = max(inputs, default=len(slots))
        self._owners: ChainMap[Any, int] = ChainMap()
        for index, slot in enumerate(slots[: self._weight_count]):
            if isinstance(slot, TensorSlot) and slot.address:
                self._owners.setdefault(slot.address, index)
        self.zeroed: list[str] = []
        self.weight_slots: dict[str, TensorSlot] = {}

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
        if isinstance(slot, TensorSlot):
            return self.tensors.read(self.variable(index, kind))
        return self._numbers.get(index, slot)

    def value(self, index: int) -> Value:
        """`read`, for a slot that must be a tensor."""
        return self.tensors.read(self.variable(index))

    def variable(self, index: int, kind: InputKind | None = None) -> Variable:
        slot, owner = self.tensor(index), self._owner(index)
        if owner not in self._variables and owner not in self._inputs:
            weight = self._weight(owner, kind)
            self._inputs[owner], self.weight_slots[weight.name] = self.builder.track(weight), self.tensor(owner)
        base = self._variables.get(owner) or self._inputs[owner]
        if owner == index or slot.is_dynamic or base.value.tensor.shape == slot.shape:
            return base
        return self.tensors.view(base, VIEW, base.value.tensor.with_shape(slot.shape), size=slot.shape)

    def target(self, index: int) -> Variable:
        """The variable of a slot that is about to be written in place."""
        variable = self.variable(index)
        if self._local is not None and variable.root not in self._local:
            raise UnsupportedError("a branch or a loop body writes to a tensor from outside it; clone that first")
        return variable

    def declare(self, index: int, input: Value) -> None:
        if isinstance(input.type, TensorType):
            self._inputs[index] = self.builder.track(input)
            self.bind(index, self._inputs[index])
        else:
            self.write(index, input)

    def write(self, index: int, value: Argument) -> None:
        """Memory is used again and again, so this makes a new tensor, unless the slot is an input or a weight."""
        if not isinstance(self.slot(index), TensorSlot):
            self._numbers[index] = value
        elif not isinstance(value, Value):
            raise FormatError(f"the file is damaged: value {index} is a tensor, but is given {value!r}")
        elif index in self._inputs and self.tensor(index).size:
            self.tensors.write(self.target(index), value)
        else:
            self.bind(index, variable := Variable(value))
            if self._local is not None:
                self._local.add(variable)

    def write_all(self, indices: Sequence[int], values: Iterable[Argument]) -> None:
        for index, value in zip(indices, values):
            self.write(index, value)

    def add(self, op: str, args: Mapping[str, Argument], outs: Sequence[int]) -> None:
        """Add a node whose results go to the slots `outs`, and have their types."""
        self.write_all(outs, self.builder.add_node(op, args, [self.type(index) for index in outs]).outputs)

    def bind(self, index: int, variable: Variable) -> None:
        self._variables[index] = variable
        if address := self.tensor(index).address:
            self._owners[address] = index

    def written_inputs(self) -> set[int]:
        return {index for index, variable in self._inputs.items() if variable.version}

    @contextmanager
    def nested(self) -> Iterator[list[Node]]:
        """For a branch or a loop body: gives its nodes, and forgets its writes afterwards."""
        scopes: list[ChainMap[Any, Any]] = [self._numbers, self._variables, self._owners]
        for scope in scopes:
            scope.maps.insert(0, {})
        outer, self._local = self._local, set()
        with self.builder.nested() as nodes:
            yield nodes
        for scope in scopes:
            del scope.maps[0]
        self._local = outer

    def _owner(self, index: int) -> int:
        slot = self.tensor(index)
        if index in self._variables or (slot.data is not None and index < self._weight_count):
            return index
        owner = self._owners.get(slot.address, index)
        return owner if (self.tensor(owner).dtype, self.tensor(owner).size) == (slot.dtype, slot.size) else index

    def _weight(self, index: int, kind: InputKind | None) -> Value:
        slot = self.tensor(index)
        if slot.data is not None:
            return self.builder.weight(slot.data, kind, slot.name)
        if not slot.size:
            return self.builder.weight(np.zeros(slot.shape, slot.dtype), InputKind.CONSTANT_TENSOR)
        if index >= self._weight_count or not slot.address:
            raise FormatError(
                f"value {index}, of sizes {slot.shape}, is read before it is written. The exporter does this when "
                "a loop body reshapes its input; export with ExecutorchBackendConfig(remove_view_copy=False)"
            )
        state = self.builder.weight(np.broadcast_to(np.zeros((), slot.dtype), slot.shape), InputKind.BUFFER, slot.name)
        self.zeroed.append(state.name)
        return state
