"""Exporting the decoder's step, and checking that it gives the model's own logits at every length."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exjax.frontends.transformers import guards
from exjax.frontends.transformers.methods import Step
from exjax.frontends.transformers.positions import PromptLimit
from exjax.frontends.transformers.reference import Reference, passes
from exjax.frontends.transformers.traced import Traced
from exjax_ir.errors import UnsupportedError
from exjax_ir.program import Program

_CHUNKS = (3, 1, 16, 64, 256)  # the tokens in each call that reads a prompt; the last size repeats
_SHORT = 8  # tokens of a prompt
_LATE = 4  # tokens that follow a random past


@dataclass(frozen=True)
class Decoder:
    program: Program
    aligned: bool  # whether the rows of a batch must be at one position
    limit: PromptLimit | None


class _DifferenceError(UnsupportedError):
    pass


def export_decoder(reference: Reference, max_length: int, source_length: int) -> Decoder:
    """Most models find a query's position by its id. GPT-Neo counts back from the last key, so that is tried next."""
    attempt = partial(_export, reference, max_length, source_length)
    try:
        return attempt(pads_left=False)
    except _DifferenceError as error:
        difference = str(error)
    with suppress(UnsupportedError):
        return attempt(pads_left=True)
    raise UnsupportedError(
        f"{reference.name} gives other logits on a cache of {max_length:,} positions than on its own, {difference}, "
        "so exjax cannot generate with it at this max_length"
    )


def _export(reference: Reference, max_length: int, source_length: int, pads_left: bool) -> Decoder:
    traced = _trace(reference, max_length, source_length, pads_left)
    program = traced.program("forward")
    start = program.user_inputs["start"]
    aligned = any(node.op == "aten.select.int" and start in node.inputs for node in program.graph.nodes)
    other_path = guards.other_path(traced.guarded, 2, max_length - 1)
    check = _Check(reference, traced, max_length, source_length, aligned)
    check.prompts(1, other_path - 1 if other_path else max_length)
    check.later_positions()
    if not other_path:
        return Decoder(program, aligned, None)
    try:
        check.prompts(other_path, max_length)
    except _DifferenceError:
        if source_length:  # whose prompt is not the decoder's
            raise
        cause = f"{reference.name} takes a path for a longer one that steps cannot follow"
        return Decoder(program, aligned, PromptLimit(other_path - 1, cause))
    return Decoder(program, aligned, None)


def _trace(reference: Reference, max_length: int, source_length: int, pads_left: bool) -> Traced:
    step = partial(Step, has_keys=reference.has_keys, source_width=reference.source_width, pads_left=pads_left)
    rows, tokens = torch.export.Dim("rows"), reference.tokens(2, min(3, max_length))
    args = [tokens, tokens.new_zeros(2), tokens.new_zeros(1), _zeros(reference.own, 2, max_length)]
    dynamic = [{0: rows, 1: torch.export.Dim.DYNAMIC}, {0: rows}, None, [{0: rows}] * len(reference.own)]
    if reference.crossed:
        args += [_zeros(reference.crossed, 2, source_length), tokens.new_ones(2)]
        dynamic += [[{0: rows}] * len(reference.crossed), {0: rows}]
    return Traced(reference, step, args, dynamic)


