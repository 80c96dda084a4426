"""A later start finds the finished program, and never a wrong one."""

import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

import exjax
from exjax import cli
from exjax._support import atomic, store
from exjax._support.mapped import MappedFile
from exjax.ir import InputKind, OutputKind, ProgramBuilder, TensorType, ops, symbol
from exjax.passes import pipeline
from exjax.runtime.cache import codec, keys
from exjax_ir.program import with_methods
from exjax_kernels.native.runtime import cpu
from tests.saving.ticks import wait_for_a_tick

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
    wait_for_a_tick(path)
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
slow = "exjax.passes.pipeline", "exjax.backends.cpu.", "exjax_kernels.xla", "exjax_kernels.native.layers"
print(*(name for name in sys.modules if name.startswith(slow)), end="")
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


def test_the_key_covers_weights_options_and_versions(work, monkeypatch, on_cpu):
    check(exjax.compile(model(), cache=True))
    swapped = WEIGHT[:, [1, 0, *range(2, 40)]]
    check(exjax.compile(model(swapped), cache=True), swapped)
    exjax.compile(model(), cache=True, native=False)
    exjax.compile(model(), cache=True, precision="bfloat16")
    for module in ("jax", "jaxlib", "llvmlite"):
        monkeypatch.setattr(f"{module}.__version__", "0.0")
        exjax.compile(model(), cache=True)
    assert work.count("lower") == len(files(".program")) == 7


def test_the_weights_of_a_known_file_are_not_read_again(tmp_path, work, monkeypatch):
    path, folder = settled(model(), tmp_path / "m.exjax"), tmp_path / "cache"
    check(exjax.compile(exjax.load(path), cache=folder))
    program = exjax.load(path)
    before = type(program), dict(vars(program))
    with monkeypatch.context() as patch:
        patch.delattr(keys, "array_key")
        patch.delattr(MappedFile, "_crc32")
        check(exjax.compile(program, cache=folder))
        assert program.weights.keys() == {"table", "w"}
    assert ((type(program), vars(program)), work) == (before, ["lower", "compile"])
    program.weights["w"] = -WEIGHT
    check(exjax.compile(program, cache=folder), -WEIGHT)


def test_load_does_not_look_into_the_cache(tmp_path, monkeypatch):
    path = settled(model(), tmp_path / "m.exjax")
    exjax.compile(exjax.load(path), cache=True)
    monkeypatch.delattr(store.Store, "read")
    assert str(exjax.load(path)) == str(model())


def test_attachments_come_from_the_program_and_not_from_the_cache(tmp_path, work):
    path = settled(model(), tmp_path / "m.exjax")
    for attachments in ({"text": "new"}, {}, {"text": "newer"}):
        (program := exjax.load(path)).attachments.update(attachments)
        assert exjax.compile(program, cache=True).program.attachments == attachments
    assert work == ["lower"]


