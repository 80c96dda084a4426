import pytest

from tests.zoo.cases import MODES, names, recording
from tests.zoo.check import check


@pytest.mark.replay
@pytest.mark.parametrize(("mode", "name"), [(mode, name) for mode in MODES for name in names(mode)])
def test_model_matches_pytorch(mode, name):
    check(recording(name, mode))
