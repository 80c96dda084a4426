"""Exporting a model's methods, each of which is checked against the model's own forward."""

from dataclasses import replace
from typing import Any

import torch

from exjax.frontends.transformers.decoder import export_decoder
from exjax.frontends.transformers.encoder import Encoders, export_encoders
from exjax.frontends.transformers.positions import LONG_SOURCE, fit_positions
from exjax.frontends.transformers.reference import Reference
from exjax.frontends.transformers.sounds import export_sound_encoder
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
        raise UnsupportedError(
            f"{type(model).__name__} does not run on the cache that exjax gives it: {error!r}"
        ) from error


def _export(model: Any, max_length: int) -> tuple[Program, dict[str, Any]]:
    reference = Reference(model)
    positions = fit_positions(reference, max_length)
    encoders = Encoders({}, 0)
    if reference.takes_sounds:
        encoders = export_sound_encoder(reference, max(max_length, LONG_SOURCE))
    elif reference.crossed:
        encoders = export_encoders(reference, positions.source, positions.most_source)
    most = encoders.source_length
    checked = most if reference.features else min(most, max(positions.source, LONG_SOURCE))
    decoder = export_decoder(reference, positions._replace(source=checked, most_source=most))
    facts = {"aligned": decoder.aligned, "vocabulary": model.get_input_embeddings().weight.shape[0]}
    facts |= {"default_length": positions.default, "positions": decoder.positions}
    if reference.crossed and not reference.features:
        facts["default_length"] = max(positions.default, min(positions.source, encoders.source_length))
        facts["source_positions"] = encoders.source_length
    if limit := encoders.limit or decoder.limit:
        facts["prompt_limit"] = limit
    methods = decoder.methods | encoders.methods
    return replace(methods.pop("forward"), methods=methods), facts
