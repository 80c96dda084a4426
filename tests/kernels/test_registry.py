import jax.numpy as jnp
import numpy as np
import pytest
import torch

import exjax
from exjax.ir import ProgramBuilder
from exjax.kernels import Ability, Kernel, KernelKey, Registry, TensorMeta, default_registry
from exjax_kernels.features import FEATURES
from tests.support import Fn, assert_same, delegate_count, save

NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)
LONG, FLOAT, PERMUTED = (
    KernelKey([TensorMeta(dtype, order)])
    for dtype, order in [(np.int64, NCHW), (np.float32, NCHW), (np.int64, (0, 3, 1, 2))]
)


@torch.library.custom_op("exjax_test::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


@torch.library.custom_op("exjax_test::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


scaled.register_fake(lambda x, factor: torch.empty_like(x))
halved.register_fake(torch.empty_like)


def first(): ...
def second(): ...


def test_keys_are_equal_by_content():
    assert len({LONG, KernelKey([TensorMeta(np.dtype("int64"), list(NCHW))]), FLOAT, PERMUTED}) == 3


def test_each_key_finds_its_kernel_and_the_rest_the_fallback():
    registry = Registry()
    registry.register_kernels([Kernel("foo", first, LONG), Kernel("foo", second, FLOAT)])
    assert [registry.get_op_function("foo", key) for key in (LONG, FLOAT)] == [first, second]
    assert not any(
        [registry.has_op_function("foo", PERMUTED), registry.has_op_function("foo"), registry.has_op_function("fo")]
    )
    with pytest.raises(exjax.ExjaxError, match=r"its keys are \(int64@0123\), \(float32@0123\)"):
        registry.get_op_function("foo", PERMUTED)
    with pytest.raises(exjax.ExjaxError, match="near names are foo"):
        registry.get_op_function("fo")
    registry.register_kernels([Kernel("foo", print)])
    assert [registry.get_op_function("foo", key) for key in ((), PERMUTED, LONG)] == [print, print, first]


@pytest.mark.parametrize("batch", [["new", "old"], ["new", "twice", "twice"]])
def test_a_duplicate_spoils_its_whole_batch(batch):
    registry = Registry()
    registry.register_kernels([Kernel("old", first)])
    with pytest.raises(exjax.ExjaxError, match="registered twice"):
        registry.register_kernels([Kernel(name, second) for name in batch])
    assert (registry.names(), registry.get_op_function("old")) == ({"old"}, first)


def test_the_most_specific_variant_that_applies_wins():
    registry = Registry()
    registry.register_kernels(
        [
            Kernel("foo", first, variant="candidate"),
            Kernel("foo", first),
            Kernel("foo", first, variant="gpu", platforms=("gpu",)),
            Kernel("foo", first, variant="small", condition=lambda node: node == "small"),
        ]
    )
    cases = [("large", "cpu"), ("large", "gpu"), ("small", "gpu")]
    assert [registry.candidates("foo", (), *case)[0].variant for case in cases] == ["", "gpu", "small"]


@pytest.mark.parametrize(("host", "delegates"), [(False, 1), (True, 2)])
def test_a_custom_op_in_a_file_gets_the_users_kernel(tmp_path, host, delegates):
    module, x, registry = Fn(lambda x: scaled(x + 1, 3.0).sin()), torch.arange(4.0), Registry()

    @registry.register("exjax_test.scaled.default", host=host)
    def kernel(x, factor):
        assert isinstance(x, np.ndarray) == host
        return x * factor

    run = exjax.compile(exjax.load(save(module, (x,), tmp_path / "m.pt2")), registry=registry)
    assert_same(run(x), module(x))
    assert delegate_count(run) == delegates


def test_all_missing_kernels_are_reported_with_their_lines():
    class Model(torch.nn.Module):
        def forward(self, x):
            y = scaled(x, 2.0)
            return scaled(y, 3.0), halved(x)

    with pytest.raises(exjax.UnsupportedError) as caught:
        exjax.compile(exjax.from_torch(Model(), (torch.ones(2),)))
    for part in [
        "exjax_test.scaled.default",
        "exjax_test.halved",
        "test_registry.py",
        "y = scaled(x, 2.0)",
        "def my_kernel(x, factor)",
    ]:
        assert part in str(caught.value)


def test_an_override_serves_one_key_and_leaves_the_default_registry_alone():
    registry, before = Registry(), default_registry.kernels("aten.relu.default")
    registry.register("aten.relu.default", key=[TensorMeta("float32", [0])])(lambda self: self + 100)
    args = torch.tensor([-1.0]), torch.tensor([-1])
    run = exjax.compile(exjax.from_torch(Fn(lambda a, b: (a.relu(), b.relu())), args), registry=registry)
    assert [array.item() for array in run(*args)] == [99, 0]
    assert default_registry.kernels("aten.relu.default") == before


@pytest.mark.parametrize("op", ["aten.conv2d.default", "aten.convolution.default"])
def test_passes_do_not_rewrite_an_overridden_op(op):
    registry, x = Registry(), torch.ones(1, 2, 3, 3)
    registry.register(op)(lambda input, context, **_: jnp.full_like(input, context.platform == "cpu"))
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.BatchNorm2d(2, eps=3.0)).eval()
    assert_same(exjax.compile(exjax.from_torch(model, (x,)), registry=registry, device="cpu")(x), x / 2)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(lambda x, factor: x[:1], r"gave the shape \(1,\)"), (lambda x: x, "does not take the argument factor=2.0")],
)
def test_a_faulty_kernel_is_named(kernel, message):
    registry, x = Registry(), torch.ones(2)
    registry.register("exjax_test.scaled.default")(kernel)
    with pytest.raises(exjax.ExjaxError, match=f"exjax_test.scaled.*{message}"):
        exjax.compile(exjax.from_torch(Fn(lambda x: scaled(x, 2.0)), (x,)), registry=registry)(x)


