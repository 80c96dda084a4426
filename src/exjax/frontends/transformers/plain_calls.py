"""The sets of arguments that a model's plain forward takes, which are found by trying them on it."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from exjax.frontends import torch_private
from exjax.frontends.transformers import plain_inputs
from exjax.frontends.transformers.copies import copy_of
from exjax.frontends.transformers.observing import ReadOnly, WriteError, first_call
from exjax.frontends.transformers.plain_inputs import Arguments, examples
from exjax.frontends.transformers.plain_ops import Substitutes
from exjax.frontends.transformers.rope import longest_with_fixed_frequencies
from exjax_ir.errors import ExjaxError, UnsupportedError

_INPUTS = "input_ids", "pixel_values", "input_values", "input_features"
_DECODER_INPUT = "decoder_input_ids"

# One of those in `plain_loops.py`, which run the forward of a model.
Loops = Callable[[Any, Callable[[], Any]], Any]


def forward_module(model: Any, call: Arguments, loops: Loops | None = None) -> Any:
    """A copy that takes just these arguments. It holds the model's children, so weights keep their names."""
    whole, longest = copy_of(model), longest_with_fixed_frequencies(model)
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    if call.get("labels") == plain_inputs.CLASSES:  # without this, DeBERTa's loss depends on the labels' values
        whole.config.problem_type = "single_label_classification"

    def forward(*inputs: Tensor) -> Any:
        # The export records these comparisons as conditions on the sizes.
        sizes: dict[Any, int] = {}
        for (name, argument), tensor in zip(call.items(), inputs):
            for dim, size in zip(argument.dims, tensor.shape):
                if sizes.setdefault(dim, size) != size or (longest and dim in ("length", "target") and size > longest):
                    raise ValueError(f"{name} cannot have a {dim} of {size}")
        given = dict(zip(call, inputs))
        run = partial(whole, **given, **options, return_dict=True)
        exports_ctc = call.get("labels") == plain_inputs.TRANSCRIPTS and torch.compiler.is_exporting()
        with Substitutes(given["labels"] if exports_ctc else None):
            results = loops(whole, run) if loops else run()
        # Some models give a cache whatever `use_cache` is.
        if isinstance(results, Mapping) and any(isinstance(value, Cache) for value in results.values()):
            return type(results)(**{name: value for name, value in results.items() if not isinstance(value, Cache)})
        return results

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in call]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module = type(type(model).__name__, (torch.nn.Module,), {"forward": staticmethod(forward)})()
    torch_private.share_children(module, whole)
    return module.eval()


class Calls:
    """After `all`, `model` is the one to export: a copy, if the given one changes its weights at its first call."""

    def __init__(self, model: Any) -> None:
        self.model, self._accepted = model, inspect.signature(model.forward).parameters
        self._errors: list[Exception] = []

    def all(self) -> list[Arguments]:
        """The plainest comes first, and each before those that have further arguments."""
        tried, results = self._inputs()
        calls = [call for call, result in zip(tried, results) if result is not None]
        result = next(result for result in results[::-1] if result is not None)
        masks = self._masks(calls[-1], result)
        # Given labels, a model makes its decoder's inputs of them.
        for labels in plain_inputs.labels(self.model, result):
            if labels.keys() <= self._accepted.keys():
                calls += [call | labels for call in tried if "loss" in (self._run(call | labels) or ())]
        return [variant for call in calls for variant in _with_masks(call, masks)]

    def _inputs(self) -> tuple[list[Arguments], list[Any]]:
        """The inputs, without and then with a decoder's, and the results of each; at least one has results.

        The main input is tried alone, and then with one of another kind, as CLIP needs images beside its texts.
        """
        model, main = self.model, self.model.main_input_name
        decoders = plain_inputs.candidates(model, _DECODER_INPUT) if _DECODER_INPUT in self._accepted else []
        for names in [[main], *([main, name] for name in _INPUTS if name in self._accepted and name != main)]:
            for arguments in itertools.product(*(plain_inputs.candidates(model, name) for name in names)):
                inputs = dict(zip(names, arguments))
                calls = [inputs, *(inputs | {_DECODER_INPUT: decoder} for decoder in decoders)]
                if any(results := [*map(self._run, calls)]):
                    return calls, results
        cause = f"it fails on examples of {main} with {self._errors[0]!r}" if self._errors else f"its input is {main}"
        raise UnsupportedError(
            f"exjax cannot tell how to call {type(model).__name__}: {cause}. "
            "Give example inputs to exjax.from_torch(model, args, kwargs, dynamic_shapes)"
        )

    def _masks(self, call: Arguments, expected: Any) -> Arguments:
        """A mask keeps its default only if the model gives the same with that as without the mask."""
        masks = {}
        for name, mask in plain_inputs.masks(self.model, call).items():
            if name in self._accepted and (result := self._run(call | {name: mask})):
                masks[name] = mask if is_close(self.model, result, expected) else mask._replace(fill=None)
        return masks

    def _run(self, call: Arguments) -> Any:
        """The results, or `None`. Models have no one way of refusing their arguments."""
        try:
            with torch.no_grad():
                return self._results(call)
        except (ExjaxError, MemoryError):
            raise
        except Exception as error:
            self._errors.append(error)
            return None

    def _results(self, call: Arguments) -> Any:
        inputs = examples(self.model, call)
        module = forward_module(self.model, call)
        try:
            with ReadOnly(self.model):
                return module(*inputs.values())
        except WriteError:  # each trial would change the weights again
            try:
                self.model, _ = first_call(self.model, inputs)
            except UnsupportedError as error:  # the model refuses these arguments
                raise error.__cause__ or error from None
            return forward_module(self.model, call)(*inputs.values())


def is_close(model: Any, result: Any, expected: Any) -> bool:
    tolerance = max(1e-4, 8 * torch.finfo(model.dtype).eps)
    xs, ys = ([x.float() for x in torch_private.tree_leaves(nest) if torch.is_tensor(x)] for nest in (result, expected))
    return [x.shape for x in xs] == [y.shape for y in ys] and all(
        x.isfinite().equal(y.isfinite()) and (x - y).nan_to_num().norm() <= tolerance * y.nan_to_num(0, 0, 0).norm()
        for x, y in zip(xs, ys)
    )


def _with_masks(call: Arguments, masks: Arguments) -> list[Arguments]:
    """With the masks that fit it: first only those that have a default, and then all, if any has none."""
    dims = {dim for argument in call.values() for dim in argument.dims}
    fitting = {name: mask for name, mask in masks.items() if dims.issuperset(mask.dims)}
    optional = {name: mask for name, mask in fitting.items() if mask.fill is not None}
    return [call | optional] if optional == fitting else [call | optional, call | fitting]
