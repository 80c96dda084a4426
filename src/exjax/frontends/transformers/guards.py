"""The sizes that an export stands for. At others, the model's Python would take another path than the graph's."""

from collections.abc import Iterable, Mapping
from itertools import chain

from exjax_ir.program import Program
from exjax_ir.shape.sizes import Size, may_hold, symbols_of

_EVERY_LENGTH = 2**14  # guards are tried on each length up to this, and on as many of the longer ones


def other_path(program: Program, first: int, most: int, others: Mapping[Size, int] | None = None) -> int | None:
    """The first number of tokens in this range that the export does not stand for."""
    tokens = next(iter(program.user_inputs.values())).tensor.shape[1]
    return next((length for length, holds in _tried(program, tokens, _lengths(first, most), others) if not holds), None)


def range_around(program: Program, size: Size, example: int, most: int, others: Mapping[Size, int]) -> tuple[int, int]:
    """The least and the largest value of a size, up to `most`, between which the export stands for every one."""
    if isinstance(size, int):
        return size, size

    def furthest(lengths: Iterable[int]) -> int:
        reached = example
        for length, holds in _tried(program, size, lengths, others):
            if not holds:
                break
            reached = length
        return reached

    return furthest(_lengths(2, example)[::-1]), furthest(_lengths(example, most))


def _lengths(first: int, most: int) -> list[int]:
    every = range(first, min(most, first + _EVERY_LENGTH) + 1)
    return list(chain(every, range(most, every.stop - 1, -(most // _EVERY_LENGTH + 1))[::-1]))


def _tried(
    program: Program, size: Size, lengths: Iterable[int], others: Mapping[Size, int] | None
) -> Iterable[tuple[int, bool]]:
    """Each length, and whether the guards hold if `size` has it. Sizes that are not among the `others` are 2."""
    assert not isinstance(size, int) and size.name
    constraints = program.constraints
    least, largest = constraints.ranges[size.name]
    guards = [guard for guard in constraints.guards if size.name in symbols_of(guard)]
    sizes = dict.fromkeys(constraints.ranges, 2)
    sizes |= {name: value for other, value in (others or {}).items() for name in symbols_of(other)}
    for length in lengths:
        sizes[size.name] = length
        yield length, (least or 0) <= length <= (largest or length) and all(may_hold(guard, sizes) for guard in guards)
