"""The model in a GGUF file: its configuration, its tokenizer, and a weight for each of its parameters."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from exjax.frontends.gguf.config import ADVICE, config_fields
from exjax.frontends.gguf.container import GgufFile
from exjax.frontends.gguf.integers import with_integers
from exjax.frontends.gguf.names import Source, find_sources, model_tensors
from exjax.frontends.gguf.rope import ROPE_TENSORS, check_turned_width
from exjax.frontends.gguf.tokenizer import end_tokens, read_tokenizer
from exjax.frontends.gguf.weights import Moves, Weight, moves_of
from exjax_ir.errors import ExjaxError, FormatError, some_of
from exjax_ir.program import Program

# The switches of a configuration that a file states only by the tensors that it has.
_SWITCHES = """attention_bias mlp_bias qkv_bias use_qkv_bias use_bias use_conv_bias use_parallel_residual
use_double_wide_mlp attention_k_eq_v"""


class GgufModel:
    """`weights` has floats for every name in the state dict of the class `kind`. They are read as they are used."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.weights: dict[str, Any] = {}
        self._quantized: dict[str, Weight] = {}
        self._moves: dict[tuple[Any, ...], Moves | None] = {}
        with self._blaming_the_file():
            match = _best_match(file)
            match.check()
            self.kind, self.config = match.kind, match.config
            for names, shape in match.parameters:
                self._read(match, names, shape)
            self.generation_config = transformers.GenerationConfig(
                bos_token_id=self.config.bos_token_id,
                eos_token_id=[token for token in end_tokens(file) if token in range(self.config.vocab_size)] or None,
                pad_token_id=self.config.pad_token_id,
                decoder_start_token_id=getattr(self.config, "decoder_start_token_id", None),
                suppress_tokens=file.metadata.get("tokenizer.ggml.suppress_tokens"),
            )

    @cached_property
    def tokenizer(self) -> Any:
        """`None` if the file has none. It is built only when asked for, since the caller may bring another."""
        with self._blaming_the_file():
            return read_tokenizer(self._file)

    def with_integers(self, program: Program) -> Program:
        """The model's exported program, with the file's integers and scales in the place of those weights' floats."""
        return with_integers(program, self._quantized)

    def _read(self, match: "_Match", names: list[str], shape: tuple[int, ...]) -> None:
        source = match.source_of(names)
        tensors = [match.tensors[name] for name in source.tensors]
        kind = re.sub(r"\d+", "", source.tensors[0]), tensors[0].shape  # which every layer converts alike
        if kind not in self._moves:
            self._moves[kind] = moves_of(source.convert, tensors[0].shape)
        if moves := self._moves[kind]:
            weight = Weight.of(tensors, moves)
            floats = weight.floats()
            if weight.quantized and floats.shape == shape:
                self._quantized |= dict.fromkeys(names, weight)
        else:
            floats = source.convert(np.array(tensors[0].floats(), np.float32))
        if floats.shape != shape:
            if _without_ones(floats.shape) != _without_ones(shape):
                raise FormatError(f"the tensor {source.tensors[0]} has the shape {floats.shape} in place of {shape}")
            floats = np.asarray(floats).reshape(shape)
        self.weights |= dict.fromkeys(names, floats)

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """Metadata may hold anything, so whatever transformers trips over is the file's fault."""
        try:
            yield
        except ExjaxError as error:
            raise type(error)(f"{self._file.path}: {error.args[0]}") from error
        except (Warning, ImportError):
            raise
        except KeyError as error:
            raise FormatError(f"{self._file.path}: its metadata lacks {error}; convert the model again") from error
        except Exception as error:
            reason = " ".join(str(error).split())[:400]
            raise FormatError(f"{self._file.path}: its metadata describes no model: {reason}") from error


class _Match:
    """A configuration's parameters beside the file's tensors. A tied parameter has several names."""

    def __init__(self, file: GgufFile, config: Any) -> None:
        self.config = config
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = auto.from_config(copy.deepcopy(config))
        check_turned_width(file, model)
        # Converters make arrays of the sizes that the metadata states, so absurd ones must not reach them.
        held = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
        if model.num_parameters() > 64 * held:
            raise FormatError(f"its metadata describes {model.num_parameters():,} weights, but it holds {held:,}")
        self.kind, state = type(model), model.state_dict(keep_vars=True)
        self.tensors = model_tensors(file, config.num_hidden_layers, state)
        self._sources = find_sources(file.architecture, config, state, self.tensors)

        tied = defaultdict(list)
        for name, parameter in state.items():
            # Some classes tie their head whatever the configuration says, until they are given one of its own.
            is_own_head = self.source_of([name]).tensors == ["output.weight"] and "output.weight" in self.tensors
            tied[id(parameter), is_own_head].append(name)
        self.parameters = [(names, tuple(state[names[0]].shape)) for names in tied.values()]

        self.missing: list[str] = []
        self.misshapen: list[str] = []
        used = set(ROPE_TENSORS if getattr(config, "rope_parameters", None) else ())
        for names, shape in self.parameters:
            sources = self.source_of(names).tensors
            used.update(sources)
            self.missing += [name for name in sources if name not in self.tensors]
            wanted = (shape[0], shape[1] // len(sources), *shape[2:]) if len(sources) > 1 else shape
            self.misshapen += [
                f"{name} has the shape {self.tensors[name].shape} in place of {wanted}"
                for name in sources
                if name in self.tensors and not _may_fit(self.tensors[name].shape, wanted)
            ]
        self.unused = [name for name in self.tensors if name not in used]

    def source_of(self, names: list[str]) -> Source:
        sources = [self._sources[name] for name in names if name in self._sources]
        present = [source for source in sources if source.tensors[0] in self.tensors]
        return (present or sources or [Source([names[0]], np.asarray)])[0]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.misshapen) + len(self.unused)

    def check(self) -> None:
        faults = [f"it lacks {some_of(self.missing)}"] if self.missing else []
        faults += [f"it has {some_of(self.unused)}, for which there is no place"] if self.unused else []
        faults += [some_of(self.misshapen)] if self.misshapen else []
        if faults:
            raise FormatError(
                f"its tensors do not fit transformers' {self.kind.__name__}: {'; '.join(faults)}. "
                f"If llama.cpp runs the file, {ADVICE}"
            )


def _best_match(file: GgufFile) -> _Match:
    cls, fields = config_fields(file)
    best = _Match(file, cls(**copy.deepcopy(fields)))
    for switch in _SWITCHES.split():
        if best.faults and hasattr(best.config, switch):
            switched = fields | {switch: not getattr(best.config, switch)}
            if (match := _Match(file, cls(**copy.deepcopy(switched)))).faults < best.faults:
                best, fields = match, switched
    return best


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _may_fit(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """llama.cpp drops some dims of one, and transposes some matrices."""
    return _without_ones(shape) == _without_ones(wanted) or (len(shape) == 2 and shape[::-1] == wanted)
