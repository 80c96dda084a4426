"""A generator's loaded program and its steps, which never change and which its copies share.

Every array of a cache is made here, and whatever the host sends to the device goes through one of the `_functions`.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax._support.heap import return_freed_memory
from exjax._support.memory import require_memory
from exjax.generation import steps
from exjax.generation.functions import functions_for
from exjax.generation.methods import Methods
from exjax.generation.pace import pace_for
from exjax.generation.rows import resized
from exjax.generation.rules import Marks
from exjax.generation.settings import Settings
from exjax.generation.shards import Shards, bytes_on_a_device
from exjax.generation.text import Text
from exjax.runtime.loaded import Function, LoadedProgram
from exjax_ir.program import Program


class Source:
    """What an encoder reads: tokens or features. Its keys and values have `length` positions."""

    def __init__(self, array: np.ndarray, length: int) -> None:
        self.array, self.length, self.digest = array, length, hashlib.sha256(array.tobytes()).digest()


class Capacity(NamedTuple):
    """The positions that each row has room for."""

    own: int
    source: int


class Arrays(NamedTuple):
    """Each layer's keys and values, as [rows, heads, positions, width]: the decoder's own, and the source's.

    The `state` is all else that the layers keep, in arrays of [rows, ...].
    """

    own: list[Any]
    source: list[Any]
    state: list[Any]
    capacity: Capacity


class Outputs(NamedTuple):
    """The last logits of a call, and each row's best tokens: one, or those of a run and then `NO_TOKEN`."""

    logits: Any
    best: Any


def tokens_in(chosen: Any) -> list[list[int]]:
    """Of an array like `Outputs.best`, which this waits for."""
    return [[token for token in row if token != steps.NO_TOKEN] for row in np.asarray(chosen).tolist()]


