"""Small models that the tests of this folder share."""

import torch
from torch import nn


class Tied(nn.Module):
    """A tied weight, one that is never used, and a buffer that a state_dict leaves out."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 8, padding_idx=0), nn.Linear(8, 12)
        self.head.weight = self.embed.weight
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)
        self.register_buffer("shift", torch.randn(8))

    def forward(self, ids):
        return self.head(torch.tanh(self.embed(ids) * self.scale + self.shift))


def tied():
    torch.manual_seed(0)
    return Tied(), torch.randint(0, 12, (4, 5))


def cnn(dropout=0.0):
    """In training mode."""
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(dropout), nn.Linear(32, 4)), torch.randn(8, 3, 6, 6)


def gradients(module):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in module.named_parameters()}
