"""A model's gradients in eager PyTorch and in JAX, for the same seeded cotangents."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax.frontends import torch_private
from exjax.frontends.pt2.examples import copy_hooks
from exjax.frontends.pt2.tracing import as_module
from exjax.runtime.calling import randomness
from exjax.runtime.calling.structure import Binder, flatten, unflatten
from exjax.runtime.pure import to_jax
from exjax_ir.arrays import is_torch, to_numpy
from exjax_ir.errors import InputError
from exjax_ir.program import Program
from exjax_kernels.registry import Registry


def gradient_pairs(
    module: Any, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any], registry: Registry | None
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Ours and PyTorch's: for the parameters from the last to the first, as a backward goes, and then the inputs."""
    if randomness.draws(program.graph):
        raise InputError("gradients cannot be compared where a model draws random numbers; call model.eval() first")
    given = dict(zip(program.user_inputs, Binder(program)(args, kwargs)))
    inputs = {name: x for name, x in given.items() if _is_inexact(x)}
    cotangents, of_parameters, of_inputs = _in_torch(module, args, kwargs, inputs)
    with jax.enable_x64(True):
        apply, params, state = to_jax(program, registry=registry)

        def loss(trained: dict[str, Any], inputs: dict[str, Any]) -> Any:
            call = unflatten(program.call.arguments, iter({**given, **inputs}.values()))
            results = flatten(program.call.result, apply({**params, **trained}, state, **call)[0])
            return sum((jnp.vdot(weight, results[index]).real for index, weight in cotangents.items()), 0.0)

        trained = {name: params[name] for name in of_parameters if name in params}
        ours = jax.grad(loss, (0, 1))(trained, {name: to_numpy(x) for name, x in inputs.items()})
    pairs = {name: (ours[0][name], of_parameters[name]) for name in reversed(trained)}
    pairs |= {f"input {name}": (ours[1][name], theirs) for name, theirs in of_inputs.items()}
    return {name: (np.conj(np.asarray(a)), b) for name, (a, b) in pairs.items()}


def _is_inexact(x: Any) -> bool:
    return is_torch(x) and (x.is_floating_point() or x.is_complex())


def _in_torch(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Mapping[str, Any]
) -> tuple[dict[int, np.ndarray], dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The cotangent of each result, and the gradients. It works on copies, so the module and its inputs stay."""
    import torch

    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    weights = {name: x.detach().clone().requires_grad_(x.requires_grad) for name, x in named.items()}
    leaves = {id(x): x.detach().clone().requires_grad_() for x in inputs.values()}
    for name, weight in weights.items():
        copy_hooks(named[name], weight)
    for x in inputs.values():
        copy_hooks(x, leaves[id(x)])
    generator = torch.Generator().manual_seed(0)

    def copy_of(x: Any) -> Any:
        return torch.clone(leaves.get(id(x), x))

    def differentiate() -> dict[int, Any]:
        call = torch_private.tree_map_only(torch.Tensor, copy_of, (tuple(args), dict(kwargs)))
        outputs = torch_private.tree_leaves(module(*call[0], **call[1]))
        results = {index: y for index, y in enumerate(outputs) if _is_inexact(y)}
        drawn = {i: torch.randn(y.shape, dtype=y.dtype, generator=generator).to(y.device) for i, y in results.items()}
        used = [index for index, y in results.items() if y.requires_grad]
        torch.autograd.backward([results[index] for index in used], [drawn[index] for index in used])
        return drawn

    try:
        with torch.enable_grad():
            # The backward too must see the copies, since a checkpoint runs its layers again.
            cotangents = torch.func.functional_call(as_module(differentiate), weights)
    except Exception as error:
        raise InputError(f"PyTorch itself cannot differentiate the model on these arguments: {error}") from error

    def gradient(x: Any) -> np.ndarray:
        return to_numpy(torch.zeros_like(x) if x.grad is None else x.grad.to_dense())

    return (
        {index: to_numpy(cotangent) for index, cotangent in cotangents.items()},
        {name: gradient(x) for name, x in weights.items() if x.requires_grad},
        {name: gradient(leaves[id(x)]) for name, x in inputs.items()},
    )
