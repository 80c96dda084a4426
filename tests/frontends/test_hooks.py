"""Gradient hooks are kept, or a gradient through them is refused."""

import collections

import jax
import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, save_on_cpu, saved_tensors_hooks
from torch.export import Dim
from torch.nn.modules import module as modules

import exjax
from tests.frontends.gradient_checks import Layers, X, assert_gradients, assert_refused_before_the_head, cases
from tests.support import assert_same, ops_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(non-full backward hook|Full backward hook is firing)")


def hooked(register):
    def make():
        model = Layers()
        model.handle = register(model)
        return model

    return make


def inside(register):
    """On an intermediate, part of whose uses come before."""

    def middle(self, h):
        y = h.tanh()
        early = y * 3
        register(y.float())
        return self.second(y) + early

    return lambda: Layers(middle)


def under(context):
    def middle(self, h):
        with context():
            return self.second(h).sin()

    return lambda: Layers(middle)


def on_accumulator(model):
    node = get_gradient_edge(model.first.bias).node
    return node, node.register_prehook(lambda gradients: (gradients[0] * 3,))


def halve_grad(parameter):
    parameter.grad.data.mul_(0.5)


def mask_of_itself(y):
    mask = (y > 0).float()
    y.register_hook(lambda g: g * mask)


def of_every_kind(model):
    model.first.weight.register_hook(lambda g: g * torch.eye(3))
    model.first.weight.register_hook(lambda g: g + model.first.weight)
    model.first.weight.register_post_accumulate_grad_hook(halve_grad)
    model.act.register_backward_hook(lambda module, inputs, outputs: (inputs[0] + outputs[0].abs(),))
    model.second.register_full_backward_pre_hook(lambda module, outputs: (outputs[0].clamp(-0.1, 0.1),))
    model.second.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * outputs[0].sum(),))


def beside_a_log(model):
    model.log, model.factor = [], 3
    model.head.weight.register_hook(lambda g: model.log.append(g))
    model.first.weight.register_hook(lambda g: g * model.factor)


KEPT = {
    "of_every_kind": hooked(of_every_kind),
    "intermediate": inside(lambda y: (y.grad_fn.register_prehook(lambda g: (g[0] + 1,)), y.register_hook(torch.sign))),
}
MORE_KEPT = {
    "own_weight": hooked(lambda m: (p := m.first.weight).register_hook(lambda g: g + p.data * m.head.weight.sum())),
    "beside_a_log": hooked(beside_a_log),
    "accumulator": hooked(on_accumulator),
    "root": hooked(lambda m: m.register_full_backward_pre_hook(lambda module, outputs: (-outputs[0],))),
    "no_gradient": hooked(lambda m: m.act.register_full_backward_hook(lambda _, i, o: (torch.zeros_like(i[0]),))),
    "removed": inside(lambda y: y.register_hook(torch.neg).remove()),
    "mask": inside(mask_of_itself),
    "node": inside(lambda y: y.grad_fn.register_hook(lambda inputs, outputs: (inputs[0] * outputs[0],))),
    "legacy_observer": hooked(lambda m: m.second.register_backward_hook(lambda *_: None)),
    "lossless_saving": under(lambda: saved_tensors_hooks(lambda x: [x.detach().clone()], lambda box: box[0])),
    "saved_on_cpu": under(save_on_cpu),
}


@pytest.mark.parametrize("make", cases(KEPT, MORE_KEPT))
def test_a_hook_is_kept_in_a_file_for_any_size(make, tmp_path):
    model = make()
    exjax.save(exjax.from_torch(model, (X,), dynamic_shapes=({0: Dim("batch")},)), tmp_path / "model.exjax")
    assert_gradients(exjax.load(tmp_path / "model.exjax"), model, x=torch.cat([X, -X[:1]]))


def branching(gradient):
    return gradient if gradient.sum() > 0 else -gradient


def counting(model):
    steps = 0

    def hook(gradient):
        nonlocal steps
        steps += 1
        return gradient / steps

    model.first.bias.register_hook(hook)


def later_value(y):
    later = y.exp()
    y.register_hook(lambda g: g * later)


def through_an_attribute(model):
    model.largest = 1.0
    model.head.weight.register_hook(lambda g: setattr(model, "largest", g.abs().max()))
    model.first.weight.register_hook(lambda g: g / model.largest)


def through_a_dict(y):
    seen = {}
    y.register_hook(lambda g: seen.update(first=g))
    y.register_hook(lambda g: g + seen.get("first", 0))


def through_numpy(gradient):
    gradient.numpy().fill(0)


