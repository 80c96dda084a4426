"""Progress of long steps, shown only on a terminal and only once a step has proved slow."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from exjax_kernels.workers import start_thread

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str) -> Iterable[Item]:
    if not _is_watched():
        return items
    from tqdm import tqdm

    return tqdm(items, description, leave=False, delay=1)


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """A clock, for a step that has no parts to count."""
    if not _is_watched():
        yield
        return
    from tqdm import tqdm

    done = threading.Event()

    def tick() -> None:
        with tqdm(desc=description, bar_format="{desc}: {elapsed}", leave=False, delay=0.5) as clock:
            while not done.wait(0.25):
                clock.update()

    thread = start_thread(tick)
    try:
        yield
    finally:
        done.set()
        if thread:
            thread.join()


def _is_watched() -> bool:
    """tqdm can tell this too, but importing and starting it is slow."""
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
