"""Example arguments for a model's plain forward. transformers gives each kind one name, but declares no shapes.

So there are a few candidates for each, and the model shows which it takes.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A dim with a name is dynamic, if the model allows, and has one size wherever it occurs. These are for the examples.
Dim = int | str
LENGTHS = {"length": 7, "target": 5, "transcript": 4}  # in tokens
SIZES = {**LENGTHS, "batch": 3, "choices": 2, "samples": 4000, "frames": 48, "images": 2}
_IMAGE_SIZE = 224


class Argument(NamedTuple):
    dims: tuple[Dim, ...]
    dtype: torch.dtype = torch.int64
    fill: int | None = None  # what it holds everywhere if it is left out


Arguments = dict[str, Argument]
CLASSES = Argument(("batch",))  # as labels
TRANSCRIPTS = Argument(("batch", "transcript"))  # as the labels of a CTC loss


def setting(model: Any, *names: str) -> Any:
    """The first of these that the model's configuration has, or else that of one of its parts."""
    return next(filter(None, (getattr(config, name, None) for config in _configs(model) for name in names)), None)


def _configs(model: Any) -> list[Any]:
    return [model.config, *(getattr(model.config, part, None) for part in model.config.sub_configs)]


def candidates(model: Any, name: str) -> list[Argument]:
    """For one of the inputs that a model reads. There are none for a name that is not known here."""
    bins = setting(model, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel") or 1
    channels, frames = setting(model, "num_channels") or 3, setting(model, "num_frames") or 1
    shapes: dict[str, list[tuple[Dim, ...]]] = {
        "input_ids": [("length",), ("choices", "length")],
        "decoder_input_ids": [("target",)],
        "pixel_values": [(channels, "height", "width"), (frames, channels, "height", "width")],
        "input_values": [("samples",), (setting(model, "max_length") or 1, bins), (1, "samples")],
        "input_features": [(bins, 2 * (setting(model, "max_source_positions") or 1)), ("frames", bins)],
    }
    # Beside texts, there may be any number of images.
    batch = "images" if name == "pixel_values" and model.main_input_name == "input_ids" else "batch"
    dtype = torch.int64 if name.endswith("_ids") else model.dtype
    return [Argument((batch, *dims), dtype) for dims in shapes.get(name, [])]


def masks(model: Any, inputs: Arguments) -> Arguments:
    """What tokenizers and processors give beside the inputs."""
    found = {}
    for name, (dims, *_) in inputs.items():
        if name == "pixel_values":
            found["pixel_mask"] = Argument((dims[0], "height", "width"), fill=1)
        elif isinstance(dims[1], str):
            mask = "decoder_attention_mask" if name == "decoder_input_ids" else "attention_mask"
            found[mask] = Argument(tuple(dim for dim in dims if isinstance(dim, str)), fill=1)
    # DeBERTa has a vocabulary of no types, and yet its tokenizer gives them.
    if "input_ids" in inputs and any(hasattr(config, "type_vocab_size") for config in _configs(model)):
        found["token_type_ids"] = Argument(inputs["input_ids"].dims, fill=0)
    return found


def labels(model: Any, result: Mapping[str, Any]) -> Iterator[Arguments]:
    """The arguments that may make a model with such results give a loss."""
    if "start_logits" in result:
        yield dict.fromkeys(["start_positions", "end_positions"], Argument(("batch",)))
    if (logits := result.get("logits")) is None:
        return
    if logits.ndim == 2:
        count, problem = logits.shape[1], getattr(model.config, "problem_type", None)
        if count > 1 and problem in (None, "single_label_classification"):
            yield {"labels": CLASSES}
        else:
            yield {"labels": Argument(("batch", count) if count > 1 else ("batch",), model.dtype)}
    elif logits.ndim == 4:
        yield {"labels": Argument(("batch", "height", "width"))}
    elif model.config.is_encoder_decoder:
        yield {"labels": Argument(("batch", "target"))}
    elif model.main_input_name == "input_ids":
        yield {"labels": Argument(("batch", "length"))}
    elif model.main_input_name in ("input_values", "input_features"):
        yield {"labels": TRANSCRIPTS}


def examples(model: Any, arguments: Arguments, sizes: Mapping[str, int] = SIZES) -> dict[str, Tensor]:
    size = setting(model, "image_size") or _IMAGE_SIZE
    height, width = size if isinstance(size, list | tuple) else (size, size)
    sizes = {**SIZES, "height": height, "width": width, **sizes}

    def example(name: str, argument: Argument) -> Tensor:
        shape = [sizes[dim] if isinstance(dim, str) else dim for dim in argument.dims]
        random = torch.Generator().manual_seed(0)
        if argument.fill is not None:
            return torch.full(shape, argument.fill)
        if argument.dtype.is_floating_point:
            return torch.rand(shape, generator=random).to(argument.dtype)
        return _tokens(model, shape, random) if name.endswith("_ids") else torch.ones(shape, dtype=argument.dtype)

    return {name: example(name, argument).to(model.device) for name, argument in arguments.items()}


def _tokens(model: Any, shape: list[int], random: torch.Generator) -> Tensor:
    """Each row ends with the end token, where some heads read. Some models make their own mask from padding."""
    vocabulary = setting(model, "vocab_size") or 2
    pad, end = (setting(model, name) or 0 for name in ("pad_token_id", "eos_token_id"))
    pad, end = (token if isinstance(token, int) and 0 <= token < vocabulary else 0 for token in (pad, end))
    tokens = torch.randint(vocabulary, shape, generator=random)
    tokens[tokens == end] = (end + 1) % vocabulary
    tokens[..., -2], tokens[..., -1] = pad, end
    return tokens