def test_a_bug_in_the_codec_is_not_a_miss(monkeypatch):
    exjax.compile(model(), cache=True)
    monkeypatch.setattr(codec.Decoder, "_graph", lambda *_: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        exjax.compile(model(), cache=True)


def test_only_a_users_object_may_be_beyond_the_codec():
    encode, decode = codec.Encoder(), codec.Decoder([], None)
    with pytest.raises(TypeError, match=r"cannot encode.*Store"):
        encode(store.Store(store.cache_directory()))
    with pytest.raises(codec.NotCacheable, match="lock"):
        encode(threading.Lock())
    with pytest.raises(codec.Stale, match=r"theirs\.Packing"):
        decode(["object", "theirs", "Packing"])
    assert decode(encode(store.Record("header", (), "checksum"))).checksum == "checksum"


def test_a_file_that_changes_but_keeps_its_size_and_time_is_read_again(tmp_path):
    path, other = settled(model(), tmp_path / "m.exjax"), settled(model(-WEIGHT), tmp_path / "other.exjax")
    check(exjax.compile(exjax.load(path), cache=True))
    copy_keeping_time(other, path)
    wait_for_a_tick(path)
    check(exjax.compile(exjax.load(path), cache=True), -WEIGHT)


def copy_keeping_time(source, path):
    before = path.stat()
    shutil.copyfile(source, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("is_known", [False, True])
def test_a_file_that_is_overwritten_after_loading_spoils_no_entry(tmp_path, is_known):
    path, other = settled(model(), tmp_path / "m.exjax"), settled(model(-WEIGHT), tmp_path / "other.exjax")
    if is_known:
        exjax.compile(exjax.load(path), cache=True, native=False)
    program = exjax.load(path, verify=not is_known)
    copy_keeping_time(other, path)
    with pytest.raises(exjax.FormatError, match="overwritten since it was loaded"):
        exjax.compile(program, cache=True)
    check(exjax.compile(model(), cache=True))


def test_weights_that_change_while_they_are_compiled_are_not_kept(monkeypatch):
    program, run_passes = model(), pipeline.run_passes
    program.weights["w"] = weight = WEIGHT.copy()

    def negating(*args):
        np.negative(weight, out=weight)
        return run_passes(*args)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="changed while it was being compiled"):
        patch.setattr(pipeline, "run_passes", negating)
        exjax.compile(program, cache=True)
    assert not list((store.cache_directory() / "programs").iterdir())


CHANGES = {
    "range": lambda program: program.constraints.ranges.update(n=(1, 2)),
    "method": lambda program: program.methods.clear(),
    "a method's weight": lambda program: program.methods["other"].weights.update(w=-WEIGHT),
    "a method's range": lambda program: program.methods["other"].constraints.ranges.update(n=(1, 2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_program_that_changes_after_loading_gets_an_entry_of_its_own(tmp_path, change):
    first = model()
    path = settled(with_methods(first, [replace(first, name="other")]), tmp_path / "m.exjax")
    for is_changed, entries in [(True, 1), (False, 2), (True, 2)]:
        program = exjax.load(path)
        if is_changed:
            CHANGES[change](program)
        exjax.compile(program, cache=True, native=False)
        assert len(files(".program")) == entries


def test_code_is_traced_under_the_settings_that_compile_met():
    b = ProgramBuilder()
    b.output(b.call_operator(ops.aten.rand_like.default, (b.placeholder("x", TABLE[0]),)))
    program = b.get_program()

    def draw(run):
        run.state = {"_rng_key": 7}
        return run(TABLE[0]).tolist()

    expected = draw(exjax.compile(program))
    kept, plain = exjax.compile(program, cache=True), exjax.compile(program)
    with jax.threefry_partitionable(False):
        draw(kept), draw(plain)
        assert draw(exjax.compile(program, cache=True)) == draw(exjax.compile(program)) != expected
    assert draw(kept) == draw(plain) == draw(exjax.compile(program, cache=True)) == expected


def test_settings_that_only_report_are_not_in_the_key(work):
    exjax.compile(model(), cache=True)
    with jax.log_compiles(), jax.enable_x64():
        exjax.compile(model(), cache=True)
    assert work == ["lower"]


@pytest.mark.skipif(isinstance(cpu.host(), str), reason="it needs native kernels")
def test_workers_with_other_cpu_limits_share_the_weights_but_not_the_code(work, monkeypatch, on_cpu):
    host = cpu.host()
    for threads in (2, 1, 2):
        monkeypatch.setattr(cpu, "host", lambda threads=threads: replace(host, threads=threads))
        check(exjax.compile(model(), cache=True))
    assert work == ["lower", "compile", "compile"]


def test_a_paused_writer_holds_up_nobody_and_ends_on_the_file_of_the_first(monkeypatch):
    is_paused, may_go_on, write, runs = threading.Event(), threading.Event(), store._write, []

    def pausing(*args):
        if not is_paused.is_set():
            is_paused.set()
            may_go_on.wait()
        return write(*args)

    monkeypatch.setattr(store, "_write", pausing)
    writer = threading.Thread(target=lambda: runs.append(exjax.compile(model(), cache=True)))
    writer.start()
    try:
        assert is_paused.wait(200)
        (partial,) = (store.cache_directory() / "programs").iterdir()
        assert cli.main(["cache", "clear"]) == 0
        check(exjax.compile(model(), cache=True))
        assert partial.exists()
        inode = files(".program")[0].stat().st_ino
    finally:
        may_go_on.set()
        writer.join()
    check(*runs)
    assert (partial.exists(), [path.stat().st_ino for path in files(".program")]) == (False, [inode])


@pytest.mark.parametrize("content", [b"", b"half of an entry"])
def test_the_next_start_removes_what_a_killed_writer_left(content):
    exjax.compile(model(), cache=True)
    (partial := store.cache_directory() / "programs" / f".exjax-{0:016}").write_bytes(content)
    exjax.compile(model(), cache=True)
    assert not partial.exists()


def test_a_writer_starts_again_if_its_file_is_removed_before_it_is_locked(tmp_path, monkeypatch):
    locked = atomic._locked

    def too_late(path):
        monkeypatch.setattr(atomic, "_locked", locked)
        atomic.remove_abandoned(tmp_path)
        return locked(path)

    monkeypatch.setattr(atomic, "_locked", too_late)
    with atomic.replacing(tmp_path / "file") as file:
        file.write(b"whole")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]


def test_a_user_without_a_home_folder_runs_without_a_cache(tmp_path, monkeypatch, capsys):
    path = settled(model(), tmp_path / "m.exjax")
    for name in ("HOME", "XDG_CACHE_HOME", "EXJAX_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", {}.__getitem__)
    program = exjax.load(path)
    with pytest.warns(UserWarning, match="no home folder.*EXJAX_CACHE_DIR"):
        check(exjax.compile(program, cache=True, tune=True))
    assert cli.main(["cache"]) == 1
    assert "no home folder" in capsys.readouterr().err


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


def test_the_key_covers_what_a_users_kernel_reads_at_the_first_call(monkeypatch):
    registry = exjax.kernels.Registry()
    registry.register("aten.relu.default")(lambda self: self * 0 + scale() * int(os.environ["FACTOR"]))

    def first(by, factor):
        monkeypatch.setitem(SCALE, "by", 2)
        monkeypatch.setenv("FACTOR", "1")
        run = exjax.compile(model(), registry=registry, cache=True, native=False)
        monkeypatch.setitem(SCALE, "by", by)
        monkeypatch.setenv("FACTOR", factor)
        return run(IDS)[0, 0, 0]

    assert [first(3, "1"), first(2, "5"), first(2, "1")] == [3, 10, 2]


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
