"""The rules of a model's `generation_config`, which change the logits before a token is chosen.

They follow transformers' logits processors, in their order and in float32. Which logits a rule touches depends on the
tokens so far, so the host finds that. It then changes them itself, or for the common rules sends `Marks` to the device.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax.generation.sampling import best
from exjax.generation.settings import Settings


class Rule(NamedTuple):
    """While the count of the decoder's tokens is in `lengths`, `apply(logits, tokens)` writes over a row of logits."""

    lengths: range
    apply: Callable[[np.ndarray, np.ndarray], None]


def rules_for(settings: Settings, given: np.ndarray | None, start: int, end: int) -> Iterator[Rule]:
    """For an answer that follows `start` tokens, and ends at `end` at the latest.

    `given` are the prompt's tokens, whether an encoder or the decoder reads them. Features have none.
    """
    always, end_tokens = range(start, end), _ids(settings.end_tokens)
    if settings.sequence_bias:
        yield Rule(always, _PhraseBias({tuple(phrase): bias for phrase, bias in settings.sequence_bias}))
    if settings.encoder_repetition_penalty != 1 and given is not None:
        yield Rule(always, lambda logits, _: _Penalty(1 / settings.encoder_repetition_penalty)(logits, given))
    if settings.repetition_penalty != 1:
        yield Rule(always, _Penalty(settings.repetition_penalty))
    if settings.no_repeat_ngram_size > 0:
        yield Rule(always, _Ban(lambda tokens: _ngram_ends(settings.no_repeat_ngram_size, tokens, tokens)))
    if settings.encoder_no_repeat_ngram_size > 0 and given is not None:
        yield Rule(always, _Ban(partial(_ngram_ends, settings.encoder_no_repeat_ngram_size, given)))
    if banned := [phrase for phrase in settings.banned_phrases if len(phrase) > 1 or phrase[0] not in end_tokens]:
        yield Rule(always, _PhraseBias({tuple(phrase): -np.inf for phrase in banned}))
    least = settings.min_length if settings.min_new_tokens is None else start + settings.min_new_tokens
    if least > start:
        yield Rule(range(start, least), _ban(end_tokens))
    forces_first = settings.forced_first is not None and start == 1
    if forces_first:
        yield Rule(range(1, 2), partial(_force, _ids([settings.forced_first])))
    if settings.forced_last:
        yield Rule(range(end - 1, end), partial(_force, _ids(settings.forced_last)))
    if settings.remove_invalid_values:
        yield Rule(always, _make_finite)
    if settings.length_decay:
        after, factor = settings.length_decay
        yield Rule(always, partial(_favour_the_end, end_tokens, start + after, factor))
    if settings.suppressed:
        yield Rule(always, _ban(_ids(settings.suppressed)))
    if settings.suppressed_first:
        first_free = start + 1 if forces_first else start
        yield Rule(range(first_free, first_free + 1), _ban(_ids(settings.suppressed_first)))


class Marks:
    """Which tokens of each row get the repetition penalty, and which are then banned."""

    def __init__(self, rows: int, width: int) -> None:
        self._marks, self.penalty = np.zeros((2, rows, width), bool), np.ones(1, np.float32)

    @staticmethod
    def can_show(rules: Sequence[Rule]) -> bool:
        return all(isinstance(rule.apply, _Penalty | _Ban) for rule in rules)

    def add(self, row: int, rules: Sequence[Rule], tokens: np.ndarray) -> None:
        penalized, banned = self._marks[:, row]
        for _, change in rules:
            if isinstance(change, _Penalty):
                penalized[_within(tokens, penalized)], self.penalty[0] = True, change.factor
            elif isinstance(change, _Ban):
                banned[_within(change.banned(tokens), banned)] = True

    def bits(self) -> np.ndarray:
        return np.packbits(self._marks, 2)


def apply_marks(logits: Array, bits: Array, penalty: Array) -> list[Array]:
    """On the device. Gives the changed logits, and the best tokens as [rows, 1]."""
    is_penalized, is_banned = jnp.unpackbits(bits, 2, logits.shape[1]).astype(bool)
    logits = jnp.where(is_penalized, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    logits = jnp.where(is_banned, -jnp.inf, logits)
    return [logits, best(logits)[:, None]]


class _PhraseBias:
    """Adds each phrase's bias to the logit of its last token, if the tokens so far end with its others."""

    def __init__(self, biases: Mapping[tuple[int, ...], float]) -> None:
        endings: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for phrase, bias in biases.items():
            endings[phrase[:-1]][phrase[-1]] = bias
        self._endings = {begin: (_ids(last), np.array([*last.values()], np.float32)) for begin, last in endings.items()}
        self._sizes = sorted({len(begin) for begin in endings})

    def __call__(self, logits: np.ndarray, tokens: np.ndarray) -> None:
        total = np.zeros_like(logits)
        for begin in (_last(tokens, size) for size in self._sizes if size <= len(tokens)):
            if begin in self._endings:
                last, biases = self._endings[begin]
                total[_within(last, logits)] += biases[_has_logit(last, logits)]
        logits += total


@dataclass(frozen=True)
class _Penalty:
    factor: float

    def __call__(self, logits: np.ndarray, tokens: np.ndarray) -> None:
        tokens, factor = _within(tokens, logits), np.float32(self.factor)
        seen = logits[tokens]
        logits[tokens] = np.where(seen < 0, seen * factor, seen / factor)


@dataclass(frozen=True)
class _Ban:
    banned: Callable[[np.ndarray], np.ndarray]  # after the tokens so far

    def __call__(self, logits: np.ndarray, tokens: np.ndarray) -> None:
        logits[_within(self.banned(tokens), logits)] = -np.inf


def _ban(banned: np.ndarray) -> _Ban:
    return _Ban(lambda _: banned)


def _ngram_ends(size: int, seen: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """What would complete a run of `size` tokens that is in `seen`."""
    if len(seen) < size or len(tokens) < size - 1:
        return _ids([])
    starts = np.arange(len(seen) - size + 1)
    for offset, token in enumerate(_last(tokens, size - 1)):
        starts = starts[seen[starts + offset] == token]
    return seen[starts + size - 1]


def _force(forced: np.ndarray, logits: np.ndarray, tokens: np.ndarray) -> None:
    logits[:] = -np.inf
    logits[_within(forced, logits)] = 0


def _make_finite(logits: np.ndarray, tokens: np.ndarray) -> None:
    np.nan_to_num(logits, copy=False)


def _favour_the_end(
    end_tokens: np.ndarray, after: float, factor: float, logits: np.ndarray, tokens: np.ndarray
) -> None:
    """Raises the end tokens' logits, exponentially in the number of tokens past `after`."""
    if len(tokens) > after:
        end_tokens = _within(end_tokens, logits)
        ends = logits[end_tokens]
        growth = np.float32(np.float64(factor) ** (len(tokens) - after) - 1)
        logits[end_tokens] = np.where(np.isfinite(ends), ends + np.abs(ends) * growth, ends)


def _ids(tokens: Iterable[int | None]) -> np.ndarray:
    return np.array([*tokens], np.int64)


def _last(tokens: np.ndarray, count: int) -> tuple[int, ...]:
    return tuple(tokens[len(tokens) - count :].tolist())


def _has_logit(tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """A configuration may name tokens that the model cannot give, and a prompt may hold some."""
    return (tokens >= 0) & (tokens < len(logits))


def _within(tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
    return tokens[_has_logit(tokens, logits)]
