import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import exjax
from tests.support import Fn, assert_matches_torch

TABLE = torch.arange(8.0).view(4, 2)


def step(token, position, cache, calls):
    calls.add_(1)
    cache.index_copy_(0, position, F.embedding(token, TABLE))
    return cache.sum()


def late_check(token, position, cache, calls):
    step(token % 4, position, cache, calls)
    return F.embedding((cache @ cache.T).sum().long() * 0 + token, TABLE).sum() * 0 + cache.sum()


def after_a_split(token, position, cache, calls):
    step(token % 4, position, cache, calls)
    return F.embedding(token[token >= 0], TABLE).sum() * 0 + cache.sum()


@functools.cache
def program_of(fn):
    module = Fn(fn, cache=torch.zeros(3, 2), calls=torch.tensor(10))
    return exjax.from_torch(module, (torch.tensor([0]), torch.tensor([1])))


def decoder(fn=step):
    return exjax.compile(program_of(fn))


def test_state_is_carried_read_set_and_reset():
    run = decoder()
    assert run([1], [0]) == 5
    saved = run.state
    assert run([2], [1]) == 14
    assert (saved["calls"].item(), run.state["calls"].item()) == (11, 12)
    run.state = saved
    assert run([0], [2]) == 6
    run.state["cache"] = np.ones((3, 2))
    assert run([0], [2]) == 5
    assert saved["cache"].sum() == 5
    run.reset()
    assert jax.tree.map(lambda array: array.tolist(), run.state) == {"cache": [[0, 0]] * 3, "calls": 10}


def test_a_step_updates_the_cache_in_place():
    run = decoder()
    addresses = set()
    for position in range(3):
        run([1], [position])
        addresses.add(next(iter(run._state.arrays.values())).unsafe_buffer_pointer())
    assert len(addresses) == 1


@pytest.mark.parametrize("fn", [step, late_check, after_a_split])
def test_a_failed_call_leaves_the_state_as_it_was(fn):
    run = decoder(fn)
    run([1], [0])
    for token, position, error in [([9], [1], "9"), ([1], [3], "3"), ([1, 2], [1], "dim 0")]:
        with pytest.raises(exjax.ExjaxError, match=error):
            run(token, position)
    assert run([2], [2]) == 14
    assert run.state["calls"].item() == 12


@pytest.mark.parametrize("bad", [{"cash": 0}, {"cache": np.ones(5)}])
def test_a_bad_update_changes_nothing(bad):
    run = decoder()
    with pytest.raises(exjax.InputError, match=r"cash|cache"):
        run.state = {"calls": 0, **bad}
    assert run.state["calls"].item() == 10


def test_a_returned_buffer_survives_later_calls():
    run = exjax.compile(exjax.from_torch(Fn(lambda n: (n.clone(), n.add_(1)), n=torch.zeros(())), ()))
    assert np.array([run() for _ in range(3)]).tolist() == [[0, 1], [1, 2], [2, 3]]


def test_threads_take_turns():
    run = exjax.compile(exjax.from_torch(Fn(lambda n: n.add_(1).clone(), n=torch.tensor(0)), ()))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: run().item(), range(200))) == list(range(1, 201))


def test_random_ops_differ_between_calls_and_a_seed_repeats_them():
    run = exjax.compile(exjax.from_torch(Fn(lambda: (torch.rand(4), torch.rand(4))), ()))
    draws = np.array([run(), run()])
    assert len(np.unique(draws)) == 16
    run.reset()
    np.testing.assert_array_equal(run(), draws[0])
    seeded = []
    for seed in (7, jax.random.key(7), jax.random.PRNGKey(7)):
        run.state["_rng_key"] = seed
        seeded.append(run()[0].tolist())
    assert seeded[0] == seeded[1] == seeded[2] != draws[0, 0].tolist()


def test_a_step_does_not_copy_a_cache_that_attention_reads():
    def attend(new, position, keys, values):
        keys, values = (cache.index_copy_(2, position, new) for cache in (keys, values))
        return F.scaled_dot_product_attention(new, keys, values)

    caches = {name: torch.zeros(1, 2, 1024, 64) for name in ("keys", "values")}
    args = torch.ones(1, 2, 1, 64), torch.tensor([3])
    run = assert_matches_torch(Fn(attend, **caches), *args, calls=2)
    (region,) = run._loaded.tables
    assert region.executables[()].code.compiled.memory_analysis().temp_size_in_bytes < caches["keys"].nbytes / 4
