"""`exjax.from_transformers`: from a name, a folder or a model to a program with its tokenizer."""

import numbers
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

from exjax.frontends.transformers.attachments import attachments
from exjax_ir.arrays import is_torch
from exjax_ir.errors import FormatError, InputError, UnsupportedError
from exjax_ir.program import Program

MOST_POSITIONS = 2**24


def from_transformers(model: Any, max_length: int = 2048, *, tokenizer: Any = None) -> Program:
    """A language model, or an encoder-decoder, for `exjax.Generator`. This needs torch and transformers.

    `model` is a name on the Hugging Face hub or a folder, which is loaded in float32, or a model, which stays as it is.
    `max_length` bounds a prompt and its answer together, and is lowered to what the model has positions for.
    `tokenizer` is a tokenizer, a name or a folder; by default, the one that is where the model came from, if any.
    """
    if isinstance(max_length, bool) or not isinstance(max_length, numbers.Integral):
        raise InputError(f"max_length must be a whole number, not {max_length!r}")
    if not 2 <= int(max_length) <= MOST_POSITIONS:
        raise InputError(f"max_length must be from 2 to {MOST_POSITIONS:,}, not {max_length}")
    try:
        from exjax.frontends.transformers.exporting import export
    except ImportError as error:
        raise UnsupportedError(f"from_transformers needs torch and transformers 5: {error}") from error
    if isinstance(model, str | PathLike):
        model = _load_model(fspath(model))
    if not is_torch(model, "nn.Module") or not getattr(model, "can_generate", bool)():
        raise InputError(
            "from_transformers takes a name, a folder, or a model that can generate, such as an AutoModelForCausalLM, "
            f"not {type(model).__name__}; for other modules, use exjax.from_torch"
        )
    tokenizer = _load_tokenizer(tokenizer, model.name_or_path)
    program, facts = export(model, int(max_length))
    return replace(program, attachments=attachments(model, tokenizer, facts))


def _load_model(name: str) -> Any:
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            is_speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
            kind = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
        return kind.from_pretrained(name, config=config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FormatError(f"transformers cannot load {name!r} as a model that generates: {reason}") from error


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
