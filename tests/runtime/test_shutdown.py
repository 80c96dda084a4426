"""A server's threads and `atexit` handlers go on after the main thread has ended."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import exjax
from exjax_kernels.workers import Workers
from tests.runtime.test_native import X, network

_LATE = """
import atexit, threading, numpy as np, exjax

def serve(name, prepare):
    if name == "thread":
        threading.main_thread().join()
    x = np.load("x.npy")
    exjax.save(prepare(exjax.load("m.exjax"), x), f"{name}.exjax")
    np.save(name, exjax.compile(exjax.load(f"{name}.exjax"), device="cpu")(x))

threading.Thread(target=serve, args=("thread", lambda program, x: program)).start()
atexit.register(serve, "atexit", lambda program, x: exjax.quantize(program, scheme="int8-weights", report=None))
"""


def test_a_program_is_loaded_saved_and_compiled_after_the_main_thread(tmp_path):
    exjax.save(network(), tmp_path / "m.exjax")
    np.save(tmp_path / "x.npy", X)
    done = subprocess.run([sys.executable, "-c", _LATE], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == 0
    expected = exjax.compile(network(), device="cpu", native=False)(X)
    np.testing.assert_allclose(np.load(tmp_path / "thread.npy"), expected, atol=1e-4)
    np.testing.assert_allclose(np.load(tmp_path / "atexit.npy"), expected, atol=0.1)


def test_the_caller_works_where_python_refuses_a_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    workers = Workers(2)
    with pytest.raises(ZeroDivisionError):
        workers.submit(divmod, 1, 0).result(0)
    assert workers.submit(threading.get_ident).result(0) == threading.get_ident()


def test_one_worker_takes_its_jobs_in_order():
    workers, done = Workers(1), []
    for future in [workers.submit(done.append, number) for number in range(200)]:
        future.result()
    assert done == list(range(200))
