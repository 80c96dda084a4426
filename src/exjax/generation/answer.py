"""One prompt and its answer so far: what may come next, when it ends, and what the caller sees of it."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exjax.generation.model import Model, Source
from exjax.generation.sampling import BANNED, FREE, PENALIZED
from exjax.generation.settings import Request, Settings, is_whole
from exjax_ir.arrays import to_numpy
from exjax_ir.errors import InputError


class Answer:
    """`tokens` are the decoder's: the prompt, or an opening for the `source`, and then the new ones."""

    def __init__(self, prompt: Any, opening: Sequence[Any], request: Request, model: Model) -> None:
        self.request, self._settings, self._text = request, model.settings, model.text
        if model.features:
            given, self.as_text = _features(prompt, model), model.text.has_tokenizer
        else:
            given, self.as_text = _tokens(prompt, model)
        if self.as_text or request.stop_texts:
            model.text.decode([])  # fails now if it would later
        self.source = Source(given) if model.source_length else None
        self.tokens: list[int] = list(opening) if self.source else given.tolist()
        self._start, self._hash = len(self.tokens), zlib.crc32(given.tobytes())
        self._end = min(self._start + request.max_new_tokens, model.max_length)
        self.is_done = self._start >= self._end

    @property
    def new(self) -> list[int]:
        return self.tokens[self._start :]

    @property
    def seed(self) -> list[int]:
        """Of the next token. It is the same in any batch, and other prompts have others."""
        return [*divmod(self.request.seed, 2**32), self._hash, len(self.tokens)]

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.is_done = token in self.request.end_tokens or len(self.tokens) >= self._end
        if self.request.stop_texts and not self.is_done:
            text = self._text.decode(self.new)
            self.is_done = any(stop in text for stop in self.request.stop_texts)

    def shown(self) -> str | list[int]:
        """What is certain so far. Text leaves out its end token, and everything from a stop text on."""
        if not self.as_text:
            return self.new
        text, stops = (
            self._text.decode([t for t in self.new if t not in self.request.end_tokens]),
            self.request.stop_texts,
        )
        if self.is_done:
            return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # some of a character's bytes
        begun = (size for stop in stops for size in range(min(len(stop), len(text) + 1)) if text.endswith(stop[:size]))
        return text[: len(text) - max(begun, default=0)]

    def marks(self, size: int) -> np.ndarray | None:
        """What the model's rules say of each token that could come next, unless they say nothing."""
        rules, tokens = self._settings, self.tokens
        forced = [rules.forced_first] if len(tokens) == 1 and rules.forced_first is not None else []
        forced = [*rules.forced_last] if rules.forced_last and len(tokens) == self._end - 1 else forced
        banned = _banned(rules, tokens, len(tokens) - self._start)
        if not (forced or banned or rules.repetition_penalty != 1):
            return None
        marks = np.full(size, BANNED if forced else FREE, np.int8)
        for chosen, mark in [(forced, FREE)] if forced else [(tokens, PENALIZED), (banned, BANNED)]:
            marks[[token for token in chosen if 0 <= token < size]] = mark
        return marks


def _banned(rules: Settings, tokens: list[int], new: int) -> list[int]:
    banned = [*rules.suppressed, *(() if new else rules.suppressed_first)]
    if len(tokens) < rules.min_length or new < rules.min_new_tokens:
        banned += rules.end_tokens
    phrases = [phrase for phrase in rules.banned_phrases if len(phrase) > 1 or phrase[0] not in rules.end_tokens]
    if (size := rules.no_repeat_ngram_size) > 0:
        phrases += [tokens[at : at + size] for at in range(len(tokens) - size + 1)]
    return banned + [last for *begin, last in phrases if not begin or tokens[-len(begin) :] == begin]


def is_one_prompt(given: Any, model: Model) -> bool:
    """Or else it is a list of prompts."""
    if hasattr(given, "ndim"):
        return given.ndim <= (len(model.features) if model.features else 1)
    return not isinstance(given, list | tuple) or any(is_whole(x) or isinstance(x, Mapping) for x in given[:1])


def _tokens(prompt: Any, model: Model) -> tuple[np.ndarray, bool]:
    """Also says whether the prompt was text."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, str | list | tuple):
        raise InputError(f"a prompt is a string, a list of chat messages or a list of ids, not {type(prompt).__name__}")
    if isinstance(prompt, str):
        tokens: Sequence[Any] = model.text.encode(prompt) if prompt else []
    else:
        tokens = model.text.encode_chat(prompt) if prompt and all(isinstance(x, Mapping) for x in prompt) else prompt
    if not tokens:
        raise InputError("the prompt is empty")
    if len(tokens) > (model.source_length or model.max_length - 1):
        room = "" if model.source_length else ", with the answer"
        raise InputError(
            f"the prompt has {len(tokens):,} tokens, and max_length is {model.source_length or model.max_length}"
            f"{room}; shorten it, or convert the model with a larger max_length"
        )
    for token in tokens:
        if not is_whole(token) or not 0 <= token < model.settings.vocabulary:
            raise InputError(f"the token {token!r:.40} is outside the vocabulary, 0 to {model.settings.vocabulary - 1}")
    return np.array(tokens, np.int32), tokens is not prompt


def _features(prompt: Any, model: Model) -> np.ndarray:
    wanted = f"this model takes input features, as floats of the shape {model.features}"
    try:
        features = to_numpy(prompt)
    except (ValueError, TypeError) as error:
        raise InputError(f"{wanted}: {error}") from error
    features = features[0] if features.shape == (1, *model.features) else features
    if features.shape != model.features or "float" not in features.dtype.name:
        raise InputError(f"{wanted}, not {type(prompt).__name__} of the shape {features.shape}")
    if not np.isfinite(features := features.astype(np.float32)).all():
        raise InputError("the input features hold a NaN or an infinity")
    return features
