"""What the kernels of attention share: where the heads lie, which keys a query sees, and the softmax."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exjax_kernels.native.language.control import fold
from exjax_kernels.native.language.functions import exp, first_lanes, larger, smaller, tanh, where
from exjax_kernels.native.language.kernel import Kernel, Shape, typed
from exjax_kernels.native.language.values import Index, Int, Mask, Pointer, Vector
from exjax_kernels.native.language.vector_loops import LONG_SUM, cascade

HIDDEN = -np.inf
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class HeadLayout:
    """An array of (batch, heads, length, width), or with `by_position` of (batch, length, heads, width)."""

    batch: int
    heads: int
    length: int
    width: int
    by_position: bool

    @classmethod
    def of(cls, shape: Shape, by_position: bool = False) -> "HeadLayout":
        batch, second, third, width = shape
        return cls(batch, third, second, width, True) if by_position else cls(batch, second, third, width, False)

    @property
    def shape(self) -> Shape:
        middle = (self.length, self.heads) if self.by_position else (self.heads, self.length)
        return self.batch, *middle, self.width

    @property
    def stride(self) -> int:
        """From one position to the next. A single position stands for all."""
        return 0 if self.length == 1 else self.width * (self.heads if self.by_position else 1)

    @property
    def pitch(self) -> int:
        """From one head to the next. A single head stands for all."""
        return 0 if self.heads == 1 else self.width * (1 if self.by_position else self.length)

    def serves(self, query: "HeadLayout") -> bool:
        divides_heads = query.heads % self.heads == 0 if self.heads else query.heads == 0
        return divides_heads and self.batch in (1, query.batch)

    def head(self, query: "HeadLayout", number: Int) -> Int:
        """Where the head starts that serves one of the query's, which are numbered through the batch."""
        sample = number // query.heads % self.batch
        head = number % query.heads // (query.heads // self.heads)
        return sample * (self.heads * self.length * self.width) + head * self.pitch


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """A bool mask has become 0 and -inf. A mask is added to the scores, unless it `fills` those that it hides."""

    query: HeadLayout
    key: HeadLayout
    value: HeadLayout
    result: HeadLayout
    mask: HeadLayout | None
    mask_is_bool: bool
    fills: bool
    is_causal: bool
    scale: float
    safe: bool
    has_spans: bool = False
    has_segments: bool = False
    softcap: float = 0.0
    cache_dtype: np.dtype = _FLOAT32  # of the keys and the values

    @property
    def layouts(self) -> list[HeadLayout]:
        return [self.result, self.query, self.key, self.value, *([self.mask] if self.mask else [])]

    @property
    def operands(self) -> Sequence[Shape]:
        by_query, by_key = (typed((self.query.batch, x.length), np.int32) for x in (self.query, self.key))
        query, key, value, *mask = (layout.shape for layout in self.layouts[1:])
        return [
            query,
            typed(key, self.cache_dtype),
            typed(value, self.cache_dtype),
            *mask,
            *[by_query, by_query] * self.has_spans,
            *[by_query, by_key] * self.has_segments,
        ]

    @property
    def results(self) -> Sequence[Shape]:
        return [self.result.shape]

    @property
    def heads(self) -> int:
        return self.query.batch * self.query.heads

    @property
    def cost(self) -> int:
        pairs = self.heads * self.query.length * self.key.length
        return pairs * (self.key.width + self.value.width + 20) // self.cpu.lanes

    @property
    def is_long(self) -> bool:
        """Each block of keys then has sums of its own, which it adds to those before."""
        return self.key.length > LONG_SUM

    def locate(self, head: Int, buffers: Sequence[Pointer]) -> list[Pointer]:
        """One head of the result, the query, the key, the value and the mask."""
        return [buffer + layout.head(self.query, head) for buffer, layout in zip(buffers, self.layouts)]

    def spans(self, head: Int, operands: Sequence[Pointer]) -> list[Pointer]:
        """The first key of each of the head's queries, and the key after its last."""
        bounds = operands[len(self.layouts) - 1 :][: 2 * self.has_spans]
        return [bound + head // self.query.heads * self.query.length for bound in bounds]

    def segments(self, head: Int, operands: Sequence[Pointer]) -> list[Pointer]:
        """Those of the head's queries, and those of its keys."""
        pairs = zip(operands[-2:] if self.has_segments else (), (self.query, self.key))
        return [numbers + head // self.query.heads * layout.length for numbers, layout in pairs]

    def reach(self, spans: Sequence[Pointer], start: Int, stop: Int) -> tuple[Index, Index]:
        """The bounds of the keys that these queries can see."""
        end = smaller(stop, self.key.length) if self.is_causal else self.key.length
        if not spans:
            return 0, end

        def widen(position: Int, bounds: list[Int]) -> list[Int]:
            first, last = (bound.load_int(position) for bound in spans)
            return [smaller(first, bounds[0]), larger(last, bounds[1])]

        first, last = fold(start, stop, widen, [self.key.length, 0])
        return larger(first, 0), smaller(last, end)

    def capped(self, score: Vector) -> Vector:
        return tanh(score * (1 / self.softcap)) * self.softcap if self.softcap else score

    def inside(self, at: Int, count: Int) -> Mask | None:
        """Keeps a load from running past the end of a row of the mask."""
        return first_lanes(count - at) if self.key.length % self.cpu.lanes or self.has_spans else None

    def masked(self, score: Vector, mask: Vector) -> Vector:
        return where(mask.equals(0.0), score, mask) if self.fills else score + mask


def exponentiate(scores: Pointer, stop: Int, step: int, maximum: Vector, most: int) -> Vector:
    """Turns at most `most` vectors of scores into weights in place, and gives their total."""

    def weigh(at: Int, total: Vector) -> Vector:
        scores[at] = weights = exp(scores[at] - maximum)
        return total + weights

    return cascade(0, stop, weigh, 0.0, step, most)
