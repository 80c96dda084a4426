"""Refusing forward mode by name, before JAX does with an error that tells nothing of the model."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from exjax_ir.errors import UnsupportedError


def reverse_only(arrays: Any, name: str) -> Any:
    """The same tree of arrays, whose tangents can be transposed but not computed."""
    leaves, tree = jax.tree.flatten(arrays)
    return jax.tree.unflatten(tree, _primals.bind(*leaves, name=name))


def _derivative(primals: Sequence[Any], tangents: Sequence[Any], name: str) -> tuple[Any, Any]:
    # All in one call: reverse mode would run a call of its own for a tangent that is an array of zeros.
    passed = iter(_tangents.bind(*(t for t in tangents if not isinstance(t, ad.Zero)), name=name))
    return _primals.bind(*primals, name=name), [t if isinstance(t, ad.Zero) else next(passed) for t in tangents]


def _transpose(cotangents: Sequence[Any], *tangents: Any, name: str) -> list[Any]:
    return [cotangent if ad.is_undefined_primal(t) else None for cotangent, t in zip(cotangents, tangents)]


def _refuse(*operands: Any, name: str) -> NoReturn:
    raise UnsupportedError(
        f"forward mode, as in jax.jvp, jacfwd and hessian, cannot pass {name}, which has a backward of its own; "
        "use reverse mode, as in jax.vjp and jacrev"
    )


# Not a `custom_jvp`, whose rule would run under the `vmap` of `grad(vmap(f))`, just as under that of `jacfwd`.
_primals = Primitive("reverse_only")
_primals.multiple_results = True
_primals.def_abstract_eval(lambda *primals, name: primals)
_primals.def_impl(lambda *primals, name: primals)
mlir.register_lowering(_primals, lambda ctx, *primals, name: primals)
ad.primitive_jvps[_primals] = _derivative
batching.primitive_batchers[_primals] = lambda primals, dims, name: (_primals.bind(*primals, name=name), dims)

_tangents = Primitive("reverse_only_tangents")
_tangents.multiple_results = True
_tangents.def_abstract_eval(lambda *tangents, name: tangents)
_tangents.def_impl(_refuse)
mlir.register_lowering(_tangents, _refuse)
ad.primitive_transposes[_tangents] = _transpose
ad.primitive_jvps[_tangents] = batching.primitive_batchers[_tangents] = _refuse
