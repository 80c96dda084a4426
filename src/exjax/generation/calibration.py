"""Calls of a generator's methods that read some texts, as samples for `quantize`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from exjax.generation.methods import Methods
from exjax.generation.settings import Settings, is_whole
from exjax.generation.text import Text
from exjax_ir.errors import InputError
from exjax_ir.program import Program

MOST_TOKENS = 2**15
MOST_CHARACTERS = 32 * MOST_TOKENS  # of one text, which are all that is encoded
_SHORTEST, _LONGEST = 32, 512  # tokens of a piece
# A call gives only its last token's logits, so the layer that scores them sees one token of each piece.
_FEWEST_PIECES = 16
Call = dict[str, Any]


class Reading(NamedTuple):
    """The calls of each method, with the decoder's first. Each reads so many `tokens`."""

    calls: dict[str, Iterator[Call]]
    tokens: int


def is_text(sample: Any) -> bool:
    """Whether it is a string or token ids, which no call of a generator's method can be taken for."""
    if isinstance(sample, list):
        return all(map(is_whole, sample))
    return isinstance(sample, str) or getattr(sample, "ndim", None) == 1


def calls_on(program: Program, texts: Iterable[Any], compile: Callable[[Program], Any]) -> Reading:
    """The texts are joined, and cut into pieces of one length.

    Each piece is read from an empty cache. An encoder reads it too, and gives the decoder its source.
    """
    settings = Settings.of(program.attachments)
    tokens, opening = _tokens(texts, Text(program.attachments, settings), settings.vocabulary)
    wanted = min(max(len(tokens) // _FEWEST_PIECES, _SHORTEST), _LONGEST, len(tokens))
    methods = Methods(program, settings, None, [wanted])
    if methods.features:
        raise InputError("this model's encoder reads features, so calibration takes whole calls, and no texts")
    size = max(size for size in methods.steps if size <= len(tokens))
    starts = [min(start, len(tokens) - size) for start in range(0, len(tokens), size)]
    pieces = [np.array([tokens[start : start + size]]) for start in starts]

    cache = _zeros(methods.cache, methods.own_extent.capacity(size))
    empty: Call = {"start": np.array([0]), "last": np.array([size - 1]), "cache": cache}
    if methods.state:
        empty["state"] = [np.zeros((1, *type.shape[1:]), type.dtype) for type in methods.state]  # type: ignore[arg-type]
    if not methods.source:
        calls = ({**empty, "input_ids": _opened(piece, opening)} for piece in pieces)
        return Reading({methods.steps[size]: calls}, size)

    length = min(size, methods.source_extent.tokens)
    padded = min(size for size in methods.encoders if size >= length)
    sources = [np.pad(piece[:, :length], [(0, 0), (0, padded - length)], "edge") for piece in pieces]
    encodings = [{"source": source, "length": np.array([length])} for source in sources]

    def steps() -> Iterator[Call]:
        encode = compile(replace(program.method(methods.encoders[padded]), methods={}))
        for piece, encoding in zip(pieces, encodings):
            source = _zeros(methods.source, methods.source_extent.capacity(padded))
            for array, encoded in zip(source, encode(**encoding)):
                array[:, :, :length] = np.asarray(encoded)[:, :, :length]
            ids = _opened(piece, settings.opening)
            yield {**empty, "input_ids": ids, "source": source, "source_length": encoding["length"]}

    return Reading({methods.steps[size]: steps(), methods.encoders[padded]: iter(encodings)}, size)


def _tokens(texts: Iterable[Any], text: Text, vocabulary: int) -> tuple[list[int], list[int]]:
    """The first of all the texts' tokens, and those that the tokenizer puts before a text."""
    tokens: list[int] = []
    opening: list[int] = []
    for index, sample in enumerate(texts):
        if isinstance(sample, str):
            ids, plain = (text.encode(sample[:MOST_CHARACTERS], specials) for specials in (True, False))
            if not plain:
                continue
            opening = ids[: ids.index(plain[0])]
        else:
            ids = sample.tolist() if hasattr(sample, "tolist") else sample
        if not isinstance(ids, list) or not all(map(is_whole, ids)):
            raise InputError(f"calibration sample {index} must be a text or a list of token ids, as the first is")
        if wrong := [token for token in ids if not 0 <= token < vocabulary]:
            raise InputError(f"calibration sample {index}: the model has {vocabulary:,} tokens, and no {wrong[0]}")
        tokens += ids
        if len(tokens) >= MOST_TOKENS:
            break
    if not tokens:
        raise InputError("the calibration texts are empty")
    return tokens[:MOST_TOKENS], opening


def _opened(piece: np.ndarray, opening: Sequence[Any]) -> np.ndarray:
    """With the opening in place of its first tokens, unless it has no others."""
    return np.array([[*opening, *piece[0, len(opening) :]]]) if len(opening) < piece.shape[1] else piece


def _zeros(types: Sequence[Any], positions: int) -> list[np.ndarray]:
    return [np.zeros((1, type.shape[1], positions, type.shape[3]), type.dtype) for type in types]
