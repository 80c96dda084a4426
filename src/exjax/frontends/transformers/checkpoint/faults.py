"""Weights that a checkpoint lacks or has in another shape. transformers would draw random ones, and go on."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from transformers.core_model_loading import revert_weight_conversion

from exjax._support.deferred import Deferred
from exjax.frontends import torch_private
from exjax.frontends.pt2.stored import stored
from exjax.passes.rewrite import constant_weights, with_graph
from exjax_ir.arrays import to_dtype
from exjax_ir.errors import ExjaxError, FormatError, some_of
from exjax_ir.program import Program

_REMEDY = "download it again, or check that its config.json belongs to these weights"


class MismatchError(FormatError):
    """`is_headless`: the checkpoint was saved from the bare model, and the class has a head on top of that."""

    is_headless = False


class _Absent(Deferred):
    """In the place of a weight that the checkpoint lacks. Reading it is the error."""


def check_weights(model: Any, report: Any, arrays: Mapping[str, Any], where: str) -> tuple[set[str], set[str]]:
    """Refuses a checkpoint that does not fit the model, by transformers' `report` on putting it in.

    Two kinds of missing weights pass, and are returned. The model says that it can do without the first, as with a
    table of sines. The second belong to no layer, and may serve only in training, as wav2vec 2.0's mask does.
    """
    tied = model.all_tied_weights_keys
    present = {tied.get(name, name) for name in model.state_dict().keys() - report.missing_keys}
    missing = {name for name in report.missing_keys if tied.get(name, name) not in present}
    # torch, too, lets a checkpoint lack a batch norm's counter.
    patterns = [*(torch_private.optional_weights(model) or ()), r"\.num_batches_tracked$"]
    optional = {name for name in missing if any(re.search(pattern, name) for pattern in patterns)}
    loose = {name for name in missing - optional - report.conversion_errors.keys() if _is_loose(model, name)}
    if wrong := (missing - optional - loose) | {name for name, *_ in report.mismatched_keys}:
        _refuse(model, wrong | loose, report.unexpected_keys, arrays, where)
    return optional, loose


def _is_loose(model: Any, name: str) -> bool:
    """Held by a module that has others, and not within a numbered layer."""
    path = name.split(".")[:-1]
    has_children = any(True for _ in model.get_submodule(".".join(path)).children())
    return has_children and not any(map(str.isdigit, path)) and model.get_parameter_or_buffer(name).ndim > 0


def _refuse(
    model: Any, wrong: Collection[str], unused: Collection[str], arrays: Mapping[str, Any], where: str
) -> NoReturn:
    prefix = f"{model.base_model_prefix}."
    shapes = {name.removeprefix(prefix): list(array.shape) for name, array in arrays.items()}
    missing, faults = [], []
    for name, expected in sorted(_as_saved(model, wrong).items()):
        if (shape := shapes.get(name.removeprefix(prefix))) is None:
            missing.append(f"`{name}`")
        elif shape != expected:
            faults.append(f"`{name}` is {shape}, but must be {expected}")
    found = [f"it lacks {some_of(missing)}"] * bool(missing) + [some_of(faults)] * bool(faults)
    cause = "; ".join(found) or f"its tensors do not make up {some_of([f'`{name}`' for name in sorted(wrong)])}"
    if missing and unused:  # such as the same names with a prefix, from a compiled or wrapped model
        cause += f"; the model has no place for its {some_of((f'`{name}`' for name in sorted(unused)), 2)}"
    error = MismatchError(f"{where} does not fit {type(model).__name__}: {cause}; {_REMEDY}")
    has_head = model.base_model is not model
    error.is_headless = has_head and not any(name.startswith(prefix) for name in (*arrays, *wrong))
    raise error


def _as_saved(model: Any, names: Collection[str]) -> dict[str, list[int]]:
    """The names and shapes of the tensors that these weights are made from, such as each expert's of a stack."""
    every = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.state_dict().items()}
    chosen = {name: every[name] for name in names}
    with suppress(Exception):  # not every conversion can be reversed
        saved = revert_weight_conversion(model, every)
        chosen = {name: saved[name] for name in revert_weight_conversion(model, chosen)}
    return {name: list(tensor.shape) for name, tensor in chosen.items()}


def mark_absent(model: Any, name: str, where: str) -> None:
    """The checkpoint is refused as soon as the model reads this weight."""

    def refuse(start: int, stop: int) -> NoReturn:
        raise MismatchError(f"{where} does not fit {kind}: it lacks `{name}`; {_REMEDY}")

    kind, tensor = type(model).__name__, model.get_parameter_or_buffer(name)
    absent: Any = stored(_Absent(tensor.shape or (1,), to_dtype(tensor.dtype), refuse)).view(tensor.shape)
    if isinstance(tensor, torch.nn.Parameter):
        absent = torch.nn.Parameter(absent, tensor.requires_grad)
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, absent)


def without_absent(export: Callable[[], Program]) -> Program:
    """Refuses the checkpoint if the export or its program reads an absent weight, and otherwise drops them."""
    try:
        program = export()
    except ExjaxError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, MismatchError):
            cause = cause.__cause__
        if cause:
            raise FormatError(cause.args[0]) from None
        raise
    return _dropped(program)


def _dropped(program: Program) -> Program:
    methods = {name: _dropped(method) for name, method in program.methods.items()}
    absent = {value: weight for value, weight in constant_weights(program).items() if isinstance(weight, _Absent)}
    if absent:
        for value in absent.keys() & program.graph.users().keys():
            absent[value].rows(0, 1)
        inputs = tuple(value for value in program.graph.inputs if value not in absent)
        program = with_graph(program, replace(program.graph, inputs=inputs))
    return replace(program, methods=methods)
