"""A delegate at run time: compiled once for each shape that it meets."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from exjax._support.memory import require_memory
from exjax.runtime.calling.inputs import is_dynamic
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax_ir.errors import ExecutionError
from exjax_ir.graph import Graph

if TYPE_CHECKING:
    from exjax.runtime.tuning.tuner import Tuner

CACHED_SHAPES = 64


class Region:
    """Called like an `Executable`'s `run`. What a `tuner` chooses for the first shape serves the later ones too.

    It keeps the shapes that were prepared, and the last `CACHED_SHAPES` others. A call waits only for its own shape.
    """

    def __init__(self, graph: Graph, options: Options, donated: Collection[int], tuner: Tuner | None) -> None:
        self.graph, self.options, self.donated, self._tuner = graph, options, donated, tuner
        self.executables: OrderedDict[Hashable, Executable] = OrderedDict()
        self._prepared: set[Hashable] = set()
        self._varying = [index for index, value in enumerate(graph.inputs) if is_dynamic(value.type)]
        self._lock, self._tuning = threading.Lock(), threading.Lock()
        self._compiling: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def __call__(self, args: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
        return self.executable(args, key).run(args, key)

    def executable(self, args: Sequence[Any], key: Any, for_good: bool = False) -> Executable:
        if not self._varying and self.executables:
            return self.executables[()]
        sizes = tuple([args[i].shape if hasattr(args[i], "shape") else repr(args[i]) for i in self._varying])
        if for_good:
            self._prepared.add(sizes)
        with self._lock:
            if sizes in self.executables:
                self.executables.move_to_end(sizes)
                return self.executables[sizes]
            compiling = self._compiling.setdefault(sizes, threading.Lock())
        with compiling:
            executable = self.executables.get(sizes) or self._compile(args, key, sizes)
            with self._lock:
                self.executables[sizes] = executable
                for old in [other for other in self.executables if other not in self._prepared][:-CACHED_SHAPES]:
                    del self.executables[old]
        return executable

    def _compile(self, args: Sequence[Any], key: Any, sizes: Hashable) -> Executable:
        def make() -> Executable:
            from exjax.runtime.execution.tracing import compile_graph

            with self._tuning if self._tuner else contextlib.nullcontext():
                if self._tuner:
                    self.options, self._tuner = self._tuner.tune(self.graph, self.options, args, key), None
            return compile_graph(self.graph, self.options, args, key, self.donated)

        try:
            executable = self.options.code(sizes, make)
        except (jax.errors.JaxRuntimeError, TypeError, ValueError, OverflowError) as error:
            raise ExecutionError(f"XLA cannot compile the program for these inputs: {error}") from error
        # An accelerator refuses what does not fit. A host hands it out, and kills the process when it is used.
        require_memory(executable.memory, "a call")
        return executable
