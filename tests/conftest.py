import functools
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
from support.devices import require_device
from support.emulated_devices import GPU_TABLE_ROWS
from support.hf_checkpoints import build_tiny_checkpoint
from support.intel_driver import INTEL_DRIVER

from syclone.devices.backends.registry import BACKENDS

REAL_DEVICES = ["cpu", "sycl:cpu", "sycl:0", "cuda", "hip", "vulkan"]
DEFAULT_EMULATED_DEVICES = ["alchemist", "ponte-vecchio", "turing", "cdna"]
"""One row for each sub-group size runs every test."""
_OTHER_ROWS = [name for name in GPU_TABLE_ROWS if name not in DEFAULT_EMULATED_DEVICES]
# Background jobs ignore SIGINT, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PATH"] = os.pathsep.join([str(INTEL_DRIVER / "bin"), os.environ["PATH"]])


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow combinations")


def pytest_collection_modifyitems(config, items):
    """Deselect tests marked `thorough`: on the devices that the mark names, or else on all."""

    def is_slow(item):
        values = getattr(getattr(item, "callspec", None), "params", {}).values()
        names = {value for value in values if isinstance(value, str)}
        return any(not mark.args or names & {*mark.args} for mark in item.iter_markers("thorough"))

    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


def _group_by_device(names, *marks):
    """Tests of one device go to one worker, which then compiles each kernel once."""
    return [pytest.param(name, marks=[pytest.mark.xdist_group(name), *marks]) for name in names]


@pytest.fixture(
    scope="session",
    params=_group_by_device([*REAL_DEVICES, *DEFAULT_EMULATED_DEVICES])
    + _group_by_device(_OTHER_ROWS, pytest.mark.thorough),
)
def device(request):
    """Each real device, and each emulated GPU."""
    return require_device(request.param)


@pytest.fixture(scope="session", params=_group_by_device(REAL_DEVICES))
def real_device(request):
    """Each real device, as `open_device` returns it."""
    return require_device(request.param)


@pytest.fixture(scope="session", params=_group_by_device(GPU_TABLE_ROWS))
def table_row(request):
    """An emulated GPU for each row of the GPU table."""
    return require_device(request.param)


@pytest.fixture(scope="session")
def vulkan():
    return require_device("vulkan")


@pytest.fixture(scope="session", params=["vulkan", "vulkan-narrow"])
def shader_device(request, vulkan):
    """The second variant has several sub-groups per hardware one (Intel), and Metal's stores."""
    if request.param == "vulkan":
        return vulkan
    narrow = BACKENDS["vulkan"].open_device(replace(vulkan.info, subgroups=(4,)))
    return narrow.disable_features(["component_stores"])


@pytest.fixture(autouse=True)
def _skip_slow_tests_on_emulated_gpus(request):
    """The marked tests would take many minutes. `test_vulkan.py` has short versions of them."""
    is_slow = request.node.get_closest_marker("slow_on_emulated_gpu")
    if is_slow and request.getfixturevalue("real_device").info.kind == "emulated":
        pytest.skip("too slow on an emulated GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def tiny_checkpoints(tmp_path_factory):
    """A cached function from a family's name to its tiny checkpoint."""
    directory = tmp_path_factory.mktemp("checkpoints")
    return functools.cache(lambda name: build_tiny_checkpoint(name, directory))
