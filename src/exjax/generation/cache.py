"""The keys, values and state of some rows, and how tokens get into them.

A mask gives a value a weight of zero, which does not hide a NaN, so a row is cleared for each new prompt.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from exjax.generation.held import Held, Snapshot
from exjax.generation.model import Arrays, Capacity, Model, Outputs, Source, tokens_in
from exjax.generation.steps import LONGEST_RUN, MOST_END_TOKENS, Numbers

# A chat's next turn may spell this many of a prompt's last tokens in another way, as those that begin its thinking.
_LOOSE_END = 8
MOST_SNAPSHOTS = 3  # of a row


class Cache:
    """Calls write over the arrays. These are set aside while one runs, so an interrupt leaves the cache empty."""

    def __init__(self, model: Model, rows: int) -> None:
        self.model, self.rows = model, rows
        self._content: tuple[Arrays, list[Held]] | None = None
        self._ahead: Outputs | None = None  # of the last step, if it was sent ahead

    @property
    def held(self) -> list[Held]:
        return self._content[1] if self._content else [Held()] * self.rows

    @property
    def capacity(self) -> Capacity:
        return self._content[0].capacity if self._content else Capacity(0, 0)

    @property
    def nbytes(self) -> int:
        """On each device, without the snapshots of its state."""
        return self.model.cache_bytes(self.rows, self.capacity) if self._content else 0

    def is_ahead_at(self, tokens: list[int], source: Source | None) -> bool:
        """Whether a step for the last of these tokens was sent ahead, in a cache of one row."""
        held = self.held[0]
        return self._ahead is not None and len(tokens) == len(held.tokens) == held.shared(tokens, source)

    def read(self, tokens: list[int], source: Source | None) -> Outputs:
        """The outputs of the last token. A cache of one row reads only what it lacks, and takes the size it needs."""
        if self.is_ahead_at(tokens, source) or self.held[0].lacks_only_last(tokens, source):
            return self.advance([tokens])
        model = self.model
        arrays, [held] = self._take(model.capacity(len(tokens), source.length if source else 0))
        shared, done = held.shared(tokens, source), held.reusable(tokens, source)
        if source and source.digest != held.source:
            arrays = model.encode(source, arrays, held.written)
            held = Held((), source.digest, source.length, max(held.written, source.length))
        arrays, held = self._rewind(arrays, held, done)
        if model.has_state:
            outputs, arrays, held = self._read_exactly(tokens, arrays, held, marks=(shared, len(tokens) - _LOOSE_END))
        else:
            outputs, arrays, held = self._read_padded(tokens, arrays, held)
        self._content = arrays, [held]
        return outputs

    def advance(self, rows: Sequence[list[int] | None], count: int = 1, end_tokens: Collection[int] = ()) -> Outputs:
        """Like `read`, for rows that each lack their last token or were sent it ahead. A row that is `None` rests.

        It may go on with the best tokens until it has made `count`. An end token ends that for all rows.
        """
        if self._ahead and all(len(row) == len(held.tokens) for row, held in zip(rows, self.held) if row):
            return self._ahead
        model, numbers = self.model, self._numbers([bool(row) for row in rows])
        needed = model.methods.own_extent.capacity(max(numbers.start) + 1)
        arrays, held = self._take(Capacity(max(self.capacity.own, needed), self.capacity.source))
        if not model.pace.loops or len(end_tokens) > MOST_END_TOKENS:
            count, end_tokens = 1, ()
        count = min(count, LONGEST_RUN, *(arrays.capacity.own - at for at, row in zip(numbers.start, rows) if row))
        last = np.array([row[-1:] if row else [0] for row in rows])
        outputs, arrays = model.step(last, numbers._replace(count=count), arrays, end_tokens)
        also_read = [made[:-1] for made in tokens_in(outputs.best)] if count > 1 else [[]] * self.rows
        for row, (tokens, more, at) in enumerate(zip(rows, also_read, numbers.start)):
            written = at + 1 + len(more)  # also in a row that rests, by a token that stands for nothing
            held[row] = self._after(held[row], tokens + more if tokens else held[row].tokens, written)
        self._content = arrays, held
        return outputs

    def send_ahead(self, chosen: Any, reads: Sequence[bool]) -> list[list[int]]:
        """Gives the tokens that were just `chosen`, once it has sent the step in which some rows read theirs.

        A token that turns out to end its answer is part of it all the same, so no row has to be rewound. The cache
        does not grow for a step that may not be needed.
        """
        if not any(reads) or max((numbers := self._numbers(reads)).start) >= self.capacity.own:
            return tokens_in(chosen)
        arrays, before = self._take(self.capacity)
        outputs, arrays = self.model.step(chosen, numbers, arrays)
        held = [self._after(row, row.tokens, at + 1) for row, at in zip(before, numbers.start)]
        # An interrupt is likeliest during the wait, so the record is true by then.
        self._content = arrays, [row.after_unknown_token() if read else row for row, read in zip(held, reads)]
        made = tokens_in(chosen)
        held = [self._after(row, [*row.tokens, *new], 0) if read else row for row, new, read in zip(held, made, reads)]
        self._content = arrays, held
        self._ahead = outputs
        return made

    def copy_row(self, row: int, other: Cache, other_row: int, capacity: Capacity) -> None:
        """This cache takes the `capacity` first."""
        (arrays, held), (given, offered) = self._take(capacity), other._take(other.capacity)
        new = offered[other_row].within(capacity)
        counts = Capacity(len(new.tokens), new.source_length)
        arrays = self.model.copy_row(arrays, row, given, other_row, counts, stale=held[row].written)
        held = [*held[:row], new._replace(written=max(counts)), *held[row + 1 :]]
        self._content, other._content = (arrays, held), (given, offered)

    def forget(self, first_row: int) -> None:
        """Rows that hold nothing cost nothing to attend to."""
        if self._content:
            arrays, held = self._content
            self._content = arrays, held[:first_row] + [old.forgotten() for old in held[first_row:]]

    def __copy__(self) -> Cache:
        copy = Cache(self.model, self.rows)
        if self._content:
            (own, source, state, capacity), held = self._content
            own, source, state = map(self.model.copies, (own, source, state))
            copy._content = Arrays(own, source, state, capacity), held
        return copy

    def _numbers(self, reads: Sequence[bool]) -> Numbers:
        """For a step in which these rows read their next token, and the others rest."""
        start, is_aligned = [len(row.tokens) for row in self.held], self.model.settings.aligned
        if is_aligned:
            start = [start[reads.index(True)]] * self.rows
        rests, moves = [not read for read in reads], [is_aligned or read for read in reads]
        return Numbers(start, [row.source_length for row in self.held], 0, rests, moves)

    def _read_padded(self, tokens: list[int], arrays: Arrays, held: Held) -> tuple[Outputs, Arrays, Held]:
        sizes, outputs = self.model.chunks(arrays.capacity), None
        worth_padding: float | None = self.model.pace.worth_padding
        while True:
            size = _chunk(len(tokens) - len(held.tokens), sizes, worth_padding)
            start = min(len(held.tokens), arrays.capacity.own - size)  # at the end, some tokens are read again
            outputs, arrays, held = self._read_chunk(tokens, start, size, arrays, held, outputs)
            if start + size > len(tokens) and np.isnan(np.asarray(outputs.logits)).any():
                arrays, held = self._rewind(arrays, held, start)  # the padding may have caused that
                worth_padding = None
            elif len(held.tokens) == len(tokens):
                return outputs, arrays, held

    def _read_exactly(
        self, tokens: list[int], arrays: Arrays, held: Held, marks: Sequence[int]
    ) -> tuple[Outputs, Arrays, Held]:
        """Each token once, as a state needs. It is kept at the end, and at the last chance before each of `marks`."""
        if len(held.tokens) == len(tokens) and (kept := held.snapshots[-1].outputs):
            return kept, arrays, held
        sizes, snapshots, outputs = self.model.chunks(arrays.capacity), [], None
        while (start := len(held.tokens)) < len(tokens):
            size = _chunk(len(tokens) - start, sizes, worth_padding=None)
            if start and any(start <= mark < start + size for mark in marks):
                snapshots.append(Snapshot(start, self.model.copies(arrays.state)))
            outputs, arrays, held = self._read_chunk(tokens, start, size, arrays, held, outputs)
        assert outputs
        snapshots.append(Snapshot(start, self.model.copies(arrays.state), outputs))
        return outputs, arrays, held._replace(snapshots=snapshots)

    def _read_chunk(
        self, tokens: list[int], start: int, size: int, arrays: Arrays, held: Held, earlier: Outputs | None
    ) -> tuple[Outputs, Arrays, Held]:
        """It waits for this chunk, or else for the `earlier` one, so that an interrupt leaves few to finish."""
        chunk = tokens[start : start + size]
        padded = np.array([chunk + chunk[-1:] * (size - len(chunk))])
        outputs, arrays = self.model.step(padded, Numbers(start, held.source_length, len(chunk) - 1), arrays)
        if awaited := earlier if self.model.pace.sends_ahead else outputs:
            awaited.best.block_until_ready()
        return outputs, arrays, self._after(held, tokens[: start + size], start + size)

    def _after(self, held: Held, tokens: Sequence[int], written: int) -> Held:
        """The record of a row that has come to hold these tokens."""
        state_at = len(tokens) if self.model.has_state else None
        return held._replace(tokens=list(tokens), written=max(held.written, written), state_at=state_at)

    def _rewind(self, arrays: Arrays, held: Held, count: int) -> tuple[Arrays, Held]:
        """Back to the first `count` tokens, or to none if the last of them has a NaN.

        A NaN reaches back to the tokens that were read in one call with it, and so to the last that is kept, if to any.
        """
        own, state, written = arrays.own, arrays.state, held.written
        if count == 0 or count < len(held.tokens):
            own, is_finite = self.model.clear(own, count, written)
            written = max(count, held.source_length)
            if not is_finite:
                return self._rewind(arrays._replace(own=own), held._replace(written=written), 0)
        snapshots = [kept for kept in held.snapshots if kept.tokens <= count]
        if count == 0:
            state = self.model.zeroed(state)
        elif state and count != held.state_at:
            state = self.model.copies(snapshots[-1].state)
        held = held._replace(written=written, snapshots=snapshots)
        return arrays._replace(own=own, state=state), self._after(held, held.tokens[:count], count)

    def _take(self, capacity: Capacity) -> tuple[Arrays, list[Held]]:
        self._ahead = None
        content, self._content = self._content, None
        arrays, held = content or (self.model.zeros(self.rows, capacity), self.held)
        if arrays.capacity == capacity:
            return arrays, held.copy()
        return self.model.resize(arrays, self.rows, capacity), [row.within(capacity) for row in held]


def _chunk(count: int, sizes: Sequence[int], worth_padding: float | None) -> int:
    """The size to read next, of `count` tokens. Fewer than are `worth_padding` are quicker in smaller chunks."""
    if worth_padding is None or len(sizes) == 1:
        return max(size for size in sizes if count >= size)
    return max(size for size in sizes if count >= (size * worth_padding if size > sizes[1] else min(size, 2)))
