"""One prompt and its answer so far: what may come next, when it ends, and what the caller sees of it."""

from __future__ import annotations

import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from exjax.generation.decoding import AnswerText, StopStrings
from exjax.generation.model import Model
from exjax.generation.prompt import Prompt
from exjax.generation.rules import Rule, rules_for
from exjax.generation.settings import Request
from exjax_ir.errors import InputError


class Answer:
    """`tokens` are the decoder's: the prompt, or an opening for the `source`, and then the new ones, up to `end`.

    Answers to one prompt draw different samples if they differ in their `draw`.
    """

    def __init__(self, prompt: Prompt, opening: Sequence[Any], request: Request, model: Model, draw: int = 0) -> None:
        settings = model.settings
        self.request, self.as_text = request, prompt.wants_text
        self.source = model.source(prompt.array) if model.source_length else None
        self.tokens: list[int] = list(opening) if self.source else prompt.array.tolist()
        self._start, self.end = len(self.tokens), _end(len(self.tokens), request, model)
        self._hash = zlib.crc32(prompt.array.tobytes(), draw)
        self._rules = list(rules_for(settings, None if model.features else prompt.array, self._start, self.end))
        self._max_time, self._first_token_time, self._shards = settings.max_time, 0.0, model.shards
        self.is_done = self._start >= self.end

        self._text = self._stop_strings = None
        if self.as_text or request.stop_texts:
            context = [] if self.source or prompt.is_chat else self.tokens
            cleans_up = settings.cleans_up_spaces
            self._text = AnswerText(model.text, context, request.stop_texts, request.end_tokens, cleans_up)
        if settings.stop_strings:
            known = [token for token in self.tokens if token is not None]
            self._stop_strings = StopStrings(model.text, known, settings.stop_strings)

    @property
    def is_new(self) -> bool:
        """Whether it has no token yet."""
        return len(self.tokens) == self._start

    @property
    def source_length(self) -> int:
        return self.source.length if self.source else 0

    @property
    def seed(self) -> list[int]:
        """Of the next token. It is the same in any batch, and other prompts have others."""
        return [*divmod(self.request.seed, 2**32), self._hash, len(self.tokens)]

    @property
    def rules(self) -> list[Rule]:
        """For the next token."""
        return [rule for rule in self._rules if len(self.tokens) in rule.lengths]

    @property
    def may_go_on(self) -> bool:
        """After the next token."""
        return len(self.tokens) + 1 < self.end

    @property
    def best_ahead(self) -> int:
        """How many of the next tokens are simply the best ones, with nothing but an end token to stop them."""
        if self.request.temperature or self.request.stop_texts or self._stop_strings or self._max_time is not None:
            return 0
        at = len(self.tokens)
        ruled = [max(rule.lengths.start, at) for rule in self._rules if rule.lengths and rule.lengths.stop > at]
        return min([self.end, *ruled]) - at

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.is_done = token in self.request.end_tokens or len(self.tokens) >= self.end
        if self._text:
            self._text.add(token)
            self.is_done |= self._text.has_stop()
        if self._stop_strings:
            self.is_done |= self._stop_strings.ends_with(token)
        if self._max_time is not None:  # from the first token on, so that compiling does not count
            self._first_token_time = self._first_token_time or time.perf_counter()
            is_late = time.perf_counter() - self._first_token_time >= self._max_time
            self.is_done |= any(late for (late,) in self._shards.gathered(is_late))

    def shown(self) -> str | list[int]:
        """What is certain so far. Text leaves out its end token, and everything from a stop text on."""
        if self._text and self.as_text:
            return self._text.whole() if self.is_done else self._text.certain()
        return self.tokens[self._start :]


def agree_on(answers: Sequence[Answer], model: Model) -> None:
    """Processes that share a mesh must take the same steps, or they wait for ever. All take the first one's seed."""
    if not model.shards.spans_processes:
        return
    calls = [(answer.seed[2:], answer.tokens, answer.end, answer.request.choices) for answer in answers]
    seed = answers[0].request.seed if answers else 0
    seeds, checksums = zip(*model.shards.gathered(seed, zlib.crc32(repr(calls).encode())))
    if len({*checksums}) > 1:
        raise InputError("the processes of the mesh were given different prompts or options; give each the same call")
    for answer in answers:
        answer.request = replace(answer.request, seed=seeds[0])


def _end(start: int, request: Request, model: Model) -> int:
    """The most tokens that the decoder gets, with the `start` that it has before the answer."""
    configured = model.settings.max_length
    if request.max_new_tokens is not None:
        return min(start + request.max_new_tokens, model.max_length)
    if configured is None:
        return model.max_length
    if start >= configured:
        raise InputError(
            f"the prompt has {start:,} tokens, and the model's generation_config has max_length={configured}, "
            "with the answer; give max_new_tokens="
        )
    return min(configured, model.max_length)
