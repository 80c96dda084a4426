"""Progress of long steps, shown only on a terminal and only once a step has proved slow."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str) -> Iterable[Item]:
    return tqdm(items, description, leave=False, disable=None, delay=1)


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """A clock, for a step that has no parts to count."""
    done = threading.Event()

    def tick() -> None:
        with tqdm(desc=description, bar_format="{desc}: {elapsed}", leave=False, disable=None, delay=0.5) as clock:
            while not done.wait(0.25):
                clock.update()

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
