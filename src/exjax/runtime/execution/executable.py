"""A delegate's graph, compiled by XLA for one set of shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from exjax.runtime.execution.code import Code
from exjax_ir.errors import ExecutionError
from exjax_ir.graph import Value


@dataclass
class Executable:
    """`code` takes the tensors and any random key, and gives the tensors, any next key, and the record of any `checks`.

    `numbers` holds the outputs that are not tensors, and `checks` a node and a message for each. With a `precheck`,
    which gives that record alone, a call that fails overwrites none of its inputs. `memory` is what a call allocates.
    """

    code: Code
    memory: int
    precheck: Code | None = None
    takes_numbers: bool = False
    numbers: dict[int, Any] = field(default_factory=dict)
    checks: tuple[tuple[str, str], ...] = ()
    # The shape and dtype of every tensor in the graph, and the value of every scalar. The cache does not keep them.
    examples: dict[Value, Any] = field(init=False, default_factory=dict)

    def run(self, args: Sequence[Any], key: Any = None) -> tuple[list[Any], Any]:
        """From the graph's inputs and the random key, or `None`, to its outputs and the next key."""
        arrays = [arg for arg in args if hasattr(arg, "shape")] if self.takes_numbers else args
        if key is not None:
            arrays = [*arrays, key]
        if self.precheck:
            self._raise_failure(*self.precheck(arrays))
        results = self.code(arrays)
        if self.checks:
            failure = results.pop()
            if not self.precheck:
                self._raise_failure(failure)
        if key is not None:
            key = results.pop()
        for index in self.numbers:
            results.insert(index, self.numbers[index])
        return results, key

    def _raise_failure(self, failure: Any) -> None:
        number, value = np.asarray(failure).tolist()
        if number:
            node, message = self.checks[number - 1]
            raise ExecutionError(f"{node}: {message.replace('{}', str(value))}")
