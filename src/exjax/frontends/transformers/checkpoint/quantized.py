"""Checkpoints whose weights another tool has quantized."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from exjax_ir.errors import FormatError, UnsupportedError

# transformers can turn their weights into floats, one at a time.
DEQUANTIZED = ("fp8", "mxfp4")
# Their layers run only on their own libraries' kernels, which torch cannot export.
_REFUSED = {"gptq": "GPTQ", "awq": "AWQ", "bitsandbytes": "bitsandbytes"}
# How their tensors' names end, for a checkpoint whose config.json does not say.
_MARKS = {".qweight": "GPTQ or AWQ", ".absmax": "bitsandbytes", ".SCB": "bitsandbytes"}
_FLOATS = ("bfloat16", "float16", "float32", "float64")


def refusal(where: str, method: str, reason: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"{where} is quantized with {method}, which exjax cannot read{reason}. Convert the model's original float "
        "checkpoint and quantize that, with exjax.quantize or `exjax convert --quantize`, or use a .gguf file of it"
    )


def quantization_method(config: Any, where: str) -> str | None:
    """The method by which transformers may be able to read the weights; `None` if they are plain floats."""
    if (settings := _settings(config)) is None:
        return None
    is_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method", "a method that it does not name"))
    if method.lower() in _REFUSED or method not in AUTO_QUANTIZER_MAPPING:
        raise refusal(where, _REFUSED.get(method.lower(), method))
    return method


def dequantizing(config: Any) -> Any:
    """With a GPU at hand, transformers would otherwise keep the weights quantized, for kernels of its own."""
    config = copy.deepcopy(config)
    if settings := _settings(config):
        settings["dequantize"] = True
    return config


def _settings(config: Any) -> dict[str, Any] | None:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next((settings for settings in found if settings and isinstance(settings, dict)), None)


def check_scales(arrays: Mapping[str, Any], where: str) -> None:
    """transformers would take an FP8 weight that has no scales as it is."""
    scaled = {name.rpartition(".")[0] for name in arrays if "scale" in name.rpartition(".")[2]}
    for name, array in arrays.items():
        if array.dtype.name.startswith("float8") and name.rpartition(".")[0] not in scaled:
            raise FormatError(f"{where} lacks `{name}_scale_inv`, the scales of an FP8 weight; download it again")


def check_floats(model: Any, arrays: Mapping[str, Any], where: str) -> None:
    """transformers would cast integers to floats, and leave out their scales."""
    prefix = f"{model.base_model_prefix}."
    floats = {name.removeprefix(prefix) for name, weight in model.named_parameters() if weight.is_floating_point()}
    for name, array in arrays.items():
        if method := _MARKS.get(f".{name.rpartition('.')[2]}"):
            raise refusal(where, method, f" (it has `{name}`)")
        if name.removeprefix(prefix) in floats and array.dtype.name not in _FLOATS:
            raise refusal(where, "a method that it does not name", f" (`{name}` is {array.dtype.name})")
