"""LLVM's text for one function, which the kernel language appends to."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

from exjax_kernels.native.runtime.cpu import Cpu

# Without the widths, LLVM splits 512-bit vectors in two on the processors that prefer 256 bits.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Module:
    """The text of some functions. Only one of them is being written at a time."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.block = ""
        self.loops = 0
        self._numbers = itertools.count()

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def assign(self, instruction: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def start(self, block: str) -> None:
        self.block = block
        self.lines.append(f"{block[1:]}:")

    @contextlib.contextmanager
    def function(self, name: str, *parameters: str, result: str = "void") -> Iterator[list[str]]:
        """Gives the names of parameters of these types. A function that has a result returns it itself."""
        names = [self.fresh() for _ in parameters]
        signature = ", ".join(f"{type} {name}" for type, name in zip(parameters, names))
        self.do(f'define {result} @{name}({signature}) {_ATTRIBUTES} "tune-cpu"="{self.cpu.name}" {{')
        self.start(self.fresh())
        token = _active.set(self)
        try:
            yield names
        finally:
            _active.reset(token)
        self.do("ret void }" if result == "void" else "}")

    def intrinsic(self, result: str, name: str, *arguments: str) -> str:
        """Each argument is a type and a value. LLVM declares the intrinsic, and works out its overload."""
        call = f"call {result} @llvm.{name}({', '.join(arguments)})"
        if result != "void":
            return self.assign(call)
        self.do(call)
        return ""

    def __str__(self) -> str:
        return "\n".join([f'target triple = "{self.cpu.triple}"', *self.declarations.values(), *self.lines])


_active: ContextVar[Module] = ContextVar("module")


def module() -> Module:
    """The module whose function is being written."""
    return _active.get()
