"""What became of each layer."""

import sys
from collections import Counter
from typing import NamedTuple

from exjax_ir.errors import printable


class LayerReport(NamedTuple):
    """`error` is the mean relative error of the layer's result for a token or a pixel; `None` without samples."""

    name: str
    op: str
    form: str
    error: float | None


class Report(tuple[LayerReport, ...]):
    def __str__(self) -> str:
        counts = ", ".join(f"{count} {form}" for form, count in Counter(row.form for row in self).most_common())
        lines = [f"Layers: {counts}" if self else "The program has no layer that can be quantized"]
        if any(row.error is not None for row in self):
            cells = [("layer", "op", "form", "error")]
            cells += [
                (printable(n).replace("\n", " "), op, form, "" if e is None else f"{e:.2%}") for n, op, form, e in self
            ]
            widths = [max(map(len, column)) for column in zip(*cells)]
            lines[:0] = ["  ".join([*map(str.ljust, row[:3], widths), row[3].rjust(widths[3])]) for row in cells]
        return "\n".join(lines)


def show(report: Report) -> None:
    print(report, file=sys.stderr)
