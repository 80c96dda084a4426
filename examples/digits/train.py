"""Train the demo's model on scikit-learn's digits, and export it beside this file. Needs torch and scikit-learn.

The images are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

HERE = Path(__file__).parent


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        )
        self.classifier = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images):
        return self.classifier(self.features(images / 16).flatten(1))


def train(images, labels):
    torch.manual_seed(0)
    model = Digits()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(15):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval()


def export(model, example, path):
    exported = torch.export.export(model, (example.clone(),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    # The file is shared, so it should not hold the paths of the machine that wrote it.
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, path)


if __name__ == "__main__":
    digits = load_digits()
    pixels = digits.images[:, None].astype(np.float32)
    train_images, images, train_labels, labels = train_test_split(pixels, digits.target, test_size=0.2, random_state=0)
    model = train(torch.from_numpy(train_images), torch.from_numpy(train_labels))
    export(model, torch.from_numpy(images[:2]), HERE / "digits.pt2")
    np.savez_compressed(HERE / "held_out.npz", images=images.astype(np.uint8), labels=labels.astype(np.uint8))
