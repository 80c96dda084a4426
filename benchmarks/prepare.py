"""Write the files that the engines read: `python -m benchmarks.prepare MODEL BATCH PRETRAINED SUFFIX...`."""

import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchmarks import models

# The fastest scheme that keeps each model accurate; docs/quantization.md compares them.
INT8_SCHEMES = {"resnet50": "int8", "mobilenetv2": "int8", "minilm": "int8", models.DECODER: "int8-weights"}
CALIBRATION_CALLS = 8


@dataclass
class Case:
    name: str
    batch: int = 1
    pretrained: bool = True

    def path(self, suffix):
        return models.path(self.name, suffix, self.batch, self.pretrained)

    @property
    def inputs(self):
        return models.inputs(self.name, self.batch)

    @property
    def calibration(self):
        return [models.inputs(self.name, self.batch, seed) for seed in range(1, 1 + CALIBRATION_CALLS)]

    @cached_property
    def module(self):
        weights = self.path(".state")
        module = models.build(self.name, self.pretrained, weights if weights.exists() else None)
        return module.requires_grad_(False)  # or the ONNX exporter fails on attention with a learned mask

    @property
    def tensors(self):
        import torch

        return tuple(map(torch.from_numpy, self.inputs))

    @property
    def argv(self):
        return [self.name, str(self.batch), str(self.pretrained)]

    @classmethod
    def from_argv(cls, name, batch, pretrained):
        return cls(name, int(batch), pretrained == "True")


def write_expected(case, path):
    import torch

    with torch.no_grad():
        np.save(path, case.module(*case.tensors).numpy())


def write_state(case, path):
    import torch

    torch.save(case.module.state_dict(), path)


def write_pt2(case, path):
    import torch

    if case.name == models.DECODER:
        torch.export.save(export_one_token(), path)
    else:
        torch.export.save(torch.export.export(case.module, case.tensors), path)


def export_one_token():
    """The decoder as transformers exports it for ExecuTorch: a token for each call, on a cache that is its state."""
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig
    from transformers.integrations.executorch import convert_and_export_with_cache

    cache = {"batch_size": 1, "max_cache_len": 256}
    config = GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    model = AutoModelForCausalLM.from_pretrained(models.DECODER_SOURCE, dtype=torch.float32, generation_config=config)
    return convert_and_export_with_cache(model.eval())


def write_generator(case, path):
    """With float32 weights, as the peers have. By its name, the model would keep the checkpoint's bfloat16."""
    import transformers

    import exjax

    model = transformers.AutoModelForCausalLM.from_pretrained(models.DECODER_SOURCE, dtype="float32")
    exjax.save(exjax.from_transformers(model), path)


def write_pte(case, path):
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    exported = torch.export.export(case.module, case.tensors)
    path.write_bytes(to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)


def write_onnx(case, path):
    import torch

    torch.onnx.export(case.module, case.tensors, path, dynamo=True, external_data=False, verbose=False)


def export_for_any_text(case):
    import torch

    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}
    example = tuple(map(torch.from_numpy, models.inputs(case.name, batch=2)))
    return torch.export.export(case.module, example, dynamic_shapes=[sizes] * len(example))


def write_dynamic_pt2(case, path):
    import torch

    torch.export.save(export_for_any_text(case), path)


def write_dynamic_onnx(case, path):
    import torch

    torch.onnx.export(export_for_any_text(case), f=path, dynamo=True, external_data=False, verbose=False)


def write_int8_exjax(case, path):
    import exjax

    scheme = INT8_SCHEMES[case.name]
    exjax.save(
        exjax.quantize(exjax.load(case.path(".pt2")), case.calibration if scheme == "int8" else None, scheme), path
    )


def write_int8_onnx(case, path):
    quantize_onnx(case.name, case.path(".onnx"), path, case.calibration)


def quantize_onnx(name, source, path, calibration):
    """As ONNX Runtime's documentation advises: static for a CNN, dynamic for a transformer."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    del model.graph.value_info[:]
    if name not in models.CNNS:
        quantization.quantize_dynamic(model, path)
        return
    calls = iter(calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next((dict(zip((input.name for input in model.graph.input), call)) for call in calls), None)

    quantization.quantize_static(model, path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8)


WRITERS = {
    ".state": write_state,
    ".npy": write_expected,
    ".pt2": write_pt2,
    ".exjax": write_generator,
    ".pte": write_pte,
    ".onnx": write_onnx,
    ".dynamic.pt2": write_dynamic_pt2,
    ".dynamic.onnx": write_dynamic_onnx,
    ".int8.exjax": write_int8_exjax,
    ".int8.onnx": write_int8_onnx,
}


def prepare(case, suffixes):
    models.CACHE.mkdir(parents=True, exist_ok=True)
    for suffix in suffixes:
        partial = case.path(f".partial{suffix}")
        WRITERS[suffix](case, partial)
        partial.replace(case.path(suffix))


if __name__ == "__main__":
    prepare(Case.from_argv(*sys.argv[1:4]), sys.argv[4:])
