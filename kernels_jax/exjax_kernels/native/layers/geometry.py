"""How a convolution's window moves over its input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from exjax_kernels.native.language.kernel import check_sizes
from exjax_kernels.native.language.values import Index


@dataclass(frozen=True)
class Axis:
    """One spatial axis. `low` and `high` are the zeros before and after the input."""

    size: int
    window: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return max(0, (self.low + self.size + self.high - self.span) // self.stride + 1)

    @property
    def is_padded(self) -> bool:
        """Whether any window reaches outside the input."""
        return self.low > 0 or (self.outputs - 1) * self.stride + self.span > self.low + self.size

    def after_padding(self) -> "Axis":
        return replace(self, size=self.low + self.size + self.high, low=0, high=0)


@dataclass(frozen=True)
class Geometry:
    """Each tuple has an entry for every spatial axis. Padding is (low, high).

    Only a transposed convolution may have `output_padding`, which lengthens its result.
    """

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    output_padding: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_sizes("A convolution's stride, dilation and groups", *self.stride, *self.dilation, self.groups, least=1)
        check_sizes("A convolution's padding", *(size for pair in self.padding for size in pair), *self.output_padding)

    def axes(self, space: Sequence[int], window: Sequence[int]) -> tuple[Axis, ...]:
        check_sizes("A convolution's window", *window, least=1)
        sizes = zip(space, window, self.stride, self.dilation, self.padding, strict=True)
        return tuple(Axis(size, taps, stride, dilation, *padding) for size, taps, stride, dilation, padding in sizes)


def pixel(image: Index, position: Sequence[Index], space: Sequence[int]) -> Index:
    """The number of a position among those of all the images."""
    for at, size in zip(position, space, strict=True):
        image = image * size + at
    return image
