"""A later start finds the finished program, and never a wrong one."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import replace

import jax
import numpy as np
import pytest

import exjax
from exjax import cli
from exjax._support import store
from exjax._support.mapped import UnreadProgram
from exjax.ir import InputKind, OutputKind, ProgramBuilder, TensorType, ops, symbol
from exjax_ir.program import with_methods

RANDOM = np.random.default_rng(0)
TABLE, WEIGHT = RANDOM.standard_normal((9, 40), "f"), RANDOM.standard_normal((24, 40), "f")
IDS = np.array([[1, 8, 3]])


def model(weight=WEIGHT):
    b = ProgramBuilder()
    ids = b.placeholder("ids", TensorType("int64", (1, symbol("n"))))
    table, weight = (b.placeholder(name, x, InputKind.PARAMETER) for name, x in [("table", TABLE), ("w", weight)])
    rows = b.call_operator(ops.aten.embedding.default, (table, ids))
    b.output(b.call_operator(ops.aten.relu.default, (b.call_operator(ops.aten.linear.default, (rows, weight)),)))
    return b.get_program()


def check(run, weight=WEIGHT, ids=IDS):
    np.testing.assert_allclose(run(ids), np.maximum(TABLE[ids] @ weight.T, 0), atol=1e-4)


def files(*suffixes):
    return [path for path in store.Store(store.cache_directory()).files() if path.suffix in suffixes]


def settled(program, path):
    exjax.save(program, path)
    time.sleep(0.06)
    return path


def test_a_second_start_does_no_work_and_still_checks_its_inputs(work):
    check(exjax.compile(model(), cache=True))
    check(run := exjax.compile(model(), cache=True))
    assert work == ["lower", "compile"]
    with pytest.raises(exjax.ExecutionError, match=r"embedding.*9"):
        run(IDS + 1)
    check(run, ids=IDS[:, :2])
    check(exjax.compile(model(), cache=True), ids=IDS[:, :2])
    assert work == ["lower", "compile", "compile"]


def test_nothing_is_kept_unasked():
    check(exjax.compile(model()))
    assert not list(store.cache_directory().iterdir())


def test_processes_that_race_leave_what_a_later_one_maps_without_a_pass(tmp_path):
    code = f"""
import sys, numpy as np, exjax, jax
run = exjax.compile(exjax.load("m.exjax"), cache=True)
np.save(sys.argv[1], run(np.array({IDS.tolist()})))
print(*(name for name in sys.modules if name.startswith(("exjax.passes", "exjax.saving", "exjax_kernels.xla"))), end="")
if sys.platform == "linux" and jax.default_backend() == "cpu":
    spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if line.strip().endswith(".program")]
    for weight in run.program.weights.values():
        assert any(int(a, 16) <= weight.unsafe_buffer_pointer() < int(b, 16) for a, b in spans)
