"""Which answers are made together: as many as the caller and the device's memory allow."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from exjax._support.memory import free_device_memory, host_memory
from exjax.generation.answer import Answer
from exjax.generation.cache import MOST_SNAPSHOTS
from exjax.generation.model import Capacity, Model

_HOST_SHARE = 1 / 4  # of all its memory, which other processes use too
_DEVICE_SHARE = 3 / 4  # of what is free, since a step needs room of its own


def room_for_caches(model: Model, kept: int) -> float:
    """In bytes on each device, where the caches have `kept` so many already. The fullest device of a mesh decides."""
    devices = model.shards.devices
    room = min(
        host_memory() * _HOST_SHARE / len(devices) if free is None else (free + kept) * _DEVICE_SHARE
        for free in map(free_device_memory, devices)
    )
    return min(model.shards.gathered(int(min(room, sys.maxsize))))[0]


def capacity_for(model: Model, answers: Sequence[Answer], tokens: int) -> Capacity:
    return model.capacity(tokens, max(answer.source_length for answer in answers))


class Batching(NamedTuple):
    """Batches of at most `max_batch` answers, whose caches stay within `room` bytes."""

    model: Model
    max_batch: int
    room: float

    def split(self, answers: list[Answer]) -> Iterator[list[Answer]]:
        def position(answer: Answer) -> int:
            return len(answer.tokens) if self.model.settings.aligned else 0

        for _, group in itertools.groupby(sorted(answers, key=position), position):
            batch: list[Answer] = []
            for answer in group:
                if batch and not self._fits([*batch, answer]):
                    yield batch
                    batch = []
                batch.append(answer)
            yield batch

    def rows(self, count: int) -> int:
        """Each number of rows has its own compiled code, so there are few. All parts of a mesh get equally many."""
        parts = self.model.shards.row_parts
        each, most = (-(-rows // parts) for rows in (count, self.max_batch))
        return parts * min(1 << (each - 1).bit_length(), most)

    def has_room(self, rows: int, capacity: Capacity, beside: int = 0) -> bool:
        """For a batch, and for the one more row that reads its prompts."""
        caches = (self.model.cache_bytes(count, capacity, states=1 + MOST_SNAPSHOTS) for count in (rows, 1))
        return beside + sum(caches) <= self.room

    def _fits(self, answers: list[Answer]) -> bool:
        """In one batch, even if each answer runs to its end."""
        capacity = capacity_for(self.model, answers, max(answer.end for answer in answers))
        return len(answers) <= self.max_batch and self.has_room(self.rows(len(answers)), capacity)
