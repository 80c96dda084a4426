"""A model whose weights are stored tensors.

transformers' own `from_pretrained` is given the checkpoint's arrays as such tensors. So it renames, stacks, splits,
ties and casts them as it would any, and computes the buffers that no checkpoint holds, but reads no weight.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.modeling_utils import PreTrainedModel, local_torch_dtype

from exjax._support.spill import Spill
from exjax.frontends import torch_private
from exjax.frontends.pt2.stored import stored
from exjax.frontends.transformers.checkpoint.faults import check_weights, mark_absent
from exjax.frontends.transformers.checkpoint.files import first_line
from exjax.frontends.transformers.checkpoint.quantized import (
    DEQUANTIZED,
    check_floats,
    check_scales,
    dequantizing,
    quantization_method,
    refusal,
)
from exjax_ir.arrays import to_numpy
from exjax_ir.errors import ExjaxError

_LARGE = 2**18  # weights


def build_model(kind: Any, config: Any, arrays: Mapping[str, Any], dtype: torch.dtype, where: str) -> Any:
    """A model of the class `kind` that computes in `dtype`, on NumPy arrays or `Deferred`s. Errors name `where`."""
    method = quantization_method(config, where)
    if method == "fp8":
        check_scales(arrays, where)

    def load() -> Any:
        if method not in (None, *DEQUANTIZED):  # whose layers transformers may know how to load for itself
            return kind.from_pretrained(where, config=config, dtype=dtype, trust_remote_code=False)
        tensors = {name: stored(array) for name, array in arrays.items()}
        with register_module_parameter_registration_hook(partial(_spilled, Spill())):
            return kind.from_pretrained(None, config=dequantizing(config), state_dict=tensors, dtype=dtype)

    try:
        return _with_all_weights(load, arrays, where, are_floats=method is None)
    except (ExjaxError, MemoryError):
        raise
    except Exception as error:
        if method is None:
            raise
        raise refusal(where, method, f" ({first_line(error)})") from error


def _spilled(spill: Spill, module: Any, name: str, weight: Any) -> Any:
    """A large weight that transformers has computed, as by dequantizing, goes to a temporary file."""
    is_computed = type(weight) is torch.nn.Parameter and weight.is_cpu and torch_private.is_initialized(weight)
    if not is_computed or weight.numel() < _LARGE:
        return None
    kept = torch.nn.Parameter(stored(spill.keep(to_numpy(weight))), weight.requires_grad)
    torch_private.mark_initialized(kept)
    return kept


def _with_all_weights(load: Callable[[], Any], arrays: Mapping[str, Any], where: str, are_floats: bool) -> Any:
    """The check comes before transformers fills in what is missing, which may be all of a large model."""
    optional, absent, finalize = set[str](), set[str](), torch_private.finalize_loading

    def check_and_finalize(model: Any, settings: Any, report: Any) -> Any:
        nonlocal optional, absent
        if are_floats:
            check_floats(model, arrays, where)
        optional, absent = check_weights(model, report, arrays, where)
        report.missing_keys -= absent  # of which transformers would say that it has drawn them
        for name in absent:
            mark_absent(model, name, where)
            torch_private.mark_initialized(model.get_parameter_or_buffer(name))
        return finalize(model, replace(settings, pretrained_model_name_or_path=where), report)

    with torch_private.patched("finalize_loading", staticmethod(check_and_finalize)), torch.random.fork_rng([]):
        model = load()
        # An optional weight that comes out otherwise the second time was drawn, and not computed.
        other = load() if optional else model
    for name in optional:
        if not torch.equal(model.get_parameter_or_buffer(name), other.get_parameter_or_buffer(name)):
            mark_absent(model, name, where)
    return model


def in_type(model: Any, dtype: torch.dtype) -> Any:
    """A copy of a live model, whose tensors have the types that `from_pretrained(dtype=)` would give them."""
    own = next(module for module in model.modules() if isinstance(module, PreTrainedModel))  # within PEFT's wrapper
    with torch.device("meta"), local_torch_dtype(dtype):
        fresh = type(own)(_with_type(own.config, dtype))
    types = {name: tensor.dtype for name, tensor in _tensors(fresh)}
    for pattern, kept in torch_private.float32_modules(fresh, dtype).items():
        types |= {name: kept for name in fresh.state_dict() if re.search(pattern.replace("*", ".*"), name)}
    names, cast = {id(tensor): name for name, tensor in _tensors(own)}, dict[int, Any]()
    for _, tensor in _tensors(model):
        wanted = types.get(names.get(id(tensor), ""), dtype)
        new = tensor.detach().to(wanted) if tensor.is_floating_point() else tensor.detach()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        cast[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new
    return copy.deepcopy(model, cast)


def _with_type(config: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(config)
    for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = dtype
    return config


def _tensors(model: Any) -> list[tuple[str, Any]]:
    return [*model.named_parameters(), *model.named_buffers()]
