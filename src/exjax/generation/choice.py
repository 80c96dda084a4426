"""From a step's outputs to the next tokens of some answers, by their rules and their request."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exjax.generation.answer import Answer
from exjax.generation.model import Model, Outputs
from exjax.generation.rules import Marks


def choose(model: Model, answers: Sequence[Answer | None], outputs: Outputs) -> Any:
    """Each row's next tokens, in the form of `Outputs.best`. Only a rule that needs the host waits for the device."""
    if any(answer and answer.rules for answer in answers):
        outputs = _ruled(model, answers, outputs)
    request = next(filter(None, answers)).request
    if not request.temperature:
        return outputs.best
    seeds = np.array([answer.seed if answer else [0] * 4 for answer in answers], np.uint32)
    options = [min(request.temperature, 1e30), min(request.top_k, outputs.logits.shape[1]), request.top_p]
    return model.sample(outputs.logits, seeds, np.array(options, np.float32))


def _ruled(model: Model, answers: Sequence[Answer | None], outputs: Outputs) -> Outputs:
    """Reading the logits takes no copy on a CPU, but would leave an accelerator with no step ahead."""
    going = [(row, answer.rules, np.array(answer.tokens)) for row, answer in enumerate(answers) if answer]
    if model.pace.sends_ahead and all(Marks.can_show(rules) for _, rules, _ in going):
        marks = Marks(*outputs.logits.shape)
        for row, rules, tokens in going:
            marks.add(row, rules, tokens)
        return model.marked(outputs.logits, marks)
    logits = np.array(outputs.logits)
    with np.errstate(all="ignore"):  # infinite logits are expected
        for row, rules, tokens in going:
            for rule in rules:
                rule.apply(logits[row], tokens)
    return Outputs(logits, logits.argmax(1)[:, None].astype(np.int32))
