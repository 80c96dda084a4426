"""Exporting a model's methods, each of which is checked against the model's own forward."""

from dataclasses import replace
from typing import Any

import torch

from exjax.frontends.transformers.decoder import export_decoder
from exjax.frontends.transformers.encoder import Encoders, export_encoders
from exjax.frontends.transformers.positions import fit_positions
from exjax.frontends.transformers.reference import Reference
from exjax_ir.errors import ExjaxError, UnsupportedError
from exjax_ir.program import Program


def export(model: Any, max_length: int) -> tuple[Program, dict[str, Any]]:
    """The program, and what its generator must know of it."""
    try:
        with torch.no_grad():
            return _export(model, max_length)
    except (ExjaxError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(f"{type(model).__name__} does not run on a cache of fixed size: {error!r}") from error


def _export(model: Any, max_length: int) -> tuple[Program, dict[str, Any]]:
    reference = Reference(model)
    source_length, max_length = fit_positions(reference, max_length)
    encoders = export_encoders(reference, source_length) if reference.crossed else Encoders({}, 0)
    decoder = export_decoder(reference, max_length, encoders.source_length)
    facts = {"aligned": decoder.aligned, "vocabulary": model.get_input_embeddings().weight.shape[0]}
    if limit := encoders.limit or decoder.limit:
        facts["prompt_limit"] = limit
    return replace(decoder.program, methods=encoders.methods), facts
