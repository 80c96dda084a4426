"""What became of each layer, and of the program's results."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from exjax_ir.errors import printable, some_of

# From this share of a program's bytes on, the report's text names the weights that are left in float.
_MUCH = 0.2
_NAMED = 3  # weights for each reason


class LayerReport(NamedTuple):
    """`error` is the relative error of the layer alone, on the float program's inputs; `None` without samples."""

    name: str
    op: str
    form: str
    error: float | None


class ResultReport(NamedTuple):
    """`error` is the relative error of a result of the whole program; for integers, the share that differ."""

    name: str
    error: float


class FloatReport(NamedTuple):
    """A large weight that is left in float. `share` is its part of the bytes of the quantized program's weights."""

    name: str
    share: float
    reason: str


class Report(tuple[LayerReport, ...]):
    """A row for each layer. `results` has one for each of the program's results, if there were samples.

    `floats` has the weights that are left in float, the largest first, and `kept` those that were quantized already.
    """

    results: tuple[ResultReport, ...]
    floats: tuple[FloatReport, ...]
    kept: tuple[str, ...]

    def __new__(
        cls,
        layers: Iterable[LayerReport] = (),
        results: Iterable[ResultReport] = (),
        floats: Iterable[FloatReport] = (),
        kept: Iterable[str] = (),
    ) -> Self:
        report = super().__new__(cls, layers)
        report.results, report.floats, report.kept = tuple(results), tuple(floats), tuple(kept)
        return report

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {form}" for form, count in Counter(row.form for row in self).most_common())
        lines = [f"Layers: {counts}" if self else "The program has no layer that can be quantized"]
        if any(row.error is not None for row in self):
            cells = [("layer", "op", "form", "error")]
            cells += [(_one_line(name), op, form, "" if e is None else f"{e:.2%}") for name, op, form, e in self]
            widths = [max(map(len, column)) for column in zip(*cells)]
            lines[:0] = ["  ".join([*map(str.ljust, row[:3], widths), row[3].rjust(widths[3])]) for row in cells]
        lines += [f"Error of the result {_one_line(name)}: {error:.2%}" for name, error in self.results]
        if self.kept:
            lines.append(f"Already quantized, and not rounded again: {_one_line(some_of(self.kept, _NAMED))}")
        if (share := sum(weight.share for weight in self.floats)) >= _MUCH:
            lines.append(f"Much of the model is left in float, {share:.0%} of its bytes:")
            for reason in dict.fromkeys(weight.reason for weight in self.floats):
                names, shares, _ = zip(*(weight for weight in self.floats if weight.reason == reason))
                lines.append(f"  {sum(shares):.0%} because {_one_line(reason)}: {_one_line(some_of(names, _NAMED))}")
        return "\n".join(lines)


def _one_line(name: str) -> str:
    return printable(name).replace("\n", " ")


def show(report: Report) -> None:
    print(report, file=sys.stderr)
