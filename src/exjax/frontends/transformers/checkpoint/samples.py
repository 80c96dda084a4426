"""A large model is exported and checked with a sample of its weights.

The checks run the model some 25 times. They test its code, not its values, and reading 7 billion weights so often would
take minutes. So each large matrix is replaced by one that repeats a few of its rows, and is put back in the program.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from exjax._support.mapped import files_of
from exjax.frontends.pt2.stored import RepeatedRows, StoredTensor, stored
from exjax_ir.program import Program, map_methods

Facts = TypeVar("Facts")

_MOST_WEIGHTS = 2**29  # of a model that is checked as it is
_LEAST_ROWS = 1024  # more than a router has, in which equal rows would tie
_SAMPLED_ROWS = 32


def export_sampled(model: Any, export: Callable[[Any], tuple[Program, Facts]]) -> tuple[Program, Facts]:
    """What `export(model)` gives."""
    originals = {name: x for name, x in model.named_parameters(remove_duplicate=False) if _is_large(x)}
    if not originals or model.num_parameters() <= _MOST_WEIGHTS:
        return export(model)
    random = np.random.default_rng(0)
    samples = {id(weight): _sample(weight, random) for weight in model.parameters() if _is_large(weight)}
    program, facts = export(copy.deepcopy(model, samples))
    held = [pair for method in (program, *program.methods.values()) for pair in method.weights.items()]
    if any((name in originals) != isinstance(weight, RepeatedRows) for name, weight in held):
        return export(model)  # which changes its weights as it runs
    arrays = {name: weight.array for name, weight in originals.items()}

    def restored(method: Program) -> Program:
        return replace(method, weights={name: arrays.get(name, weight) for name, weight in method.weights.items()})

    return map_methods(restored, program), facts


def _is_large(weight: Any) -> bool:
    """A matrix, or a stack of them."""
    is_matrix = isinstance(weight, StoredTensor) and weight.ndim in (2, 3) and weight.is_floating_point()
    return is_matrix and weight.shape[-2] >= _SAMPLED_ROWS and math.prod(weight.shape[:-1]) >= _LEAST_ROWS


def _sample(weight: Any, random: np.random.Generator) -> Any:
    """The rows come from all over the matrix, since an embedding's first are often untrained."""
    array = weight.array
    matrix = array if array.ndim == 2 else array[0]
    rows = np.stack([matrix[row] for row in np.linspace(0, len(matrix) - 1, _SAMPLED_ROWS, dtype=int).tolist()])
    for file in files_of(array):
        file.release()
    repeated = RepeatedRows(rows, random.integers(_SAMPLED_ROWS, size=array.shape[:-1], dtype=np.uint8))
    return torch.nn.Parameter(stored(repeated, weight.dtype), weight.requires_grad)
