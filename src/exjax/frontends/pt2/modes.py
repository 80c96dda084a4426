"""A live module in both of its modes: two methods of one program."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from exjax.frontends.pt2.live import from_torch
from exjax_ir.errors import UnsupportedError
from exjax_ir.program import SHARED_KINDS, Program, with_methods

TRAINING_METHOD = "train"


def record_modes(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> tuple[Program, bool]:
    """A program that evaluates, with a method that trains; and whether the model is in training mode now."""
    flags = _flags(model)
    with _in_mode(model, training=False):
        evaluating = from_torch(model, args, kwargs, dynamic_shapes)
    with _in_mode(model, training=True):
        # A wrapper around a pretrained model says that it trains, while the model inside does not.
        is_training = _flags(model) == flags and model.training
        try:
            training = from_torch(model, args, kwargs, dynamic_shapes)
        except UnsupportedError as error:
            advice = "For eval mode alone, pass exjax.from_torch(model.eval(), args)"
            raise UnsupportedError(f"in training mode, {error.args[0]}\n{advice}") from error
    shared = {name: evaluating.weights[name] for name in evaluating.inputs(*SHARED_KINDS) if name in training.weights}
    for name, weight in shared.items():
        if weight.tobytes() != training.weights[name].tobytes():
            raise UnsupportedError(
                f"the model's train() changes {name!r}, so its modes cannot share their weights; if it merges "
                "adapters for evaluation, turn that off"
            )
    training = replace(training, name=TRAINING_METHOD, weights={**training.weights, **shared})
    return with_methods(evaluating, [training]), is_training


def _flags(model: Any) -> list[bool]:
    return [module.training for module in model.modules()]


@contextmanager
def _in_mode(model: Any, training: bool) -> Iterator[None]:
    flags = _flags(model)
    try:
        model.train(training)
        yield
    finally:
        model.train(flags[0])
        for module, flag in zip(model.modules(), flags):
            module.training = flag
