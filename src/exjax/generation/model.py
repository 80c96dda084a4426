"""A generator's loaded program and its steps, which never change and which its copies share."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from exjax._support.memory import require_memory
from exjax.generation import steps
from exjax.generation.settings import Settings
from exjax.generation.text import Text
from exjax.runtime.calling.structure import argument_types
from exjax.runtime.loaded import LoadedProgram
from exjax_ir.errors import FormatError
from exjax_ir.program import Program

# How many tokens of a prompt one call reads.
_CHUNKS = (1, 16, 64, 256)
_STEP_ARGUMENTS = {"input_ids", "start", "last", "cache"}
_BOUNDS = jax.ShapeDtypeStruct((2,), np.int32)


class Source:
    """What an encoder reads: tokens or features."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.digest = array, hashlib.sha256(array.tobytes()).digest()


class Arrays(NamedTuple):
    """Each layer's keys and values, as [rows, heads, positions, width]: the decoder's own, and the source's."""

    own: list[Any]
    source: list[Any]


class Model:
    def __init__(self, program: Program, **options: Any) -> None:
        """The `options` are those of a `LoadedProgram`."""
        self.settings = Settings.of(program.attachments)
        self.text = Text(program.attachments, self.settings)
        try:
            self._read_shapes({program.name: program, **program.methods})
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise FormatError(f"the program's methods are not those of a generator ({error!r})") from error
        self.loaded = loaded = LoadedProgram(program.method("forward"), **options)
        self._functions = {
            "step": loaded.jit(steps.step, "forward", donate=["cache"]),
            "clear": loaded.jit(steps.clear, donate=["cache"]),
            **{name: loaded.jit(steps.encode, name, donate=["cache"]) for name in {*self._encoders.values()}},
        }
        self._prepared_rows: set[int] = set()

    def _read_shapes(self, methods: dict[str, Program]) -> None:
        types = argument_types(methods["forward"])
        if missing := _STEP_ARGUMENTS - types.keys():
            raise ValueError(f"forward has no argument {min(missing)}")
        self._types = Arrays(types["cache"], types.get("source", []))
        self.max_length = int(self._types.own[0].shape[2])
        longest, _ = self.settings.prompt_limit or (self.max_length, "")
        self.chunks = sorted({min(size, longest, self.max_length) for size in _CHUNKS})
        self.source_length, self.features = 0, tuple[Any, ...]()
        self._encoders: dict[int, str] = {}  # the method for each size that a source is padded to
        if self._types.source:
            self.source_length = int(self._types.source[0].shape[2])
            source = argument_types(methods["encode"])["source"]
            self.features = source.shape[1:] if source.is_floating else ()
            self._encoders = {self.source_length: "encode"} if self.features else self._text_encoders(methods)

    def _text_encoders(self, methods: dict[str, Program]) -> dict[int, str]:
        """Either `encode` takes any size, or there is a method for each size, as in `encode_768`."""
        names = [name for name in methods if name.partition("_")[0] == "encode"]
        sizes = {name: argument_types(methods[name])["source"].shape[1] for name in names}
        if fixed := {size: name for name, size in sizes.items() if isinstance(size, int)}:
            if max(fixed) != self.source_length:
                raise ValueError(f"a source has up to {self.source_length} tokens, and the encoders take {[*fixed]}")
            return fixed
        return {min(32 << 2 * power, self.source_length): "encode" for power in range(self.source_length.bit_length())}

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(self._shapes(1)))

    def zeros(self, rows: int) -> Arrays:
        if self.loaded.options.device.platform == "cpu":
            require_memory(rows * self.row_bytes, f"a cache of {rows} × {self.max_length} tokens")
        sharding = self.loaded.options.sharding
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=sharding), self._shapes(rows))

    def _shapes(self, rows: int) -> Arrays:
        return Arrays(*([jax.ShapeDtypeStruct((rows, *t.shape[1:]), t.dtype) for t in types] for types in self._types))

    def prepare(self, rows: int) -> None:
        """Compiles all that a batch of so many rows can need, so that no length of prompt compiles anything later.

        Encoders after the first are left until a source needs them, since there may be dozens.
        """
        if rows in self._prepared_rows:
            return
        single = self._shapes(1)
        for size, name in self._encoders.items():
            if name == "encode":
                shape, dtype = (self.features, np.float32) if self.features else ((size,), np.int32)
                source = jax.ShapeDtypeStruct((1, *shape), dtype)
                self._functions[name].prepare(source=source, bounds=_BOUNDS, cache=single.source)
        self._functions["clear"].prepare(bounds=_BOUNDS, cache=single.own)
        for count, size in [*((1, size) for size in self.chunks), (rows, 1)]:
            own, encoded = self._shapes(count)
            self._functions["step"].prepare(numbers=_numbers(count, size), cache=own, source=encoded)
        self._prepared_rows.add(rows)

    def step(
        self, tokens: np.ndarray, start: Sequence[int], last: int, arrays: Arrays, source_lengths: Sequence[int]
    ) -> tuple[Array, Array, Arrays]:
        """The logits at index `last`, the best tokens, and the arrays in place of those given."""
        numbers = _numbers(*tokens.shape)
        numbers[:, 0], numbers[:, 1], numbers[:, 2], numbers[:, 3:] = start, source_lengths, last, tokens
        logits, chosen, *own = self._functions["step"](numbers=numbers, cache=arrays.own, source=arrays.source)
        return logits, chosen, Arrays(own, arrays.source)

    def encode(self, source: Source, arrays: Arrays, written: int) -> tuple[Arrays, int]:
        """The arrays in place of those given, and how many positions the source fills. The rest are zeros."""
        length = self.source_length if self.features else len(source.array)
        size = min(size for size in self._encoders if size >= length)
        # Another token than the source's own might give a NaN, which a mask does not hide.
        padded = source.array if self.features else np.pad(source.array, (0, size - length), "edge")
        bounds = np.array([length, max(size, written)], np.int32)
        encoded = self._functions[self._encoders[size]](source=padded[None], bounds=bounds, cache=arrays.source)
        return Arrays(arrays.own, encoded), length

    def clear(self, arrays: Arrays, start: int, stop: int) -> tuple[Arrays, Array]:
        """Zeros in place of the decoder's positions from `start` to `stop`, and whether the one before is finite."""
        is_finite, *own = self._functions["clear"](bounds=np.array([start, stop], np.int32), cache=arrays.own)
        return Arrays(own, arrays.source), is_finite


def _numbers(rows: int, tokens: int) -> np.ndarray:
    """Room for the `numbers` of `steps.step`."""
    return np.empty((rows, 3 + tokens), np.int32)
