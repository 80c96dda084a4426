"""Checking that the decoder's steps give the model's own logits: on prompts, and late in a sequence."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exjax.frontends.transformers.observing import in_two_calls
from exjax.frontends.transformers.reference import FAILURES, Past, Reference, passes
from exjax.frontends.transformers.sparing import needed_apart, zero_cache
from exjax.frontends.transformers.traced import Traced
from exjax_ir.errors import UnsupportedError

LATE = 4  # tokens that follow a random past

_CHUNKS = (3, 1, 16, 64, 256)  # the tokens in each call that reads a prompt; the last size repeats
_SHORT = 8  # tokens of a prompt
_MOST_ROWS = 3  # of a batch that follows a random past
_MOST_CALLS = 8  # of a step with a fixed size, for one prompt


class DifferenceError(UnsupportedError):
    pass


class RowsError(DifferenceError):
    """A row is right alone, and wrong in a batch."""


class Lengths(NamedTuple):
    """The least and the most positions that a step's cache may have, and likewise its source."""

    least: int
    most: int
    least_source: int
    most_source: int


class _Call(NamedTuple):
    step: Traced
    start: int
    size: int
    last: int  # the index of its last token that is not padding


@dataclass
class Check:
    """Of a step that takes `size` tokens, or any number. The public methods raise a `DifferenceError`."""

    in_own_type: Reference
    step: Traced
    size: int | None
    lengths: Lengths
    is_stepwise: bool

    def __post_init__(self) -> None:
        self.reference, self.program = self.in_own_type.widened(), self.step.program("forward")
        start = self.program.user_inputs["start"]
        self._rows = 1 if isinstance(start.tensor.shape[0], int) else 2  # a step takes one, or any number
        # Whether the rows of a batch must be at one position.
        self.aligned = any(node.op == "aten.select.int" and start in node.inputs for node in self.program.graph.nodes)
        self._apart = needed_apart(self.program)

    def prompts(self, least: int, most: int) -> None:
        """For a step of any size: a short prompt, and the longest that takes a few seconds."""
        for length in sorted({min(max(length, least), most) for length in (_SHORT, self.reference.longest_prompt)}):
            self._prompt([_Call(self.step, *chunk) for chunk in _padded_chunks(length)])
        for size in {least, min(max(least, 2), most)}:
            self._graph(size)

    def whole_chunks(self, single: Traced) -> None:
        """For a step of one size: a prompt of two chunks or more, and a token that shows what state they leave."""
        assert self.size
        count = min(_MOST_CALLS, self.reference.longest_prompt // max(self.size, 4))
        count = min(max(count, 2), (self.lengths.most - 1) // self.size)
        calls = [_Call(self.step, index * self.size, self.size, self.size - 1) for index in range(count)]
        self._prompt([*calls, _Call(single, count * self.size, 1, 0)])
        self._graph(self.size)

    def positions(self, length: int, shares: Sequence[float]) -> None:
        """At these shares of a length. Reading so many tokens could take hours, so a random past stands for them."""
        count = self.size or min(LATE, length - 1)
        places = [(max(1, int((length - count) * x)), math.ceil(self.lengths.most_source * x)) for x in shares]
        batches = [places[at : at + _MOST_ROWS] for at in range(0, len(places), _MOST_ROWS)]
        if (self.aligned or self._rows == 1) and len(places) > 1:
            batches = [[place] for place in places[:-2]] + [[place] * self._rows for place in places[-2:]]
        difference = partial(self._first_difference, count=count, length=length)
        for batch in batches:
            # Rounding can tip a choice of experts in one trial, but a real difference shows again.
            if difference(batch) and (place := difference(batch)):
                source = f" and with a source of {place[1]:,}" if place[1] else ""
                kind = RowsError if len(batch) > 1 and not difference([place]) else DifferenceError
                raise kind(f"after {place[0]:,} tokens{source}")

    def reaches(self, length: int) -> bool:
        """Whether the step's tables have so many positions. Its cache is shorter, so its logits mean nothing."""
        size, source = self.size or 1, [[tensor[:, :, :1] for tensor in self.reference.crossed]]
        cache = zero_cache(self.reference.own, 1, max(self.lengths.least, size))
        tokens, state = self.reference.tokens(1, size), self.reference.some_state(1)
        try:
            self._run(self.step, tokens, [length - size], 0, cache, state, source)
        except FAILURES:
            return False
        return True

    def _prompt(self, calls: Sequence[_Call]) -> None:
        length = calls[-1].start + calls[-1].size
        if not passes(partial(self._reads_prompt, calls, length)):
            raise DifferenceError(f"for a prompt of {length:,} tokens that is read in steps")

    def _reads_prompt(self, calls: Sequence[_Call], length: int) -> bool:
        """As a generator does, on the smallest cache that it might have."""
        reference = self.reference
        tokens, encoded = reference.tokens(1, length), self._encoded(min(_SHORT, self.lengths.most_source))
        decode = partial(reference.decode, tokens=tokens, wanted=[c.start + c.last for c in calls], encoded=encoded)
        expected, crossed = decode(reference.fresh())
        cache, state = zero_cache(reference.own, 1, max(length, self.lengths.least)), reference.zero_state(1)
        actual = []
        for step, start, size, last in calls:
            logits, state = self._run(step, tokens[:, start : start + size], [start], last, cache, state, [crossed])
            actual.append(logits)
        return reference.agrees(torch.cat(actual), expected, partial(_logits, decode))

    def _first_difference(self, places: Sequence[tuple[int, int]], count: int, length: int) -> tuple[int, int] | None:
        """A batch, with a row at each position and length of source, takes `count` tokens; and one token, if it may."""
        reference, rows = self.reference, len(places)
        tokens, state = reference.tokens(rows, count), reference.some_state(rows)
        cache = reference.random_cache(rows, length, self._apart)
        calls = [(count, count - 1)] if self.size else [(count, max(0, count - 2)), (1, 0)]
        decoders: list[Callable[[Any], Any]] = []
        for row, (start, source_length) in enumerate(places):
            keys, held = ([tensor[row : row + 1] for tensor in part] for part in (cache, state))
            past = Past(start, keys, held, self.is_stepwise)
            wanted, encoded = [last for _, last in calls], self._encoded(source_length)
            decoders.append(
                partial(reference.decode, tokens=tokens[row : row + 1], wanted=wanted, encoded=encoded, past=past)
            )
        expected, crossed = zip(*(decode(reference.fresh()) for decode in decoders))
        starts = [start for start, _ in places]
        actual = [
            self._run(self.step, tokens[:, :size], starts, last, cache, state, crossed)[0] for size, last in calls
        ]
        for place, decode, own, ours in zip(places, decoders, expected, torch.stack(actual, 1)):
            if not reference.agrees(ours, own, partial(_logits, decode)):
                return place
        return None

    def _graph(self, size: int) -> None:
        """In a half type the other checks run the module, so its graph is compared with it."""
        reference, length = self.in_own_type, self.lengths.most

        def matches() -> bool:
            rows = self._rows
            source = [[tensor[:, :, : self.lengths.most_source] for tensor in reference.crossed]] * rows
            past = reference.random_cache(rows, length, self._apart), reference.some_state(rows), source
            arguments = self._arguments(reference.tokens(rows, size), [length - size] * rows, size - 1, *past)
            return self.step.matches_module(*arguments)

        if reference.is_half and not passes(matches):
            raise DifferenceError(f"in the exported step of {size:,} tokens")

    def _run(self, step: Traced, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        """The logits and the new state. The cache is written in place."""
        logits, *rest = step.run(*self._arguments(*arguments))
        return logits, rest[len(self.reference.own) :]

    def _arguments(
        self,
        tokens: Tensor,
        starts: list[int],
        last: int,
        cache: list[Tensor],
        state: list[Tensor],
        sources: Sequence[Sequence[Tensor]],
    ) -> list[Any]:
        """`sources` has the keys and values of each row's source."""
        arguments = [tokens.contiguous(), tokens.new_tensor(starts), tokens.new_tensor([last]), cache]
        arguments += [state] if state else []
        if self.lengths.most_source:
            lengths = [tensors[0].shape[2] for tensors in sources]
            room = min(max(2 * max(lengths), self.lengths.least_source), self.lengths.most_source)
            padded = zero_cache(sources[0], len(sources), room)
            for row, tensors in enumerate(sources):
                for target, tensor in zip(padded, tensors):
                    target[row, :, : tensor.shape[2]] = tensor[0]
            arguments += [padded, tokens.new_tensor(lengths)]
        return arguments

    def _encoded(self, length: int) -> Tensor | None:
        reference = self.reference
        return reference.random_encoding(self.lengths.most_source if reference.has_one_source_size else length)


def depends_on_calls(reference: Reference, most: int) -> bool:
    """Whether the model itself is seen to give other logits for a token that it reads alone than for one of a prompt.

    It does if its cache drops keys that its mask would show, or if its attention looks ahead.
    """
    if reference.crossed:
        return False
    reference = reference.widened()
    with suppress(*FAILURES):
        with reference.computing():
            alone, tokens = in_two_calls(
                reference.fresh(), reference.tokens(1, min(most, reference.longest_prompt) - 1)
            )
        decode = partial(reference.decode, tokens=tokens, wanted=[tokens.shape[1] - 1], encoded=None)
        return not reference.agrees(alone, decode(reference.fresh())[0], partial(_logits, decode))
    return False


def _logits(decode: Callable[[Any], tuple[Tensor, Any]], model: Any) -> Tensor:
    return decode(model)[0]


def _padded_chunks(length: int) -> Iterator[tuple[int, int, int]]:
    """The start and the size of each call that reads so many tokens, and the index of its last that is not padding."""
    start, sizes = 0, iter(_CHUNKS)
    while start + (size := next(sizes, _CHUNKS[-1])) < length:
        last = size - 1 - size // 3
        yield start, size, last
        start += last + 1
    size = min(size, length)
    yield length - size, size, size - 1
