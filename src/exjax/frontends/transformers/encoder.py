"""Exporting the encoder, once or for each of several sizes, and checking that padding a source changes nothing."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exjax.frontends.transformers.guards import other_path
from exjax.frontends.transformers.methods import Encode
from exjax.frontends.transformers.positions import LONG_SOURCE, PromptLimit, largest
from exjax.frontends.transformers.reference import FAILURES, Reference, passes
from exjax.frontends.transformers.traced import Traced
from exjax_ir.errors import UnsupportedError
from exjax_ir.program import Program

MOST_SIZES = 64

_MOST_PATHS = 3  # that are followed by their guards
_EXAMPLE = 6  # tokens


@dataclass(frozen=True)
class Encoders:
    methods: dict[str, Program]
    source_length: int
    limit: PromptLimit | None = None


def export_encoders(reference: Reference, longest: int, most: int) -> Encoders:
    """One method for any length if that is shown to be right, and otherwise one for each size to pad a source to.

    Sources have up to `longest` tokens. One method may serve up to `most`, for a generator that is given more room.
    """
    if reference.has_one_source_size:
        length = reference.crossed[0].shape[2]
        return Encoders({"encode": _export_size(reference, "encode", length, length)}, length)
    traced, changes = _follow_paths(reference, longest)
    if traced and is_right(traced, reference, _padded_lengths(min(longest, reference.longest_source))):
        further = (other_path(traced.guarded, longest + 1, most) or most + 1) - 1
        tried = min(further, LONG_SOURCE)  # past which the guards vouch for it, as they do at a large `max_length`
        goes_further = tried <= longest or is_right(traced, reference, [(tried, tried)])
        return Encoders({"encode": traced.program("encode")}, further if goes_further else longest)
    return _export_sizes(reference, longest, changes)


def _trace(reference: Reference, size: int, is_dynamic: bool) -> Traced:
    args = reference.source(size), reference.tokens(1).fill_(1)
    return Traced(reference, Encode, args, [{1: torch.export.Dim.DYNAMIC}, None] if is_dynamic else None)


def _follow_paths(reference: Reference, longest: int) -> tuple[Traced | None, list[int]]:
    """An export that stands for every length, or else lengths at which the guards show the model's path to change."""
    changes, example = list[int](), min(_EXAMPLE, longest)
    with suppress(UnsupportedError):
        while len(changes) < _MOST_PATHS:
            traced = _trace(reference, example, is_dynamic=True)
            change = other_path(traced.guarded, example + 1 if changes else 2, longest)
            if change is None:
                return None if changes else traced, changes
            changes.append(change)
            if change == example + 1:  # a path for each length, which would take too long to follow
                break
            example = max(example, change)
    return None, changes


def _padded_lengths(longest: int) -> list[tuple[int, int]]:
    """Short, middling and long sources, each with a size to pad it to."""
    lengths = [length for length in (1, 5, longest // 7, longest * 3 // 5, longest) if 0 < length <= longest]
    return [(length, min(4 * length + 12, longest)) for length in lengths]


def _export_sizes(reference: Reference, longest: int, changes: Sequence[int]) -> Encoders:
    """Each size is the largest to which the next lengths can be padded: for BigBird, the end of their last block."""
    methods, covered, block = dict[str, Program](), 0, longest
    while covered < longest:
        if len(methods) == MOST_SIZES:
            cause = f"the encoder of {reference.name} would need more than {MOST_SIZES} exports for a longer one"
            return Encoders(methods, covered, PromptLimit(covered, cause))
        first, most = covered + 1, min(max(32, 4 * covered), longest)
        ignores_padding = partial(_ignores_padding, reference.widened(), first, changes)
        guess = min(most, covered + block)  # blocks are likely to be alike, and each try is slow
        size = largest(ignores_padding, first, guess)
        if size == guess < most and ignores_padding(guess + 1):
            size = largest(ignores_padding, guess + 1, most)
        block = longest if size == most else size - covered
        name = f"encode_{size}" if methods else "encode"
        try:
            methods[name] = _export_size(reference, name, first, size)
        except UnsupportedError as error:
            if not methods:
                raise
            reason = str(error).partition("\n")[0]
            return Encoders(methods, covered, PromptLimit(covered, f"for a longer one, {reason}"))
        covered = size
    return Encoders(methods, covered)


def _export_size(reference: Reference, name: str, first: int, size: int) -> Program:
    """For the sources from `first` tokens up to `size`."""
    traced, lengths = _trace(reference, size, is_dynamic=False), sorted({first, size})
    if not is_right(traced, reference, [(length, size) for length in lengths]):
        raise UnsupportedError(f"the exported encoder of {reference.name} gives other results at a size of {size:,}")
    return traced.program(name)


def _ignores_padding(reference: Reference, first: int, changes: Sequence[int], size: int) -> bool:
    """Whether the model itself gives the same for sources from `first` tokens on, if they are padded to `size`."""

    def encode(source: Tensor, length: Tensor) -> list[Tensor]:
        return reference.encode(reference.fresh(), source, int(length))

    beside_changes = [length for change in changes for length in (change - 1, change) if first < length < size]
    lengths = sorted({first, (first + size) // 2, *beside_changes})
    try:
        return all(passes(partial(_encodes, encode, reference, length, size)) for length in lengths)
    except FAILURES:
        return False


def is_right(traced: Traced, reference: Reference, lengths: Sequence[tuple[int, int]]) -> bool:
    length, size = lengths[0]
    if reference.is_half and not traced.matches_module(reference.source(size), reference.tokens(1).fill_(length)):
        return False
    return all(passes(partial(_encodes, traced.run, reference.widened(), *pair)) for pair in lengths)


def _encodes(encode: Callable[..., list[Tensor]], reference: Reference, length: int, size: int) -> bool:
    """Pads as a generator does, with the last token."""

    def by_position(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor[0, :, :length].transpose(0, 1).flatten(1) for tensor in tensors], 1)

    def expect(model: Any) -> Tensor:
        return by_position(reference.encode(model, source, length))

    source = reference.source(length)
    padded = source if size == length else torch.cat([source, source[:, -1:].expand(1, size - length)], 1)
    actual = by_position(encode(padded, torch.tensor([length], device=source.device)))
    return reference.agrees(actual, expect(reference.fresh()), expect)
