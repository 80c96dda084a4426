"""What became of each layer, and of the program's results."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from exjax_ir.errors import printable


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


class Report(tuple[LayerReport, ...]):
    """A row for each layer. `results` has one for each of the program's results, if there were samples."""

    results: tuple[ResultReport, ...]

    def __new__(cls, layers: Iterable[LayerReport] = (), results: Iterable[ResultReport] = ()) -> Self:
        report = super().__new__(cls, layers)
        report.results = tuple(results)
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
        return "\n".join(lines)


def _one_line(name: str) -> str:
    return printable(name).replace("\n", " ")


def show(report: Report) -> None:
    print(report, file=sys.stderr)
