"""SmolLM2's perplexity under each scheme, beside llama.cpp's formats: `python -m benchmarks.perplexity`.

The text is prose from Python's language reference, which ships with Python. It is scored as `llama-perplexity` does
it: in chunks that start afresh, and only in the second half of each. Calibration reads the end of
the reference, which is not scored.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import exjax
from benchmarks import llama_cpp, models
from exjax_kernels.native.runtime.cpu import available_threads

CHUNKS, CALIBRATION_CHUNKS, LENGTH = 10, 8, 512
PEERS = {"float32": "f32", "int8-weights": "Q8_0", "int8-dynamic": "Q8_0", "int4-weights": "Q4_0"}


def exported():
    import torch
    import transformers as hf

    class SecondHalf(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = hf.AutoModelForCausalLM.from_pretrained(models.DECODER_SOURCE, dtype=torch.float32)

        def forward(self, ids):
            return self.model(ids, use_cache=False, logits_to_keep=LENGTH // 2).logits[0, :-1].log_softmax(-1)

    return exjax.from_torch(SecondHalf().eval(), (torch.zeros(1, LENGTH, dtype=torch.int64),))


def ours(program, chunks):
    run, half = exjax.compile(program), LENGTH // 2
    scores = [np.asarray(run(ids[None]))[np.arange(half - 1), ids[half + 1 :]] for ids in chunks]
    return float(np.exp(-np.mean(scores, dtype=np.float64)))


def theirs(format, text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "text").write_text(text, encoding="utf-8")
        options = {
            "-m": llama_cpp.gguf(format),
            "-f": path,
            "-c": LENGTH,
            "--chunks": CHUNKS,
            "-t": available_threads(),
        }
        command = [llama_cpp.tool("llama-perplexity"), *(str(word) for pair in options.items() for word in pair)]
        done = subprocess.run([*command, "--no-warmup"], check=True, capture_output=True, text=True, errors="replace")
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def main():
    from tokenizers import Tokenizer

    llama_cpp.build()
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n") if block[:1].isupper())
    text = "\n\n".join(dict.fromkeys(" ".join(block.split()) for block in blocks if len(block) > 200))
    ids = Tokenizer.from_pretrained(models.DECODER_SOURCE).encode(text).ids
    chunks, program = np.reshape(ids[: CHUNKS * LENGTH], (CHUNKS, LENGTH)), exported()
    peers = {format: theirs(format, text) for format in llama_cpp.FORMATS}
    floats = ours(program, chunks)
    if abs(floats / peers["f32"] - 1) > 0.002:
        sys.exit(f"the two do not score the same tokens: float32 gives {floats} here, and {peers['f32']} there")
    print(
        "| Scheme | MB | Perplexity | Over float32 | llama.cpp | MB | Perplexity | Over float32 |\n" + "|---" * 8 + "|"
    )
    samples = list(np.reshape(ids[-CALIBRATION_CHUNKS * LENGTH :], (-1, 1, LENGTH)))
    for scheme, calibration in [*((scheme, None) for scheme in PEERS), ("int4-weights", samples)]:
        small = program if scheme == "float32" else exjax.quantize(program, calibration, scheme, report=None)
        format, name = PEERS[scheme], f"`{scheme}`" + ", with samples" * bool(calibration)
        sizes = sum(weight.nbytes for weight in small.weights.values()), llama_cpp.gguf(format).stat().st_size
        figures = floats if small is program else ours(small, chunks), peers[format]
        cells = [
            f"{n / 1e6:.0f} | {x:.2f} | {x / base:.3f}" for n, x, base in zip(sizes, figures, (floats, peers["f32"]))
        ]
        print(f"| {name} | {cells[0]} | {format} | {cells[1]} |", flush=True)


if __name__ == "__main__":
    main()
