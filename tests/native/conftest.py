import numpy as np
import pytest

from exjax_kernels.native.runtime import launch
from tests.native.harness import TARGETS, Emulated, Machine, new_process, processor


@pytest.fixture(scope="session", autouse=True)
def supported():
    assert launch.why_unavailable() is None


@pytest.fixture(scope="session", params=TARGETS)
def machine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    is_emulated, has_dot = request.param.startswith("qemu"), request.param != "qemu-without-dot"
    machine = Emulated(folder, has_dot) if is_emulated else Machine(processor(request.param), folder)
    yield machine
    machine.close()


@pytest.fixture(scope="session")
def call():
    with new_process() as call:
        yield call


@pytest.fixture(autouse=True)
def quiet_references():
    with np.errstate(all="ignore"):
        yield
