"""A start from the cache reads the model's file, so reading must not wait for the kernels to be imported."""

import subprocess
import sys

import torch

import exjax


class InPlace(torch.nn.Module):
    """Reading must know the dtype that each in-place op gives, which in general only its kernel can tell."""

    def forward(self, x, ids):
        positions = (ids * 1).add_(1)
        return x.exp().relu_().index_copy_(0, positions, x[:2])


def test_reading_a_file_imports_no_kernel(cnn, tmp_path):
    pte, pt2, own = cnn[0], tmp_path / "m.pt2", tmp_path / "m.exjax"
    torch.export.save(torch.export.export(InPlace(), (torch.ones(3), torch.arange(2))), pt2)
    exjax.save(exjax.load(pt2), own)
    script = """
import sys, exjax
for path in sys.argv[1:]:
    exjax.load(path)
print(*(name for name in sys.modules if name.startswith(("jax.extend", "exjax_kernels.xla", "exjax_kernels.native"))))
"""
    assert subprocess.check_output([sys.executable, "-c", script, pte, pt2, own], text=True).split() == []
