"""What `exjax bench --profile` prints."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from exjax._support.atomic import replacing
from exjax._support.progress import waiting
from exjax.cli.common import print_table
from exjax.diagnostics import profiling
from exjax.runtime.loaded import LoadedProgram

_CALLS = 5
_ROWS = 25
_NO_NODE = "other", "", ""


def report(loaded: LoadedProgram, call: Callable[[], Any], trace: Path | None) -> None:
    with waiting("Profiling"):
        spans = profiling.trace(loaded, call, _CALLS)
        profiles = [profile for profile in profiling.by_node(loaded, spans, _CALLS) if profile.seconds]
        peak_flops, peak_bytes = profiling.measure_peaks(loaded.options.device)
    total = sum(profile.seconds for profile in profiles)

    def time(seconds: float) -> tuple[str, str]:
        return f"{1000 * seconds:8.3f} ms", f"{seconds / total:6.1%}"

    def rate(amount: float, peak: float, unit: str) -> str:
        return f"{amount / 1e9:7.1f} {unit} ({amount / peak:.0%})"

    print(f"Measured peaks: {peak_flops / 1e9:.0f} GFLOP/s, {peak_bytes / 1e9:.1f} GB/s\n")
    rows = []
    for p in profiles[:_ROWS]:
        rates = rate(p.flops / p.seconds, peak_flops, "GFLOP/s"), rate(p.bytes / p.seconds, peak_bytes, "GB/s")
        node = (p.node.name, p.node.types[0] if p.node.types else "", p.node.source.module) if p.node else _NO_NODE
        rows.append((*time(p.seconds), *rates, *node))
    print_table("Slowest nodes, each with what XLA fused into it", rows)
    by_op: Counter[str] = Counter()
    for profile in profiles:
        by_op[profile.node.op if profile.node else "other"] += profile.seconds  # type: ignore[assignment]
    print_table("By op", [(*time(seconds), op) for op, seconds in by_op.most_common(_ROWS)])
    print_table(
        "By module", [(*time(seconds), name) for name, seconds in profiling.by_module(profiles).most_common(_ROWS)]
    )
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps({"traceEvents": _events(spans)}).encode())
        print(f"Wrote {trace}")


def _events(spans: list[profiling.Span]) -> list[dict[str, Any]]:
    """In Chrome's trace format, with operations that overlap on separate tracks."""
    events = []
    busy_until: dict[int, float] = {}
    for span in spans:
        track = next((track for track, end in busy_until.items() if end <= span.start), len(busy_until))
        busy_until[track] = span.start + span.seconds
        details = {"xla": span.operation} | ({"op": span.node.op, "source": str(span.node.source)} if span.node else {})
        name = span.node.name if span.node else span.operation
        microseconds = {"ts": span.start * 1e6, "dur": span.seconds * 1e6}
        events.append({"name": name, "ph": "X", "pid": 0, "tid": track, **microseconds, "args": details})
    return events
