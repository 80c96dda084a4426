"""The IR, its builder and the shape dialect."""

from exjax.frontends.builder import ProgramBuilder
from exjax.lowering.verifier import verify
from exjax_ir.builder import IrMode
from exjax_ir.dialects import IrContext
from exjax_ir.errors import SpecViolationError
from exjax_ir.graph import Graph, Node, Value
from exjax_ir.ops import ops
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_ir.shape import nodes as shape
from exjax_ir.shape.dims import SymbolicDim, SymbolicDimProduct, SymbolTable
from exjax_ir.shape.manager import SymbolicDimManager
from exjax_ir.shape.sizes import symbol
from exjax_ir.types import ScalarType, TensorType

__all__ = [
    "Graph",
    "InputKind",
    "IrContext",
    "IrMode",
    "Node",
    "OutputKind",
    "Program",
    "ProgramBuilder",
    "ScalarType",
    "SpecViolationError",
    "SymbolTable",
    "SymbolicDim",
    "SymbolicDimManager",
    "SymbolicDimProduct",
    "TensorType",
    "Value",
    "ops",
    "shape",
    "symbol",
    "verify",
]
