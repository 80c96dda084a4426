"""The graph page, as a browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import exjax

NAME = "<script>window['ran']=1</script>"
# Reports on the page before and after a click on each module's summary.
PROBE = """<script>
const look = () => ({
  text: document.querySelector('.exjax').innerText,
  edges: [...document.querySelectorAll('.skip')].filter(e => e.checkVisibility()).map(e => e.offsetHeight),
});
const folded = look();
document.querySelectorAll('.module > summary').forEach(summary => summary.click());
const report = {folded, opened: look(), ran: 'ran' in window, fetched: performance.getEntriesByType('resource').length};
document.title = JSON.stringify(report);
</script>"""


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(NAME, nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh()))

    def forward(self, x):
        return getattr(self, NAME)(x) + x.sum()


@pytest.fixture(scope="module")
def run():
    return exjax.compile(exjax.from_torch(Residual(), (torch.ones(1, 2, 3, 3),)))


def test_the_page_is_text_with_nothing_to_run_or_fetch(run):
    page = run._repr_html_()
    assert html.escape(NAME) in page
    assert not re.search(r"<script|src=|href=|url\(", page)


def test_modules_fold_and_edges_follow_in_chromium(run, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("Chromium is not installed")
    (tmp_path / "page.html").write_text(f"<!doctype html><title></title>{run._repr_html_()}{PROBE}")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", "--disable-quic", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    report = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    folded, opened = report["folded"], report["opened"]
    assert (report["ran"], report["fetched"]) == (False, 0)
    assert all(part in folded["text"] for part in [NAME, "delegate.0", "float32[1, 2, 3, 3]", "6 in 2 tensors"])
    assert all(part in opened["text"] for part in ["convolution", "float32[1, 2, 3, 3]@0231"])
    assert "convolution" not in folded["text"]
    assert max(opened["edges"]) > max(folded["edges"]) > 0