def test_a_registry_adds_to_its_parents_candidates():
    parent = Registry()
    parent.register_kernels([Kernel("foo", first), Kernel("foo", first, variant="other")])
    child = Registry(parent)
    child.register_kernels([Kernel("foo", first, variant="mine")])
    assert [kernel.variant for kernel in child.candidates("foo")] == ["mine", "", "other"]


def negation():
    b = ProgramBuilder()
    b.output(b.call_operator("aten.neg", (b.placeholder("x", np.ones((2, 3), "float32")),)))
    return b.get_program()


def test_a_kernel_serves_only_callers_whose_needs_it_meets(on_cpu):
    registry, x = Registry(), np.ones((2, 3), "float32")
    registry.register("aten.neg.default", abilities=Ability.BATCH)(lambda self: self * 7)

    def pure(**options):
        apply, params, state = exjax.to_jax(negation(), registry=registry, **options)
        return apply(params, state, x)[0]

    exported = exjax.to_stablehlo(negation(), ["cpu"], registry=registry)
    results = [exjax.compile(negation(), registry=registry)(x), pure(trainable=False), pure(), exported.call(x)]
    assert [result[0, 0] for result in results] == [7, 7, -1, -1]


@pytest.mark.parametrize(("present", "expected"), [(True, 7), (False, -1)])
def test_a_kernel_serves_only_where_its_features_are(monkeypatch, present, expected):
    monkeypatch.setitem(FEATURES, "vnni", lambda: present)
    registry = Registry()
    registry.register("aten.neg.default", features=["vnni"])(lambda self: self * 7)
    assert exjax.compile(negation(), registry=registry)(np.ones((2, 3)))[0, 0] == expected
    with pytest.raises(exjax.RegistryError, match="the features are"):
        Kernel("foo", first, features=["warp drive"])


def test_a_kernel_gets_the_layouts_that_it_declares():
    registry, x = Registry(), np.arange(6, dtype="float32").reshape(2, 3)

    @registry.register("aten.neg.default", layout=lambda node: ({"self": (1, 0)}, (1, 0)))
    def transposed(self):
        assert self.shape == (3, 2)
        return -self

    np.testing.assert_array_equal(exjax.compile(negation(), registry=registry)(x), -x)


@pytest.mark.parametrize("before", [Fn(lambda x: x.mT), torch.nn.GroupNorm(2, 4), torch.nn.Conv1d(4, 4, 1)], ids=type)
@pytest.mark.parametrize(("op", "fn"), [("aten.relu.default", torch.relu), ("exjax_test.halved.default", halved)])
def test_a_key_in_pytorchs_order_matches_whatever_layout_comes_before(before, op, fn):
    registry, x = Registry(), torch.randn(2, 4, 3)
    registry.register(op, key=[TensorMeta("float32", (0, 1, 2))])(lambda **args: sum(args.values()) + 100)
    run = exjax.compile(exjax.from_torch(torch.nn.Sequential(before, Fn(fn)), (x,)), registry=registry)
    assert_same(run(x), before(x).detach() + 100)


def test_a_kernel_added_to_the_default_registry_is_not_fused_away(monkeypatch):
    monkeypatch.setitem(
        default_registry._kernels, "aten.relu.default", [*default_registry._kernels["aten.relu.default"]]
    )
    default_registry.register("aten.relu.default", key=[TensorMeta("float32", (0, 1))])(lambda self: self + 100)
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU()), torch.randn(2, 3)
    assert_same(exjax.compile(exjax.from_torch(model, (x,)))(x), model[0](x).detach() + 100)
