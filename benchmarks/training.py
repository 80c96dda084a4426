"""Time one SGD step on MiniLM in Flax and in eager PyTorch: one process each, in interleaved rounds."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import models

LEARNING_RATE, STEPS, STEPS_PER_ROUND = 0.05, 20, 4
MAX_LOSS_ERROR = 1e-3
SETTLE_SECONDS = 0.15  # thread pools spin for a while after their last call


def make_batch(ids, mask, width):
    """The task is to give each sentence a set embedding: the mean of its tokens' hidden states."""
    return ids, mask, np.random.default_rng(0).standard_normal((len(ids), width), np.float32)


def loss_of(model, ids, mask, target):
    """For arrays of either library."""
    output = model(ids, mask)
    hidden = output if hasattr(output, "shape") else output[0]
    return ((hidden.mean(1) - target) ** 2).mean()


def flax_step(layer):
    import optax
    from flax import nnx

    optimizer = nnx.Optimizer(layer, optax.sgd(LEARNING_RATE), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(layer, optimizer, *batch):
        loss, gradients = nnx.value_and_grad(loss_of)(layer, *batch)
        optimizer.update(layer, gradients)
        return loss

    return lambda *batch: float(step(layer, optimizer, *batch))


def torch_step(module):
    import torch

    optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(module, *map(torch.from_numpy, batch))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def start(engine, batch, pretrained, path):
    """PyTorch's process goes first, and writes the export that the other reads without torch."""
    if engine == "exjax with Flax":
        import exjax

        return flax_step(exjax.to_flax(exjax.load(path)))
    import torch

    module = models.build("minilm", pretrained)
    torch.export.save(torch.export.export(module, tuple(map(torch.from_numpy, batch[:2]))), path)
    return torch_step(module)


def work(engine, size, pretrained, path):
    """For each line that it reads, take some steps and reply with their losses and times."""
    replies, sys.stdout = sys.stdout, sys.stderr
    batch = make_batch(*models.inputs("minilm", size), 384)
    step = start(engine, batch, pretrained, path)
    for _ in sys.stdin:
        steps = []
        for _ in range(STEPS_PER_ROUND):
            before = time.perf_counter()
            steps.append([step(*batch), time.perf_counter() - before])
        print(json.dumps(steps), file=replies, flush=True)


def measure(path):
    """The loss and the time of each step, by engine."""
    steps = {"eager PyTorch": [], "exjax with Flax": []}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {}
    for _ in range(STEPS // STEPS_PER_ROUND):
        for engine, taken in steps.items():
            if engine not in workers:
                command = [sys.executable, "-m", "benchmarks.training", *sys.argv[1:], "--worker", engine, str(path)]
                workers[engine] = subprocess.Popen(command, **pipes)
            time.sleep(SETTLE_SECONDS)
            print(file=workers[engine].stdin, flush=True)
            taken += json.loads(workers[engine].stdout.readline() or sys.exit(f"{engine} failed"))
    for worker in workers.values():
        worker.communicate()
    return {engine: np.array(taken).T for engine, taken in steps.items()}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--offline", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.worker[0], args.batch, not args.offline, args.worker[1])
    with tempfile.TemporaryDirectory() as folder:
        results = measure(Path(folder, "minilm.pt2"))
    print(f"MiniLM, {args.batch} × {models.TOKENS} tokens, {STEPS} SGD steps\n")
    print("| Engine | First step, s | Median step, ms | First loss | Last loss |\n|---|---|---|---|---|")
    for engine, (losses, times) in results.items():
        median = 1000 * statistics.median(times[1:])
        print(f"| {engine} | {times[0]:.1f} | {median:.0f} | {losses[0]:.5f} | {losses[-1]:.5f} |")
    error = np.abs(np.subtract(*(losses for losses, _ in results.values()))).max()
    print(f"\nThe loss curves differ by at most {error:.1e}.")
    if not error <= MAX_LOSS_ERROR:
        sys.exit(f"That is more than {MAX_LOSS_ERROR}, so the times do not count.")


if __name__ == "__main__":
    main()
