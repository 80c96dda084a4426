"""The builder that users get, which asks the kernels for result types."""

from exjax.lowering.infer import infer_types
from exjax_ir import builder
from exjax_ir.builder import IrMode


class ProgramBuilder(builder.ProgramBuilder):
    """Builds a program op by op. Result types come from tracing each op's kernel."""

    def __init__(self, mode: IrMode = IrMode.EXIR) -> None:
        super().__init__(mode, infer_types)
