"""The executables that have been compiled for each shape."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable
from functools import partial
from typing import Any

from exjax._support.memory import require_memory
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax_ir.graph import Graph

CACHED_SHAPES = 64


class ShapeTable(ABC):
    """For code that runs `graph`. It keeps the shapes that were prepared, and the last `CACHED_SHAPES` others.

    Other shapes come from the cache, or are compiled. A call waits only for its own shape.
    """

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self.executables: OrderedDict[Hashable, Executable] = OrderedDict()
        self._prepared: set[Hashable] = set()
        self._lock = threading.Lock()
        self._compiling: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    @abstractmethod
    def _compile(self, call: Any) -> Executable: ...

    def _find(self, sizes: Hashable, call: Any, for_good: bool = False) -> Executable:
        """`call` is an example of those with these `sizes`."""
        if for_good:
            self._prepared.add(sizes)
        with self._lock:
            if sizes in self.executables:
                self.executables.move_to_end(sizes)
                return self.executables[sizes]
            compiling = self._compiling.setdefault(sizes, threading.Lock())
        with compiling:
            executable = self.executables.get(sizes) or self.options.code(sizes, partial(self._compile, call))
            # An accelerator refuses what does not fit. A host hands it out, and kills the process when it is used.
            require_memory(executable.memory, "a call")
            with self._lock:
                self.executables[sizes] = executable
                for old in [other for other in self.executables if other not in self._prepared][:-CACHED_SHAPES]:
                    del self.executables[old]
        return executable
