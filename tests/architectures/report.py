"""The tables of docs/architectures.md."""

import textwrap
from collections import Counter

import transformers

from tests.architectures.trial import CRASHED, MATCH, NOT_RUN, REFUSED, WRONG

MARK = "<!-- `make architectures` writes the rest of this page. -->"
_GROUPS = {"causal": "Causal", "seq2seq": "Sequence to sequence", "speech": "Speech to sequence"}
_OUTCOMES = [MATCH, REFUSED, NOT_RUN, WRONG, CRASHED]
_FAILURES = {
    WRONG: "Wrong",
    CRASHED: "Crashed",
    REFUSED: "Refused",
    NOT_RUN: "Not run: transformers cannot generate with the tiny form",
}


def write_tables(page, architectures, results):
    lines = [f"## Results with transformers {transformers.__version__}", "", *_summary(architectures, results)]
    for outcome, title in _FAILURES.items():
        if failed := [found.name for found in architectures if results[found.name].outcome == outcome]:
            rows = [_row([f"`{name}`", _cause(name, results[name].message)]) for name in sorted(failed)]
            lines += ["", f"### {title}", "", "| Class | Cause |", "|---|---|", *rows]
    for group, title in _GROUPS.items():
        names = [found.name for found in architectures if found.group == group and results[found.name].outcome == MATCH]
        lines += ["", f"### Match: {title.lower()}", "", *textwrap.wrap(", ".join(sorted(names, key=str.lower)), 120)]
    page.write_text(page.read_text().partition(MARK)[0] + "\n".join([MARK, "", *lines, ""]))


def _summary(architectures, results):
    yield _row(["transformers' mapping", "Classes", *map(str.capitalize, _OUTCOMES)])
    yield "|---" * (2 + len(_OUTCOMES)) + "|"
    for group, title in _GROUPS.items():
        counts = Counter(results[found.name].outcome for found in architectures if found.group == group)
        cells = [str(counts[outcome]) for outcome in _OUTCOMES]
        cells[0] += f" ({counts[MATCH] / counts.total():.0%})"
        yield _row([title, str(counts.total()), *cells])


def _cause(name, message):
    first_line = message.strip().partition("\n")[0].replace(f"the encoder of {name}", "its encoder").replace(name, "it")
    return textwrap.shorten(first_line[:1].upper() + first_line[1:], 260, placeholder=" …").replace("|", "\\|")


def _row(cells):
    return f"| {' | '.join(cells)} |"
