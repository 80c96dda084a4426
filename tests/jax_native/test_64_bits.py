"""With x64 off, a pure function computes as PyTorch does in 64 bits, or refuses."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.utils import _pytree as pytree

import exjax
from tests.support import Fn, assert_same

pytestmark = pytest.mark.filterwarnings("error:.*(truncat|overflow).*")

IDS = torch.tensor([17, 50000, 49999, 3])
TIMES = torch.tensor([1, 31, 50], dtype=torch.float64) + 1.7e9


def pure(fn, *args, **options):
    apply, params, state = exjax.to_jax(exjax.from_torch(fn if isinstance(fn, nn.Module) else Fn(fn), args), **options)
    return lambda *args: apply(params, state, *args)[0]


def in_32_bits(tensors):
    narrow = {torch.int64: torch.int32, torch.float64: torch.float32, torch.complex128: torch.complex64}
    return pytree.tree_map(lambda tensor: tensor.to(narrow.get(tensor.dtype, tensor.dtype)), tensors)


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(11, 3), nn.Parameter(torch.tensor(0.1, dtype=torch.float64))
        self.register_buffer("prime", torch.tensor(2654435761))

    def forward(self, ids):
        rows = self.table((ids[:-1] * self.prime + ids[1:]) % 11).double()
        return ((rows.softmax(1) * self.scale + 1e9) - 1e9 + rows.detach()).float()


@pytest.fixture(scope="module")
def hashed():
    module = Hashed()
    module(IDS).square().sum().backward()
    return module, exjax.from_torch(module, (IDS,))


def test_arithmetic_passes_32_bits():
    def fn(ids, x):
        grown = [ids * ids, ids << 30, ids**3, ids.prod(), ids.cumprod(0), (ids * 40000).cumsum(0), (x * 1e12).long()]
        grown += [(ids * 40000).sum(), ids + 2**40, ids[None] @ ids[:, None], x.double().view(torch.int64)]
        grown += [torch.cond(x.sum() > 0, lambda ids: ids * ids, lambda ids: ids.clone(), (ids,))]
        lowest = x.double().masked_fill(x > 0, torch.finfo(torch.float64).min).softmax(0)
        first = ids.masked_fill(ids < 20, torch.iinfo(torch.int64).max).argmin()
        turned = (torch.polar(x.double(), ids.double() * 1000.1) + 1e9) - 1e9
        return [value % 1009 for value in grown], ids < 2**32, ids.view(torch.int32), lowest, first, turned

    args = IDS, torch.tensor([0.5, -1.25, 3, -0.75])
    run = pure(fn, *args)
    assert_same(jax.jit(run)(*(arg.numpy() for arg in args)), in_32_bits(fn(*args)))


def test_a_hash_and_float64_under_every_transformation(hashed):
    module, program = hashed
    apply, params, state = exjax.to_jax(program)
    ids, expected = IDS.numpy(), module(IDS)

    def run(params, ids):
        return apply(params, state, ids)[0]

    def loss(params):
        return jnp.sum(jax.lax.map(jax.checkpoint(lambda ids: run(params, ids)), ids[None]) ** 2)

    assert_same(run(params, ids), expected)
    assert_same(jax.vmap(jax.jit(run), (None, 0))(params, ids[None]), expected[None])
    with jax.checking_leaks():
        found = jax.grad(jax.jit(loss))(params)
    assert_same(
        [found["table.weight"], found["scale"]], [module.table.weight.grad, module.scale.grad], atol=1e-6, rtol=0
    )
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), np.int32)
    exported = jax.export.export(jax.jit(jax.vmap(lambda ids: run(params, ids))), platforms=["cuda", "cpu"])(rows)
    assert_same(exported.call(ids[None]), expected[None])
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(lambda ids: run(params, ids[0])[None], mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert_same(jax.jit(sharded)(ids[None]), expected[None])


def test_inference_and_flax_compute_in_64_bits_too(hashed):
    nnx = pytest.importorskip("flax.nnx")
    module, program = hashed
    apply, params, state = exjax.to_jax(program, trainable=False)
    assert_same(jax.jit(apply)(params, state, IDS.numpy())[0], module(IDS))
    assert_same(nnx.jit(lambda layer, ids: layer(ids))(exjax.to_flax(program), IDS.numpy()), module(IDS))


def test_a_weight_that_jit_has_narrowed_is_refused(hashed):
    apply, params, state = exjax.to_jax(hashed[1])
    with pytest.raises(exjax.UnsupportedError, match=r"aten.mul.*the weight `prime`.*jax_enable_x64"):
        jax.jit(apply)(params, jax.device_get(state), IDS.numpy())


def test_a_float64_argument_keeps_its_digits_or_is_refused():
    run, expected = pure(lambda t: (t - t[0]).float(), TIMES), torch.tensor([0.0, 30, 49])
    assert_same(run(TIMES.numpy()), expected)
    with jax.enable_x64(True):
        wide = jnp.asarray(TIMES.numpy())
    assert_same(jax.jit(run)(wide), expected)
    with pytest.raises(exjax.UnsupportedError, match=r"aten.sub.*\.py:\d+.*jax_enable_x64"):
        jax.jit(run)(TIMES.numpy())
    rounded_at_once = pure(lambda t: t[1:].float() / 2, TIMES)
    assert_same(jax.jit(rounded_at_once)(TIMES.numpy()), TIMES[1:].float() / 2)


def test_large_integer_arguments_are_computed_on():
    nanoseconds = TIMES.long() * 10**9
    assert_same(pure(lambda t: t.diff() // 10**9, nanoseconds)(nanoseconds), torch.tensor([30, 19], dtype=torch.int32))


def test_written_float64_state_keeps_its_digits_through_scan():
    module = Fn(
        lambda x, total, calls: (total.add_(x) - 2**30).float() * calls.add_(1),
        total=torch.tensor(2.0**30).double(),
        calls=torch.tensor(0),
    )
    apply, params, state = exjax.to_jax(exjax.from_torch(module, (torch.tensor(1.0),)))
    state, found = jax.lax.scan(lambda state, x: apply(params, state, x)[::-1], state, jnp.ones(3))
    assert found.tolist() == [1, 4, 9] and (state["total"].dtype, state["calls"].dtype) == (np.float64, np.int32)


@pytest.mark.parametrize(
    "fn",
    [lambda i: i[:-1] * 50257 + i[1:], lambda i: 1 << i % 40, torch.prod, lambda i: (i.float() * 1e9).long()],
    ids=["product", "shift", "prod", "cast"],
)
def test_a_result_that_does_not_fit_is_refused(fn):
    run = pure(fn, IDS)
    for call in (run, jax.jit(run)):
        with pytest.raises(exjax.UnsupportedError, match=r"aten.*\.py:\d+.*does not fit in int32.*jax_enable_x64"):
            call(np.array([17, 50000, 49999, 3]))


def test_a_buffer_is_not_taken_for_a_mask():
    run = pure(Fn(lambda ids, prime: (ids * prime + 1) * prime, prime=torch.tensor(50257)), IDS)
    with pytest.raises(exjax.UnsupportedError, match=r"aten.mul.*does not fit in int32"):
        jax.jit(run)(IDS.numpy())


def test_a_traced_result_that_overflows_unforeseen_is_marked():
    run = jax.jit(pure(lambda a: a * a.flip(0), IDS))
    chex.assert_trees_all_equal(run(IDS.numpy()), jnp.full(4, -(2**31)))
    assert run(np.arange(4)).tolist() == [0, 2, 2, 0]


def test_positions_labels_and_indices_are_returned_under_jit():
    def fn(ids, mask, x):
        bits = ((x > 0) * 2 ** torch.arange(4)).sum()
        indices = [x.argmax() * 640 + ids, (x * 255).long(), x.masked_fill(x < 0, -1e30).topk(2).indices, bits]
        masked = [ids * mask * mask.flip(0), (ids * 4 + 1) * mask, (mask.cumsum(0) * mask + 1) * mask]
        return mask.cumsum(0) * mask + 1, ids * mask - 100 * (1 - mask), indices, masked

    args = IDS, torch.tensor([1, 1, 1, 0]), torch.tensor([0.5, -1.25, 3, -0.75])
    assert_same(jax.jit(pure(fn, *args))(*(arg.numpy() for arg in args)), in_32_bits(fn(*args)))


def test_looking_up_ids_needs_no_64_bit_type():
    run = pure(lambda ids, x: nn.functional.cross_entropy(x[ids[:-1]], ids[1:]), IDS, torch.ones(5, 5))
    assert "64" not in str(jax.make_jaxpr(run)(np.arange(4), np.ones((5, 5), np.float32)))
