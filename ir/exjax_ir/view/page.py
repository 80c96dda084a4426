"""The page: a program's signature and sizes, above its graph."""

from __future__ import annotations

import math
from collections import Counter
from importlib import resources
from typing import TYPE_CHECKING

from exjax_ir.graph import DELEGATE, Value
from exjax_ir.view.flow import Drawing, code, text

if TYPE_CHECKING:
    from exjax_ir.program import Program


def render(program: Program) -> str:
    graph, signature = program.graph, program.graph_signature
    ops = Counter(node.op for node in graph.walk())
    delegates = ops.pop(DELEGATE, 0)
    weights = set(program.weight_inputs.values())
    # By their types, since a packed array has padding.
    count = sum(math.prod(value.tensor.shape) for value in weights)
    megabytes = sum(weight.nbytes for weight in program.weights.values()) / 1e6
    state = [spec.target for spec in signature.output_specs if spec.target]
    rows = {
        "Inputs": "<br>".join(f"{text(name)} {code(value.type)}" for name, value in program.user_inputs.items()),
        "Outputs": "<br>".join(code(v.type if isinstance(v, Value) else repr(v)) for v in program.user_outputs),
        "Writes": text(", ".join(state)),
        "Weights": f"{count:,} in {len(weights)} tensors, {megabytes:,.1f} MB",
        "Graph": f"{ops.total():,} nodes of {len(ops)} ops"
        + f", {delegates} delegate{'s' * (delegates > 1)}" * bool(delegates),
    }
    table = "".join(f"<tr><th>{title}</th><td>{cell}</td></tr>" for title, cell in rows.items() if cell)
    drawing = Drawing(graph, weights, ops.total())
    style = resources.files("exjax_ir.view").joinpath("style.css").read_text("utf-8")
    return f'<style>{style}</style><div class="exjax"><table>{table}</table>{drawing.html()}</div>'
