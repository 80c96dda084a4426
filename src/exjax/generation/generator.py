"""`exjax.Generator`: prompts in, answers out."""

from __future__ import annotations

import copy
import itertools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from typing import Any

import jax
import numpy as np

from exjax._support.heap import return_freed_memory
from exjax._support.memory import host_memory
from exjax._support.process import begin_using_jax
from exjax.generation.answer import Answer
from exjax.generation.cache import MOST_SNAPSHOTS, Cache
from exjax.generation.model import Capacity, Model, Outputs
from exjax.generation.prompt import is_one_prompt, read_prompt
from exjax.generation.sampling import sample
from exjax.generation.settings import Request, is_whole
from exjax_ir.errors import ExecutionError, InputError
from exjax_ir.program import Program, check_is_program
from exjax_kernels.registry import Registry

Stop = str | int | Sequence[str | int] | None


class Generator:
    """Generates with a program from `from_transformers`, without torch. It keeps the cache of its last prompts.

    `max_length` bounds a prompt and its answer together, in place of the program's own default. At most `max_batch`
    prompts run at once, and fewer if their caches could come to take over a quarter of the memory. The other options
    are `compile`'s. `copy.copy` gives a generator with a cache of its own, on the same weights and code.
    """

    def __init__(
        self,
        program: Program,
        *,
        device: jax.Device | str | None = None,
        precision: str = "highest",
        registry: Registry | None = None,
        native: bool = True,
        cache: bool | str | PathLike[str] = False,
        max_batch: int = 16,
        max_length: int | None = None,
    ) -> None:
        check_is_program(program)
        if not is_whole(max_batch) or max_batch < 1:
            raise InputError(f"max_batch must be a whole number from 1 up, not {max_batch!r}")
        options = {"device": device, "precision": precision, "registry": registry, "native": native, "cache": cache}
        self._model = model = Model(program, max_length, **options)
        self._max_batch = int(max_batch) if model.methods.takes_batches else 1
        self._batch_bytes = host_memory() / 4
        # Every prompt is read alone, and then moves to its row of the batch, if it has company.
        self._single, self._batch = Cache(model, 1), Cache(model, 0)
        self._lock = threading.RLock()

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its answer have together."""
        return self._model.max_length

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Stop = None,
        seed: int | None = None,
        language: str | None = None,
        task: str | None = None,
    ) -> Any:
        """The answer to each of a list of prompts, or to one. A greedy answer is the same that it would get alone.

        A prompt is a string, a list of chat messages, a list of token ids, or a sound's input features. The answer is
        text, or ids for ids, and ends at an end token, at one of the texts or ids in `stop`, after `max_new_tokens`
        or else the model's own limit, or at `max_length`. A `temperature` of 0 is greedy, which is the default
        without `top_k` and `top_p`; with either, the default is 1. `language` and `task` are Whisper's.
        """
        begin_using_jax()
        request = Request.of(self._model.settings, max_new_tokens, temperature, top_k, top_p, stop, seed)
        opening, is_one = self._model.settings.opening_for(language, task), is_one_prompt(prompts, self._model)
        answers, repeats = [], Counter[int]()
        for number, given in enumerate([prompts] if is_one else prompts):
            try:
                prompt = read_prompt(given, self._model)
                answers.append(Answer(prompt, opening, request, self._model, draw=repeats[prompt.checksum]))
                repeats[prompt.checksum] += 1
            except InputError as error:
                raise error if is_one else InputError(f"prompt {number}: {error.args[0]}") from None
        for batch in self._batches([answer for answer in answers if not answer.is_done]):
            self._run(self._complete, batch)
        return answers[0].shown() if is_one else [answer.shown() for answer in answers]

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Stop = None,
        seed: int | None = None,
        language: str | None = None,
        task: str | None = None,
    ) -> Iterator[Any]:
        """`generate`'s answer to one prompt, as it is made: pieces of text, or ids one by one."""
        begin_using_jax()
        request = Request.of(self._model.settings, max_new_tokens, temperature, top_k, top_p, stop, seed)
        if not is_one_prompt(prompt, self._model) and len(prompt) and not self._model.features:
            raise InputError("stream takes one prompt; for a list of them, use generate")
        opening = self._model.settings.opening_for(language, task)
        answer = Answer(read_prompt(prompt, self._model), opening, request, self._model)

        def pieces() -> Iterator[Any]:
            sent = 0
            while not answer.is_done:
                self._run(self._extend_alone, answer)
                if piece := answer.shown()[sent:]:
                    sent += len(piece)
                    yield piece if answer.as_text else piece[0]

        return pieces()

    def __copy__(self) -> Generator:
        other = object.__new__(type(self))
        single, batch = self._run(copy.copy, self._single), Cache(self._model, 0)
        vars(other).update(vars(self), _single=single, _batch=batch, _lock=threading.RLock())
        return other

    def __deepcopy__(self, memo: Any) -> Generator:
        return copy.copy(self)

    def __reduce__(self) -> Any:
        raise InputError("a generator cannot be pickled; send the Program, or its file, and make one there")

    def _run(self, work: Callable[[Any], Any], argument: Any) -> Any:
        begin_using_jax()
        with self._lock, jax.enable_x64(True):
            try:
                return work(argument)
            except jax.errors.JaxRuntimeError as error:  # above all, a device that is out of memory
                self._single, self._batch = Cache(self._model, 1), Cache(self._model, 0)
                raise ExecutionError(f"XLA cannot run the model: {error}") from error

    def _batches(self, answers: list[Answer]) -> Iterator[list[Answer]]:
        def position(answer: Answer) -> int:
            return len(answer.tokens) if self._model.settings.aligned else 0

        for _, group in itertools.groupby(sorted(answers, key=position), position):
            batch: list[Answer] = []
            for answer in group:
                if batch and not self._fits([*batch, answer]):
                    yield batch
                    batch = []
                batch.append(answer)
            yield batch

    def _fits(self, answers: list[Answer]) -> bool:
        """In one batch, even if each answer runs to its end."""
        capacity = self._capacity(answers, max(answer.end for answer in answers))
        size = self._rows(answers) * self._model.row_bytes(capacity, states=1 + MOST_SNAPSHOTS)
        return len(answers) <= self._max_batch and size <= self._batch_bytes

    def _rows(self, answers: list[Answer]) -> int:
        return min(1 << (len(answers) - 1).bit_length(), self._max_batch)

    def _capacity(self, answers: list[Answer], tokens: int) -> Capacity:
        return self._model.capacity(tokens, max(answer.source_length for answer in answers))

    def _complete(self, answers: list[Answer]) -> None:
        for answer in answers:
            self._model.prepare(self._capacity([answer], len(answer.tokens)))
        cache = self._begin(answers)
        while going := [answer for answer in answers if not answer.is_done]:
            active = [None if answer.is_done else answer for answer in answers] + [None] * (cache.rows - len(answers))
            rows = [answer.tokens if answer else None for answer in active]
            count = max(1, min(answer.best_ahead for answer in going))
            self._choose(active, cache.advance(rows, count, going[0].request.end_tokens))

    def _begin(self, answers: list[Answer]) -> Cache:
        """Makes each answer's first token, and gives the cache that has their prompts."""
        if len(answers) == 1:
            self._extend_alone(answers[0])
            return self._single
        rows, capacity = self._rows(answers), self._capacity(answers, max(len(answer.tokens) for answer in answers))
        batch = self._batch if self._batch.rows == rows else Cache(self._model, rows)
        for row, answer in enumerate(answers):
            self._extend(answer)
            batch.copy_row(row, self._single, 0, capacity)
        self._batch = batch
        batch.forget(len(answers))
        return batch

    def _extend_alone(self, answer: Answer) -> None:
        """A prompt that goes on from no row of the last batch frees that batch, if its rows are longer."""
        if answer.is_new and self._row_for(answer) is None:
            needed = self._capacity([answer], len(answer.tokens))
            if any(map(operator.gt, self._batch.capacity, needed)):
                self._batch = Cache(self._model, 0)
                return_freed_memory()
        self._extend(answer)

    def _extend(self, answer: Answer) -> None:
        """Adds one token, whatever the caches hold."""
        tokens, source = answer.tokens, answer.source
        if source and None in tokens:
            at, languages = tokens.index(None), sorted({*self._model.settings.languages.values()})  # type: ignore[arg-type]
            tokens[at] = languages[np.asarray(self._single.read(tokens[:at], source).logits)[0, languages].argmax()]
        if (row := self._row_for(answer)) is not None:
            self._single.copy_row(0, self._batch, row, self._capacity([answer], len(tokens)))
        self._choose([answer], self._single.read(tokens, source))

    def _row_for(self, answer: Answer) -> int | None:
        """The row of the last batch that has the most of these tokens, if it has more than the single cache."""
        single, *rows = (held.reusable(answer.tokens, answer.source) for held in self._single.held + self._batch.held)
        return rows.index(max(rows)) if max(rows, default=0) > single else None

    def _choose(self, answers: Sequence[Answer | None], outputs: Outputs) -> None:
        logits: Any = outputs.logits
        request, chosen = next(filter(None, answers)).request, None
        if any(answer and answer.has_rules for answer in answers):
            logits = np.array(logits)
            for answer, row in zip(answers, logits):
                if answer:
                    answer.apply_rules(row)
            chosen = logits.argmax(1)
        if request.temperature:
            seeds = np.array([answer.seed if answer else [0] * 4 for answer in answers], np.uint32)
            top_k = min(request.top_k, logits.shape[1])
            chosen = sample(
                logits, seeds, *np.array([min(request.temperature, 1e30), top_k, request.top_p], np.float32)
            )
        for answer, tokens in zip(answers, outputs.made() if chosen is None else np.asarray(chosen)[:, None].tolist()):
            if answer:
                for token in tokens:
                    answer.add(token)


def prompt_kinds(generator: Generator) -> set[str]:
    """Which of "ids", "text", "chat" and "features" it takes."""
    model, text = generator._model, generator._model.text
    kinds = {"ids": True, "text": text.has_tokenizer, "chat": text.has_template}
    return {"features"} if model.features else {kind for kind, is_taken in kinds.items() if is_taken}
