"""Accuracy, size and speed of each scheme, beside ONNX Runtime's int8: `python -m benchmarks.quantization [MODEL...]`.

The text is prose from Python's language reference, which ships with Python. No figure uses what calibration saw.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import exjax
from benchmarks import models
from benchmarks.engines import onnx_session
from benchmarks.prepare import Case, prepare, quantize_onnx
from exjax_kernels.native.runtime.cpu import available_threads

# Each with its scheme, and whether it gets the samples.
SCHEMES = {
    "int8": ("int8", True),
    "int8-dynamic": ("int8-dynamic", False),
    "int8-weights": ("int8-weights", False),
    "int4-weights": ("int4-weights", False),
    "int4-calibrated": ("int4-weights", True),
}
DIGITS = Path(__file__).parent.parent / "examples/digits"
PEER = "onnxruntime int8"
ROUNDS, CALLS = 8, 4


def paragraphs():
    texts = (" ".join(block.split()) for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = list(dict.fromkeys(text for text in texts if re.fullmatch(r"[A-Z][\w ,.;:’()-]{200,}\.", text)))
    return prose[0::2], prose[1::2]


def file_size(program):
    with tempfile.TemporaryDirectory() as folder:
        exjax.save(program, Path(folder) / "model.exjax")
        return (Path(folder) / "model.exjax").stat().st_size


def compare(title, program, calibration, measure, example, schemes, peer=None):
    """A row for each scheme, and for the model that `peer` names. `measure` gets a run and the float one."""
    print(f"\n{title}", flush=True)
    runs, size = {"float32": exjax.compile(program)}, file_size(program)
    print(f"  {'float32':16} {size / 1e6:.1f} MB, {measure(runs['float32'], runs['float32'])}", flush=True)
    for scheme in schemes:
        reports, (name, has_samples) = [], SCHEMES[scheme]
        small = exjax.quantize(program, calibration if has_samples else None, name, report=reports.append)
        runs[scheme] = exjax.compile(small)
        figures = f"size {file_size(small) / size:.3f}, {measure(runs[scheme], runs['float32'])}"
        print(f"  {scheme:16} {figures}. {str(reports[0]).splitlines()[-1]}", flush=True)
    if peer:
        runs[PEER] = quantized_peer(peer, calibration)
        print(f"  {PEER:16} {measure(runs[PEER], runs['float32'])}", flush=True)
    for label, times in timings(runs, example).items():
        ratios = ", ".join(f"{name} {seconds / times['float32']:.2f}" for name, seconds in list(times.items())[1:])
        print(f"  {label}: float32 {times['float32'] * 1e3:.2f} ms; as parts of that, {ratios}", flush=True)
        if peer and "int8" in times:
            ours, theirs = times["int8"] * 1e3, times[PEER] * 1e3
            print(f"  {label}: int8 {ours:.2f} ms, {PEER} {theirs:.2f} ms; ratio {ours / theirs:.2f}", flush=True)


def quantized_peer(name, calibration):
    """With the same samples, and as many threads."""
    with tempfile.TemporaryDirectory() as folder:
        quantize_onnx(name, prepared(name, ".onnx"), Path(folder) / "model.onnx", calibration)
        return onnx_session(Path(folder) / "model.onnx", available_threads())


def timings(runs, example):
    """Over interleaved rounds. A pause lets one engine's threads stop spinning, and a call wakes the next one's."""
    taken = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(0.1)
            for call in range(CALLS + 1):
                start = time.perf_counter()
                np.asarray(run(**example) if isinstance(example, dict) else run(*example))
                taken[name] += [time.perf_counter() - start] * bool(call)
    summaries = {"median": np.median, "fastest": np.min}
    return {label: {name: summary(times) for name, times in taken.items()} for label, summary in summaries.items()}


def distances(a, b):
    values = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    error = np.linalg.norm(a - b) / np.linalg.norm(b)
    return f"error {error:.4f}, cosine {values.mean():.4f} (lowest {values.min():.4f})"


def prepared(name, suffix):
    if not models.path(name, suffix).exists():
        prepare(Case(name), [suffix])
    return models.path(name, suffix)


def exported(name):
    return exjax.load(prepared(name, ".pt2"))


def digits(schemes):
    data = np.load(DIGITS / "held_out.npz")
    images, labels = data["images"].astype(np.float32), data["labels"]

    def accuracy(run, _):
        return f"accuracy {np.mean(np.argmax(run(images[60:]), 1) == labels[60:]):.2%}"

    title = f"Digits: 60 held-out images to calibrate, the other {len(images) - 60} to test"
    compare(title, exjax.load(DIGITS / "digits.pt2"), [(images[:60],)], accuracy, (images[60:],), schemes)


def minilm(schemes):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def encode(text):
        tokens = tokenizer(text, padding="max_length", truncation=True, max_length=models.TOKENS, return_tensors="np")
        return tokens["input_ids"], tokens["attention_mask"]

    calibration, test = ([encode(text) for text in texts[:32]] for texts in paragraphs())

    def embed(run):
        return np.array([np.asarray(run(ids, mask))[mask == 1].mean(0) for ids, mask in test])

    def measure(run, floats):
        return distances(embed(run), embed(floats))

    title = "MiniLM, mean embeddings: 32 paragraphs to calibrate, 32 others to test"
    compare(title, exported("minilm"), calibration, measure, test[0], schemes, "minilm")


def classifier(name, title, schemes):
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

    def measure(run, floats):
        return distances(logits(run), logits(floats))

    title += ", centred logits: 8 crops of scikit-learn's two photographs to calibrate, 8 others to test"
    compare(title, exported(name), calibration, measure, test[0], schemes, name)


def resnet50(schemes):
    classifier("resnet50", "ResNet-50", schemes)


def mobilenetv2(schemes):
    classifier("mobilenetv2", "MobileNetV2 with random weights", schemes)


def smollm2(schemes):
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
    compare(title, program, steps(seen[:64]), perplexity, steps(test)[0], schemes)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (digits, minilm, resnet50, mobilenetv2, smollm2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=parts, help=f"any of {', '.join(parts)}")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    options = parser.parse_args()
    if unknown := set(options.models) - set(parts):
        parser.error(f"no model is named {unknown.pop()}")
    for name in options.models:
        parts[name](options.schemes)
