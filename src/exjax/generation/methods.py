"""What a generator's program can run: which method takes which size, and how long its arrays may be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from exjax.generation.settings import Settings, is_whole
from exjax.runtime.calling.structure import argument_types
from exjax_ir.errors import FormatError, InputError
from exjax_ir.program import Program
from exjax_ir.shape.sizes import Size, may_hold, substitute
from exjax_ir.types import TensorType

_UNPADDED_CHUNK = 4  # a further size where there is a state, which allows no padding
_LEAST_CAPACITY = 256


class Extent(NamedTuple):
    """The positions of the decoder's keys and values, or of a source's."""

    positions: int  # the most tokens that the program allows
    tokens: int  # the most at this `max_length`
    least: int  # of their capacity
    most: int

    def capacity(self, tokens: int) -> int:
        """Each capacity has its own compiled code, so there are few: the powers of two."""
        return min(max(1 << (tokens - 1).bit_length(), self.least), self.most)


class Sounds(NamedTuple):
    """The lengths that an encoder of sounds takes, in frames or samples, and the positions that each makes."""

    symbol: str
    least: int
    most: int
    guards: Sequence[Any]
    size: Size

    @classmethod
    def of(cls, encoder: Any) -> Sounds:
        symbol = argument_types(encoder)["source"].shape[1].name
        least, most = encoder.constraints.ranges[symbol]
        guards, size = encoder.constraints.guards, encoder.graph.outputs[0].tensor.shape[2]
        return cls(symbol, least or 1, int(most), guards, size)

    def check(self, length: int) -> None:
        if length > self.most:
            raise InputError(
                f"the sound has a length of {length:,}, and this program takes at most {self.most:,}; "
                "split it into shorter ones"
            )
        broken = [guard for guard in self.guards if not may_hold(guard, {self.symbol: length})]
        if length < self.least or self.positions(length) < 1:
            raise InputError(f"a sound of the length {length:,} is too short for this model")
        if broken:
            needed = str(broken[0]).replace(self.symbol, "length")
            raise InputError(f"the sound has a length of {length:,}, and this model's encoder needs {needed}")

    def positions(self, length: int) -> int:
        return substitute(self.size, {self.symbol: length})


def no_more_than(positions: int) -> str:
    return f"this program has {positions:,} positions; if the model has more, convert it with a larger max_length"


class Methods:
    """`steps` has the method for each number of tokens, and `encoders` for each size that a source is padded to.

    A `forward` that takes any number of tokens is called with the `chunks`.
    """

    def __init__(self, program: Program, settings: Settings, max_length: int | None, chunks: Sequence[int]) -> None:
        if max_length is not None and not (is_whole(max_length) and max_length >= 2):
            raise InputError(f"max_length must be a whole number from 2 up, not {max_length!r}")
        # Not the program itself, whose weights would then stay in memory beside the placed ones.
        methods = {program.name: program, **program.methods}
        self._arguments = {name: argument_types(method) for name, method in methods.items()}
        self._ranges = {name: method.constraints.ranges for name, method in methods.items()}
        self._chunks = chunks
        try:
            self._read(settings, max_length and int(max_length))
            has_any_length = self.features and not isinstance(self.features[0], int)
            self.sounds = Sounds.of(methods["encode"]) if has_any_length else None
            if self.sounds and not self.sounds.positions(self.sounds.most) <= self.source_extent.most:
                raise ValueError("the longest sound makes more positions than a source has")
        except InputError:
            raise
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise FormatError(f"the program's methods are not those of a generator ({error!r})") from error

    def _read(self, settings: Settings, asked: int | None) -> None:
        types = self._arguments["forward"]
        if missing := {"input_ids", "start", "last", "cache"} - types.keys():
            raise ValueError(f"forward has no argument {min(missing)}")
        self.cache, self.source, self.state = (types.get(name) or [] for name in ("cache", "source", "state"))
        if not all(isinstance(size, int) for array in self.state for size in array.shape[1:]):
            raise ValueError("a state has a dynamic size")
        self.takes_batches = not isinstance(types["input_ids"].shape[0], int)
        self.features: tuple[Any, ...] = ()
        if self.source and (source := self._arguments["encode"]["source"]).is_floating:
            self.features = source.shape[1:]

        positions = self._positions(self.cache, settings.positions)
        source_positions = self._positions(self.source, settings.source_positions) if self.source else 0
        most = positions if self.features else max(positions, source_positions)
        length = asked or min(settings.default_length or most, most)
        if length > most:
            raise InputError(f"max_length is {length:,}, and {no_more_than(most)}")

        self.own_extent = self._extent(self.cache, positions, min(length, positions))
        longest = min(self.own_extent.tokens, settings.prompt_limit[0] if settings.prompt_limit else length)
        self.steps = self._steps(longest)
        source_length = source_positions if self.features else min(length, source_positions)
        self.encoders = self._encoders(source_length) if self.source else {}
        padded = max(self.encoders, default=0)
        self.source_extent = self._extent(self.source, source_positions, source_length, padded)
        if padded > self.source_extent.most:
            raise ValueError(f"a source has up to {source_positions} tokens, and the encoders take {[*self.encoders]}")

    def _positions(self, arrays: Sequence[TensorType], stated: int | None) -> int:
        _, upper = self._bounds(arrays)
        if stated is None and upper is None:
            raise ValueError("nothing says how many positions it has")
        return min(filter(None, (stated, upper)))

    def _extent(self, arrays: Sequence[TensorType], positions: int, tokens: int, padded: int = 0) -> Extent:
        if not arrays:
            return Extent(positions, tokens, tokens, tokens)
        lower, upper = self._bounds(arrays)
        most = max(tokens, padded, lower)
        return Extent(positions, tokens, max(_LEAST_CAPACITY, lower), min(most, upper or most))

    def _bounds(self, arrays: Sequence[TensorType]) -> tuple[int, int | None]:
        """Of the positions, which all these arrays have alike."""
        if not arrays:
            return 0, None
        size, *others = {array.shape[2] for array in arrays}
        if others:
            raise ValueError("the keys and values differ in their positions")
        if isinstance(size, int):
            return size, size
        lower, upper = self._ranges["forward"].get(size.name or "", (None, None))
        return lower or 0, upper

    def _steps(self, longest: int) -> dict[int, str]:
        if not (fixed := self._by_size("forward", "input_ids")):
            sizes = [*self._chunks, _UNPADDED_CHUNK] if self.state else self._chunks
            return {min(size, longest): "forward" for size in sorted(sizes)}
        if fixed.get(1) != "forward":
            raise ValueError("forward does not take one token")
        return {size: name for size, name in fixed.items() if size <= longest}

    def _encoders(self, longest: int) -> dict[int, str]:
        if self.features:
            return {longest: "encode"}
        if not (fixed := self._by_size("encode", "source")):
            return {min(32 << 2 * power, longest): "encode" for power in range(longest.bit_length())}
        last = min(size for size in fixed if size >= longest)
        return {size: name for size, name in fixed.items() if size <= last}

    def _by_size(self, first: str, argument: str) -> dict[int, str]:
        """Either the `first` method takes any size, or there is a method for each further one, as in `encode_768`."""
        names = [name for name in self._arguments if name.partition("_")[0] == first]
        sizes = {name: self._arguments[name][argument].shape[1] for name in names}
        return dict(sorted((size, name) for name, size in sizes.items() if isinstance(size, int)))
