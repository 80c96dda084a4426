"""Each scheme's time over float32's, at each number of tokens: `python -m benchmarks.token_counts`.

The model is the benchmark's small Llama, with random weights. Rounds are interleaved, and the quickest counts.
"""

import time

import numpy as np

import exjax
from benchmarks import models
from exjax_kernels.native.runtime.cpu import available_threads

COUNTS = (1, 4, 16, 64, 512)
SCHEMES = ("int8", "int8-dynamic", "int8-weights", "int4-weights")
ROUNDS = 12


def main():
    import torch

    (ids,), shapes = models.inputs("llama"), ({1: torch.export.Dim("tokens", max=max(COUNTS))},)
    program = exjax.from_torch(models.build("llama", pretrained=False), (torch.tensor(ids),), dynamic_shapes=shapes)
    runs = {"float32": exjax.compile(program), 'precision="bfloat16"': exjax.compile(program, precision="bfloat16")}
    for scheme in SCHEMES:
        calibration = [(ids[:, :64],)] if scheme == "int8" else None
        runs[scheme] = exjax.compile(exjax.quantize(program, calibration, scheme, report=None))
    # With one thread, its own time is the same on a quiet machine, and steadier on a busy one.
    clock = time.perf_counter if available_threads() > 1 else time.process_time
    names = " | ".join(f"`{name}`" for name in list(runs)[1:])
    print(f"| Tokens | float32, ms | {names} |\n{'|---' * (len(runs) + 1)}|")
    for count in COUNTS:
        quickest = dict.fromkeys(runs, np.inf)
        for _ in range(ROUNDS):
            for name, run in runs.items():
                start = clock()
                np.asarray(run(ids[:, :count]))
                quickest[name] = min(quickest[name], clock() - start)
        floats, *others = quickest.values()
        print(f"| {count} | {floats * 1e3:.1f} | {' | '.join(f'{t / floats:.2f}' for t in others)} |", flush=True)


if __name__ == "__main__":
    main()
