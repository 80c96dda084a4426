"""Time an SGD step in Flax, in eager PyTorch and in torchax: one process each, in interleaved rounds."""

import argparse
import importlib.util
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.engines import import_torchax

LEARNING_RATE, ROUNDS = 0.05, 5
MAX_LOSS_ERROR = 1e-3
SETTLE_SECONDS = 0.15  # thread pools spin for a while after their last call
TORCH, FLAX, REMAT, TORCHAX = "eager PyTorch", "exjax with Flax", "exjax with Flax, remat=True", "torchax"
RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}


def make_batch(*inputs, width):
    """The task is to give each item a set vector: the mean of its tokens' hidden states, or its logits."""
    return *inputs, np.random.default_rng(0).standard_normal((len(inputs[0]), width), np.float32)


def loss_of(model, *batch):
    """For arrays of either library."""
    *inputs, target = batch
    output = model(*inputs)
    output = output if hasattr(output, "shape") else output[0]
    return (((output.mean(1) if output.ndim == 3 else output) - target) ** 2).mean()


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


def torchax_step(module):
    """Its function returns no buffers, so it is spared the running statistics."""
    import jax

    torchax = import_torchax()
    weights, forward = torchax.extract_jax(module)
    params = {name: weights.pop(name) for name, _ in module.named_parameters()}

    def update(params, *batch):
        def loss(params):
            return loss_of(lambda *inputs: forward(params | weights, inputs), *batch)

        value, gradients = jax.value_and_grad(loss)(params)
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), value

    update = jax.jit(update, donate_argnums=0)

    def step(*batch):
        nonlocal params
        params, loss = update(params, *batch)
        return float(loss)

    return step


def build(name, pretrained):
    """MiniLM has its dropout off, so that the losses can be compared. ResNet-18's batch norms are in training mode."""
    import torch
    import transformers as hf

    if name == "minilm":
        return models.build(name, pretrained)

    class ResNet(hf.ResNetForImageClassification):
        def forward(self, images):
            return super().forward(images).logits

    torch.manual_seed(0)
    return ResNet(hf.ResNetConfig(**RESNET_18)).train()


def batch_of(name, args):
    random = np.random.default_rng(0)
    if name == "resnet18":
        return make_batch(models.noise(3, 224, 224)(random, args.batch), width=RESNET_18["num_labels"])
    ids = models.tokens(args.tokens)(random, args.batch)
    return make_batch(ids, np.ones_like(ids), width=models.MINILM["hidden_size"])


def start(engine, name, batch, pretrained, path):
    """PyTorch's process goes first, and writes the export that exjax reads without torch."""
    if engine in (FLAX, REMAT):
        import exjax

        return flax_step(exjax.to_flax(exjax.load(path), remat=engine == REMAT))
    import torch

    module = build(name, pretrained)
    if engine == TORCHAX:
        return torchax_step(module)
    torch.export.save(torch.export.export(module, tuple(map(torch.from_numpy, batch[:-1]))), path)
    return torch_step(module)


def work(args, engine, name, path):
    """For each line that it reads, take some steps, and reply with their losses and times and the peak memory."""
    replies, sys.stdout = sys.stdout, sys.stderr
    batch = batch_of(name, args)
    step = start(engine, name, batch, not args.offline, path)
    for _ in sys.stdin:
        steps = []
        for _ in range(args.steps // ROUNDS):
            before = time.perf_counter()
            steps.append([step(*batch), time.perf_counter() - before, resource.getrusage(resource.RUSAGE_SELF)[2]])
        print(json.dumps(steps), file=replies, flush=True)


def measure(name, engines, path):
    """The loss, the time and the peak memory at each step, by engine."""
    steps = {engine: [] for engine in engines}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {}
    for _ in range(ROUNDS):
        for engine, taken in steps.items():
            if engine not in workers:
                command = [sys.executable, "-m", "benchmarks.training", *sys.argv[1:], "--worker", engine, name, path]
                workers[engine] = subprocess.Popen(command, **pipes)
            time.sleep(SETTLE_SECONDS)
            print(file=workers[engine].stdin, flush=True)
            taken += json.loads(workers[engine].stdout.readline() or sys.exit(f"{engine} failed"))
    for worker in workers.values():
        worker.communicate()
    return {engine: np.array(taken).T for engine, taken in steps.items()}


def report(results):
    """Prints a table, and returns whether exjax's losses follow PyTorch's."""
    print("| Engine | First step, s | Median step, ms | To PyTorch | Peak, MB | First loss | Last loss | Loss error |")
    print("|---" * 8 + "|")
    medians = {engine: statistics.median(times[1:]) for engine, (_, times, _) in results.items()}
    errors = {engine: np.abs(losses - results[TORCH][0]).max() for engine, (losses, _, _) in results.items()}
    for engine, (losses, times, peaks) in results.items():
        speed = f"{times[0]:.1f} | {1000 * medians[engine]:.0f} | {medians[engine] / medians[TORCH]:.2f}"
        megabytes = peaks[-1] / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        print(f"| {engine} | {speed} | {megabytes:.0f} | {losses[0]:.5f} | {losses[-1]:.5f} | {errors[engine]:.0e} |")
    return all(error <= MAX_LOSS_ERROR for engine, error in errors.items() if engine != TORCHAX)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["minilm", "resnet18"], default=["minilm", "resnet18"])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=models.TOKENS)
    parser.add_argument("--steps", type=int, choices=range(ROUNDS, 101, ROUNDS), default=20, metavar="5, 10, …")
    parser.add_argument("--remat", action="store_true", help="compare with remat=True, in place of torchax")
    parser.add_argument("--offline", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args, *args.worker)
    engines = [TORCH, FLAX, REMAT if args.remat else TORCHAX]
    if not args.remat and not importlib.util.find_spec("torchax"):
        print(f"{engines.pop()} is not installed, and is left out.")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            results = measure(name, engines, Path(folder, "model.pt2"))
        size = f"{args.tokens} tokens" if name == "minilm" else "3 × 224 × 224"
        print(f"\n{name}, {args.batch} × {size}, {args.steps} SGD steps\n")
        if not report(results):
            sys.exit(f"The losses differ by more than {MAX_LOSS_ERROR}, so the times do not count.")


if __name__ == "__main__":
    main()
