"""`exjax.from_transformers`: from a name, a folder, a .gguf file or a model to a program with its tokenizer."""

import numbers
from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from exjax._support.mapped import checking_files
from exjax._support.progress import waiting
from exjax.frontends.transformers.attachments import attachments, tokenizer_texts
from exjax_ir.arrays import is_torch, to_dtype
from exjax_ir.errors import FormatError, InputError, UnsupportedError
from exjax_ir.program import Program

MOST_POSITIONS = 2**24
_DTYPES = ("float32", "bfloat16", "float16")


def from_transformers(
    model: Any, max_length: int = 2048, *, tokenizer: Any = None, generate: bool | None = None, dtype: Any = None
) -> Program:
    """A model of transformers: for `exjax.Generator` if it generates, and otherwise its plain forward.

    `model` is a name on the Hugging Face hub, a folder or a .gguf file, whose weights stay in their files and keep
    their type. Or it is a model, whose weights are copied. This needs torch and transformers.
    `max_length` bounds a prompt and its answer together, and is lowered to what the model has positions for.
    `tokenizer` is a tokenizer, a name or a folder; by default, the one that is where the model came from, if any.
    `generate=False` gives the plain forward of any model, and `generate=True` refuses one that does not generate.
    `dtype` is the type to compute in; by default float32, or a live model's own.
    """
    if isinstance(max_length, bool) or not isinstance(max_length, numbers.Integral):
        raise InputError(f"max_length must be a whole number, not {max_length!r}")
    if not 2 <= int(max_length) <= MOST_POSITIONS:
        raise InputError(f"max_length must be from 2 to {MOST_POSITIONS:,}, not {max_length}")
    if not isinstance(generate, bool | None):
        raise InputError(f"generate must be True, False or None, not {generate!r}")
    type_name = None if dtype is None else _type_name(dtype)
    try:
        import torch

        from exjax.frontends.transformers.checkpoint.faults import without_absent
        from exjax.frontends.transformers.checkpoint.pretrained import load_pretrained
    except ImportError as error:
        raise UnsupportedError(
            f'from_transformers needs torch and transformers 5, which the extra "convert" of exjax installs: {error}'
        ) from error
    if not isinstance(model, str | PathLike):
        model = _live(model, type_name and getattr(torch, type_name))
        return _export(model, int(max_length), _load_tokenizer(tokenizer, model.name_or_path), generate)
    name, dtype = fspath(model), getattr(torch, type_name or "float32")
    with torch.inference_mode(False):  # whose tensors cannot be views of stored ones
        model = load_pretrained(name, generate, dtype)
        tokenizer = _load_tokenizer(tokenizer, name)
        if tokenizer is None and model.name_or_path != name:  # an adapter's base model may have one
            tokenizer = _load_tokenizer(None, model.name_or_path)
        program = _export(model, int(max_length), tokenizer, generate)
    return checking_files(without_absent(program))


def is_gguf(path: Path) -> bool:
    """By its name, or by how it begins, since Ollama's files have no suffix."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def _type_name(dtype: Any) -> str:
    try:
        name = to_dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    return name


def _live(model: Any, dtype: Any) -> Any:
    from exjax.frontends.transformers.checkpoint.building import in_type

    if not is_torch(model, "nn.Module") or not hasattr(model, "can_generate"):
        raise InputError(
            "from_transformers takes a name, a folder, a .gguf file or a model of transformers, "
            f"not {type(model).__name__}; for other modules, use exjax.from_torch"
        )
    return model if dtype in (None, model.dtype) else in_type(model, dtype)


def _export(model: Any, max_length: int, tokenizer: Any, generate: bool | None) -> Program:
    from exjax.frontends.transformers.checkpoint.classes import cannot_generate, generates
    from exjax.frontends.transformers.exporting import export
    from exjax.frontends.transformers.plain import export_forward

    can_generate = generates(model, model.config)
    if generate and not can_generate:
        raise cannot_generate(type(model).__name__)
    with waiting("Exporting"):
        if generate is False or not can_generate:
            return replace(export_forward(model), attachments=tokenizer_texts(tokenizer))
        program, facts = export(model, max_length)
    return replace(program, attachments=attachments(model, tokenizer, facts))


def _load_tokenizer(given: Any, origin: str) -> Any:
    """`None` if none is given, and the model came without one."""
    from transformers import AutoTokenizer

    tokenizer = given
    if isinstance(given, str | PathLike) or (given is None and origin):
        try:
            tokenizer = AutoTokenizer.from_pretrained(fspath(given or origin), trust_remote_code=False)
        except Exception as error:
            if given is not None:
                raise FormatError(f"transformers cannot load the tokenizer {fspath(given)!r}: {error}") from error
    # For a folder with no tokenizer's files, transformers makes one up that has special tokens alone.
    if hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) > len(tokenizer.all_special_ids) + 1:
        return tokenizer
    if given is not None:
        raise InputError(
            f"tokenizer= needs a vocabulary and the `tokenizers` backend; {type(tokenizer).__name__} lacks one"
        )
    return None
