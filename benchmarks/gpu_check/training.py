"""A Llama's training step beside `torch.compile`: float32 weights, bfloat16 products, and AdamW."""

import json
import resource
from functools import partial

import numpy as np

from benchmarks.gpu_check import goals
from benchmarks.gpu_check.worker import OURS, PEER, Engine, seconds_of

ENGINES, CHECKPOINTS = {OURS: 0.5, PEER: 0}, True
TOKENS = {"llama-1b": 4096, "llama-tiny": 64}
TIME_GOAL, MEMORY_GOAL = 0.95, 1.0
COMPARED_STEPS, WEIGHT_DECAY = 4, 0.01


def cases(args):
    return ["llama-tiny" if args.tiny else "llama-1b"]


def start(case, engine, scratch):
    config = json.loads((scratch / case / "config.json").read_text())
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=(1, TOKENS[case]))
    rate = 0.05 / config["hidden_size"]  # at which the loss falls clearly and steadily, whatever the width
    return (start_exjax if engine == OURS else start_torch)(scratch / case, ids, rate)


def _gigabytes(on_device):
    return {"GB": (on_device or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 1e9}


def start_exjax(folder, ids, rate):
    import jax
    import optax

    import exjax

    apply, params, state = exjax.to_jax(exjax.from_transformers(folder, generate=False), dtype="bfloat16")
    optimizer = optax.adamw(rate, weight_decay=WEIGHT_DECAY)
    moments, ids = optimizer.init(params), jax.device_put(ids)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params, moments, ids):
        loss, gradients = jax.value_and_grad(lambda params: apply(params, state, ids, labels=ids)[0].loss)(params)
        changes, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, changes), moments, loss

    def step():
        nonlocal params, moments
        params, moments, loss = update(params, moments, ids)
        return loss.block_until_ready()  # all results of a call are ready together

    def figures():
        return _gigabytes((jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))

    return Engine(partial(seconds_of, step), np.array([float(step()) for _ in range(COMPARED_STEPS)]), None, figures)


def start_torch(folder, ids, rate):
    import torch
    import transformers

    from benchmarks.gpu_check import peer

    # Under its own name, a compiled model may build a causal mask, with which torch does not use flash attention.
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="unmasked")
    model, ids = model.to(peer.DEVICE).train(), torch.from_numpy(ids).to(peer.DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True)
    forward = peer.compiled(lambda ids: model(ids, labels=ids, use_cache=False).loss)

    def step():
        with torch.autocast(peer.DEVICE, torch.bfloat16):
            loss = forward(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return peer.finished(loss.detach())

    def figures():
        return _gigabytes(peer.IS_CUDA and torch.cuda.max_memory_allocated()) | peer.handicaps()

    losses = np.array([float(step()) for _ in range(COMPARED_STEPS)])
    if peer.IS_CUDA:
        torch.cuda.reset_peak_memory_stats()  # compiling does not count against it
    return Engine(partial(seconds_of, step), losses, lambda _, found: judge(found, losses), figures)


def judge(found, expected):
    """The first loss shows the forward, and its fall the gradients. A loss that hardly falls would show nothing."""
    fall = expected[0] - expected
    is_right = fall[-1] > 0.05 and (abs(found - expected) <= 0.01 + 0.1 * abs(fall)).all()
    return bool(is_right), "losses " + ", ".join(f"{loss:.3f}" for loss in found)


def report(results):
    parts = []
    for case, result in results.items():
        rows = [
            goals.ratio_row(title, goals.figure(result, OURS, name), goals.figure(result, PEER, name), goal)
            for title, name, goal in [("Time, ms", "ms", TIME_GOAL), ("Peak memory, GB", "GB", MEMORY_GOAL)]
        ]
        title = f"A training step of {case} on {TOKENS[case]:,} tokens, over torch.compile's"
        parts += [goals.table(title, rows), goals.closeness(result)]
    return "\n".join([*parts, goals.notes(results)])
