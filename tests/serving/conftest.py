import pytest

from exjax.passes import pipeline
from exjax.runtime.execution import tracing


@pytest.fixture
def work(monkeypatch):
    """What has been done that the cache, buckets or batches might have spared: "lower" and "compile"."""
    done, compile_graph, run_passes = [], tracing.compile_graph, pipeline.run_passes
    monkeypatch.setattr(tracing, "compile_graph", lambda *args: done.append("compile") or compile_graph(*args))
    monkeypatch.setattr(pipeline, "run_passes", lambda *args: done.append("lower") or run_passes(*args))
    return done
