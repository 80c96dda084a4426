"""Threads for work in the background, which a program can also use after its main thread has ended.

Python shuts every `ThreadPoolExecutor` down at that moment, though a server's threads and `atexit` handlers go on.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")


def start_thread(target: Callable[[], None]) -> threading.Thread | None:
    """`None` if Python refuses a new thread, as 3.12 does once the main one has ended."""
    thread = threading.Thread(target=target, name="exjax", daemon=False)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


class Workers:
    """Up to `count` threads, which start jobs in order and end when none is left. Without one, the caller works."""

    def __init__(self, count: int) -> None:
        self._count, self._running = count, 0
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._jobs.append((future, partial(function, *arguments)))
            is_served = self._running >= self._count
        if not is_served and not start_thread(self._work):
            self._work()
        return future

    def _work(self) -> None:
        # A worker counts itself, so an interrupt in `submit` cannot leave one counted that never started.
        with self._lock:
            if self._running >= self._count:
                return
            self._running += 1
        while job := self._next_job():
            future, function = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)

    def _next_job(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._running -= 1
            return None
