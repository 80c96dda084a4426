"""A delegate at run time: compiled once for each shape that it meets."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

import jax

from exjax.runtime.calling.inputs import is_dynamic
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax.runtime.tuning.tuner import Tuner
from exjax_ir.errors import ExecutionError
from exjax_ir.graph import Graph

CACHED_SHAPES = 64


class Region:
    """Called like an `Executable`'s `run`. What a `tuner` chooses for the first shape serves the later ones too."""

    def __init__(self, graph: Graph, options: Options, donated: Collection[int], tuner: Tuner | None) -> None:
        self.graph, self.options, self.donated, self._tuner = graph, options, donated, tuner
        self.executables: OrderedDict[tuple[Any, ...], Executable] = OrderedDict()
        self._varying = [index for index, value in enumerate(graph.inputs) if is_dynamic(value.type)]
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
        return self.executable(args, key).run(args, key)

    def executable(self, args: Sequence[Any], key: Any) -> Executable:
        if not self._varying and self.executables:
            return self.executables[()]
        sizes = tuple([args[i].shape if hasattr(args[i], "shape") else repr(args[i]) for i in self._varying])
        with self._lock:
            if sizes not in self.executables:
                self.executables[sizes] = self._compile(args, key)
                if len(self.executables) > CACHED_SHAPES:
                    self.executables.popitem(last=False)
            self.executables.move_to_end(sizes)
            return self.executables[sizes]

    def _compile(self, args: Sequence[Any], key: Any) -> Executable:
        try:
            if self._tuner:
                self.options, self._tuner = self._tuner.tune(self.graph, self.options, args, key), None
            return Executable(self.graph, self.options, args, key, self.donated)
        except (jax.errors.JaxRuntimeError, TypeError, ValueError, OverflowError) as error:
            raise ExecutionError(f"XLA cannot compile the program for these inputs: {error}") from error
