"""A delegate at run time: compiled once for each shape that it meets."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from exjax.runtime.calling.inputs import is_dynamic
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax.runtime.execution.table import ShapeTable
from exjax_ir.graph import Graph


class Region(ShapeTable):
    """Called like an `Executable`'s `run`. A call overwrites the operands at `donated`."""

    def __init__(self, graph: Graph, options: Options, donated: Collection[int]) -> None:
        super().__init__(graph, options)
        self.donated = donated
        self._varying = [index for index, value in enumerate(graph.inputs) if is_dynamic(value.type)]

    def __call__(self, args: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
        return self.executable(args, key).run(args, key)

    def executable(self, args: Sequence[Any], key: Any, for_good: bool = False) -> Executable:
        if not self._varying and self.executables:
            return self.executables[()]
        sizes = tuple([args[i].shape if hasattr(args[i], "shape") else repr(args[i]) for i in self._varying])
        return self._find(sizes, (args, key), for_good)

    def _compile(self, call: tuple[Sequence[Any], Any]) -> Executable:
        from exjax.runtime.execution.tracing import compile_graph

        return compile_graph(self.graph, self.options, *call, self.donated)
