"""Running a model on a few tokens, to see what it keeps of them, and whether it changes its own weights."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from exjax.frontends import torch_private
from exjax.frontends.transformers.copies import eager_copy
from exjax.frontends.transformers.memory import Kept, cache_argument, cache_in
from exjax_ir.errors import UnsupportedError


def first_call(model: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    """The model, and its result. RWKV scales some weights when it is first called, so it gives way to a scaled copy."""
    try:
        with ReadOnly(model):
            return model, call(eager_copy(model), inputs)
    except WriteError:
        model = eager_copy(copy.deepcopy(model))
        return model, call(model, inputs)


def call(model: Any, inputs: dict[str, Any]) -> Any:
    try:
        return model(**inputs, use_cache=True, return_dict=True)
    except (WriteError, MemoryError):
        raise
    except Exception as error:
        name = type(model).__name__
        raise UnsupportedError(f"the forward of {name} fails on tokens in transformers itself: {error!r}") from error


def kept_by(model: Any, tokens: Tensor, result: Any) -> Kept:
    """If the result has no cache, `generate` shows whether the model fills one that it is given, or has none."""
    if (cache := cache_in(result)) is not None:
        return Kept(getattr(cache, "self_attention_cache", cache))
    model, name, calls = eager_copy(model), type(model).__name__, list[dict[str, Any]]()
    if model.config.is_encoder_decoder:
        raise UnsupportedError(f"the decoder of {name} returns no cache")
    before, model.generation_config = _attributes(model), GenerationConfig()
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=2)
    first, second = (inputs["input_ids"] for inputs in calls)
    if not torch.equal(first, tokens):
        raise UnsupportedError(f"{name} generates by filling in a token that its own `generate` adds to each input")
    if second.shape[1] > 1:
        return Kept(None, tokens=second[:, None, :, None])
    attributes = {key: tensor for key, tensor in _attributes(model).items() if tensor is not before.get(key)}
    return Kept(calls[1].get(cache_argument(model)), attributes)


def in_two_calls(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logits that `generate` gives for its second token, and the tokens that those follow."""
    model.generation_config = GenerationConfig(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    result = model.generate(tokens, attention_mask=torch.ones_like(tokens))
    return result.logits[1], result.sequences[:, :-1]


def _attributes(model: Any) -> dict[str, Tensor]:
    """The tensors in its modules that are neither parameters nor buffers. RecurrentGemma keeps its state there."""
    found = ((f"{prefix}.{name}", x) for prefix, module in model.named_modules() for name, x in vars(module).items())
    return {name: item for name, item in found if isinstance(item, Tensor)}


class WriteError(Exception):
    pass


class ReadOnly(torch_private.TorchDispatchMode):
    """Stops a write to a parameter before it happens, since the copies of a model share those with the caller's."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._parameters = {id(weight) for weight in model.parameters()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and id(args[0]) in self._parameters and torch_private.op_schema(op).is_mutable:
            raise WriteError
        return op(*args, **(kwargs or {}))
