"""`exjax.Generator`: prompts in, answers out."""

from __future__ import annotations

import copy
import operator
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from exjax._support.heap import return_freed_memory
from exjax._support.memory import is_out_of_memory
from exjax._support.process import begin_using_jax
from exjax.generation.answer import Answer, agree_on
from exjax.generation.batches import Batching, capacity_for, room_for_caches
from exjax.generation.cache import Cache
from exjax.generation.choice import choose
from exjax.generation.model import Capacity, Model, Outputs, tokens_in
from exjax.generation.prompt import is_one_prompt, read_prompt
from exjax.generation.settings import Request, is_whole
from exjax.runtime.sharding.heads import default_rules
from exjax_ir.errors import ExecutionError, InputError
from exjax_ir.program import Program, check_is_program
from exjax_kernels.registry import Registry

if TYPE_CHECKING:
    from exjax.runtime.sharding.rules import Rules

Stop = str | int | Sequence[str | int] | None
_OUT_OF_MEMORY = (
    "the device has run out of memory, and the generator has dropped its caches; use shorter prompts or answers, a "
    "smaller max_batch or a quantized model. XLA says"
)


class Generator:
    """Generates with a program from `from_transformers`, without torch. It keeps the cache of its last prompts.

    `max_length` bounds a prompt and its answer together, in place of the program's own default. At most `max_batch`
    prompts run at once, by default 16 on a CPU and 256 on an accelerator, and fewer if their caches could outgrow the
    device's memory. The other options are `compile`'s, but on a `mesh` the `rules` are "tensor" by default, and the
    cache is split by heads. `copy.copy` gives a generator with a cache of its own, on the same weights and code.
    """

    def __init__(
        self,
        program: Program,
        *,
        device: jax.Device | str | None = None,
        precision: str = "highest",
        registry: Registry | None = None,
        mesh: jax.sharding.Mesh | None = None,
        rules: Rules | None = None,
        native: bool = True,
        cache: bool | str | PathLike[str] = False,
        max_batch: int | None = None,
        max_length: int | None = None,
    ) -> None:
        check_is_program(program)
        if max_batch is not None and not (is_whole(max_batch) and max_batch >= 1):
            raise InputError(f"max_batch must be a whole number from 1 up, not {max_batch!r}")
        options = {"device": device, "precision": precision, "registry": registry, "native": native, "cache": cache}
        rules = default_rules(mesh) if rules is None else rules
        self._model = model = Model(program, max_length, mesh=mesh, rules=rules, **options)
        self._max_batch = int(max_batch or model.pace.max_batch) if model.methods.takes_batches else 1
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
        self._run(agree_on, answers, self._model)
        room = self._run(room_for_caches, self._model, self._single.nbytes + self._batch.nbytes)
        batching = Batching(self._model, self._max_batch, room)
        for batch in batching.split([answer for answer in answers if not answer.is_done]):
            self._run(self._complete, batch, batching)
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
        self._run(agree_on, [answer], self._model)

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
        # The devices of a mesh wait for each other, so all must get the calls of two threads in one order.
        lock = self._lock if self._model.shards.mesh else threading.RLock()
        vars(other).update(vars(self), _single=single, _batch=batch, _lock=lock)
        return other

    def __deepcopy__(self, memo: Any) -> Generator:
        return copy.copy(self)

    def __reduce__(self) -> Any:
        raise InputError("a generator cannot be pickled; send the Program, or its file, and make one there")

    def _run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        begin_using_jax()
        with self._lock, self._model.loaded.apart_from_callers_mesh(), jax.enable_x64(True):
            try:
                return work(*arguments)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not is_out_of_memory(error) and isinstance(error, ValueError):
                    raise
                # A step that fails leaves arrays that cannot be read, and the error's frames would keep them alive.
                self._single, self._batch = Cache(self._model, 1), Cache(self._model, 0)
                traceback.clear_frames(error.__traceback__)
                cause = _OUT_OF_MEMORY if is_out_of_memory(error) else "XLA cannot run the model"
                raise ExecutionError(f"{cause}: {error}") from error

    def _complete(self, answers: list[Answer], batching: Batching) -> None:
        for answer in answers:
            self._model.prepare(self._capacity(answer))
        cache = self._begin(answers, batching)
        while going := [answer for answer in answers if not answer.is_done]:
            active = [None if answer.is_done else answer for answer in answers] + [None] * (cache.rows - len(answers))
            rows = [answer.tokens if answer else None for answer in active]
            count = max(1, min(answer.best_ahead for answer in going))
            self._add_tokens(active, cache, cache.advance(rows, count, going[0].request.end_tokens))

    def _begin(self, answers: list[Answer], batching: Batching) -> Cache:
        """Makes each answer's first token, and gives the cache that has their prompts."""
        if len(answers) == 1:
            self._extend_alone(answers[0])
            return self._single
        rows = batching.rows(len(answers))
        capacity = capacity_for(self._model, answers, max(len(answer.tokens) for answer in answers))
        if self._batch.rows != rows and not batching.has_room(rows, capacity, beside=self._batch.nbytes):
            self._batch = Cache(self._model, 0)
        batch = self._batch if self._batch.rows == rows else Cache(self._model, rows)
        for row, answer in enumerate(answers):
            self._extend(answer)
            batch.copy_row(row, self._single, 0, capacity)
        self._batch = batch
        batch.forget(len(answers))
        return batch

    def _capacity(self, answer: Answer) -> Capacity:
        return self._model.capacity(len(answer.tokens), answer.source_length)

    def _extend_alone(self, answer: Answer) -> None:
        """A prompt that goes on from no row of the last batch frees that batch, if its rows are longer."""
        if answer.is_new and self._row_for(answer) is None:
            needed = self._capacity(answer)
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
            self._single.copy_row(0, self._batch, row, self._capacity(answer))
        self._add_tokens([answer], self._single, self._single.read(tokens, source))

    def _row_for(self, answer: Answer) -> int | None:
        """The row of the last batch that has the most of these tokens, if it has more than the single cache."""
        if self._single.is_ahead_at(answer.tokens, answer.source):
            return None
        single, *rows = (held.reusable(answer.tokens, answer.source) for held in self._single.held + self._batch.held)
        return rows.index(max(rows)) if max(rows, default=0) > single else None

    def _add_tokens(self, answers: Sequence[Answer | None], cache: Cache, outputs: Outputs) -> None:
        """A first token waits for no further step, which may have to be compiled, or be taken in a batch."""
        chosen = choose(self._model, answers, outputs)
        if self._model.pace.sends_ahead:
            made = cache.send_ahead(chosen, [bool(one and one.may_go_on and not one.is_new) for one in answers])
        else:
            made = tokens_in(chosen)
        for answer, tokens in zip(answers, made):
            if answer:
                for token in tokens:
                    answer.add(token)


def prompt_kinds(generator: Generator) -> set[str]:
    """Which of "ids", "text", "chat" and "features" it takes."""
    model, text = generator._model, generator._model.text
    kinds = {"ids": True, "text": text.has_tokenizer, "chat": text.has_template}
    return {"features"} if model.features else {kind for kind, is_taken in kinds.items() if is_taken}
