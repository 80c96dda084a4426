"""Which of a file's tensors each parameter comes from, by the tables of `gguf` and transformers."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from transformers.core_model_loading import WeightConverter, rename_source_key
from transformers.integrations.gguf import GGUF_ARCHS
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

from exjax.frontends.gguf.container import GgufFile
from exjax.frontends.gguf.formats import Tensor
from exjax.frontends.gguf.weights import Converter

_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_EXPERTS, _WITH_GATE = "ffn_gate_up_exps.weight", "attn_qkv_gate.weight"
# Some versions of llama.cpp write two matrices that read one input as one.
_MERGED = {
    _EXPERTS: ("ffn_gate_exps", "ffn_up_exps"),
    _WITH_GATE: ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha.weight": ("ssm_beta", "ssm_alpha"),
}
# Older checkpoints of T5 have this table, and so do their files, but no model reads it.
_UNREAD = "dec.blk.0.cross_attn_rel_b.weight"
# The parameters that llama.cpp's converter names by itself, without its table: the scales of a router.
_UNLISTED = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


class Source(NamedTuple):
    """More than one tensor are stacks of experts, whose rows are joined."""

    tensors: list[str]
    convert: Converter


def model_tensors(file: GgufFile, layers: int, parameters: Mapping[str, Any]) -> dict[str, Tensor]:
    """With merged tensors apart again, and without the layers after the model's own, which only draft tokens."""
    drafting = range(layers, layers + file.metadata.get(f"{file.architecture}.nextn_predict_layers", 0))
    kept, projections = dict[str, Tensor](), _projections(parameters)
    for name, tensor in file.tensors.items():
        block = _BLOCK.fullmatch(name)
        if name == _UNREAD or (block and int(block[1]) in drafting):
            continue
        if block and block[2] in _MERGED and len(tensor.shape) > 1:
            rows = tensor.shape[-2]
            gate = file.metadata[f"{file.architecture}.ssm.inner_size"] if block[2] == _WITH_GATE else rows // 2
            parts = np.split(tensor.data, [rows - gate], axis=-2)
            kept |= {part: Tensor(tensor.type, data) for part, data in zip(_parts(block[1], block[2]), parts)}
        elif (sizes := projections.get(name)) and sum(sizes.values()) == tensor.shape[0]:
            # A bias's data has several bytes for each number, where a matrix's has one row.
            ends = np.cumsum(list(sizes.values())) * (len(tensor.data) // tensor.shape[0])
            kept |= {part: Tensor(tensor.type, data) for part, data in zip(sizes, np.split(tensor.data, ends))}
        else:
            kept[name] = tensor
    return kept


def _projections(parameters: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    """The rows of the queries, keys and values that the model has apart, by the tensor that `--fuse-qkv` makes."""
    found = defaultdict[str, dict[str, int]](dict)
    for role in "qkv":
        for name, parameter in parameters.items():
            if match := re.search(rf"\.(\d+)\.\w+\.{role}_proj\.(weight|bias)$", name):
                layer, suffix = match.groups()
                found[f"blk.{layer}.attn_qkv.{suffix}"][f"blk.{layer}.attn_{role}.{suffix}"] = len(parameter)
    return found


def _parts(layer: str, merged: str) -> list[str]:
    return [f"blk.{layer}.{part}.weight" for part in _MERGED[merged]]


def find_sources(
    architecture: str, config: Any, parameters: Collection[str], tensors: Collection[str]
) -> dict[str, Source]:
    """By the parameter's name. Either side may name what the other lacks."""
    if architecture in GGUF_ARCHS:
        return _by_transforms(GGUF_ARCHS[architecture](config), tensors)
    return dict(_by_name_map(architecture, config, parameters, tensors))


def _by_transforms(transforms: list[Any], tensors: Collection[str]) -> dict[str, Source]:
    """transformers' newer tables, which lead from the file's names to the model's."""
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found = defaultdict(list)
    for tensor in tensors:
        parameter, pattern = rename_source_key(tensor, renamings, converters)
        found[parameter].append((pattern, tensor))
    sources = {}
    for parameter, pairs in found.items():
        converter = by_pattern.get(pairs[0][0])
        if converter and len(converter.source_patterns) > 1:  # it joins the gate and up projections of experts
            names = [tensor for pattern in converter.source_patterns for each, tensor in pairs if each == pattern]
            sources[parameter] = Source(names, _unchanged)
        else:
            convert = partial(_apply, converter.operations) if converter else _unchanged
            sources[parameter] = Source([pairs[0][1]], convert)
    return sources


def _unchanged(array: np.ndarray) -> np.ndarray:
    return array


def _apply(operations: list[Any], array: np.ndarray) -> np.ndarray:
    tensor = torch.tensor(array)
    for operation in operations:
        (tensor,) = operation.convert({"": tensor}, source_patterns=[""], target_patterns=[""]).values()
    return tensor.numpy()


def _by_key_head(array: np.ndarray, heads: int, key_heads: int) -> np.ndarray:
    """From all queries, all keys and all values, to each key head's queries, key and value."""
    parts = np.split(array.reshape(heads + 2 * key_heads, -1), [heads, heads + key_heads])
    return np.hstack([part.reshape(key_heads, -1) for part in parts]).reshape(array.shape)


def _by_name_map(
    architecture: str, config: Any, parameters: Collection[str], tensors: Collection[str]
) -> Iterator[tuple[str, Source]]:
    """The table of llama.cpp's converter, from the model's names to the file's, with transformers' older converters."""
    (known,) = (member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    processor = TENSOR_PROCESSORS.get(architecture, TensorProcessor)(config.to_dict())

    def convert(name: str, array: np.ndarray) -> np.ndarray:
        if architecture == "falcon" and "attn_qkv" in name:  # for which transformers has no converter
            return _by_key_head(array, config.num_attention_heads, config.num_kv_heads)
        return processor.process(weights=array, name=name, parsed_parameters={"tensors": {}}).weights

    for parameter in parameters:
        # Some entries leave out the base model's name.
        spellings = parameter, parameter.partition(".")[2]
        names = [name for each in spellings if (name := name_map.get_name(each, (".weight", ".bias")))]
        if layer := re.search(r"\.(\d+)\.(.*)", parameter):
            if layer[2].endswith("experts.gate_up_proj"):
                yield parameter, Source(_parts(layer[1], _EXPERTS), _unchanged)
                continue
            names += [f"blk.{layer[1]}.{_UNLISTED[layer[2]]}"] if layer[2] in _UNLISTED else []
        fallbacks: dict[str, str] = {}
        processor.perform_fallback_tensor_mapping(fallbacks, "", "", parameter)
        names += fallbacks
        if names:
            name = next((each for name in names for each in (name, f"{name}.weight") if each in tensors), names[0])
            yield parameter, Source([name], partial(convert, name))
