"""A generator's weights and compiled methods, which never change and which its copies share."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from exjax.generation.sampling import best
from exjax.generation.settings import Settings
from exjax.runtime.execution.options import find_device
from exjax.runtime.execution.xla_flags import compiler_options
from exjax.runtime.pure import to_jax
from exjax_ir.errors import FormatError
from exjax_ir.program import Program

# How many tokens of a prompt one call reads.
_CHUNKS = (1, 16, 64, 256)


class Source:
    """What an encoder reads: tokens or features."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.digest = array, hashlib.sha256(array.tobytes()).digest()


class Arrays(NamedTuple):
    """Each layer's keys and values, as [rows, heads, positions, width]: the decoder's own, and the source's."""

    own: list[Any]
    source: list[Any]


class Model:
    def __init__(self, program: Program, device: Any, **options: Any) -> None:
        self.settings, self.device = Settings.of(program), find_device(device)
        self._sharding = jax.sharding.SingleDeviceSharding(self.device)
        try:
            self._read_shapes(program)
        except (LookupError, ValueError, TypeError) as error:
            raise FormatError(f"the program's methods are not those of a generator ({error!r})") from error
        with jax.enable_x64(True), jax.default_device(self.device):
            self._methods = {
                name: to_jax(program.method(name), platform=self.device.platform, trainable=False, **options)
                for name in ["forward", *["encode"] * bool(self.source_length)]
            }
        self._weights = {name: jax.device_put(weights, self.device) for name, (_, *weights) in self._methods.items()}
        self._flags = compiler_options(program.graph, self.device.platform)
        self._compiled: dict[tuple[int, int], Any] = {}  # by rows, or 0 for the encoder, and tokens
        self._lock = threading.Lock()

    def _read_shapes(self, program: Program) -> None:
        types = [value.tensor for value in program.user_inputs.values()]
        count = len(program.user_outputs) - 1
        self._types = Arrays(types[3 : 3 + count], types[3 + count : -1])
        self.max_length = int(self._types.own[0].shape[2])
        self.chunks = sorted({min(size, self.max_length) for size in _CHUNKS})
        self.source_length, self.features, self._source_sizes = 0, tuple[Any, ...](), []
        if self._types.source:
            self.source_length = int(self._types.source[0].shape[2])
            self._source_type = program.method("encode").user_inputs["source"].tensor
            self.features = self._source_type.shape[1:] if self._source_type.is_floating else ()
            sizes = {min(32 << 2 * power, self.source_length) for power in range(self.source_length.bit_length())}
            self._source_sizes = [self.source_length] if self.features else sorted(sizes)

    def shapes(self, rows: int) -> Arrays:
        return Arrays(*([self._abstract((rows, *t.shape[1:]), t.dtype) for t in types] for types in self._types))

    def prepare(self, rows: int) -> None:
        """Compiles all that a batch of so many rows can need, so that no length of prompt compiles anything later."""
        shapes = [*((0, size) for size in self._source_sizes), *((1, size) for size in self.chunks), (rows, 1)]
        with self._lock:
            if missing := [shape for shape in dict.fromkeys(shapes) if shape not in self._compiled]:
                # XLA compiles one while Python traces the next.
                with ThreadPoolExecutor(2) as pool:
                    started = [pool.submit(self._lower(*shape).compile, self._flags) for shape in missing]
                self._compiled.update(zip(missing, [compiling.result() for compiling in started]))

    def step(
        self, tokens: np.ndarray, start: Sequence[int], last: int, arrays: Arrays, source_lengths: Sequence[int]
    ) -> tuple[Array, Array, Arrays]:
        """The logits at index `last`, the best tokens, and the arrays in place of those given."""
        numbers = np.column_stack([start, source_lengths, [last] * len(start), tokens]).astype(np.int32)
        logits, chosen, own = self._compiled[tokens.shape](self._weights["forward"], numbers, *arrays)
        return logits, chosen, Arrays(own, arrays.source)

    def encode(self, source: Source, arrays: Arrays) -> tuple[Arrays, int]:
        """The arrays in place of those given, and how many of the source's positions are filled."""
        length = self.source_length if self.features else len(source.array)
        size = next(size for size in self._source_sizes if size >= length)
        padded = source.array if self.features else np.pad(source.array, (0, size - length))
        filled = self._compiled[0, size](self._weights["encode"], padded[None], np.int32([length]), arrays.source)
        return Arrays(arrays.own, filled), length

    def _lower(self, rows: int, size: int) -> Any:
        def step(weights: Any, numbers: Array, own: list[Array], source: list[Array]) -> Any:
            crossed = (source, numbers[:, 1]) if source else ()
            arguments = numbers[:, 3:], numbers[:, 0], numbers[0, 2:3], own, *crossed
            (logits, own), _ = self._methods["forward"][0](*weights, *arguments)
            return logits, best(logits), own

        def encode(weights: Any, source: Array, length: Array, targets: list[Array]) -> list[Array]:
            results, _ = self._methods["encode"][0](*weights, source.astype(self._source_type.dtype), length)
            return [lax.dynamic_update_slice(target, result, (0,) * 4) for target, result in zip(targets, results)]

        function: Callable[..., Any]
        if rows:
            function, donated = step, 2
            arguments = [self._weights["forward"], self._abstract((rows, 3 + size), np.int32), *self.shapes(rows)]
        else:
            source = self._abstract((1, *(self.features or [size])), np.float32 if self.features else np.int32)
            function, donated = encode, 3
            arguments = [self._weights["encode"], source, self._abstract((1,), np.int32), self.shapes(1).source]
        with jax.enable_x64(True), jax.default_device(self.device):
            return jax.jit(function, donate_argnums=donated).lower(*arguments)

    def _abstract(self, shape: Sequence[Any], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding)
