"""Exporting a model's methods, and checking that they give what the model gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from exjax.frontends.pt2.live import from_torch
from exjax.frontends.transformers.attention import IMPLEMENTATION
from exjax.frontends.transformers.methods import Encode, Step, tensors_of
from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.rewrite import Rewriter, with_graph
from exjax_ir.errors import ExjaxError, UnsupportedError
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program, ShapeConstraints

_SAMPLE = 6  # tokens, and rows of a source


@dataclass
class _Sample:
    """Two rows, and what the model itself makes of them."""

    tokens: Tensor
    source: Tensor | None
    logits: Tensor
    has_keys: list[bool]
    cache: list[Tensor]
    crossed: list[Tensor]
    source_width: int


def export(model: Any, max_length: int) -> tuple[Program, dict[str, Any]]:
    """The program, and what its generator must know of it. This changes the model's settings."""
    try:
        with torch.no_grad():
            return _export(model, max_length)
    except (ExjaxError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(f"{type(model).__name__} does not run on a cache of fixed size: {error!r}") from error


def _export(model: Any, max_length: int) -> tuple[Program, dict[str, Any]]:
    source_length, max_length = _fit_positions(model, max_length)
    sample = _sample(model)
    _configure(model, IMPLEMENTATION)
    step, methods = Step(model, sample.has_keys, sample.source_width), {}
    rows, numbers = torch.export.Dim("rows"), sample.tokens[:, 0].clone().zero_()
    tokens = sample.tokens[:, : min(3, max_length)].clone()
    args = [tokens, numbers, numbers[:1].clone(), _stand_ins(sample.cache, max_length)]
    dynamic = [{0: rows, 1: torch.export.Dim.DYNAMIC}, {0: rows}, None, [{0: rows}] * len(sample.cache)]
    if sample.source is not None:
        is_text = not sample.source.is_floating_point()
        source_length = source_length if is_text else sample.crossed[0].shape[2]
        args += [_stand_ins(sample.crossed, source_length), numbers + 1]
        dynamic += [[{0: rows}] * len(sample.crossed), {0: rows}]
        example = sample.source[:1], numbers[:1] + 1
        methods["encode"] = _method(
            Encode(model), example, [{1: torch.export.Dim.DYNAMIC} if is_text else None, None], "encode"
        )
    program = _method(step, args, dynamic, "forward")
    start = program.user_inputs["start"]
    aligned = any(node.op == "aten.select.int" and start in node.inputs for node in program.graph.nodes)
    _check(step, sample, aligned)
    for name, method in methods.items():
        shared = {
            key: program.weights[key]
            for key in method.weights.keys() & program.weights.keys() & model.state_dict().keys()
        }
        methods[name] = replace(method, weights={**method.weights, **shared})
    facts = {"aligned": aligned, "vocabulary": model.get_input_embeddings().weight.shape[0]}
    return replace(program, methods=methods), facts


def _fit_positions(model: Any, max_length: int) -> tuple[int, int]:
    """The lengths of a source and of the decoder's cache, within the positions that the model has."""
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or max_length
    rotary = [module for module in model.modules() if isinstance(getattr(module, "rope_type", None), str)]
    limits = [] if rotary else [limit]
    for module in rotary:
        # These kinds change their frequencies once a sequence is long, and with them the keys that are in the cache.
        if "dynamic" in module.rope_type or module.rope_type == "longrope":
            short = module.config.rope_parameters.get("original_max_position_embeddings", limit)
            limits.append(short if module.rope_type == "longrope" else limit)
            module.rope_type = "default"
    length = min([max_length, *limits])
    return length, min(length, getattr(config, "max_target_positions", None) or length)


def _configure(model: Any, attention: str) -> None:
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = attention
            # The plain loop over experts depends on the data.
            module.config._experts_implementation = "eager" if attention == "eager" else "grouped_mm"


def _sample(model: Any) -> _Sample:
    _configure(model, "eager")
    random, config = torch.Generator().manual_seed(0), model.config
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens, source = torch.randint(min(3, vocabulary - 1), vocabulary, (2, 2, _SAMPLE), generator=random).to(
        model.device
    )
    if not config.is_encoder_decoder:
        source, result = None, model(input_ids=tokens, use_cache=True, return_dict=True)
    else:
        if model.main_input_name != "input_ids":
            if not hasattr(config, "num_mel_bins"):
                raise UnsupportedError(
                    f"an encoder must take tokens or Whisper's features, not {model.main_input_name}"
                )
            features = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions, generator=random)
            source = features.to(model.device, model.dtype)
        result = model(**{model.main_input_name: source}, decoder_input_ids=tokens, use_cache=True, return_dict=True)
    cache = next((value for value in result.values() if isinstance(value, Cache)), None)
    own = getattr(cache, "self_attention_cache", cache)
    if own is None or not {type(layer) for layer in own.layers} <= {DynamicLayer, DynamicSlidingWindowLayer}:
        raise UnsupportedError(
            f"{type(model).__name__} keeps a state other than attention's keys and values, or none, "
            "and exjax cannot generate with it"
        )
    crossed = [] if source is None else tensors_of(cache.cross_attention_cache)  # type: ignore[union-attr]
    width = 0 if source is None else result.encoder_last_hidden_state.shape[2]
    has_keys = [layer.keys is not None for layer in own.layers]
    return _Sample(tokens, source, result.logits.float(), has_keys, tensors_of(own), crossed, width)


