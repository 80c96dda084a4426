"""Building a program whose inputs and weights may be written."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exjax.frontends.common.functionalize import Functionalizer
from exjax.frontends.common.storage import AS_STRIDED
from exjax.frontends.common.strides import Strides
from exjax.frontends.common.variables import Variable
from exjax_ir.builder import ProgramBuilder
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import InputKind, InputSpec, OutputKind
from exjax_ir.types import TensorType


class ImportBuilder(ProgramBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.tensors = Functionalizer(self)
        self._tracked: dict[Variable, Value] = {}

    def track(self, input: Value, strides: Strides | None = None) -> Variable:
        """The variable through which an input or a weight is read and written."""
        variable = Variable(input, strides)
        self._tracked[variable] = input
        return variable

    def written(self) -> dict[Variable, InputSpec]:
        tracked = ((variable, self._specs[input]) for variable, input in self._tracked.items())
        reached = set(self.tensors.writes)
        return {v: spec for v, spec in tracked if self._is_written(v, spec, v in reached)}

    def _is_written(self, variable: Variable, spec: InputSpec, is_reached: bool) -> bool:
        """A write that reaches it only at some sizes counts too, except that a parameter must stay one to train."""
        may_be_written = spec.kind is not InputKind.PARAMETER and is_reached
        return variable.is_written or may_be_written or bool(variable.doubt) or self._is_rearranged(variable, spec)

    def _is_rearranged(self, variable: Variable, spec: InputSpec) -> bool:
        """Whether `t_` or its kin has left other elements in an input's places. A caller's array keeps its shape."""
        latest, is_weight = variable.latest, spec.kind is not InputKind.USER_INPUT
        if latest.root is variable and latest.strides == variable.strides:
            return False
        if is_weight and latest.value.type != variable.value.type:
            raise UnsupportedError(
                f"{spec.name!r} is {variable.value.type}, and each call changes its shape in place, first to "
                f"{latest.value.type}; use the op that returns a view, such as t() for t_()"
            )
        readers = variable.layout_readers
        if is_weight and (AS_STRIDED in readers or (readers and self.tensors.writes)):
            raise UnsupportedError(
                f"each call changes the strides of {spec.name!r} in place, and {min(readers)} depends on them; "
                "use copy_() to rearrange it"
            )
        return latest.value.type == variable.value.type

    def finish(self, results: Sequence[Argument]) -> None:
        """Output the results, and the last value of each input that was written. A weight that was written is state."""
        written, values, kinds = self.written(), list(results), [OutputKind.USER_OUTPUT] * len(results)
        for variable in dict.fromkeys(self.tensors.writes):
            if variable in self._tracked and variable not in written:
                self._require_unchanged(variable)
        for variable, spec in written.items():
            values.append(self.tensors.read(variable.latest if self._is_rearranged(variable, spec) else variable))
            if spec.kind is InputKind.USER_INPUT:
                kinds.append(OutputKind.USER_INPUT_MUTATION)
            else:
                kinds.append(OutputKind.BUFFER_MUTATION)
                was_parameter = spec.kind is InputKind.PARAMETER
                self._specs[self._tracked[variable]] = replace(spec, kind=InputKind.BUFFER, was_parameter=was_parameter)
        self.output(values, kinds, [self._tracked[variable] for variable in written])

    def _require_unchanged(self, parameter: Variable) -> None:
        """Refuse a call at whose sizes a write reaches the parameter."""
        old, flag = self._tracked[parameter], TensorType(np.dtype(np.bool_), ())
        args: dict[str, Any] = {"self": old, "other": parameter.value, "rtol": 0.0, "atol": 0.0, "equal_nan": True}
        same = self.add("aten.isclose.default", old.tensor.with_dtype(np.bool_), **args)
        message = (
            f"at these sizes a copy of the parameter `{self._specs[old].name}` is a view of it, and the model writes "
            "to that; call .clone() before the write"
        )
        all_same = self.add("aten.all.default", flag, self=same)
        self.add_node("aten._assert_async.msg", {"self": all_same, "assert_msg": message}, ())

    @property
    def position(self) -> int:
        """The number of nodes so far."""
        return len(self._nodes)

    def since(self, position: int) -> list[Node]:
        return self._nodes[position:]

    def dependents(
        self, position: int, sources: Iterable[Value], also: Callable[[Node], bool] = lambda node: False
    ) -> list[Node]:
        """The nodes from `position` on that follow from `sources`, or from a node for which `also` holds."""
        reached, found = set(sources), []
        for node in self.since(position):
            if reached.isdisjoint(node.outputs) and (also(node) or not reached.isdisjoint(node.inputs)):
                reached.update(node.outputs)
                found.append(node)
        return found

    def discard(self, position: int, nodes: Iterable[Node | None]) -> None:
        """Take out nodes from `position` on, which now live in a nested graph."""
        gone = set(filter(None, nodes))
        self._nodes[position:] = [node for node in self.since(position) if node not in gone]
        self._values.difference_update(value for node in gone for value in node.outputs)
