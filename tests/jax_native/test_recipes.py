"""Fine-tuning models of other libraries, as their users would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import exjax
from exjax.flax import Trainable
from tests.jax_native import models
from tests.support import assert_same

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("options", [{}, {"remat": "encoder.layer.*"}, {"dtype": "bfloat16", "remat": True}], ids=str)
def test_lora_on_a_pretrained_classifier(options):
    import peft
    import transformers as hf

    torch.manual_seed(0)
    base = hf.AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    module = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", lora_dropout=0.1))
    mask = torch.arange(12) < torch.tensor([[12], [7], [9], [3]])
    inputs = {
        "input_ids": torch.randint(1000, 9000, (4, 12)),
        "attention_mask": mask.long(),
        "labels": torch.arange(4) % 2,
    }
    batch = {name: tensor.numpy() for name, tensor in inputs.items()}
    layer = exjax.to_flax(module, kwargs=inputs, **options)
    assert sum(array.size for array in jax.tree.leaves(nnx.state(layer, Trainable))) == 74_498
    optimizer, theirs = nnx.Optimizer(layer, optax.adam(1e-3), wrt=Trainable), torch.optim.Adam(module.parameters())

    @nnx.jit
    def step(layer, optimizer, batch):
        loss, gradients = nnx.value_and_grad(lambda layer: layer(**batch).loss)(layer)
        optimizer.update(layer, gradients)
        return loss

    layer.eval()
    module.eval()
    tolerance = 2e-2 if "dtype" in options else 1e-4
    for _ in range(5):
        theirs.zero_grad()
        (loss := module(**inputs).loss).backward()
        theirs.step()
        assert_same(step(layer, optimizer, batch), loss, atol=tolerance, rtol=0)
    expected = module(**inputs).logits
    module.load_state_dict(exjax.to_state_dict(layer))
    torch.testing.assert_close(module(**inputs).logits, expected, atol=tolerance, rtol=0)
    layer.train()
    forward = nnx.jit(lambda layer: layer(**batch).logits)
    assert (forward(layer) != forward(layer)).any()


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_a_graph_network(name):
    import torch_geometric.nn

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = torch.nn.ModuleList(getattr(torch_geometric.nn, name)(5, 5) for _ in range(2))

        def forward(self, x, edge_index, chosen):
            for conv in self.convs:
                x = torch.nn.functional.dropout(conv(x, edge_index).relu(), 0.5, self.training)
            return x[chosen].log_softmax(1)

    torch.manual_seed(0)
    module, args = Network().eval(), (torch.randn(7, 5), torch.randint(0, 7, (2, 25)), torch.arange(7) % 3 > 0)
    layer = exjax.to_flax(module, args, remat=True)
    x, edges, chosen = (jnp.asarray(np.asarray(arg)) for arg in args)
    gradient = nnx.jit(nnx.grad(lambda layer, x: layer(x, edges, chosen)[:, 0].sum()))
    module(*args)[:, 0].sum().backward()
    found = {".".join(map(str, path)): variable[...] for path, variable in nnx.to_flat_state(gradient(layer, x))}
    assert_same([found[name] for name in models.gradients(module)], list(models.gradients(module).values()))
    layer.train()
    assert (gradient(layer, x).convs[0].bias[...] != found["convs.0.bias"]).any()
    with pytest.raises(exjax.UnsupportedError, match="the argument `edge_index` must be concrete"):
        nnx.jit(lambda layer, edges: layer(x, edges, chosen))(layer, edges)