class _Check:
    """The public methods raise a `_DifferenceError`."""

    def __init__(self, reference: Reference, step: Traced, max_length: int, source_length: int, aligned: bool) -> None:
        self.reference, self.in_own_type, self.step = reference.widened(), reference, step
        self.max_length, self.source_length, self.aligned = max_length, source_length, aligned

    def prompts(self, least: int, most: int) -> None:
        """A short one, and the longest that takes a few seconds."""
        for length in sorted({min(max(length, least), most) for length in (_SHORT, self.reference.longest_prompt)}):
            if not passes(partial(self._reads_prompt, length)):
                raise _DifferenceError(f"for a prompt of {length:,} tokens that is read in steps")
        if self.in_own_type.is_half:  # where those have run the module, not its graph
            for size in {least, min(max(least, 2), most)}:
                if not passes(partial(self._graph_matches, size)):
                    raise _DifferenceError(f"in the exported step of {size:,} tokens")

    def later_positions(self) -> None:
        """Reading `max_length` tokens could take hours, so random keys and values stand for the earlier ones."""
        count = min(_LATE, self.max_length - 1)
        for share in (1 / 7, 3 / 5, 1):
            start = max(1, int((self.max_length - count) * share))
            source_length = math.ceil(self.source_length * share)
            if not passes(partial(self._continues, start, count, source_length)):
                source = f" and with a source of {source_length:,}" if self.source_length else ""
                raise _DifferenceError(f"after {start:,} tokens{source}")

    def _reads_prompt(self, length: int) -> bool:
        """As a generator does: in chunks, whose last tokens are padding."""
        tokens, states = self.reference.tokens(1, length), self._states(min(_SHORT, self.source_length))
        chunks = list(_chunks(length))

        def decode(model: Any) -> tuple[Tensor, list[Tensor]]:
            return self.reference.decode(model, tokens, [start + last for start, _, last in chunks], [], states)

        expected, crossed = decode(self.reference.fresh())
        cache, source = _zeros(self.reference.own, 1, self.max_length), self._source([crossed])
        actual = [
            self._logits(tokens[:, start : start + size], [start], last, cache, source) for start, size, last in chunks
        ]
        return self.reference.agrees(torch.cat(actual), expected, lambda model: decode(model)[0])

    def _continues(self, start: int, count: int, source_length: int) -> bool:
        """One row takes a chunk. Then it takes one token, in a batch with a row that has fewer tokens behind it."""
        tokens, cache = self.reference.tokens(2, count), self.reference.random_cache(2, self.max_length)
        starts = [start, start if self.aligned else (start + 1) // 2]
        states = [self._states(source_length), self._states((source_length + 4) // 5)]
        last = max(0, count - 2)

        def decode(model: Any) -> tuple[Tensor, list[list[Tensor]]]:
            pasts = [[tensor[row : row + 1, :, :at] for tensor in cache] for row, at in enumerate(starts)]
            first = self.reference.decode(model, tokens[:1], [last, 0], pasts[0], states[0])
            second = self.reference.decode(model, tokens[1:, :1], [0], pasts[1], states[1])
            return torch.cat([first[0], second[0]]), [first[1], second[1]]

        expected, crossed = decode(self.reference.fresh())
        chunk = self._logits(tokens[:1], [start], last, [tensor[:1] for tensor in cache], self._source(crossed[:1]))
        batch = self._logits(tokens[:, :1], starts, 0, cache, self._source(crossed))
        return self.reference.agrees(torch.cat([chunk, batch]), expected, lambda model: decode(model)[0])

    def _graph_matches(self, size: int) -> bool:
        reference = self.in_own_type
        tokens, cache = reference.tokens(2, size), reference.random_cache(2, self.max_length)
        source = self._source([[tensor[:, :, : self.source_length] for tensor in reference.crossed]] * 2)
        starts, last = tokens.new_full([2], self.max_length - size), tokens.new_tensor([size - 1])
        return self.step.matches_module(tokens, starts, last, cache, *source)

    def _logits(self, tokens: Tensor, starts: list[int], last: int, cache: list[Tensor], source: list[Any]) -> Tensor:
        numbers = tokens.new_tensor(starts), tokens.new_tensor([last])
        return self.step.run(tokens.contiguous(), *numbers, cache, *source)[0]

    def _states(self, length: int) -> Tensor | None:
        return self.reference.random_states(self.source_length if self.reference.takes_features else length)

    def _source(self, rows: Sequence[Sequence[Tensor]]) -> list[Any]:
        """The step's last two arguments, from the keys and values of each row's source."""
        if not self.source_length:
            return []
        padded = _zeros(rows[0], len(rows), self.source_length)
        for row, tensors in enumerate(rows):
            for target, tensor in zip(padded, tensors):
                target[row, :, : tensor.shape[2]] = tensor[0]
        return [padded, torch.tensor([tensors[0].shape[2] for tensors in rows], device=padded[0].device)]


def _chunks(length: int) -> Iterator[tuple[int, int, int]]:
    """The start and the size of each call that reads so many tokens, and the index of its last that is not padding."""
    start, sizes = 0, iter(_CHUNKS)
    while start + (size := next(sizes, _CHUNKS[-1])) < length:
        last = size - 1 - size // 3
        yield start, size, last
        start += last + 1
    size = min(size, length)
    yield length - size, size, size - 1


def _zeros(like: Sequence[Tensor], rows: int, length: int) -> list[Tensor]:
    """In pages that take memory only once they are written to."""

    def zeros(tensor: Tensor) -> Tensor:
        shape = rows, tensor.shape[1], length, tensor.shape[3]
        pages = mmap.mmap(-1, math.prod(shape) * tensor.itemsize, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=tensor.dtype).view(shape).to(tensor.device)

    return [*map(zeros, like)]