REFUSED = {"branching": inside(lambda y: y.register_hook(branching))}
MORE_REFUSED = {
    "stateful": hooked(counting),
    "through_numpy": inside(lambda y: y.register_hook(through_numpy)),
    "attribute_of_another": hooked(through_an_attribute),
    "dict_of_another": inside(through_a_dict),
    "later_value": inside(later_value),
    "module": hooked(lambda m: m.act.register_full_backward_hook(lambda _, i, o: (branching(i[0]),))),
    "legacy": hooked(lambda m: m.second.register_backward_hook(lambda _, i, o: tuple(g * 2 for g in i))),
    "writes": hooked(lambda m: m.first.bias.register_hook(lambda g: m.first.weight.data.mul_(1)[0] * g)),
    "lossy_saving": under(lambda: saved_tensors_hooks(lambda x: x.half(), lambda x: x.float())),
}


@pytest.mark.parametrize("make", cases(REFUSED, MORE_REFUSED))
def test_a_hook_that_cannot_be_kept_refuses_the_gradients_that_pass_it(make, tmp_path):
    model = make()
    assert_refused_before_the_head(exjax.from_torch(model, (X,)), model, r"the hook .*test_hooks.py", tmp_path)


@pytest.mark.slow
def test_a_hook_on_an_inner_node_refuses_every_gradient():
    model = inside(lambda y: y.grad_fn.next_functions[0][0].register_prehook(lambda g: (-g[0],)))()
    with pytest.raises(exjax.UnsupportedError, match="on a node of autograd"):
        assert_gradients(exjax.from_torch(model, (X,)), model)


def test_hooks_that_only_look_leave_the_model_and_the_graph_as_they_were():
    model, norms, seen = Layers(), [], {}
    model.first.weight.register_hook(lambda g: norms.append(g.norm().item()))
    model.act.register_full_backward_hook(lambda module, inputs, outputs: setattr(module, "gradient", outputs[0]))
    model.first.bias.register_hook(lambda g: seen.update(bias=g))
    program = exjax.from_torch(model, (X,))
    assert (norms, seen, hasattr(model.act, "gradient"), len(model.first.weight._backward_hooks)) == ([], {}, False, 1)
    assert not {"exjax.custom_backward", "exjax.lost_backward", "aten.item.default"} & set(ops_of(program))
    assert_gradients(program, model)


@pytest.mark.slow
def test_global_hooks_reach_the_models_modules_alone(monkeypatch):
    monkeypatch.setattr(modules, "_global_is_full_backward_hook", None)
    model = Layers()
    with modules.register_module_full_backward_pre_hook(lambda module, outputs: (outputs[0] / 2,)):
        assert_gradients(exjax.from_torch(lambda x: model(x), (X,)), model)


@pytest.mark.slow
def test_hooks_on_an_example_and_on_a_buffer_are_kept_and_compared():
    model, x = nn.Linear(3, 3), X.clone().requires_grad_()
    model.register_buffer("scale", torch.ones(3, requires_grad=True))
    model.scale.register_hook(torch.neg)
    x.register_hook(lambda g: g * 5)
    apply, params, state = exjax.to_jax(exjax.from_torch(lambda x: model(x) * model.scale, (x,)))
    ours = jax.grad(lambda state, x: apply(params, state, x)[0].sum(), (0, 1))(state, X.numpy())
    (model(x) * model.scale).sum().backward()
    assert_same(ours, [model.scale.grad, x.grad])
    model.weight.register_hook(torch.neg)
    assert exjax.compare(model, (x,), gradients=True).ok


@pytest.mark.slow
def test_a_hook_stays_with_its_keyword_in_any_mapping():
    b = torch.ones((), requires_grad=True)
    b.register_hook(torch.neg)
    program = exjax.from_torch(lambda a, b: a + b, (), collections.UserDict(b=b, a=torch.ones(())))
    apply, params, state = exjax.to_jax(program)
    assert jax.grad(lambda a, b: apply(params, state, a=a, b=b)[0], (0, 1))(1.0, 1.0) == (1, -1)


def test_forward_mode_through_a_hook_is_refused_by_name():
    model = Layers()
    model.act.register_full_backward_pre_hook(lambda module, outputs: (-outputs[0],))
    apply, params, state = exjax.to_jax(exjax.from_torch(model, (X,)))

    def total(x):
        return apply(params, state, x)[0].sum()

    def jvp(x):
        return jax.jvp(total, (x,), (x,))

    for derivative in jvp, jax.jit(jvp), jax.jacfwd(jax.jit(total)), jax.jit(jax.hessian(total)):
        with pytest.raises(exjax.UnsupportedError, match=r"forward mode.*the hook <lambda>"):
            derivative(X.numpy())
    model(x := X.clone().requires_grad_()).sum().backward()
    assert_same(jax.grad(lambda x: jax.vmap(total)(x[None]).sum())(X.numpy()), x.grad)
