"""Dialects: the namespaces that ops belong to."""

from dataclasses import dataclass

from exjax_ir.errors import SpecViolationError
from exjax_ir.schema import op_names
from exjax_ir.shape.nodes import DIM, TIE_PRODUCT_EQUAL

DIALECTS = ("aten", "edge", "quantized_decomposed", "shape")


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str

    @property
    def ops(self) -> list[str]:
        if self.name == "edge":
            return [f"edge.{op}" for op in op_names()]
        return [op for op in (*op_names(), DIM, TIE_PRODUCT_EQUAL) if op.startswith(f"{self.name}.")]


class IrContext:
    def __init__(self) -> None:
        self.dialects = {name: Dialect(name) for name in DIALECTS}

    def register_dialect(self, name: str) -> Dialect:
        """The dialect of this name; the same one each time."""
        if not name.isidentifier():
            raise SpecViolationError(f"{name!r} cannot be the name of a dialect")
        return self.dialects.setdefault(name, Dialect(name))
