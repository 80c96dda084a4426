import pytest

from tests.pte.lowering import lower
from tests.pte.models import Cnn, Mlp, build


@pytest.fixture(scope="session")
def cnn(tmp_path_factory):
    """A delegated file, its module and its inputs."""
    module, args = build(Cnn, (2, 3, 8, 6))
    return lower(tmp_path_factory.mktemp("cnn") / "cnn.pte", module, args, xnnpack=True), module, args


@pytest.fixture(scope="session")
def split(tmp_path_factory):
    """A portable file, the .ptd with its weights, its module and its inputs."""
    module, args = build(Mlp, (3, 64))
    path = lower(tmp_path_factory.mktemp("split") / "mlp.pte", module, args, external_constants=True)
    return path, next(path.parent.glob("*.ptd")), module, args
