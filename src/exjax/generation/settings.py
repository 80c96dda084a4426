"""What a model says about generating, and what a caller asks for."""

from __future__ import annotations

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
    end_tokens: Sequence[int] = ()
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # for the chat template

    opening: Sequence[int | None] = ()  # what a decoder starts from; `None` stands for the language that it detects
    languages: Mapping[str, int] = field(default_factory=dict)
    tasks: Mapping[str, int] = field(default_factory=dict)

    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()
    banned_phrases: Sequence[Sequence[int]] = ()
    forced_first: int | None = None
    forced_last: Sequence[int] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, attachments: Mapping[str, str]) -> Settings:
        if "generation.json" not in attachments:
            raise InputError("this program is not made for generating; make one with exjax.from_transformers")
        try:
            self = cls(**json.loads(attachments["generation.json"]))
            counts: list[Any] = [self.vocabulary, self.forced_first or 0, self.min_length, self.min_new_tokens]
            counts += [self.no_repeat_ngram_size, *self.end_tokens, *self.suppressed, *self.suppressed_first]
            counts += [*self.forced_last, *self.languages.values(), *self.tasks.values()]
            counts += [token for phrase in self.banned_phrases for token in (phrase[-1], *phrase)]
            counts += [token for token in self.opening if token is not None or not self.languages]
            if not all(map(is_whole, counts)) or not self.repetition_penalty > 0:
                raise ValueError("a token or a count is not a whole number, or the penalty is not positive")
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            raise FormatError(f"the program's generation.json is damaged: {error}") from error
        return self

    def opening_for(self, language: str | None, task: str | None) -> list[int | None]:
        if language is None and task is None:
            return list(self.opening)
        chosen = None if language is None else _named("language", language, self.languages)
        return [self.opening[0], chosen, _named("task", task or "transcribe", self.tasks), self.opening[-1]]


def _named(kind: str, name: Any, tokens: Mapping[str, int]) -> int:
    if not tokens:
        raise InputError(f"this model takes no {kind}; language= and task= are for a multilingual Whisper")
    if (key := str(name).lower().strip("<|>")) not in tokens:
        raise InputError(f"there is no {kind} {name!r}; the model has {', '.join(tokens)}")
    return tokens[key]


@dataclass(frozen=True)
class Request:
    """The checked arguments of `generate` and `stream`. A `top_k` of 0 keeps every token."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop_texts: tuple[str, ...]
    end_tokens: frozenset[int]

    @classmethod
    def of(
        cls, settings: Settings, max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, stop: Any, seed: Any
    ) -> Request:
        top_k, top_p = 0 if top_k is None else top_k, 1.0 if top_p is None else top_p
        seed = secrets.randbits(63) if seed is None else seed
        for name, value in {"max_new_tokens": max_new_tokens, "top_k": top_k, "seed": seed}.items():
            if not is_whole(value) or not 0 <= value < 2**64:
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
        return cls(int(max_new_tokens), float(temperature), int(top_k), float(top_p), int(seed), texts, ends)


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
