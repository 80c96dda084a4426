"""Marking the results of a stretch of nodes whose backward the export has lost, so that their gradient is refused."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from exjax.frontends.common.builder import ImportBuilder
from exjax.frontends.common.variables import Variable, next_serial, variables_in
from exjax.frontends.common.views import is_differentiable
from exjax.passes.canonicalize.backwards import LOST_BACKWARD
from exjax_ir.graph import Value
from exjax_ir.traits import Trait


@dataclass(frozen=True)
class Loss:
    """Neighbouring nodes with an equal loss are one stretch; `call` tells stretches of one cause apart.

    With `is_custom`, any operand may have a gradient, also where the forward has no derivative, as `x > 0` has none.
    """

    cause: str
    call: Hashable = None
    is_custom: bool = True


@dataclass
class _Stretch:
    loss: Loss
    start: int
    writes: int
    serial: int
    inputs: list[Value]
    results: list[Variable] = field(default_factory=list)


class LostBackwards:
    """A stretch is either between markers, which may nest, or is told by `follow` node by node."""

    def __init__(self, builder: ImportBuilder) -> None:
        self._builder, self._tensors = builder, builder.tensors
        self._marked: list[_Stretch] = []
        self._followed: _Stretch | None = None

    def begin(self, loss: Loss, inputs: Sequence[Variable] = ()) -> None:
        self._marked.append(self._open(loss, inputs))

    def end(self) -> None:
        self._close(self._marked.pop())

    def follow(self, loss: Loss | None) -> None:
        """Before each node, with its loss."""
        if self._followed and self._followed.loss != loss:
            self._close(self._followed)
            self._followed = None
        if loss and not self._followed:
            self._followed = self._open(loss, ())

    def note(self, results: Sequence[Any]) -> None:
        """After each node. A result may be an older tensor, which is then no part of the stretch."""
        for stretch in filter(None, [*self._marked, self._followed]):
            stretch.results += [result for result in variables_in(results) if result.serial > stretch.serial]

    def mark(self, variable: Variable, loss: Loss) -> None:
        """One tensor alone."""
        variable.value = self._mark(variable.value, (), loss)

    def _open(self, loss: Loss, inputs: Sequence[Variable]) -> _Stretch:
        values = list(map(self._tensors.read, inputs))
        return _Stretch(loss, self._builder.position, len(self._tensors.writes), next_serial(), values)

    def _close(self, stretch: _Stretch) -> None:
        nodes = self._builder.since(stretch.start)
        made = {value for node in nodes for value in node.outputs}
        operands = [value for node in nodes if not node.has(Trait.SIZE) for value in node.inputs if value not in made]
        inputs = tuple(filter(is_differentiable, dict.fromkeys([*stretch.inputs, *operands])))
        # One value stands for all inputs, so that the marks grow no faster than the stretch.
        joined = (self._mark(inputs[0], inputs, stretch.loss),) if inputs and stretch.loss.is_custom else ()
        written = dict.fromkeys(self._tensors.writes[stretch.writes :])
        for root in written:
            root.version += 1  # so that its views are taken again, from the marked value
        for variable in dict.fromkeys([*written, *stretch.results]):
            is_current = variable.version == variable.root.version
            if is_current and variable.value in made and is_differentiable(variable.value):
                variable.value = self._mark(variable.value, joined, stretch.loss)

    def _mark(self, value: Value, inputs: tuple[Value, ...], loss: Loss) -> Value:
        return self._builder.add(LOST_BACKWARD, value.type, self=value, inputs=inputs, cause=loss.cause)
