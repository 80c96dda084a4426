"""A call like an earlier one skips the checks, and any other still meets them."""

import jax
import numpy as np
import pytest

import exjax
from exjax.ir import ProgramBuilder, ops


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(("dtype", "large"), [("float32", 2**20), ("int64", 2**40)])
def test_only_like_inputs_take_the_shortcut(dtype, large, cache):
    b, x = ProgramBuilder(), np.arange(6, dtype=dtype)[::2] * large
    b.placeholder("unused", x)
    b.output(b.call_operator(ops.aten.add.Scalar, (b.placeholder("x", x), 1)))
    exjax.compile(b.get_program(), cache=cache)(x, x)
    run = exjax.compile(b.get_program(), cache=cache)
    with jax.enable_x64(True):
        on_device, deleted = jax.device_put(x), jax.device_put(2 * x)
    for given in (x, x, on_device, on_device, x.copy(), x.tolist()):
        np.testing.assert_array_equal(np.asarray(run(x, given)), x + 1, strict=True)
    assert len(run._methods["forward"]._shortcuts) == 2
    deleted.delete()
    for bad, message in [(x[:2], "is 2, but must be 3"), (x.astype("int8"), "is int8"), (deleted, "deleted")]:
        with pytest.raises(exjax.InputError, match=message):
            run(x, bad)
