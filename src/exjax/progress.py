"""Progress of long steps, shown only on a terminal and only once a step has proved slow."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str) -> Iterable[Item]:
    return tqdm(items, description, leave=False, disable=None, delay=1)
