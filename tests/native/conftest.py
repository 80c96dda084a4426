import os

import numpy as np
import pytest

from exjax_kernels.native import launch
from tests.native.harness import Emulated, Machine, processor

# One of the first three is this machine as it is. The others have the same instructions, in vectors of other shapes.
TARGETS = os.environ.get("NATIVE_TARGETS", "avx2 avx512 neon").split()


@pytest.fixture(scope="session", autouse=True)
def supported():
    assert launch.why_unavailable() is None


@pytest.fixture(scope="session", params=TARGETS)
def machine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    machine = Emulated(folder) if request.param == "qemu" else Machine(processor(request.param), folder)
    yield machine
    machine.close()


@pytest.fixture(autouse=True)
def quiet_references():
    with np.errstate(all="ignore"):
        yield
