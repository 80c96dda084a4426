"""The tiny, sound files that the fuzzers damage."""

import copy
import functools

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import exjax
from exjax.executorch import JaxPartitioner
from exjax.testing import Quantize
from exjax.testing.reference import quantize_in_torch


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Linear(2, 3)

    def forward(self, x):
        x = F.max_pool2d(self.norm(self.conv(x)).relu(), 2, 2)
        x = F.interpolate(F.pad(x, (1, 0), value=0.5), (3, 4), mode="bilinear")
        return self.head(x.mean((2, 3), keepdim=True).flatten(1)).softmax(1)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)

    def forward(self, ids, scale=2.0):
        x = self.embedding(ids) + torch.arange(ids.shape[0])[:, None]
        return {"hidden": torch.cat([F.layer_norm(x, (4,)), x[1:] * scale]), "best": x.argmax(1)}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x):
        self.total[0] += torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: -x, (x,))
        return self.total.t() + torch.full((3, 2), 1.5)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 2, 2), nn.Linear(3, 2)

    def forward(self, x):
        x = self.conv(x).relu()
        return self.head(x + x)


IMAGE = (torch.linspace(-1, 1, 32).reshape(1, 2, 4, 4),)


@functools.cache
def exported(name):
    torch.manual_seed(0)
    if name == "text":
        length = {0: torch.export.Dim("length", min=3, max=8)}
        return torch.export.export(Text(), (torch.tensor([1, 0, 4, 2]), 2.0), dynamic_shapes=(length, None))
    if name == "stateful":
        return torch.export.export(Stateful(), (torch.ones(3),))
    if name == "int8":
        from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config

        stage = Quantize(quantization_config=get_symmetric_quantization_config(is_per_channel=True))
        return torch.export.export(quantize_in_torch(Small().eval(), IMAGE, stage, [IMAGE], None), IMAGE)
    return torch.export.export({"vision": Vision, "small": Small}[name]().eval(), IMAGE)


def write_pt2(name, path):
    program = copy.copy(exported(name))
    program.example_inputs = None
    with path.open("wb") as file:
        torch.export.save(program, file)


def write_pte(name, path, partitioner=None):
    lowered = to_edge_transform_and_lower(copy.deepcopy(exported(name)), partitioner=partitioner and [partitioner()])
    path.write_bytes(lowered.to_executorch().buffer)


def write_exjax(name, path, change=lambda program: program):
    exjax.save(change(exjax.from_torch(exported(name))), path)


def lowered(program):
    return exjax.compile(program).program


def quantized(scheme):
    return lambda program: exjax.quantize(program, [IMAGE], scheme=scheme)


# The quick run takes only each reader's first seed.
SEEDS = {
    "pt2": [(write_pt2, name) for name in ("text", "vision", "stateful", "int8")],
    "pte": [*((write_pte, name) for name in ("stateful", "vision", "text")), (write_pte, "small", JaxPartitioner)],
    "xnnpack": [(write_pte, name, XnnpackPartitioner) for name in ("vision", "int8")],
    "exjax": [
        *((write_exjax, name) for name in ("stateful", "text", "vision")),
        (write_exjax, "vision", lowered),
        (write_exjax, "small", quantized("int8")),
        (write_exjax, "small", quantized("int8-dynamic")),
    ],
}


def write_seeds(reader, folder, count=None):
    folder.mkdir(parents=True, exist_ok=True)
    for number, (write, name, *options) in enumerate(SEEDS[reader][:count]):
        write(name, folder / f"{number}-{name}.seed", *options)
