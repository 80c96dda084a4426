"""What can happen to the process around a call: a signal, or a fork."""

import os
import signal
import threading
from typing import Any

from exjax_ir.errors import ExecutionError

# The signals whose handlers programs use to raise: Ctrl-C, a shutdown and a timeout.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


class HeldSignals:
    """Python's handlers wait from when this is made until `release`."""

    def __init__(self) -> None:
        self._arrived: list[tuple[int, Any]] = []
        self._handlers: dict[int, Any] = {}
        self._is_held = False
        if threading.current_thread() is threading.main_thread():  # the only one that runs handlers
            self._handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
        for number in self._handlers:
            signal.signal(number, self._handle)
        self._is_held = True

    def _handle(self, number: int, frame: Any) -> None:
        """A signal that cuts short the swapping of handlers leaves this one in place, where it only passes them on."""
        if self._is_held:
            self._arrived.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def release(self) -> None:
        self._is_held = False
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        while self._arrived:
            self._handle(*self._arrived.pop(0))


class _Use:
    has_begun = False
    is_inherited = False


def begin_using_jax() -> None:
    """A forked child has none of XLA's threads, and would wait for them for ever."""
    if _Use.is_inherited:
        raise ExecutionError(
            "this process was forked after its parent had begun to use JAX, which does not survive a fork. Start "
            'workers with multiprocessing.get_context("spawn"), or fork before anything is compiled'
        )
    _Use.has_begun = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Use, "is_inherited", _Use.has_begun))
