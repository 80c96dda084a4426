"""Classify handwritten digits with a model that was trained in PyTorch. This needs no torch."""

import time
from pathlib import Path

import numpy as np

import exjax

HERE = Path(__file__).parent
SHOWN = 8

held_out = np.load(HERE / "held_out.npz")
images, labels = held_out["images"].astype(np.float32), held_out["labels"]

start = time.perf_counter()
run = exjax.compile(exjax.load(HERE / "digits.pt2"))
run(images)
compiled = time.perf_counter()
predictions = np.asarray(run(images)).argmax(1)
finished = time.perf_counter()

for row in range(8):
    print("  ".join("".join(" .:+#"[int(pixel) // 4] for pixel in image[0, row]) for image in images[:SHOWN]))
print("  ".join(f"{digit:^8}" for digit in predictions[:SHOWN]), "predictions")
print("  ".join(f"{digit:^8}" for digit in labels[:SHOWN]), "labels")
print(f"\naccuracy: {(predictions == labels).mean():.1%} on {len(labels)} held-out images")
print(f"time: {compiled - start:.2f} s to load and compile, then {1000 * (finished - compiled):.1f} ms for all images")
