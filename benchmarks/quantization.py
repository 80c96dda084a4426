"""Accuracy, size and speed of each scheme: `python -m benchmarks.quantization [digits minilm resnet50 smollm2]`.

The text is prose from Python's language reference, which ships with Python. No figure uses what calibration saw.
"""

import re
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import exjax
from benchmarks import models
from benchmarks.prepare import Case, prepare

SCHEMES = ("int8", "int8-dynamic", "int8-weights", "int4-weights")
DIGITS = Path(__file__).parent.parent / "examples/digits"
ROUNDS = 15


def paragraphs():
    texts = (" ".join(block.split()) for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = list(dict.fromkeys(text for text in texts if re.fullmatch(r"[A-Z][\w ,.;:’()-]{200,}\.", text)))
    return prose[0::2], prose[1::2]


def file_size(program):
    with tempfile.TemporaryDirectory() as folder:
        exjax.save(program, Path(folder) / "model.exjax")
        return (Path(folder) / "model.exjax").stat().st_size


def compare(title, program, calibration, measure, example):
    """A row for each scheme. `measure` gets the compiled program and the float one."""
    print(f"\n{title}", flush=True)
    runs, size = {"float32": exjax.compile(program)}, file_size(program)
    print(f"  {'float32':13} {size / 1e6:.1f} MB, {measure(runs['float32'], runs['float32'])}", flush=True)
    for scheme in SCHEMES:
        reports = []
        small = exjax.quantize(program, calibration if scheme == "int8" else None, scheme, report=reports.append)
        runs[scheme] = exjax.compile(small)
        figures = f"size {file_size(small) / size:.3f}, {measure(runs[scheme], runs['float32'])}"
        print(f"  {scheme:13} {figures}. {str(reports[0]).splitlines()[-1]}", flush=True)
    for clock, times in timings(runs, example).items():
        ratios = ", ".join(f"{name} {seconds / times['float32']:.2f}" for name, seconds in list(times.items())[1:])
        print(f"  {clock} time: float32 {times['float32'] * 1e3:.1f} ms; as parts of that, {ratios}", flush=True)


def timings(runs, example):
    """Medians over interleaved rounds. CPU time adds up all threads, and suffers less from a busy machine."""
    taken = {name: [] for name in runs}
    for _ in range(ROUNDS + 1):
        for name, run in runs.items():
            start = np.array([time.perf_counter(), time.process_time()])
            np.asarray(run(**example) if isinstance(example, dict) else run(*example))
            taken[name].append([time.perf_counter(), time.process_time()] - start)
    medians = {name: np.median(rounds[1:], 0) for name, rounds in taken.items()}
    return {clock: {name: pair[i] for name, pair in medians.items()} for i, clock in enumerate(("wall", "CPU"))}


def cosines(a, b):
    values = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    return f"cosine {values.mean():.4f} (lowest {values.min():.4f})"


def exported(name):
    if not models.path(name, ".pt2").exists():
        prepare(Case(name), [".pt2"])
    return exjax.load(models.path(name, ".pt2"))


def digits():
    data = np.load(DIGITS / "held_out.npz")
    images, labels = data["images"].astype(np.float32), data["labels"]

    def accuracy(run, _):
        return f"accuracy {np.mean(np.argmax(run(images[60:]), 1) == labels[60:]):.2%}"

    title = f"Digits: 60 held-out images to calibrate, the other {len(images) - 60} to test"
    compare(title, exjax.load(DIGITS / "digits.pt2"), [(images[:60],)], accuracy, (images[60:],))


def minilm():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def encode(text):
        tokens = tokenizer(text, padding="max_length", truncation=True, max_length=models.TOKENS, return_tensors="np")
        return tokens["input_ids"], tokens["attention_mask"]

    calibration, test = ([encode(text) for text in texts[:32]] for texts in paragraphs())

    def embed(run):
        return np.array([np.asarray(run(ids, mask))[mask == 1].mean(0) for ids, mask in test])

    title = "MiniLM, mean embeddings: 32 paragraphs to calibrate, 32 others to test"
    compare(title, exported("minilm"), calibration, lambda run, floats: cosines(embed(run), embed(floats)), test[0])


def resnet50():
    from sklearn.datasets import load_sample_images

    random = np.random.default_rng(0)

    def crop(photo):
        top, left = (random.integers(size - 224) for size in photo.shape[:2])
        pixels = (photo[top : top + 224, left : left + 224] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return (pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C"),)

    calibration, test = ([crop(photo) for photo in load_sample_images().images * 4] for _ in range(2))

    def logits(run):
        values = np.concatenate([run(*args) for args in test])
        return values - values.mean(1, keepdims=True)

    title = "ResNet-50, centred logits: 8 crops of scikit-learn's two photographs to calibrate, 8 others to test"
    compare(title, exported("resnet50"), calibration, lambda run, floats: cosines(logits(run), logits(floats)), test[0])


def smollm2():
    from tokenizers import Tokenizer

    tokenizer, program = Tokenizer.from_pretrained(models.DECODER_SOURCE), exported(models.DECODER)
    seen, test = (tokenizer.encode("\n\n".join(texts[:20])).ids for texts in paragraphs())

    def steps(ids):
        return [{"input_ids": np.array([[token]]), "cache_position": np.array([i])} for i, token in enumerate(ids)]

    def perplexity(run, _):
        run.reset()
        logits = np.array([np.asarray(run(**step))[0, 0] for step in steps(test[:255])], np.float64)
        losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(255), test[1:256]]
        run.reset()
        return f"perplexity {np.exp(losses.mean()):.2f}"

    title = "SmolLM2, a token at a time: 64 tokens to calibrate, 255 others to test"
    compare(title, program, steps(seen[:64]), perplexity, steps(test)[0])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (digits, minilm, resnet50, smollm2)}
    for name in sys.argv[1:] or parts:
        parts[name]()
