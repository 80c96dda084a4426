"""From a name on the hub or a folder to a model whose weights are mapped."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig

from exjax.frontends.transformers.checkpoint.building import build_model
from exjax.frontends.transformers.checkpoint.classes import bare_class, config_for, generates, model_classes
from exjax.frontends.transformers.checkpoint.faults import MismatchError
from exjax.frontends.transformers.checkpoint.files import Files, first_line
from exjax.frontends.transformers.checkpoint.quantized import quantization_method
from exjax.frontends.transformers.checkpoint.tensors import read_tensors
from exjax_ir.errors import ExjaxError, FormatError, UnsupportedError, some_of, warn

_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")


def load_pretrained(name: str, generate: bool | None, dtype: torch.dtype) -> Any:
    """No code of the checkpoint's own is run."""
    own = Files(name)
    has_config, adapter = own.find("config.json"), own.read_json("adapter_config.json")
    is_whole = adapter is None or (own.is_local and has_config)
    if adapter is not None:
        _check_adapter(own)
    files = own if is_whole else _base_of(name, adapter or {})
    if (settings := files.read_json("config.json")) is None:
        raise files.lacking(f"has no config.json, which a model of transformers needs{files.hint()}")
    if "auto_map" in settings and str(settings.get("model_type")) not in CONFIG_MAPPING:
        raise FormatError(
            f"{files.name} needs custom code, which exjax never runs: the installed transformers has no model of the "
            f"type {settings.get('model_type')!r:.60}. Upgrade transformers, or load the model yourself and pass it"
        )
    with blaming(files.name):
        config = AutoConfig.from_pretrained(files.name, revision=files.revision, trust_remote_code=False)
        # What the configuration alone rules out is refused before the weights are downloaded.
        quantization_method(config, files.name)
        classes = model_classes(config, generate, files.name)
        model = _first_that_fits(classes, config, files.read_weights(config), dtype, files.name)
        if model.can_generate():
            model.generation_config = _generation_config(files)
    model.name_or_path = model.config.name_or_path = files.name
    if adapter is not None:
        _add_adapter(model, name)
    return model


@contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (ExjaxError, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"transformers cannot load {where!r}: {first_line(error)}") from error


def _first_that_fits(classes: list[Any], config: Any, arrays: Mapping[str, Any], dtype: torch.dtype, where: str) -> Any:
    kind, *others = classes
    try:
        return build_model(kind, config_for(kind, config), arrays, dtype, where)
    except MismatchError as error:
        if others and (error.is_headless or others[0].__name__ in (config.architectures or ())):
            return _first_that_fits(others, config, arrays, dtype, where)
        if not error.is_headless or generates(kind, config) or not (bare := bare_class(config)):
            raise
    # Such as an embedding model, whose config.json still names the masked language model that it was made from.
    model = build_model(bare, config_for(bare, config), arrays, dtype, where)
    warn(f"{where} has no weights for the head of {kind.__name__}, so it is loaded as {bare.__name__}")
    return model


def _generation_config(files: Files) -> Any:
    """An old checkpoint has these settings in its config.json."""
    if (settings := files.read_json("generation_config.json")) is not None:
        return GenerationConfig.from_dict(settings)
    return GenerationConfig.from_model_config(files.read_json("config.json") or {})


def _base_of(name: str, adapter: Mapping[str, Any]) -> Files:
    """An adapter that was trained elsewhere often names a folder of that machine."""
    remedy = "set base_model_name_or_path in its adapter_config.json"
    if not (base := adapter.get("base_model_name_or_path")):
        raise FormatError(f"{name} holds an adapter that names no base model; {remedy}")
    try:
        return Files(str(base))
    except ExjaxError as error:
        raise FormatError(f"{name} holds an adapter, but for its base model {error.args[0]}; {remedy}") from error


def _check_adapter(files: Files) -> None:
    """PEFT reads it only once the base model is loaded, and its errors name no file."""
    if not (path := next(filter(None, map(files.find, _ADAPTERS)), None)):
        raise files.lacking(f"has an adapter_config.json, but not its weights: it needs {' or '.join(_ADAPTERS)}")
    read_tensors(path)


def _add_adapter(model: Any, name: str) -> None:
    try:
        with torch.random.fork_rng([]), blaming(name):
            report = model.load_adapter(name)
    except FormatError as error:
        if isinstance(error.__cause__, ImportError):
            raise UnsupportedError(f"{name} holds an adapter, which needs the package peft") from error
        raise
    for fault, field in (("lacks", "missing_keys"), ("has no place for", "unexpected_keys")):
        if keys := getattr(report, field, None):  # an older transformers gives no report
            raise FormatError(f"{type(model).__name__} with the adapter {name} {fault} {some_of(sorted(keys))}")
