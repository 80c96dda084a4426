"""What a kernel can ask for besides its arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import ExecutionError, UnsupportedError
from exjax_ir.graph import Node
from exjax_kernels.dtypes import index_dtype


class Effects(NamedTuple):
    """What passes from one kernel to the next, beside values. `failure` is (number of the failed check or 0, value)."""

    key: Array | None = None
    failure: Array | np.ndarray | None = None


def no_failure() -> np.ndarray:
    return np.zeros(2, index_dtype())


@jax.jit
def _recorded(failure: Array, ok: Array, values: Array, number: int) -> Array:
    """One reduction finds the culprit and gives the verdict too, since XLA compiles a loop for each."""
    first = jnp.argmin(ok.ravel())
    holds, culprit = (
        lax.dynamic_index_in_dim(jnp.broadcast_to(array, ok.shape).ravel(), first, keepdims=False)
        for array in (ok, values)
    )
    return jnp.where((failure[0] != 0) | (holds != 0), failure, jnp.stack([number, culprit]).astype(failure.dtype))


@jax.jit
def _recorded_without_value(failure: Array, ok: Array, number: int) -> Array:
    return jnp.where((failure[0] != 0) | ok.all(), failure, jnp.array([number, 0], failure.dtype))


@dataclass
class Context:
    """Checks on arrays are only made when `effects.failure` is there to record them.

    `can_raise` is false where the caller only traces. The value at fault is then not looked for, which saves time.
    `machine` is the backend's description of the processor, and `policy` what a checkpointed block saves.
    """

    platform: str = "cpu"
    precision: lax.Precision = lax.Precision.HIGHEST
    effects: Effects = field(default_factory=Effects)
    node: Node | None = None
    checks: list[tuple[str, Node | None]] = field(default_factory=list)
    can_raise: bool = True
    machine: Any = None
    policy: Callable[..., Any] | None = None

    def next_key(self) -> Array:
        """A fresh random key."""
        if self.effects.key is None:
            raise UnsupportedError("this op draws random numbers, but there is no key to draw them from")
        rest, key = jax.random.split(self.effects.key)
        self.effects = self.effects._replace(key=rest)
        return key

    def check(self, ok: Any, message: str, values: Any = 0) -> None:
        """Fail the call unless all of `ok` holds. `{}` in `message` is the first of the integer `values` at fault."""
        if isinstance(ok, bool):
            if not ok:
                raise ExecutionError(message.replace("{}", str(values)))
        elif (failure := self.effects.failure) is not None and jnp.size(ok):
            self.checks.append((message, self.node))
            if self.can_raise:
                failure = _recorded(failure, ok, values, len(self.checks))
            else:
                failure = _recorded_without_value(failure, ok, len(self.checks))
            self.effects = self.effects._replace(failure=failure)

    def raise_failure(self, failure: Any) -> None:
        """Raise what `check` recorded, if anything, once the computation has given its value."""
        number, value = np.asarray(failure).tolist()
        if number:
            message, node = self.checks[number - 1]
            raise ExecutionError(f"{node!r}: {message.replace('{}', str(value))}")

    def threaded(self, fn: Callable[..., Any]) -> Callable[..., tuple[Effects, Any]]:
        """`fn` as `(effects, *args) -> (effects, result)`, which is pure, as the body of JAX's control flow must be."""

        def pure(effects: Effects, *args: Any) -> tuple[Effects, Any]:
            outer, self.effects = self.effects, effects
            try:
                result = fn(*args)
                return self.effects, result
            finally:
                self.effects = outer

        return pure