def _stand_ins(tensors: Sequence[Tensor], length: int) -> list[Tensor]:
    """Export reads no values, so these pages are never touched."""
    return [tensor.new_empty(*tensor.shape[:2], length, tensor.shape[3]) for tensor in tensors]


def _method(module: Any, args: Sequence[Any], dynamic: Sequence[Any], name: str) -> Program:
    def own_name(b: Rewriter, node: Node) -> Sequence[Value] | None:
        if not node.op.startswith("exjax."):
            return None
        return b.append(replace(node, op=node.op.removesuffix(".default"))).outputs

    try:
        program = from_torch(module, tuple(args), dynamic_shapes=tuple(dynamic))
    except UnsupportedError as error:
        raise UnsupportedError(f"{type(module.whole).__name__} cannot be exported with a cache: {error}") from error
    program = with_graph(program, Rewriter(own_name, Target(), {}).copy(program.graph))
    # torch assumes that a dynamic size is not 1, which is no condition of the graph's. `_check` has sizes of 1.
    ranges = {symbol: (1, most) for symbol, (_, most) in program.constraints.ranges.items()}
    return replace(remove_dead_code(program, Target()), name=name, constraints=ShapeConstraints(ranges))


def _check(step: Step, sample: _Sample, aligned: bool) -> None:
    """Reads the rows as a generator does: alone, in padded chunks, and then together, each at its own position."""
    lengths, rows, number = [4, 4 if aligned else 3], [], sample.tokens.new_tensor
    source = []
    if sample.source is not None:
        length = number([sample.crossed[0].shape[2]] * 2)
        padded = sample.source if sample.source.is_floating_point() else torch.nn.functional.pad(sample.source, (0, 2))
        source = [Encode(step.whole)(padded, length), length]
    for row, length in enumerate(lengths):
        cache = [tensor[:1].zero_() for tensor in _stand_ins(sample.cache, _SAMPLE + 2)]
        own = [[tensor[row : row + 1] for tensor in source[0]], source[1][:1]] if source else []
        _, cache = step(sample.tokens[row : row + 1, :2], number([0]), number([1]), cache, *own)
        logits, cache = step(sample.tokens[row : row + 1, 2:], number([2]), number([length - 3]), cache, *own)
        _compare(step.whole, logits[0], sample.logits[row, length - 1])
        rows.append(cache)
    places = number([0, 1]), number(lengths)
    logits, _ = step(sample.tokens[places][:, None], places[1], number([0]), [*map(torch.cat, zip(*rows))], *source)
    _compare(step.whole, logits, sample.logits[places])


def _compare(model: Any, actual: Tensor, expected: Tensor) -> None:
    tolerance = max(1e-3, 32 * torch.finfo(model.dtype).eps) * expected.nan_to_num(0, 0, 0).abs().max().item()
    if not torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
        raise UnsupportedError(
            f"{type(model).__name__} gives other logits on a cache of fixed size than on its own, "
            "so exjax cannot generate with it"
        )
