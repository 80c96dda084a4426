"""What a caller gives as a prompt, checked and turned into what the model reads."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from exjax.generation.chat import is_record
from exjax.generation.methods import no_more_than
from exjax.generation.model import Model
from exjax.generation.settings import is_whole
from exjax_ir.arrays import to_numpy
from exjax_ir.errors import InputError


class Prompt(NamedTuple):
    array: np.ndarray  # tokens or features
    wants_text: bool
    is_chat: bool = False

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.array.tobytes())


def is_one_prompt(given: Any, model: Model) -> bool:
    """Or else it is a list of prompts."""
    if hasattr(given, "ndim"):
        return given.ndim <= (len(model.features) if model.features else 1)
    return not isinstance(given, list | tuple) or any(is_whole(x) or is_record(x) for x in given[:1])


def read_prompt(given: Any, model: Model) -> Prompt:
    if model.features:
        return Prompt(_features(given, model), wants_text=model.text.has_tokenizer)
    if getattr(given, "ndim", 0):
        _check_length(len(given), model)  # before a huge array becomes a list
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str):
        tokens = _encode(given, model, add_special_tokens=True) if given else []
        return Prompt(_tokens(tokens, model), wants_text=True)
    if not isinstance(given, list | tuple):
        raise InputError(f"a prompt is a string, a list of chat messages or a list of ids, not {type(given).__name__}")
    if given and all(map(is_record, given)):
        tokens = _encode(model.text.render(given), model, add_special_tokens=False)
        return Prompt(_tokens(tokens, model), wants_text=True, is_chat=True)
    return Prompt(_tokens(given, model), wants_text=False)


def _encode(text: str, model: Model, add_special_tokens: bool) -> list[int]:
    if model.text.is_surely_longer(text, _room(model)):
        raise _too_long(f"over {_room(model):,}", model)
    return model.text.encode(text, add_special_tokens)


def _tokens(tokens: Sequence[Any], model: Model) -> np.ndarray:
    if not tokens:
        raise InputError("the prompt is empty")
    _check_length(len(tokens), model)
    for token in tokens:
        if not is_whole(token) or not 0 <= token < model.settings.vocabulary:
            raise InputError(f"the token {token!r:.40} is outside the vocabulary, 0 to {model.settings.vocabulary - 1}")
    return np.array(tokens, np.int32)


def _room(model: Model) -> int:
    """The most tokens that a prompt can have."""
    room = model.source_length or model.max_length - 1
    return min(room, model.settings.prompt_limit[0]) if model.settings.prompt_limit else room


def _check_length(count: int, model: Model) -> None:
    if count > _room(model):
        raise _too_long(f"{count:,}", model)


def _too_long(count: str, model: Model) -> InputError:
    if model.settings.prompt_limit and model.settings.prompt_limit[0] == _room(model):
        cause = model.settings.prompt_limit[1]
        return InputError(f"the prompt has {count} tokens, and this model takes at most {_room(model):,}: {cause}")
    limit = model.source_length or f"{model.max_length}, with the answer"
    extent = model.methods.source_extent if model.source_length else model.methods.own_extent
    raise_it = f"give the generator a max_length of up to {extent.positions:,}"
    remedy = raise_it if extent.tokens < extent.positions else no_more_than(extent.positions)
    return InputError(f"the prompt has {count} tokens, and max_length is {limit}; {remedy}")


def _features(prompt: Any, model: Model) -> np.ndarray:
    sounds = model.methods.sounds
    described = str(("length", *model.features[1:]) if sounds else model.features).replace("'", "")
    wanted = f"this model takes input features, as floats of the shape {described}"
    try:
        features = to_numpy(prompt)
    except (ValueError, TypeError) as error:
        raise InputError(f"{wanted}: {error}") from error
    is_batch_of_one = features.ndim == len(model.features) + 1 and len(features) == 1
    features = features[0] if is_batch_of_one else features
    shape = (len(features), *model.features[1:]) if sounds and features.ndim else model.features
    if features.shape != shape or "float" not in features.dtype.name:
        raise InputError(f"{wanted}, not {type(prompt).__name__} of the shape {features.shape}")
    if sounds:
        sounds.check(len(features))
    if not np.isfinite(features := features.astype(np.float32)).all():
        raise InputError("the input features hold a NaN or an infinity")
    return features
