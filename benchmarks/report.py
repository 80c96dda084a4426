"""The benchmark's results as Markdown tables and as a chart."""

import importlib.util
import statistics

from benchmarks import models
from benchmarks.engines import BASELINE, ENGINES, FAST_PEERS, WITH_DECODER, Engine

# What is compared: title, figure, engine, the engines whose best it is divided by, models.
RATIOS = [
    ("Time over eager, CNNs", "ms", "exjax", ["eager"], models.CNNS),
    ("Time over eager, transformers", "ms", "exjax", ["eager"], models.TRANSFORMERS),
    ("Time over the fastest peer", "ms", "exjax", FAST_PEERS, models.MODELS),
    ("Other models, over the fastest peer", "ms", "exjax", FAST_PEERS, models.OTHERS),
    ("Time over XLA's kernels", "ms", "exjax", ["exjax, no native"], Engine.models),
    ("The same, both held to AVX2", "ms", "exjax, AVX2", ["exjax, no native, AVX2"], Engine.models),
    ("Time over torchax", "ms", "exjax", ["torchax"], models.MODELS),
    ("Tuned, over the fastest peer", "ms", "exjax, tuned", FAST_PEERS, models.MODELS),
    ("Tuned, over eager", "ms", "exjax, tuned", ["eager"], models.MODELS),
    ("From .pte, over .pt2", "ms", "exjax, from .pte", ["exjax"], models.MODELS),
    ("int8, over float32", "ms", "exjax, int8", ["exjax"], ENGINES["exjax, int8"].models),
    ("Decoding, over eager", "ms", "exjax", ["eager"], [models.DECODER]),
    ("First result, over torch.compile", "first", "exjax", ["torch.compile"], models.MODELS),
    ("Peak memory, over eager", "peak", "exjax", ["eager"], models.MODELS),
    ("Time over the baseline", "ms", "exjax", [BASELINE], WITH_DECODER),
    ("First result, over the baseline", "first", "exjax", [BASELINE], WITH_DECODER),
    ("Peak memory, over the baseline", "peak", "exjax", [BASELINE], WITH_DECODER),
]
FIGURES = [
    ("Median ms", "ms", lambda value: f"{value:.1f}"),
    ("First result, s", "first", lambda value: f"{value:.1f}"),
    ("Peak memory, MB", "peak", lambda value: f"{value / 1e6:.0f}"),
    ("Against eager", "closeness", str),
]


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def ratio(result, figure, engine, peers):
    theirs = [result[peer][figure] for peer in peers if figure in result.get(peer, ())]
    return result[engine][figure] / min(theirs) if theirs and figure in result.get(engine, ()) else None


def tables(results):
    engines = [name for name in ENGINES if any(name in result for result in results.values())]
    parts = []
    for title, figure, show in FIGURES:
        cells = {e: [show(r[e][figure]) if figure in r.get(e, ()) else "" for r in results.values()] for e in engines}
        if rows := [[engine, *row] for engine, row in cells.items() if any(row)]:
            parts.append(markdown([title, *results], rows))
    rows = []
    for title, figure, engine, peers, names in RATIOS:
        ratios = {name: ratio(result, figure, engine, peers) for name, result in results.items() if name in names}
        if found := {name: value for name, value in ratios.items() if value}:
            mean, worst = statistics.geometric_mean(found.values()), max(found, key=found.get)
            each = [f"{found[name]:.2f}" if name in found else "" for name in results]
            rows.append([title, *each, f"{mean:.2f}", f"{found[worst]:.2f}, {worst}"])
    parts.append(markdown(["Ratio", *results, "geometric mean", "worst"], rows))
    for model, result in results.items():
        parts += [f"{name} on {model} is skipped: {r['skipped']}" for name, r in result.items() if "skipped" in r]
    return "\n".join(parts)


def draw(results, batch, path):
    if not importlib.util.find_spec("matplotlib"):
        print("the chart is skipped: matplotlib is not installed")
        return
    from matplotlib.figure import Figure

    shown = ["exjax", "exjax, tuned", "eager", *FAST_PEERS, "torchax"]
    rows = -(-len(results) // 3)
    figure = Figure(figsize=(11, 2.5 * rows), layout="constrained")
    figure.suptitle(f"Milliseconds per call, float32, batch {batch}; shorter is better")
    for number, (model, result) in enumerate(results.items(), 1):
        times = {name: result[name]["ms"] for name in shown if "ms" in result.get(name, ())}
        axes = figure.add_subplot(rows, 3, number, title=f"{model}{', per token' * (model == models.DECODER)}")
        bars = axes.barh(
            list(times), times.values(), color=["#d95f02" if "exjax" in name else "#9aa5b1" for name in times]
        )
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
    print(f"chart: {path}")
