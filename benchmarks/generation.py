"""SmolLM2-135M beside llama.cpp, on the same threads: `python -m benchmarks.generation`.

Both read a prompt of 256 tokens into an empty cache, and make 64 tokens from an empty cache, with no end token. exjax
is timed through `Generator.generate`, which also chooses the tokens; `llama-bench` does not. Rounds alternate.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np

import exjax
from benchmarks import llama_cpp, models
from benchmarks.prepare import Case
from exjax_kernels.native.runtime.cpu import available_threads

FORMATS = {"float32": "f32", "int8-weights": "Q8_0", "int4-weights": "Q4_0"}
PROMPT, NEW, BATCH, SHORT_PROMPT = 256, 64, 8, 16
RANDOM = np.random.default_rng(0)
SETTLE_SECONDS = 0.15  # thread pools spin for a while after their last call


def generator_for(scheme, case):
    program = exjax.load(case.path(".exjax"))
    program = program if scheme == "float32" else exjax.quantize(program, None, scheme)
    settings = json.loads(program.attachments["generation.json"]) | {"end_tokens": []}
    generator = exjax.Generator(replace(program, attachments={"generation.json": json.dumps(settings)}))
    expected = np.load(case.path(".npy")).tolist()
    tokens = generator.generate(*case.inputs, len(expected))
    if tokens != expected if scheme == "float32" else len(set(tokens)) < 4:
        sys.exit(f"{scheme} gives the wrong tokens: {tokens}, where PyTorch has {expected}")
    time_exjax(generator), time_batches(generator)  # which compiles all that is timed
    return generator


def seconds(generator, rows, length, new):
    """Prompts are random, so that none is found in the cache."""
    prompts = RANDOM.integers(100, 30000, (rows, length)).tolist()
    start = time.perf_counter()
    generator.generate(prompts, new)
    return time.perf_counter() - start


def time_exjax(generator, new=NEW):
    time.sleep(SETTLE_SECONDS)
    token = seconds(generator, 1, 1, new) / new
    return {"token": token, "prompt": statistics.mean(seconds(generator, 1, PROMPT, 1) for _ in range(2))}


def time_batches(generator):
    return {name: seconds(generator, rows, SHORT_PROMPT, NEW) for name, rows in {"one": 1, "batch": BATCH}.items()}


def time_llama_cpp(path, new=NEW):
    options = {"-m": path, "-t": available_threads(), "-p": PROMPT, "-n": new, "-r": 1, "-o": "json"}
    command = [llama_cpp.tool("llama-bench"), *(str(word) for pair in options.items() for word in pair)]
    time.sleep(SETTLE_SECONDS)
    prompt, tokens = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return {"token": tokens["avg_ns"] / 1e9 / new, "prompt": prompt["avg_ns"] / 1e9}


def one_round(generator, format):
    ours = time_exjax(generator) | time_batches(generator)
    return ours | {f"peer's {name}": time for name, time in time_llama_cpp(llama_cpp.gguf(format)).items()}


def column(rounds):
    median = {name: statistics.median(round[name] for round in rounds) for name in rounds[0]}

    def beside_peer(name, digits):
        ours, theirs = median[name], median[f"peer's {name}"]
        return f"{ours * 1e3:.{digits}f} / {theirs * 1e3:.{digits}f} = {ours / theirs:.2f}"

    one, batch = NEW / median["one"], BATCH * NEW / median["batch"]
    return {
        "A new token, ms over llama.cpp's": beside_peer("token", 1),
        f"A prompt of {PROMPT} tokens, ms over llama.cpp's": beside_peer("prompt", 0),
        f"Tokens a second, {BATCH} prompts over one": f"{batch:.0f} / {one:.0f} = {batch / one:.1f}",
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    args, case, columns = parser.parse_args(), Case(models.DECODER), {}
    llama_cpp.build()
    if missing := [suffix for suffix in (".exjax", ".npy") if not case.path(suffix).exists()]:
        subprocess.run([sys.executable, "-m", "benchmarks.prepare", *case.argv, *missing], check=True)
    for scheme in args.schemes:
        generator, format = generator_for(scheme, case), FORMATS[scheme]
        rounds = [one_round(generator, format) for _ in range(args.rounds)]
        columns[f"{scheme} ({format})"] = column(rounds)
    print(f"| {available_threads()} threads | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(cells[row] for cells in columns.values())} |")


if __name__ == "__main__":
    main()
