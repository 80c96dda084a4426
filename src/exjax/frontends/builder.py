"""The builder that users get, which asks the kernels for result types and checks those that are stated."""

from exjax.frontends import torch_private
from exjax.lowering.infer import infer_types
from exjax.lowering.verifier import verify_types
from exjax_ir import builder
from exjax_ir.builder import IrMode
from exjax_ir.graph import Node
from exjax_ir.op_def import check_not_misspelled
from exjax_ir.schema import Schema, parse_schema
from exjax_ir.verifier import verify_node


class ProgramBuilder(builder.ProgramBuilder):
    """Builds a program op by op. Result types come from tracing each op's kernel."""

    def __init__(self, mode: IrMode = IrMode.EXIR) -> None:
        super().__init__(mode, infer_types)

    def _find_schema(self, op: object) -> Schema | None:
        """An overload from `torch.ops` brings its own, so a custom op needs no other."""
        is_torchs = type(op).__name__.endswith("OpOverload")
        return parse_schema(str(torch_private.op_schema(op))) if is_torchs else super()._find_schema(op)

    def append(self, node: Node) -> Node:
        check_not_misspelled(node.op)
        verify_node(node)
        verify_types(node)
        return super().append(node)