class Model:
    """A method that takes `Arrays` gives those to use in their place."""

    def __init__(self, program: Program, max_length: int | None = None, **options: Any) -> None:
        """The `options` are those of a `LoadedProgram`."""
        self.settings = Settings.of(program.attachments)
        self.text = Text(program.attachments, self.settings)
        kept = Methods(program, self.settings, max_length, [1])  # which refuses a program before its weights are placed
        heads = [math.prod(array.shape[1:2]) for array in [*kept.cache, *kept.source] or kept.state]
        self.loaded = loaded = LoadedProgram(program.method("forward"), heads=heads, **options)
        self.shards = Shards(loaded, program.method("forward"))
        self.pace = pace = pace_for(loaded.options.target.platform)
        self.methods = methods = Methods(program, self.settings, max_length, pace.chunks)
        self.max_length, self.source_length = methods.own_extent.tokens, methods.source_extent.tokens
        self.features, self.has_state = methods.features, bool(methods.state)
        self._functions = functions_for(loaded, methods, pace, self.shards)
        self._prepared: set[Capacity] = set()

    def capacity(self, tokens: int, source_length: int = 0) -> Capacity:
        padded = self._padded(source_length) if self.source_length else 0
        return Capacity(self.methods.own_extent.capacity(tokens), self.methods.source_extent.capacity(padded))

    def source(self, array: np.ndarray) -> Source:
        if sounds := self.methods.sounds:
            return Source(array, sounds.positions(len(array)))
        return Source(array, self.source_length if self.features else len(array))

    def chunks(self, capacity: Capacity) -> list[int]:
        """How many tokens one call can read."""
        return [size for size in self.methods.steps if size <= capacity.own]

    def cache_bytes(self, rows: int, capacity: Capacity, states: int = 1) -> int:
        """On each device."""
        own, source, state, _ = self._shapes(rows, capacity)
        return sum(map(bytes_on_a_device, own + source + state * states))

    def prepare(self, capacity: Capacity) -> None:
        """Compiles all that a prompt can need at this capacity, so that no other length of it compiles anything.

        Encoders after the first are left until a source needs them, since there may be dozens. So is that of
        sounds, which is compiled for each length.
        """
        if capacity in self._prepared:
            return
        own, encoded, state, _ = self._shapes(1, capacity)
        for size, name in self.methods.encoders.items():
            if (
                name == "encode"
                and not self.methods.sounds
                and self.methods.source_extent.capacity(size) == capacity.source
            ):
                shape, dtype = (self.features, np.float32) if self.features else ((size,), np.int32)
                source = jax.ShapeDtypeStruct((1, *shape), dtype)
                self._functions[name].prepare(source=source, length=np.empty(1, np.int32), cache=encoded)
        for arrays in filter(None, (own, encoded)):
            self._functions["clear"].prepare(bounds=np.empty(2, np.int32), arrays=arrays)
        for size in self.chunks(capacity):
            tokens, packed = np.empty((1, size), np.int32), steps.Numbers(0, 0, 0).packed(1)
            self._step(size).prepare(tokens=tokens, packed=packed, cache=own, state=state, source=encoded)
        self._prepared.add(capacity)

    def step(
        self, tokens: Any, numbers: steps.Numbers, arrays: Arrays, end_tokens: Collection[int] = ()
    ) -> tuple[Outputs, Arrays]:
        """The `tokens` are [rows, some], on the host or as a step or `sample` gave them. It does not wait for them."""
        tokens = tokens.astype(np.int32) if isinstance(tokens, np.ndarray) else tokens
        step, packed = self._step(tokens.shape[1]), numbers.packed(tokens.shape[0], end_tokens)
        logits, best, *kept = step(
            tokens=tokens, packed=packed, cache=arrays.own, state=arrays.state, source=arrays.source
        )
        own, state = kept[: len(arrays.own)], kept[len(arrays.own) :]
        return Outputs(logits, best), Arrays(own, arrays.source, state, arrays.capacity)

    def marked(self, logits: Array, marks: Marks) -> Outputs:
        return Outputs(*self._functions["apply_marks"](logits=logits, bits=marks.bits(), penalty=marks.penalty))

    def sample(self, logits: Any, seeds: np.ndarray, options: np.ndarray) -> Array:
        return self._functions["sample"](logits=logits, seeds=seeds, options=options)[0]

    def encode(self, source: Source, arrays: Arrays, written: int) -> Arrays:
        """The positions after the source's become zeros, as those from `written` on are already."""
        size = self._padded(source.length)
        # Another token than the source's own might give a NaN, which a mask does not hide.
        padded = source.array if self.features else np.pad(source.array, (0, size - source.length), "edge")
        encode = self._functions[self.methods.encoders[size]]
        encoded = encode(source=padded[None], length=np.array([source.length], np.int32), cache=arrays.source)
        cleared, _ = self.clear(encoded, source.length, max(size, written))
        return arrays._replace(source=cleared)

    def clear(self, arrays: list[Array], start: int, stop: int) -> tuple[list[Array], bool]:
        """Zeros in place of the positions from `start` to `stop`, and whether the one before, if any, is finite."""
        if not arrays or start >= stop:
            return arrays, True
        is_finite, *cleared = self._functions["clear"](bounds=np.array([start, stop], np.int32), arrays=arrays)
        return cleared, start == 0 or bool(is_finite)

    def copy_row(self, arrays: Arrays, row: int, other: Arrays, other_row: int, counts: Capacity, stale: int) -> Arrays:
        """Copies the state and the first `counts` positions, and clears the rest of the `stale` ones."""

        def copy(name: str, targets: list[Array], sources: list[Array], count: int = 0) -> list[Array]:
            numbers = np.array([row, other_row, count, stale], np.int32)
            function = partial(self._functions[name], numbers=numbers)
            if self.pace.loops:
                return [function(arrays=[target], others=[source])[0] for target, source in zip(targets, sources)]
            return function(arrays=targets, others=sources) if targets else []

        own = copy("copy_positions", arrays.own, other.own, counts.own)
        source = copy("copy_positions", arrays.source, other.source, counts.source)
        return Arrays(own, source, copy("copy_state", arrays.state, other.state), arrays.capacity)

    def copies(self, arrays: list[Array]) -> list[Array]:
        return self._functions["copies"](arrays=arrays) if arrays else []

    def zeroed(self, arrays: list[Array]) -> list[Array]:
        return self._functions["zeroed"](arrays=arrays) if arrays else []

    def zeros(self, rows: int, capacity: Capacity) -> Arrays:
        self._require_memory(rows, capacity)
        own, source, state, _ = self._shapes(rows, capacity)

        def zeros(array: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros(array.shape, array.dtype, device=array.sharding)

        with jax.enable_x64(True):
            return Arrays([*map(zeros, own)], [*map(zeros, source)], [*map(zeros, state)], capacity)

    def resize(self, arrays: Arrays, rows: int, capacity: Capacity) -> Arrays:
        """Each array is freed before the next is made, so the two caches are never in memory together."""
        self._require_memory(rows, capacity)

        def resize(array: Array, size: int) -> Array:
            if array.shape[2] == size:
                return array
            new = resized(array, size).block_until_ready()
            array.delete()
            return new

        own = [resize(array, capacity.own) for array in arrays.own]
        source = [resize(array, capacity.source) for array in arrays.source]
        return_freed_memory()
        return Arrays(own, source, arrays.state, capacity)

    def _step(self, size: int) -> Function:
        return self._functions["run" if size == 1 and self.pace.loops else self.methods.steps[size]]

    def _require_memory(self, rows: int, capacity: Capacity) -> None:
        if self.loaded.options.device.platform == "cpu":
            size = len(self.shards.devices) * self.cache_bytes(rows, capacity)
            require_memory(size, f"a cache of {rows} × {capacity.own:,} tokens")

    def _padded(self, source_length: int) -> int:
        return min(size for size in self.methods.encoders if size >= source_length)

    def _shapes(self, rows: int, capacity: Capacity) -> Arrays:
        own, source = (
            [self.shards.array((rows, t.shape[1], size, t.shape[3]), t.dtype) for t in types]
            for types, size in zip((self.methods.cache, self.methods.source), capacity)
        )
        state = [self.shards.array((rows, *t.shape[1:]), t.dtype) for t in self.methods.state]
        return Arrays(own, source, state, capacity)
