"""What a model says about generating, and what a caller asks for."""

from __future__ import annotations

import itertools
import json
import math
import numbers
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exjax_ir.errors import FormatError, InputError


def is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class Settings:
    """The attachment `generation.json`. The rules mean what they do in transformers' `GenerationConfig`."""

    vocabulary: int
    aligned: bool = False  # whether the rows of a batch must be at one position
    prompt_limit: tuple[int, str] | None = None  # the most tokens, where the cache has room for more, and the cause
    default_length: int | None = None  # the generator's `max_length`, unless it is given one
    positions: int | None = None  # the most tokens that the decoder can hold; without it, its cache's own bound
    source_positions: int | None = None  # likewise of a source

    special_tokens: Mapping[str, str] = field(default_factory=dict)  # for the chat template
    control_tokens: Sequence[str] = ()  # which no message may spell
    splits_special_tokens: bool = False  # whether their names in a prompt are plain text
    cleans_up_spaces: bool = False
    timestamps: Sequence[int] = ()  # tokens that are not special, and yet no part of the text

    opening: Sequence[int | None] = ()  # what a decoder starts from; `None` stands for the language that it detects
    languages: Mapping[str, int] = field(default_factory=dict)
    tasks: Mapping[str, int] = field(default_factory=dict)
    language: str | None = None  # this and `task` hold unless the caller names others
    task: str | None = None

    end_tokens: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    max_new_tokens: int | None = None
    max_length: int | None = None  # where answers end by default
    max_time: float | None = None

    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    encoder_repetition_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    banned_phrases: Sequence[Sequence[int]] = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_first: int | None = None
    forced_last: Sequence[int] = ()
    remove_invalid_values: bool = False
    length_decay: tuple[float, float] | None = None  # after how many new tokens it starts, and its factor
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()

    @classmethod
    def of(cls, attachments: Mapping[str, str]) -> Settings:
        if "generation.json" not in attachments:
            raise InputError(
                "this program is not made for generating, and runs with exjax.compile or exjax.to_jax; a generator's "
                "comes from exjax.from_transformers, for a model that generates and without generate=False"
            )
        try:
            self = cls(**json.loads(attachments["generation.json"]))
            self._check()
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError) as error:
            raise FormatError(f"the program's generation.json is damaged: {error}") from error
        return self

    def _check(self) -> None:
        phrases = [*self.banned_phrases, *(phrase for phrase, _ in self.sequence_bias)]
        tokens: list[Any] = [self.vocabulary, self.forced_first or 0, *self.forced_last, *self.end_tokens]
        tokens += [*self.suppressed, *self.suppressed_first, *self.timestamps]
        tokens += [*self.languages.values(), *self.tasks.values(), *itertools.chain(*phrases)]
        tokens += [token for token in self.opening if token is not None or not self.languages]
        if not all(phrases) or not all(is_whole(token) and abs(token) < 2**31 for token in tokens):
            raise ValueError("a token is not a whole number of 32 bits, or a phrase is empty")
        counts = [self.min_length, self.no_repeat_ngram_size, self.encoder_no_repeat_ngram_size]
        counts += [count for count in (self.min_new_tokens, self.max_new_tokens, self.max_length) if count is not None]
        if not all(map(is_whole, counts)):
            raise ValueError("a length is not a whole number")
        lengths = [self.default_length, self.positions, self.source_positions]
        if not all(length is None or (is_whole(length) and 0 < length < 2**31) for length in lengths):
            raise ValueError("a number of positions is not a positive whole number of 32 bits")
        longest, cause = self.prompt_limit or (1, "")
        if not is_whole(longest) or longest < 1 or not isinstance(cause, str):
            raise ValueError("the limit on prompts is not a length and a text")
        penalties = [self.repetition_penalty, self.encoder_repetition_penalty]
        after, factor = self.length_decay or (0, 1)
        reals = [*penalties, after, factor, self.max_time or 0, *(bias for _, bias in self.sequence_bias)]
        if any(map(math.isnan, reals)) or min(penalties) <= 0:
            raise ValueError("a penalty is not positive, or a value is not a number")
        if not all(isinstance(text, str) and text for text in (*self.stop_strings, *self.control_tokens)):
            raise ValueError("a stop string or a control token is not a text")
        if not isinstance(self.special_tokens, Mapping):
            raise ValueError("the special tokens have no names")

    def opening_for(self, language: str | None, task: str | None) -> list[int | None]:
        language, task = self.language if language is None else language, self.task if task is None else task
        if language is None and task is None:
            return list(self.opening)
        chosen: list[int | None] = []
        if language is not None:
            chosen.append(_named("language", language, self.languages))
        elif self.languages:
            chosen.append(None)
        if task is not None or self.tasks:
            chosen.append(_named("task", task or "transcribe", self.tasks))
        replaced = {None, *self.languages.values(), *self.tasks.values()}
        return [*self.opening[:1], *chosen, *(token for token in self.opening[1:] if token not in replaced)]


def _named(kind: str, name: Any, tokens: Mapping[str, int]) -> int:
    if not tokens:
        raise InputError(f"this model takes no {kind}; language= and task= are for a multilingual Whisper")
    if (key := str(name).lower().strip("<|>")) not in tokens:
        raise InputError(f"there is no {kind} {name!r}; the model has {', '.join(tokens)}")
    return tokens[key]


@dataclass(frozen=True)
class Request:
    """The checked arguments of `generate` and `stream`. A `top_k` of 0 keeps every token."""

    max_new_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop_texts: tuple[str, ...]
    end_tokens: frozenset[int]

    @property
    def choices(self) -> tuple[Any, ...]:
        """How tokens are chosen and answers stop, but for the seed, in the same order in any process."""
        return self.temperature, self.top_k, self.top_p, sorted(self.stop_texts), sorted(self.end_tokens)

    @classmethod
    def of(
        cls, settings: Settings, max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, stop: Any, seed: Any
    ) -> Request:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        top_k, top_p = 0 if top_k is None else top_k, 1.0 if top_p is None else top_p
        seed = secrets.randbits(63) if seed is None else seed
        for name, value in {"max_new_tokens": max_new_tokens, "top_k": top_k, "seed": seed}.items():
            if value is not None and not (is_whole(value) and 0 <= value < 2**64):
                raise InputError(f"{name} must be a whole number from 0 to 2**64 - 1, not {value!r}")
        if not _is_real(temperature) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be a finite number, 0 or more, not {temperature!r}")
        if not _is_real(top_p) or not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        stops = () if stop is None else stop if isinstance(stop, list | tuple | set | frozenset) else (stop,)
        for item in stops:
            if not (isinstance(item, str) and item) and not (is_whole(item) and 0 <= item < settings.vocabulary):
                raise InputError(f"stop takes texts that are not empty, and ids in the vocabulary, not {item!r}")
        texts = tuple(item for item in stops if isinstance(item, str))
        ends = frozenset([*settings.end_tokens, *map(int, filter(is_whole, stops))])
        count = settings.max_new_tokens if max_new_tokens is None else int(max_new_tokens)
        return cls(count, float(temperature), int(top_k), float(top_p), int(seed), texts, ends)


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
