"""A damaged file loads, compiles and runs, or raises ExjaxError. `make fuzz` is the long run."""

import pytest

from tests.fuzz.seeds import SEEDS, write_seeds
from tests.fuzz.supervisor import fuzz


@pytest.mark.parametrize("reader", SEEDS)
def test_damaged_files_cause_no_fault(reader, tmp_path):
    write_seeds(reader, tmp_path, count=1)
    results = list(fuzz(reader, tmp_path, 0, 150))
    assert [result for result in results if result[1] == "fault"] == []
    assert {outcome for _, outcome, _ in results} == {"refused", "ran", "repeated"}
