import copy
import dataclasses
import shutil

import pytest
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

import exjax
from exjax.frontends.files import methods
from tests.support import assert_same, save


def written(tmp_path, content):
    (tmp_path / "bad.pte").write_bytes(content)
    return tmp_path / "bad.pte"


def edited(path, tmp_path, edit):
    """The file, after `edit(plan)` has changed its method."""
    file = copy.deepcopy(deserialize_pte_binary(path.read_bytes()))
    edit(file.program.execution_plan[0])
    return written(tmp_path, bytes(serialize_pte_binary(file)))


def test_the_kind_is_told_by_content(cnn, tmp_path):
    path, module, args = cnn
    renamed = shutil.copy(path, tmp_path / "mön modèle.pt2")
    assert_same(exjax.compile(exjax.load(renamed))(*args), module(*args))
    other = save(module, args, tmp_path / "other.pt2")
    assert (methods(renamed), methods(other)) == (["forward"], [])
    with pytest.raises(exjax.InputError, match="no method 'decode'; the program has forward"):
        exjax.load(other, method="decode")
    with pytest.raises(exjax.InputError, match=r"not a \.pte file"):
        exjax.load(other, data=[])


@pytest.mark.parametrize("length", [8, 20, 100, -500, -1])
def test_truncated(cnn, tmp_path, length):
    with pytest.raises(exjax.FormatError, match="truncated"):
        exjax.load(written(tmp_path, cnn[0].read_bytes()[:length]))


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        (b"ET12", b"ET13", exjax.FormatError, "ET13.*upgrade exjax"),
        (b"XN01", b"XN02", exjax.FormatError, "newer than this exjax"),
        (b"XnnpackBackend", b"CoreMLBackend2", exjax.UnsupportedError, "'CoreMLBackend2'.*XnnpackPartitioner"),
    ],
)
def test_newer_formats_and_other_backends(cnn, tmp_path, old, new, error, message):
    with pytest.raises(error, match=message):
        exjax.load(written(tmp_path, cnn[0].read_bytes().replace(old, new)))


def test_a_missing_or_wrong_ptd(split, cnn, tmp_path):
    path, data, _, _ = split
    cases = {
        None: r"separate \.ptd file; pass data=",
        tmp_path / "absent.ptd": r"cannot read .*absent\.ptd",
        cnn[0]: r"data= takes a \.ptd file",
        written(tmp_path, data.read_bytes()[:-200]): "truncated",
    }
    (other := tmp_path / "other.ptd").write_bytes(data.read_bytes().replace(b"0.bias", b"9.bias"))
    for given, message in {**cases, other: r"'0\.bias' is in none of the \.ptd files"}.items():
        with pytest.raises(exjax.FormatError, match=message):
            exjax.load(path, data=given)
    with pytest.raises(exjax.FormatError, match=r"this is a \.ptd file"):
        exjax.load(data)
    with pytest.raises(exjax.InputError, match="data= takes the path"):
        exjax.load(path, data=3)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([2, 3, 800, 600], "reaches outside its storage"), ([2, 3, -8, 6], "negative"), ([2**30] * 4, "limit")],
)
def test_sizes_outside_their_storage(cnn, tmp_path, sizes, message):
    def edit(plan):
        value = plan.values[plan.inputs[0]]
        value.val = dataclasses.replace(value.val, sizes=sizes)

    with pytest.raises(exjax.FormatError, match=message):
        exjax.load(edited(cnn[0], tmp_path, edit))


def jump(plan, destination):
    plan.values.append(schema.EValue(schema.Bool(False)))
    return schema.Instruction(schema.JumpFalseCall(len(plan.values) - 1, destination))


def test_an_endless_loop_is_refused(cnn, tmp_path):
    with pytest.raises(exjax.UnsupportedError, match="not part of a cond, a map or a scan"):
        exjax.load(edited(cnn[0], tmp_path, lambda plan: plan.chains[0].instructions.append(jump(plan, 0))))


def test_deep_branches_are_refused(cnn, tmp_path):
    def edit(plan, depth=40):
        ends = range(2 * depth, depth, -1)
        plan.chains[0].instructions = [jump(plan, end) for end in (*ends, *reversed(ends))]

    with pytest.raises(exjax.FormatError, match="nest more than 32 deep"):
        exjax.load(edited(cnn[0], tmp_path, edit))
