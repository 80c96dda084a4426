"""The inner loop of every product: a tile of sums that stays in registers. And the rules for its shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from exjax_kernels.native.control import branch, fold
from exjax_kernels.native.cpu import Cpu
from exjax_kernels.native.emitter import module
from exjax_kernels.native.functions import fma
from exjax_kernels.native.kernel import LINE, ceil_div, round_up
from exjax_kernels.native.language import Bool, Index, Int, Pointer, Vector

Sums = list[list[Vector]]

_MOST_ROWS = 8  # each has a pointer, and x86-64 has few registers for those
_BUSY_SUMS = 8  # two multipliers, of four stages each
T: dict = {"unroll": 4}


def panel_width(cpu: Cpu, columns: Sequence[int], meeting: int = 1) -> int:
    """In floats, for weights of these widths. When two weights meet in one tile, each has half of it."""

    def time(vectors: int) -> float:
        padded = sum(round_up(count, vectors * cpu.lanes) for count in columns)
        return padded * _time_per_sum(_most_rows(cpu, vectors * meeting), vectors * meeting)

    widest = 4 if cpu.registers >= 32 else 3
    return cpu.lanes * min(range(1, widest // meeting + 1), key=time)


def tile_height(cpu: Cpu, rows: int, vectors: int) -> int:
    """The last tile overlaps the one before, so a lower tile is better where it divides the rows more evenly."""
    heights = range(min(rows, _most_rows(cpu, vectors)), 0, -1)
    return min(heights, key=lambda height: round_up(rows, height) * _time_per_sum(height, vectors))


def _most_rows(cpu: Cpu, vectors: int) -> int:
    """The registers hold the sums, a row of the panel, and a value of the input. NEON wants more of the last."""
    inputs = 1 if cpu.is_x86 else 4
    return min(_MOST_ROWS, (cpu.registers - vectors - inputs) // vectors)


def _time_per_sum(rows: int, vectors: int) -> float:
    """Multipliers stall with too few sums. Loads cost a little, and the weights' more, since they come from further."""
    sums = rows * vectors
    return (max(sums, _BUSY_SUMS + 1) + 0.1 * rows + 0.25 * vectors) / sums


def zero_sums(rows: int, vectors: int) -> Sums:
    return [[Vector.of(0.0)] * vectors for _ in range(rows)]


def resume_sums(at: Pointer, rows: int, vectors: int, is_first: Bool | bool) -> Sums:
    """Zeros for the first slice of the depth, and for the others what `store_sums` left."""
    lanes = module().cpu.lanes

    def load() -> Sums:
        return [[at[(row * vectors + v) * lanes] for v in range(vectors)] for row in range(rows)]

    return branch(is_first, lambda: zero_sums(rows, vectors), load)


def store_sums(at: Pointer, sums: Sums) -> None:
    for number, value in enumerate(value for row in sums for value in row):
        at[number * module().cpu.lanes] = value


def unrolling(length: int) -> int:
    """How many steps of a run of this length to write out: all of a short one, or else a divisor."""
    return max(1, length) if length < 8 else next(count for count in (T["unroll"], 3, 2, 1) if length % count == 0)


@dataclass(frozen=True)
class Ahead:
    """Weights to prefetch, one address for each panel. Each step of the product covers `pace` floats more."""

    starts: Sequence[Pointer]
    pace: int


def multiply(
    sums: Sums,
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    length: Index,
    unroll: int,
    *,
    spacing: int = 1,
    ahead: Ahead | None = None,
) -> Sums:
    """sums[r] += rows[r][k * spacing] * panels[k], for k up to `length`, which `unroll` divides."""
    lanes = module().cpu.lanes
    width = len(sums[0]) // len(panels) * lanes

    def steps(k: Index, sums: Sums) -> Sums:
        values, weights = [row + k * spacing for row in rows], [panel + k * width for panel in panels]
        for start in ahead.starts if ahead else ():
            for line in range(ceil_div(unroll * ahead.pace, LINE)):
                (start + k * ahead.pace).prefetch(line * LINE)
        for step in range(unroll):
            columns = [panel[step * width + column] for panel in weights for column in range(0, width, lanes)]
            inputs = (row.splat(step * spacing) for row in values)
            sums = [[fma(x, w, total) for w, total in zip(columns, row)] for x, row in zip(inputs, sums)]
        return sums

    if not isinstance(length, Int) and length == unroll:
        return steps(0, sums)
    return fold(0, length, steps, sums, step=unroll)
