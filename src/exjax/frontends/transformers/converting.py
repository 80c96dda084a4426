"""From a live model, a checkpoint or a GGUF file to its program, with the tokenizer attached."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from exjax._support.progress import waiting
from exjax.frontends.transformers.attachments import attachments, tokenizer_texts
from exjax.frontends.transformers.checkpoint.building import build_model, in_type
from exjax.frontends.transformers.checkpoint.classes import cannot_generate, generates
from exjax.frontends.transformers.checkpoint.faults import without_absent
from exjax.frontends.transformers.checkpoint.files import Files, first_line
from exjax.frontends.transformers.checkpoint.pretrained import blaming, load_pretrained
from exjax.frontends.transformers.checkpoint.samples import export_sampled
from exjax.frontends.transformers.exporting import export
from exjax.frontends.transformers.plain import export_forward
from exjax_ir.errors import FormatError, InputError, UnsupportedError, warn
from exjax_ir.program import Program


class Options(NamedTuple):
    """Those of `from_transformers`."""

    max_length: int
    tokenizer: Any
    generate: bool | None
    type_name: str | None

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.type_name or "float32")


def convert_live(model: Any, options: Options) -> Program:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "can_generate"):
        raise InputError(
            "from_transformers takes a name, a folder, a .gguf file or a model of transformers, "
            f"not {type(model).__name__}; for other modules, use exjax.from_torch"
        )
    if options.type_name and options.dtype != model.dtype:
        model = in_type(model, options.dtype)
    tokenizer = _given_tokenizer(options)
    if tokenizer is None and model.name_or_path:
        with suppress(Exception):  # where a live model came from may be anything by now
            tokenizer = _tokenizer_in(model.name_or_path)
    return _export(model, tokenizer, options)


@torch.inference_mode(False)  # whose tensors cannot be views of stored ones
def convert_checkpoint(name: str, options: Options) -> Program:
    model = load_pretrained(name, options.generate, options.dtype)
    origins = dict.fromkeys([name, model.name_or_path])  # an adapter may leave the tokenizer to its base model
    tokenizer = _given_tokenizer(options) or next(filter(None, map(_own_tokenizer, origins)), None)
    return without_absent(partial(_export, model, tokenizer, options))


@torch.inference_mode(False)
def convert_gguf(gguf: Any, path: str, options: Options) -> Program:
    tokenizer = _given_tokenizer(options) or gguf.tokenizer
    with blaming(path):
        model = build_model(gguf.kind, gguf.config, gguf.weights, options.dtype, path)
    model.generation_config = gguf.generation_config
    return gguf.with_integers(_export(model, tokenizer, options))


def _export(model: Any, tokenizer: Any, options: Options) -> Program:
    can_generate = generates(model, model.config)
    if options.generate and not can_generate:
        raise cannot_generate(type(model).__name__)
    with waiting("Exporting"):
        if options.generate is False or not can_generate:
            program, _ = export_sampled(model, lambda model: (export_forward(model), None))
            return replace(program, attachments=tokenizer_texts(tokenizer))
        try:
            program, facts = export_sampled(model, partial(export, max_length=options.max_length))
        except UnsupportedError as error:
            if options.generate or not model.name_or_path:
                raise
            raise UnsupportedError(
                f"{error.args[0]}\nFor its plain forward, give generate=False or --no-generate"
            ) from error
    return replace(program, attachments=attachments(model, tokenizer, facts))


def _given_tokenizer(options: Options) -> Any:
    tokenizer = options.tokenizer
    if isinstance(tokenizer, str | PathLike):
        try:
            tokenizer = AutoTokenizer.from_pretrained(fspath(tokenizer), trust_remote_code=False)
        except Exception as error:
            raise FormatError(f"transformers cannot load the tokenizer {fspath(tokenizer)!r}: {error}") from error
    if tokenizer is not None and not _is_usable(tokenizer):
        raise InputError(
            f"tokenizer= needs a vocabulary and the `tokenizers` backend; {type(tokenizer).__name__} lacks one"
        )
    return tokenizer


def _tokenizer_in(origin: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(origin, trust_remote_code=False)
    return tokenizer if _is_usable(tokenizer) else None


def _own_tokenizer(checkpoint: str) -> Any:
    """`None` if it has none. A file that is cut off or damaged is refused, as one of weights is."""
    try:
        return _tokenizer_in(checkpoint)
    except Exception as error:
        if any([*map(Files(checkpoint).read_json, ("tokenizer.json", "tokenizer_config.json"))]):
            warn(
                f"transformers cannot load the tokenizer of {checkpoint} ({first_line(error)}), "
                "so the program takes only ids; give another with tokenizer= or --tokenizer"
            )
        return None


def _is_usable(tokenizer: Any) -> bool:
    """For a folder with no tokenizer's files, transformers makes one up that has special tokens alone."""
    return hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) > len(tokenizer.all_special_ids) + 1