"""
    settled(model(), tmp_path / "m.exjax")

    def start(name):
        return subprocess.Popen([sys.executable, "-c", code, name], cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    assert [process.communicate(timeout=200) and process.returncode for process in [start("a"), start("b")]] == [0, 0]
    assert ((last := start("c")).communicate(timeout=200)[0], last.returncode) == ("", 0)
    for name in "abc":
        check(lambda _, name=name: np.load(tmp_path / f"{name}.npy"))


def flip(at):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[int(at * (len(content) - 1))] ^= 1
        path.write_bytes(content)

    return damage


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "header": flip(0.02),
    "last byte": flip(1),
    "open to others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("suffix", "redone"), [(".program", "lower"), (".code", "compile")])
def test_a_damaged_file_is_made_again_once(work, suffix, redone, damage):
    check(exjax.compile(model(), cache=True))
    DAMAGE[damage](*files(suffix))
    for _ in range(2):
        check(exjax.compile(model(), cache=True))
    assert work == ["lower", "compile", redone]


def test_a_file_under_the_name_of_another_is_not_used():
    for weight in (WEIGHT, -WEIGHT):
        check(exjax.compile(model(weight), cache=True), weight)
    newer, older = files(".program")
    older.replace(newer)
    check(exjax.compile(model(-WEIGHT), cache=True), -WEIGHT)


def test_the_key_covers_weights_options_and_versions(work, monkeypatch):
    check(exjax.compile(model(), cache=True))
    swapped = WEIGHT[:, [1, 0, *range(2, 40)]]
    check(exjax.compile(model(swapped), cache=True), swapped)
    exjax.compile(model(), cache=True, native=False)
    exjax.compile(model(), cache=True, precision="bfloat16")
    for module in ("jax", "jaxlib", "llvmlite"):
        monkeypatch.setattr(f"{module}.__version__", "0.0")
        exjax.compile(model(), cache=True)
    assert work.count("lower") == len(files(".program")) == 7


def test_a_known_file_is_read_only_when_looked_at(tmp_path, work):
    path = settled(model(), tmp_path / "m.exjax")
    check(exjax.compile(exjax.load(path), cache=True))
    program, later = exjax.load(path), exjax.load(path)
    check(exjax.compile(program, cache=True))
    assert (type(program), work) == (UnreadProgram, ["lower", "compile"])
    program.weights["w"] = -WEIGHT
    check(exjax.compile(program, cache=True), -WEIGHT)
    path.unlink()
    assert str(later) == str(model())


def test_a_file_that_changes_but_keeps_its_size_and_time_is_read_again(tmp_path):
    path, other = settled(model(), tmp_path / "m.exjax"), settled(model(-WEIGHT), tmp_path / "other.exjax")
    check(exjax.compile(exjax.load(path), cache=True))
    before = path.stat()
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.06)
    check(exjax.compile(exjax.load(path), cache=True), -WEIGHT)


SCALE = {"by": 2}


def scale():
    return SCALE["by"]


def test_the_key_covers_what_a_users_kernel_reaches(work, monkeypatch):
    def first(kernel):
        registry = exjax.kernels.Registry()
        registry.register("aten.relu.default")(kernel)
        return exjax.compile(model(), registry=registry, cache=True)(IDS)[0, 0, 0]

    def times(factor):
        return lambda self: jax.numpy.full_like(self, scale() * factor[0])

    assert [first(times(np.array([n]))) for n in (1, 5, 1)] == [2, 10, 2]
    assert work.count("compile") == 2
    monkeypatch.setitem(SCALE, "by", 3)
    assert first(times(np.array([1]))) == 3
    assert first(lambda self: self * 0 + 7) == 7
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="not kept.*lock"):
        assert first(lambda self: self * 0 + lock.locked()) == 0


def test_code_that_calls_python_runs_but_is_not_kept(work):
    registry = exjax.kernels.Registry()
    registry.register("aten.relu.default")(lambda self: jax.pure_callback(lambda x: np.maximum(x, 0), self, self))
    for _ in range(2):
        check(exjax.compile(model(), registry=registry, cache=True))
    assert work == ["lower", "compile", "compile"]


def test_methods_keep_their_state_and_their_one_copy_of_a_weight(work):
    def method(name, op):
        b = ProgramBuilder()
        total = b.placeholder("total", np.ones(40, "f"), InputKind.BUFFER)
        new = b.call_operator(op, (total, b.placeholder("x", TABLE[0])))
        result = b.call_operator(ops.aten.mul.Tensor, (b.placeholder("table", TABLE, InputKind.PARAMETER), new))
        b.output([result, new], [OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION], ["total"])
        program = b.get_program()
        return replace(program, name=name, weights={**program.weights, "table": TABLE})

    program = with_methods(method("forward", ops.aten.add.Tensor), [method("scale", ops.aten.mul.Tensor)])
    for _ in range(2):
        run = exjax.compile(program, cache=True)
        run(TABLE[1])
        np.testing.assert_allclose(run.method("scale")(TABLE[2]), TABLE * (1 + TABLE[1]) * TABLE[2], rtol=1e-5)
        assert run.program.weights["table"] is run.method("scale").program.weights["table"]
    assert work == ["lower", "lower", "compile", "compile"]


@pytest.mark.skipif(os.name != "posix", reason="it reads Unix permissions")
def test_a_folder_is_private(tmp_path):
    check(exjax.compile(model(), cache=tmp_path / "new"))
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "new", *tmp_path.glob("new/**/*"))} == {0o700, 0o600}


def test_the_least_used_make_room(work, monkeypatch):
    exjax.compile(model(), cache=True)
    monkeypatch.setenv("EXJAX_CACHE_GB", str(2.5 * files(".program")[0].stat().st_size / 1e9))
    for factor in (2, 1, 3, 1, 2):
        exjax.compile(model(factor * WEIGHT), cache=True)
        assert len(files(".program")) == 2
    assert len(work) == 4
    monkeypatch.setenv("EXJAX_CACHE_GB", "1e-6")
    with pytest.warns(UserWarning, match="EXJAX_CACHE_GB allows"):
        check(exjax.compile(model(4 * WEIGHT), cache=True), 4 * WEIGHT)


def test_a_cache_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not kept in the cache"):
        check(exjax.compile(model(), cache=tmp_path / "file/folder"))
    for cache, message in [(tmp_path / "file", "is a file"), (3, "path of a folder")]:
        with pytest.raises(exjax.InputError, match=message):
            exjax.compile(model(), cache=cache)
    monkeypatch.setenv("EXJAX_CACHE_GB", "much")
    with pytest.raises(exjax.InputError, match="EXJAX_CACHE_GB must be a number"):
        exjax.compile(model(), cache=True)


def test_the_command_line_keeps_shows_and_clears(tmp_path, capsys):
    np.save(tmp_path / "ids.npy", IDS)
    command = ["run", str(settled(model(), tmp_path / "m.exjax")), str(tmp_path / "ids.npy")]
    assert (cli.main([*command, "--no-cache"]), files(".program")) == (0, [])
    assert cli.main(command) == cli.main(["cache"]) == 0
    assert "m.exjax  0.0 MB  shapes compiled: 1" in capsys.readouterr().out
    assert (cli.main(["cache", "clear"]), files(".program", ".code", ".note")) == (0, [])
