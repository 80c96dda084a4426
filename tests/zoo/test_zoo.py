import pytest

from tests.zoo.cases import MODES, names, recording, speed_marks
from tests.zoo.check import check

CASES = [pytest.param(mode, name, marks=speed_marks(name, mode)) for mode in MODES for name in names(mode)]


@pytest.mark.replay
@pytest.mark.parametrize(("mode", "name"), CASES)
def test_model_matches_pytorch(mode, name, default_xla):
    check(recording(name, mode))
