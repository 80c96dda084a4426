"""Building a program whose inputs and weights may be written."""

from collections.abc import Sequence
from dataclasses import replace

from exjax.frontends.common.functionalize import Functionalizer, Variable
from exjax.frontends.common.strides import Strides
from exjax_ir.builder import ProgramBuilder
from exjax_ir.graph import Argument, Value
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
        return {variable: self._specs[input] for variable, input in self._tracked.items() if variable.version}

    def finish(self, results: Sequence[Argument]) -> None:
        """Output the results, and the last value of each input that was written. A weight that was written is state."""
        written, kinds = self.written(), [OutputKind.USER_OUTPUT] * len(results)
        for variable, spec in written.items():
            if spec.kind is InputKind.USER_INPUT:
                kinds.append(OutputKind.USER_INPUT_MUTATION)
            else:
                kinds.append(OutputKind.BUFFER_MUTATION)
                was_parameter = spec.kind is InputKind.PARAMETER
                self._specs[self._tracked[variable]] = replace(spec, kind=InputKind.BUFFER, was_parameter=was_parameter)
        values = [*results, *(variable.value for variable in written)]
        self.output(values, kinds, [self._tracked[variable] for variable in written])
