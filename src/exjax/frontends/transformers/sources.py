"""What an encoder reads and gives. It is called by itself, as `generate` calls it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from exjax.frontends.transformers.plain_inputs import candidates
from exjax_ir.errors import UnsupportedError


class Encoding(NamedTuple):
    """An encoder's result. A model may read other fields of its class than the hidden states."""

    kind: type
    width: int
    is_of_tokens: bool

    def of(self, hidden: Tensor) -> Any:
        return self.kind(last_hidden_state=hidden)


def features_shape(model: Any) -> tuple[int | None, ...]:
    """Of one source, or empty if the model takes tokens. `None` is for any number of a sound's frames or samples."""
    config = model.config
    if not config.is_encoder_decoder or model.main_input_name == "input_ids":
        return ()
    name = getattr(model.get_encoder(), "main_input_name", "input_ids")
    name = model.main_input_name if name == "input_ids" else name  # which a part that declares none inherits
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    for kind in candidates(model, name):
        if kind.dims[1] in ("samples", "frames"):
            return None, *map(int, kind.dims[2:])
    raise UnsupportedError(
        f"the encoder of {type(model).__name__} takes {name}, and a generator's source is either tokens or a sound"
    )


def first_places(length: Tensor, size: int) -> Tensor:
    """A mask with ones for the first `length` places of each row."""
    return (torch.arange(size, device=length.device) < length[:, None]).long()


def encode_source(
    model: Any, source: Tensor, length: Tensor | None = None, masks_sounds: bool = True
) -> dict[str, Any]:
    """The arguments that stand for a source in the model's forward. Its tokens from `length` on are padding."""
    if source.is_floating_point():
        # A sound is never padded, but processors give a mask, without which Moonshine's streaming form has no windows.
        ones = source.new_ones(source.shape[:2], dtype=torch.int64)
        mask = {"attention_mask": ones} if masks_sounds and None in features_shape(model) else {}
        return {"encoder_outputs": model.get_encoder()(source, **mask, return_dict=True)}
    mask = {} if length is None else {"attention_mask": first_places(length, source.shape[1])}
    result = model.get_encoder()(input_ids=source, **mask, return_dict=True)
    return {"encoder_outputs": result, **mask}
