"""ExecuTorch's Llama files, their ops beside ExecuTorch's own kernels, and files with several methods."""

import json

import numpy as np
import pytest
import torch
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 (registers torch.ops.llama)
from executorch.runtime import Runtime

import exjax
from tests.pte.lowering import lower, write
from tests.support import Fn, assert_matches_torch, assert_same

llama = torch.ops.llama
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def position(at):
    start = at[0].item()
    torch._check(start >= 0)
    torch._check(start <= 6)
    return start


def apart(query, at, keys, values):
    llama.update_cache(query[:, :, :2] * 2, keys, position(at))
    llama.update_cache(query[:, :, 2:] + 1, values, position(at))
    return llama.custom_sdpa(query, keys, values, position(at), None, 0.0, True)


def together(query, at, keys, values):
    new = query[:, :, :2] * 2, query[:, :, 2:] + 1
    return llama.sdpa_with_kv_cache(query, *new, keys, values, position(at), 2, None, 0.0, False, 0.3)


def in_a_ring(query, at, keys, values):
    llama.update_cache_with_indices(query[:, :, :2] * 2, keys, 0, (at + torch.tensor([[5, 0], [1, 2]])) % 8)
    return llama.custom_sdpa(query, keys, values, 0, query[0, :, 0], 0.0, False)


@pytest.mark.parametrize(("fn", "native"), [(apart, True), (apart, False), (together, True), (in_a_ring, True)])
def test_the_cache_ops_match_their_own_kernels_and_compile_once(tmp_path, fn, native):
    module, query = Fn(fn, keys=noise(2, 8, 2, 8), values=noise(2, 8, 2, 8).flip(1)), noise(2, 2, 4, 8)
    example = query, torch.tensor([0])
    path = lower(tmp_path / "m.pte", module, example, passes=[InitializedMutableBufferPass(["keys", "values"])])
    runs = [exjax.compile(program, native=native) for program in (exjax.load(path), exjax.from_torch(module, example))]
    for start in (0, 2, 3, 6):
        args = query * (1 - start / 8), torch.tensor([start])
        expected = module(*args)
        for run in runs:
            assert_same(run(*args), expected)
    for run in runs:
        assert [len(region.executables) for region in run._loaded.tables] == [1]
    if fn is not in_a_ring:
        with pytest.raises(exjax.ExecutionError, match="2 tokens from position 7 on do not fit in a cache of 8"):
            runs[0](query, torch.tensor([7]))
        assert_same(runs[0](*args), expected)


@pytest.mark.parametrize("is_seq_at_dim_2", [False, True])
def test_attention_to_a_quantized_cache(is_seq_at_dim_2):
    def quantized(*shape):
        x = noise(*shape).transpose(1, 2).contiguous() if is_seq_at_dim_2 else noise(*shape)
        return (x * 30).to(torch.int8), (x[..., :1] * 5).to(torch.int8), x[..., 1:2].abs() / 50

    def attend(*parts):
        (q, *q_tables), (k, *k_tables), (v, *v_tables) = parts
        return llama.custom_quantized_sdpa(
            q, k, v, 3, None, 0.0, True, None, *q_tables, *k_tables, *v_tables, is_seq_at_dim_2
        )

    keys = quantized(1, 8, 2, 16)
    assert_matches_torch(attend, quantized(1, 2, 4, 16), keys, tuple(x.flip(1) for x in keys))


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.register_buffer("total", torch.ones(8))

    def forward(self, x):
        return self.total.add_(self.layer(x)).clone()

    def drain(self, x):
        return self.total.mul_(0.5) - self.layer(x)


@pytest.mark.parametrize("is_shared", [False, True])
def test_methods_hold_their_weights_once_and_share_the_state_that_the_file_shares(tmp_path, is_shared):
    module, x = Tally().requires_grad_(False), noise(8)
    exported = {"forward": torch.export.export(module, (x,))}
    module.forward = module.drain
    exported["drain"] = torch.export.export(module, (x,))
    del module.forward
    planning = MemoryPlanningPass(share_mutable_buffers=is_shared)
    with pytest.warns(UserWarning, match="starts from zero"):
        program = exjax.load(write(tmp_path / "m.pte", exported, constants={"width": 8}, memory_planning_pass=planning))
    run, y = exjax.compile(program), module.layer(x)
    assert_same(run(x), y)
    assert_same(run.method("drain")(x), y * 0.5 * is_shared - y)
    assert_same(run(x), y * (1.5 if is_shared else 2))
    assert (run.method("width")(), len(run.state)) == (8, 1 if is_shared else 2)
    matrices = [(n, id(w)) for m in (program, program.method("drain")) for n, w in m.weights.items() if w.ndim == 2]
    assert matrices == [matrices[0]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["", "-X --xnnpack-extended-ops -qmode 8da4w -G 32 -E 4,32", "-X --quantize_kv_cache -E 8,0"],
    ids=["float32", "8da4w", "quantized cache"],
)
def test_a_file_from_the_llama_exporter_matches_its_runtime(tmp_path, flags):
    from executorch.examples.models.llama import export_llama_lib
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    sizes = {"dim": 64, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 96, "multiple_of": 64}
    (tmp_path / "params.json").write_text(json.dumps(sizes))
    torch.manual_seed(0)
    weights = construct_transformer(ModelArgs(**sizes)).state_dict()
    # After a norm whose weights are all 1, a 4-bit embedding falls on exact ties, which each processor rounds its way.
    weights |= {name: torch.rand_like(weight) + 0.5 for name, weight in weights.items() if "norm" in name}
    torch.save(weights, tmp_path / "weights.pt")
    files = ["-c", tmp_path / "weights.pt", "-p", tmp_path / "params.json", "-o", tmp_path, "-n", tmp_path / "m.pte"]
    options = f"-d fp32 --max_seq_length 32 --max_context_length 32 -kv --use_sdpa_with_kv_cache {flags}"
    export_llama_lib.export_llama(export_llama_lib.build_args_parser().parse_args([*map(str, files), *options.split()]))
    with pytest.warns(UserWarning, match="starts from zero"):
        run = exjax.compile(exjax.load(tmp_path / "m.pte"))
    method = Runtime.get().load_program(tmp_path / "m.pte").load_method("forward")
    for start, tokens in [(0, [5, 9, 2, 40]), (4, [7]), (5, [90]), (6, [1])]:
        args = torch.tensor([tokens]), torch.tensor([start])
        np.testing.assert_allclose(run(args[0], {"input_pos": args[1]}), method.execute(args)[0], atol=1e-4)
    assert [len(region.executables) for region in run._loaded.tables] == [2]
