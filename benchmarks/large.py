"""Models of billions of weights beside llama.cpp, and the memory that they take: `python -m benchmarks.large`.

The weights are random, in the shapes of real models. The files stay in `.cache/large`, and take up to 90 GB.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import llama_cpp, report
from benchmarks.checkpoints import FOLDER, SHAPES

# Each variant's options for `exjax convert`, and llama.cpp's nearest format. The last is timed beside the first.
VARIANTS = {
    "int4": (["--quantize", "int4-weights"], "Q4_0"),
    "int8": (["--quantize", "int8-weights"], "Q8_0"),
    "int4, half activations": (["--quantize", "int4-weights", "--dtype", "bfloat16"], None),
}
CASES = {"tinyllama": list(VARIANTS), "mistral": ["int4", "int8"], "olmoe": ["int4"]}
NEW, ALLOWANCE = 32, 600e6
FIRST_ANSWER = "import exjax, sys; exjax.Generator(exjax.load(sys.argv[1])).generate(list(range(100, 132)), 4)"


def measured(*command):
    """Seconds, and the peak of resident bytes, mapped files included. A process inherits its parent's peak."""
    began, process = time.time(), subprocess.Popen([str(word) for word in command], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {' '.join(process.args)}")
    return time.time() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def converted(name, variant):
    return FOLDER / f"{name}-{variant.replace(', ', '-').replace(' ', '-')}.exjax"


def gguf(name, format):
    return FOLDER / f"{name}-{format}.gguf"


def prepare(name, formats):
    if not (FOLDER / name / "config.json").exists():
        measured(sys.executable, "-m", "benchmarks.checkpoints", name)
    if missing := [format for format in formats if format and not gguf(name, format).exists()]:
        measured(sys.executable, "-m", "benchmarks.checkpoints", name, "--gguf")
        for format in missing:
            measured(llama_cpp.tool("llama-quantize"), gguf(name, "bf16"), FOLDER / "part", format)
            (FOLDER / "part").replace(gguf(name, format))
        gguf(name, "bf16").unlink()


def memory(name, variant):
    path, command = converted(name, variant), Path(sys.executable).with_name("exjax")
    seconds, peak = measured(command, "convert", FOLDER / name, "-o", path, *VARIANTS[variant][0])
    first_seconds, first_peak = measured(sys.executable, "-c", FIRST_ANSWER, path)
    size = path.stat().st_size
    return {
        "`convert`: seconds, and peak memory in GB": f"{seconds:.0f}, {peak / 1e9:.2f}",
        "The file, GB": f"{size / 1e9:.2f}",
        "A first `generate`: seconds, and peak memory over the file and 600 MB": (
            f"{first_seconds:.0f}, {first_peak / (size + ALLOWANCE):.2f}"
        ),
    }


def speed(name, variant, rounds):
    import exjax
    from benchmarks import generation

    def engine(variant):
        generator = exjax.Generator(exjax.load(converted(name, variant)))
        for length in (1, generation.PROMPT):  # which compiles all that is timed
            generation.seconds(generator, 1, length, 2)
        return lambda: generation.time_exjax(generator, NEW)

    ours, format = engine(variant), VARIANTS[variant][1]
    peer = (lambda: generation.time_llama_cpp(gguf(name, format), NEW)) if format else engine("int4")
    times = [(ours(), peer()) for _ in range(rounds)]

    def beside_peer(what, digits):
        own, other = (statistics.median(pair[side][what] for pair in times) for side in (0, 1))
        return f"{own * 1e3:,.{digits}f} / {other * 1e3:,.{digits}f} = {own / other:.2f}"

    return {
        "A token, ms over the peer's": beside_peer("token", 1),
        f"A prompt of {generation.PROMPT} tokens, likewise": beside_peer("prompt", 0),
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.large", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--only", choices=["memory", "speed"], help="speed takes the files that memory has left")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cases = {(name, variant): {} for name in args.models for variant in CASES[name] if variant in args.variants}
    llama_cpp.build()
    for name in args.models:
        prepare(name, [VARIANTS[variant][1] for variant in CASES[name]])
    # Memory comes first, while this process is small.
    steps = {"memory": memory, "speed": lambda *case: speed(*case, args.rounds)}
    for step in [steps[args.only]] if args.only else steps.values():
        for case, figures in cases.items():
            figures |= step(*case)
            print(*case, figures, file=sys.stderr, flush=True)
    rows = [[title, *(figures[title] for figures in cases.values())] for title in next(iter(cases.values()))]
    print(report.markdown(["", *map(", ".join, cases)], rows))


if __name__ == "__main__":
    main()
