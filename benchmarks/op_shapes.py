"""The op shapes that lose the most time against ONNX Runtime, from each engine's own profile.

The engines fuse differently, so a light op's time goes to the convolution, linear layer or attention before it.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime

import exjax
from benchmarks import models, report
from benchmarks.prepare import Case, prepare
from exjax.diagnostics import profiling
from exjax_ir.traits import Trait

CALLS, ROUNDS, SHOWN = 5, 5, 5
BLOCK = 16  # ONNX Runtime pads channels to a multiple of this, so shapes are matched with theirs rounded up


def convolution(filter, output):
    outputs, inputs = (-(-count // BLOCK) * BLOCK if count > 3 else count for count in filter[:2])
    channels = f"depthwise, {outputs}" if inputs == 1 else f"{inputs} → {outputs}"
    return f"conv {filter[2]}×{filter[3]}, {channels}, on {output[2]}×{output[3]}"


def our_shape(node):
    if node.has(Trait.FUSED):
        return next(filter(None, map(our_shape, node.args["graph"].nodes)), None)
    if node.op == "aten.convolution.default":
        return convolution(node.args["weight"].tensor.shape, node.output.tensor.shape)
    if node.op in ("aten.linear.default", "aten.addmm.default"):
        input = node.args.get("input") or node.args["mat1"]
        return f"linear {input.tensor.shape[-1]} → {node.output.tensor.shape[-1]}"
    return "attention" if "attention" in node.op else None


def their_shape(event):
    inputs, outputs = ([next(iter(t.values())) for t in event[f"{side}_type_shape"]] for side in ("input", "output"))
    if "Conv" in event["op_name"]:
        return convolution(inputs[1], outputs[0])
    if "MatMul" in event["op_name"] or "Gemm" in event["op_name"]:
        is_batched = len(inputs) > 1 and len(inputs[1]) > 2
        return "attention" if is_batched else f"linear {inputs[0][-1]} → {outputs[0][-1]}"
    return None


def by_shape(steps):
    """Milliseconds for each shape, from the shape and the seconds of each op of one call, in order."""
    totals, current = Counter(), "before the first layer"
    for shape, seconds in steps:
        current = shape or current
        totals[current] += 1000 * seconds
    return totals


def ours(run, inputs):
    spans = profiling.trace(run, lambda: run(*inputs), CALLS)
    seconds = {profile.node: profile.seconds for profile in profiling.by_node(run, spans, CALLS)}
    return by_shape((our_shape(node), seconds.get(node, 0)) for node in run.program.graph.walk())


def theirs(path, inputs):
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for _ in range(CALLS):
            session.run(None, {input.name: array for input, array in zip(session.get_inputs(), inputs)})
        events = [
            e for e in json.loads(Path(session.end_profiling()).read_bytes()) if e["name"].endswith("kernel_time")
        ]
    last_call = events[-len(events) // CALLS :]
    return by_shape((their_shape(event["args"]), event["dur"] / 1e6) for event in last_call)


def worst(case):
    prepare(case, [suffix for suffix in (".pt2", ".onnx") if not case.path(suffix).exists()])
    run = exjax.compile(exjax.load(case.path(".pt2")))
    run(*case.inputs)
    rounds = [(ours(run, case.inputs), theirs(case.path(".onnx"), case.inputs)) for _ in range(ROUNDS)]
    times = {shape: np.median([[side[shape] for side in pair] for pair in rounds], 0) for shape in rounds[0][0]}
    losers = sorted(times, key=lambda shape: times[shape][1] - times[shape][0])[:SHOWN]
    return [[case.name, shape, *(f"{ms:.2f}" for ms in times[shape])] for shape in losers]


if __name__ == "__main__":
    rows = [row for name in sys.argv[1:] or models.MODELS for row in worst(Case(name))]
    print(report.markdown(["Model", "All layers of this shape", "exjax, ms", "ONNX Runtime, ms"], rows))
