"""What exjax itself costs: a call, a first result as the graph grows, and memory over many stateful calls."""

import gc
import resource
import statistics
import timeit

import jax
import numpy as np

import exjax
from benchmarks import models
from exjax.ir import ProgramBuilder, ops


def call_overhead(x):
    builder = ProgramBuilder()
    builder.output([builder.call_operator(ops.aten.add.Scalar, (builder.placeholder("x", x), 1))])
    calls = {"exjax": exjax.compile(builder.get_program()), "jax.jit": jax.jit(lambda x: x + 1)}
    rounds = [
        [timeit.timeit(lambda call=call: call(x).block_until_ready(), number=2000) / 2000 for call in calls.values()]
        for _ in range(9)
    ]
    ours, bare = map(statistics.median, zip(*rounds))
    kind = "NumPy" if isinstance(x, np.ndarray) else "JAX"
    print(f"one-op call, {kind} input: {ours * 1e6:.1f} µs, bare jax.jit {bare * 1e6:.1f} µs, ratio {ours / bare:.2f}")


def chain(nodes):
    """A file of so many nodes, with layers that have weights, a residual and a write through a view."""
    path = models.CACHE / f"chain{nodes}.pt2"
    if not path.exists():
        import torch

        class Block(torch.nn.Linear):
            def forward(self, x):
                y = super().forward(x).relu()
                y[0].mul_(0.5)
                return x + y

        path.parent.mkdir(parents=True, exist_ok=True)
        model = torch.nn.Sequential(*(Block(4, 4) for _ in range(nodes // 5)))
        torch.export.save(torch.export.export(model, (torch.ones(2, 4),)), path)
    return path


def scaling():
    def seconds(path):
        gc.collect()
        x = np.ones((2, 4), np.float32)
        return timeit.timeit(lambda: exjax.compile(exjax.load(path))(x), setup=gc.enable, number=1)

    paths = [chain(2_000), chain(20_000)]
    small, large = (min(seconds(path) for _ in range(2)) for path in paths)
    print(f"to a first result: {small:.2f} s for 2,000 nodes, {large:.2f} s for 20,000, ratio {large / small:.1f}")


def memory_growth():
    path = models.path(models.DECODER, ".pt2")
    if not path.exists():
        print(f"memory over 1,000 calls is skipped: the main benchmark writes {path.name}")
        return
    run = exjax.compile(exjax.load(path))

    def resident_after(calls):
        for step in range(calls):
            if step % 100 == 0:
                run.reset()
            run(input_ids=np.array([[504]]), cache_position=np.array([step % 100]))
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * resource.getpagesize() / 1e6

    before, after = resident_after(200), resident_after(1000)
    print(f"decoding: {before:.0f} MB resident after 200 calls, {after:.0f} MB after 1,000 more")


if __name__ == "__main__":
    call_overhead(np.ones(4, np.float32))
    call_overhead(jax.numpy.ones(4))
    memory_growth()
    scaling()
