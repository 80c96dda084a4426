"""A generator's weights and compiled methods, which never change and which its copies share."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from exjax._support.weights import place
from exjax.generation.settings import Settings
from exjax.generation.text import Text
from exjax.runtime.cache.entry import Entry
from exjax.runtime.execution.options import Options
from exjax_ir.errors import ExecutionError, FormatError
from exjax_ir.program import InputKind, Program

# How many tokens of a prompt one call reads.
_CHUNKS = (1, 16, 64, 256)


def is_encoder(method: str) -> bool:
    """A model whose encoder takes other paths for longer sources has more than one, as in `encode_768`."""
    return method.partition("_")[0] == "encode"


class Source:
    """What an encoder reads: tokens or features."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.digest = array, hashlib.sha256(array.tobytes()).digest()


class Arrays(NamedTuple):
    """Each layer's keys and values, as [rows, heads, positions, width]: the decoder's own, and the source's."""

    own: list[Any]
    source: list[Any]


class Model:
    def __init__(self, program: Program, options: Options, cache: bool | str | PathLike[str]) -> None:
        def lower() -> dict[str, Program]:
            """Only this looks at the program, so that a start from the cache need not read its file."""
            from exjax.generation.compiling import lower_methods

            self._describe(
                {name: program.method(name) for name in (program.name, *program.methods)}, program.attachments
            )
            return lower_methods(program, options.target)

        with jax.enable_x64(True), jax.default_device(options.device):
            entry = Entry.of(cache, program, options, "generator")
            methods, entry = entry.program(lower, program) if entry else (lower(), None)
            distinct = {id(weight): weight for method in methods.values() for weight in method.weights.values()}
            placed = {key: place(weight, options.sharding) for key, weight in distinct.items()}
        self._describe(methods, methods["forward"].attachments)
        self.options = replace(options, cache=entry)
        self._methods, self._weights = {}, {}
        for name, method in methods.items():
            weights = {key: placed[id(weight)] for key, weight in method.weights.items()}
            specs = method.graph_signature.input_specs
            self._methods[name] = replace(method, weights=weights)
            self._weights[name] = [weights[spec.name] for spec in specs if spec.kind is not InputKind.USER_INPUT]
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.Lock()

    def _describe(self, methods: Mapping[str, Program], attachments: Mapping[str, str]) -> None:
        self.settings = Settings.of(attachments)
        self.text = Text(attachments, self.settings)
        try:
            self._read_shapes(methods)
        except (LookupError, ValueError, TypeError) as error:
            raise FormatError(f"the program's methods are not those of a generator ({error!r})") from error

    def _read_shapes(self, methods: Mapping[str, Program]) -> None:
        types = [value.tensor for value in methods["forward"].user_inputs.values()]
        count = len(methods["forward"].user_outputs) - 1
        self._types = Arrays(types[3 : 3 + count], types[3 + count : -1])
        self.max_length = int(self._types.own[0].shape[2])
        longest, _ = self.settings.prompt_limit or (self.max_length, "")
        self.chunks = sorted({min(size, longest, self.max_length) for size in _CHUNKS})
        self.source_length, self.features = 0, tuple[Any, ...]()
        self._encoders: dict[int, str] = {}  # the method for each size that a source is padded to
        if self._types.source:
            self.source_length = int(self._types.source[0].shape[2])
            source = methods["encode"].user_inputs["source"].tensor
            self.features = source.shape[1:] if source.is_floating else ()
            self._encoders = {self.source_length: "encode"} if self.features else self._text_encoders(methods)

    def _text_encoders(self, methods: Mapping[str, Program]) -> dict[int, str]:
        """Either one method takes any size, or each takes its own."""
        sizes = {name: methods[name].user_inputs["source"].tensor.shape[1] for name in filter(is_encoder, methods)}
        if fixed := {size: name for name, size in sizes.items() if isinstance(size, int)}:
            if max(fixed) != self.source_length:
                raise ValueError(f"a source has up to {self.source_length} tokens, and the encoders take {[*fixed]}")
            return fixed
        return {min(32 << 2 * power, self.source_length): "encode" for power in range(self.source_length.bit_length())}

    def shapes(self, rows: int) -> Arrays:
        return Arrays(*([jax.ShapeDtypeStruct((rows, *t.shape[1:]), t.dtype) for t in types] for types in self._types))

    def prepare(self, rows: int) -> None:
        """Compiles all that a batch of so many rows can need, so that no length of prompt compiles anything later.

        Encoders after the first are left until a source needs them, since there may be dozens.
        """
        for size, name in self._encoders.items():
            if name == "encode":
                self._code("encode", size)
        self._code("clear")
        for size in self.chunks:
            self._code("step", 1, size)
        self._code("step", rows, 1)

    def step(
        self, tokens: np.ndarray, start: Sequence[int], last: int, arrays: Arrays, source_lengths: Sequence[int]
    ) -> tuple[Array, Array, Arrays]:
        """The logits at index `last`, the best tokens, and the arrays in place of those given."""
        numbers = np.empty((len(tokens), 3 + tokens.shape[1]), np.int32)
        numbers[:, 0], numbers[:, 1], numbers[:, 2], numbers[:, 3:] = start, source_lengths, last, tokens
        operands = [numbers, *arrays.own, *arrays.source, *self._weights["forward"]]
        logits, chosen, *own = self._code("step", *tokens.shape)(operands)
        return logits, chosen, Arrays(own, arrays.source)

    def encode(self, source: Source, arrays: Arrays, written: int) -> tuple[Arrays, int]:
        """The arrays in place of those given, and how many positions the source fills. The rest are zeros."""
        length = self.source_length if self.features else len(source.array)
        size = min(size for size in self._encoders if size >= length)
        # Another token than the source's own might give a NaN, which a mask does not hide.
        padded = source.array if self.features else np.pad(source.array, (0, size - length), "edge")
        numbers = np.array([length, max(size, written)], np.int32)
        operands = [padded[None], numbers, *arrays.source, *self._weights[self._encoders[size]]]
        return Arrays(arrays.own, self._code("encode", size)(operands)), length

    def clear(self, arrays: Arrays, start: int, stop: int) -> tuple[Arrays, Array]:
        """Zeros in place of the decoder's positions from `start` to `stop`, and whether the one before is finite."""
        is_finite, *own = self._code("clear")([np.array([start, stop], np.int32), *arrays.own])
        return Arrays(own, arrays.source), is_finite

    def _code(self, *key: Any) -> Any:
        if key not in self._compiled:
            with self._lock:
                self._compiled[key] = self._compiled.get(key) or self.options.code(key, partial(self._compile, *key))
        return self._compiled[key]

    def _compile(self, kind: str, *sizes: int) -> Any:
        from exjax.generation.compiling import compile_clear, compile_encoder, compile_step

        try:
            if kind == "step":
                rows, size = sizes
                return compile_step(self._methods["forward"], self.options, *self.shapes(rows), size)
            if kind == "clear":
                return compile_clear(self.options, self.shapes(1).own)
            source = jax.ShapeDtypeStruct((1, *(self.features or sizes)), np.float32 if self.features else np.int32)
            method = self._methods[self._encoders[sizes[0]]]
            return compile_encoder(method, self.options, source, self.shapes(1).source)
        except (TypeError, ValueError) as error:
            raise ExecutionError(f"XLA cannot compile the model: {error}") from error
