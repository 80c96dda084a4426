"""The benchmark's eight models at batch 1, beside `torch.compile`. Inputs and results stay on the device."""

import statistics
from functools import partial

import numpy as np

from benchmarks import models
from benchmarks.gpu_check import goals
from benchmarks.gpu_check.worker import OURS, PEER, Engine, seconds_of
from benchmarks.report import markdown
from benchmarks.worker import MAX_ERROR

ENGINES, CHECKPOINTS = {OURS: 0, PEER: 0}, False
DTYPES = ("float32", "bfloat16")
MEAN_GOAL, WORST_GOAL = 0.85, 1.0


def cases(args):
    names = args.models or (["minilm"] if args.tiny else models.MODELS)
    return [f"{name}-{dtype}" for dtype in DTYPES for name in names]


def start(case, engine, scratch):
    import torch

    name, dtype = case.split("-")
    dtype = getattr(torch, dtype)
    module = models.build(name, pretrained=False).requires_grad_(False).to(dtype)
    inputs = _cast(map(torch.from_numpy, models.inputs(name)), dtype)
    return (start_exjax if engine == OURS else start_torch)(module, inputs)


def _cast(tensors, dtype):
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in tensors)


def start_exjax(module, inputs):
    import jax

    import exjax
    from exjax_ir.arrays import to_numpy

    run = exjax.compile(exjax.from_torch(module, inputs))
    with jax.enable_x64(True):  # or token ids would be narrowed, and widened again in each call
        arrays = [jax.device_put(to_numpy(x)) for x in inputs]

    def call():
        return run(*arrays).block_until_ready()

    return Engine(partial(seconds_of, call), np.asarray(call(), np.float64))


def start_torch(module, inputs):
    import copy

    import torch

    from benchmarks.gpu_check import peer

    torch.set_grad_enabled(False)
    module, inputs = module.to(peer.DEVICE), [x.to(peer.DEVICE) for x in inputs]
    is_half = next(module.parameters()).dtype != torch.float32
    eager = peer.to_numpy(module(*inputs))
    exact = peer.to_numpy(copy.deepcopy(module).float()(*_cast(inputs, torch.float32))) if is_half else eager
    fast = peer.compiled(module, **{"freezing": True, "triton.cudagraphs": True})

    def call():
        return peer.finished(fast(*inputs))

    for _ in range(3):  # compiles, warms up, and records the CUDA graph
        answer = peer.to_numpy(call())
    return Engine(partial(seconds_of, call), answer, lambda _, found: judge(found, eager, exact), peer.handicaps)


def judge(found, eager, exact):
    """A half result may be twice as far from float32's as eager PyTorch's own is."""
    if eager is exact:
        error, limit = abs(found - exact).max() / abs(exact).max(), MAX_ERROR
    else:
        error, theirs = (np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in (found, eager))
        limit = 2 * theirs
    return bool(error <= limit), f"{error:.1e} of {limit:.1e}"


def report(results):
    rows, summary = [], []
    for dtype in DTYPES:
        ratios = []
        for case, result in results.items():
            if case.endswith(dtype):
                ours, theirs = goals.figure(result, OURS), goals.figure(result, PEER)
                ratios.append(ours and theirs and ours / theirs)
                rows.append(
                    [*goals.ratio_row(case, ours, theirs, WORST_GOAL), goals.figure(result, OURS, "closeness") or ""]
                )
        mean = statistics.geometric_mean(ratios) if ratios and all(ratios) else None
        summary.append([*goals.ratio_row(f"Geometric mean in {dtype}", mean, 1, MEAN_GOAL), ""])
    header = ["A call, ms over torch.compile's", "Measured", "Goal", "", "Error, of what is allowed"]
    return "\n".join([markdown(header, rows + summary), goals.notes(results)])
