"""How the time to trace and compile a gradient grows with a Llama's layers, with `scan=True` and without."""

import argparse
import gc
import time

import jax
import numpy as np

import exjax
from benchmarks import models

LAYERS = 4, 80
MOST = 1.5  # the time for the deep model, over that for the shallow one


def llama(layers):
    """A narrow one with random weights, which gives its loss. It is exported once."""
    path = models.CACHE / f"narrow_llama{layers}.exjax"
    if not path.exists():
        import torch
        import transformers as hf

        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, num_hidden_layers=layers, use_cache=False, **sizes))
        inputs = {name: torch.ones(2, 32, dtype=torch.int64) for name in ("input_ids", "attention_mask", "labels")}
        path.parent.mkdir(parents=True, exist_ok=True)
        exjax.save(exjax.from_torch(model.eval(), (), inputs), path)
    return exjax.load(path)


def seconds(program, **options):
    """For `to_jax`, for tracing and for compiling."""
    jax.clear_caches()
    gc.collect()
    inputs = {name: np.ones(value.tensor.shape, np.int32) for name, value in program.user_inputs.items()}
    times = [time.perf_counter()]
    apply, params, state = exjax.to_jax(program, **options)
    times.append(time.perf_counter())
    gradient = jax.jit(jax.grad(lambda params, inputs: apply(params, state, **inputs)[0]["loss"]))
    lowered = gradient.lower(params, inputs)
    times.append(time.perf_counter())
    lowered.compile()
    return np.diff([*times, time.perf_counter()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unrolled", action="store_true", help="also without scan, which takes a minute or more")
    modes = (True, False) if parser.parse_args().unrolled else (True,)
    programs = list(map(llama, LAYERS))
    seconds(programs[0], scan=True)  # which imports what the others need
    ratios = {}
    for scan in modes:
        times = [np.min([seconds(program, scan=scan) for _ in range(3 if scan else 1)], 0) for program in programs]
        for layers, (preparing, tracing, compiling) in zip(LAYERS, times):
            print(
                f"{scan=}, {layers} layers: to_jax {preparing:.2f} s, trace {tracing:.2f} s, compile {compiling:.2f} s"
            )
        ratios[scan] = times[1][1:].sum() / times[0][1:].sum()
        print(f"{scan=}: tracing and compiling take {ratios[scan]:.2f} times as long")
    if ratios[True] > MOST:
        raise SystemExit(f"with scan=True, that should be at most {MOST}")


if __name__ == "__main__":
    main()
