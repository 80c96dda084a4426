"""Results that mathematics defines only up to a choice.

Each function turns our choice into PyTorch's where both are valid, and the usual comparison follows. The
decompositions also take JAX tracers, so that gradients are compared through the same choice.
"""

import jax
import jax.numpy as jnp
import numpy as np


def _phase(vectors, expected):
    """The unit factor for each column that turns it toward the expected column."""
    overlap = jax.lax.stop_gradient((vectors.conj() * expected).sum(-2, keepdims=True))
    return jnp.where(overlap == 0, 1, jnp.sign(overlap))


def _singular_vectors(vectors, expected, phase):
    """Columns past the last singular value are any orthonormal basis of what is left, and have no gradient."""
    rank = phase.shape[-1]
    rest = jax.lax.stop_gradient(vectors[..., rank:])
    return jnp.concatenate([vectors[..., :rank] * phase, rest @ (rest.conj().mT @ expected[..., rank:])], axis=-1)


def svd(actual, expected, *_):
    """A left and a right singular vector may change sign together."""
    (u, s, v), rank = actual, actual[1].shape[-1]
    phase = _phase(u[..., :rank], expected[0][..., :rank])
    return [_singular_vectors(u, expected[0], phase), s, _singular_vectors(v, expected[2], phase)]


def linalg_svd(actual, expected, *_):
    def flip(u, s, v):
        return [u, s, v.conj().mT]

    return flip(*svd(flip(*actual), flip(*expected)))


def eigh(actual, expected, *_):
    """An eigenvector may change sign."""
    values, vectors = actual
    return [values, vectors * _phase(vectors, expected[1])]


def eig(actual, expected, *_):
    """Eigenvalues come in no particular order, and an eigenvector in any phase."""
    if actual[0].size == 0:
        return actual
    order = jnp.abs(actual[0][..., None, :] - expected[0][..., None]).argmin(-1)
    vectors = [jnp.take_along_axis(v, order[..., None, :], -1) for v in actual[1:]]
    return [jnp.take_along_axis(actual[0], order, -1), *(v * _phase(v, expected[1]) for v in vectors)]


def selection(dim_position):
    """Of equal elements any may be reported, but none twice."""

    def resolve(actual, expected, inputs, arguments):
        if len(actual) == 1 or inputs[0].ndim == 0 or isinstance(actual[1], jax.core.Tracer):
            return actual
        (args, kwargs), source = arguments, inputs[0]
        dim = args[dim_position] if len(args) > dim_position else kwargs.get("dim", -1)
        ours, theirs = (i if i.ndim == source.ndim else np.expand_dims(i, dim) for i in (actual[1], expected[1]))
        is_valid = (
            ((ours >= 0) & (ours < source.shape[dim])).all()
            and np.diff(np.sort(ours, dim), axis=dim).all()
            and np.array_equal(*(np.take_along_axis(source, i, dim) for i in (ours, theirs)), equal_nan=True)
        )
        return [actual[0], expected[1]] if is_valid else actual

    return resolve


RESOLVERS = {
    "svd": svd,
    "linalg.svd": linalg_svd,
    "linalg.eigh": eigh,
    "linalg.eig": eig,
    "linalg.eigvals": eig,
    "topk": selection(2),
    "kthvalue": selection(2),
    "median": selection(1),
    "nanmedian": selection(1),
    "mode": selection(1),
}
