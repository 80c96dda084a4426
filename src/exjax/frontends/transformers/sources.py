"""What an encoder reads and gives. It is called by itself, as `generate` calls it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from exjax_ir.errors import UnsupportedError


class Encoding(NamedTuple):
    """An encoder's result. A model may read other fields of its class than the hidden states."""

    kind: type
    width: int

    @classmethod
    def like(cls, result: Any) -> "Encoding":
        return cls(type(result), result.last_hidden_state.shape[2])

    def of(self, hidden: Tensor) -> Any:
        return self.kind(last_hidden_state=hidden)


def features_shape(model: Any) -> tuple[int, ...]:
    """Of one source, or empty if the model takes tokens."""
    config, name = model.config, model.main_input_name
    if not config.is_encoder_decoder or name == "input_ids":
        return ()
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    raise UnsupportedError(
        f"the encoder of {type(model).__name__} takes {name}, and a generator's source is either tokens or "
        "a spectrogram whose length the config fixes, as Whisper's does"
    )


def first_places(length: Tensor, size: int) -> Tensor:
    """A mask with ones for the first `length` places of each row."""
    return (torch.arange(size, device=length.device) < length[:, None]).long()


def encode_source(model: Any, source: Tensor, length: Tensor | None = None) -> dict[str, Any]:
    """The arguments that stand for a source in the model's forward. Its tokens from `length` on are padding."""
    mask = {}
    if length is not None and not source.is_floating_point():
        mask["attention_mask"] = first_places(length, source.shape[1])
    result = model.get_encoder()(**{model.main_input_name: source}, **mask, return_dict=True)
    return {"encoder_outputs": result, **mask}
