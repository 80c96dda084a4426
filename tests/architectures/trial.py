"""Trying one class."""

import time
import traceback
from dataclasses import dataclass

import exjax
from tests.architectures.models import MAX_LENGTH, NEW_TOKENS, are_varied, example

STAGES = ("build", "convert", "generate")
MATCH, WRONG, REFUSED, CRASHED, NOT_RUN, UNFINISHED = "match", "wrong", "refused", "crashed", "not run", "unfinished"


@dataclass(frozen=True)
class Result:
    """`NOT_RUN` means that transformers itself cannot run the tiny form, and `UNFINISHED` that no stage failed."""

    outcome: str
    message: str = ""
    trace: str = ""
    seconds: float = 0


def try_class(architecture, last_stage="generate"):
    start = time.process_time()
    outcome, message, trace = _try(architecture, last_stage)
    return Result(outcome, message, trace, round(time.process_time() - start, 1))


def _try(architecture, last_stage):
    try:
        model, prompts, expected = example(architecture)
    except Exception as error:
        return NOT_RUN, f"{type(error).__name__}: {str(error).strip()}", traceback.format_exc()
    if last_stage == "build":
        return UNFINISHED, "", ""
    try:
        program = exjax.from_transformers(model, MAX_LENGTH, generate=True)
        if last_stage == "convert":
            return UNFINISHED, "", ""
        generator = exjax.Generator(program)
        answers = [generator.generate(prompts[0], NEW_TOKENS), *generator.generate(prompts, NEW_TOKENS)]
    except exjax.ExjaxError as error:
        return REFUSED, str(error), traceback.format_exc()
    except Exception as error:
        return CRASHED, f"{type(error).__name__}: {error}", traceback.format_exc()
    for number, (actual, wanted) in enumerate(zip(answers, [expected[0], *expected], strict=True)):
        if actual != wanted:
            return WRONG, f"{'in a batch' if number else 'alone'}, {actual} instead of {wanted}", ""
    return (MATCH, "", "") if are_varied(expected) else (NOT_RUN, "the tiny form repeats itself", "")
