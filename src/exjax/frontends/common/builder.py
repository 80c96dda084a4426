"""Building a program whose inputs and weights may be written."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from exjax.frontends.common.functionalize import Functionalizer
from exjax.frontends.common.storage import AS_STRIDED
from exjax.frontends.common.strides import Strides
from exjax.frontends.common.variables import Variable
from exjax_ir.builder import ProgramBuilder
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Argument, Node, Value
from exjax_ir.program import InputKind, InputSpec, OutputKind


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
        return {v: spec for v, spec in tracked if self._is_written(v, spec)}

    def _is_written(self, variable: Variable, spec: InputSpec) -> bool:
        """A buffer is state also if a write reaches it only at some sizes."""
        may_be_written = spec.kind is InputKind.BUFFER and variable.version > 0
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
        for variable, spec in written.items():
            values.append(self.tensors.read(variable.latest if self._is_rearranged(variable, spec) else variable))
            if spec.kind is InputKind.USER_INPUT:
                kinds.append(OutputKind.USER_INPUT_MUTATION)
            else:
                kinds.append(OutputKind.BUFFER_MUTATION)
                was_parameter = spec.kind is InputKind.PARAMETER
                self._specs[self._tracked[variable]] = replace(spec, kind=InputKind.BUFFER, was_parameter=was_parameter)
        self.output(values, kinds, [self._tracked[variable] for variable in written])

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
