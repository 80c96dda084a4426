"""Ops that torch cannot export, or only at some sizes, and what a plain forward has in their place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from exjax.frontends import torch_private

_NEVER = -1e30  # as a log-probability; -inf would make the gradients NaN
_EXTRAS = "bias", "out_dtype"  # of a grouped product


@dataclass(frozen=True)
class _Selected:
    """Stands for `labels.masked_select(mask)`, whose size depends on the labels."""

    labels: Tensor
    mask: Tensor


class Substitutes(TorchFunctionMode):
    def __init__(self, labels: Tensor | None) -> None:
        """`labels` are those of a CTC loss."""
        super().__init__()
        self._labels = labels

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match getattr(function, "__name__", ""), args:
            case "_grouped_mm", [rows, stack] if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
                # torch's own takes only rows of a multiple of 16 bytes.
                if (rows.ndim, stack.ndim) == (2, 3) and not any(kwargs.get(key) is not None for key in _EXTRAS):
                    return torch.ops.transformers.grouped_mm_fallback(rows, stack, kwargs["offs"])
            case "masked_select", [labels, mask] if labels is self._labels:
                return _Selected(labels, mask)
            case "__bool__", [condition] if self._labels is not None:
                # A model tests its labels in order to raise an error, and so the program makes that test at each call.
                torch_private.assert_async(~condition, "the model refuses these labels: is one past the vocabulary?")
                return False
            case "ctc_loss", [_, _Selected(), *_]:
                return _ctc_loss(*args, **kwargs)
        return function(*args, **kwargs)


def _ctc_loss(
    log_probs: Tensor,
    targets: _Selected,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The forward algorithm. For each count of labels, it sums the paths that end in a blank and in a label."""
    order = (~targets.mask).long().argsort(dim=1, stable=True)
    labels = pad(targets.labels.masked_fill(~targets.mask, blank).gather(1, order), (1, 0), value=blank)
    needs_blank = labels == labels.roll(-1, 1)  # before the next label
    frames = log_probs.shape[0]
    of_labels, of_blank = log_probs.gather(2, labels.expand(frames, -1, -1)), log_probs[:, :, blank, None]
    is_real = torch.arange(frames, device=labels.device)[:, None, None] < input_lengths[:, None]

    def step(
        in_blank: Tensor, in_label: Tensor, of_blank: Tensor, of_labels: Tensor, is_real: Tensor, needs_blank: Tensor
    ) -> list[Tensor]:
        either = in_blank.logaddexp(in_label)
        arriving = pad(torch.where(needs_blank, in_blank, either), (1, -1), value=_NEVER)
        return [
            torch.where(is_real, either + of_blank, in_blank),
            torch.where(is_real, in_label.logaddexp(arriving) + of_labels, in_label),
        ]

    nowhere = torch.full_like(labels, _NEVER, dtype=log_probs.dtype)
    start = [pad(nowhere[:, 1:], (1, 0)), nowhere]
    in_blank, in_label = torch.ops.higher_order.scan(step, start, [of_blank, of_labels, is_real], (needs_blank,))
    losses = -in_blank.logaddexp(in_label).gather(1, target_lengths[:, None])[:, 0]
    losses = losses.masked_fill(losses > -_NEVER / 2, 0 if zero_infinity else torch.inf)
    if reduction == "mean":
        return (losses / target_lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses
