"""The host path on Intel's real driver, and the diagnosis of a card that it does not list."""

import json
import platform
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.devices import require_device
from support.fake_host import INJECTED, FakeHost
from support.intel_driver import run_on_null_gpu
from support.tiny_models import write_llama

from syclone.devices import hardware
from syclone.devices.backends.registry import BACKENDS
from syclone.devices.discovery import diagnostics, intel_setup
from syclone.lang import u32

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loader or sysfs")
# glibc overwrites freed memory, so that a use after free crashes instead of going unnoticed.
POISONED_HEAP = {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}


@pytest.mark.parametrize(
    ("target", "architecture", "kind", "has_dpas"),
    [
        ("bmg-g21", "battlemage", "discrete", True),
        ("acm-g10", "alchemist", "discrete", True),
        ("tgllp", "xe-lp", "integrated", False),
    ],
)
def test_a_model_loads_runs_and_loads_again(tmp_path, target, architecture, kind, has_dpas):
    model = write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True)
    output = run_on_null_gpu(target, INJECTED / "null_gpu_session.py", model, **POISONED_HEAP)
    report = json.loads(output.splitlines()[-1])
    assert (report["info"]["architecture"], report["info"]["kind"]) == (architecture, kind)
    assert {"onednn", "direct launches"} <= set(report["fast_paths"])
    assert ("dpas" in report["fast_paths"]) == has_dpas
    assert report["onednn_gemm_count"] > 0 and report["token_counts"] == [4] * 4


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("nvl-s", "nova-lake dpas 16"),
        ("arl-h", "arrow-lake-h dpas 8"),
        ("mtl-h", "meteor-lake None 8"),
    ],
)
def test_features_come_from_the_runtime(target, expected):
    source = """
from syclone.devices.backends.sycl import runtime as sycl
device = sycl.create_device(next(info for info in sycl.list_devices() if info.is_gpu))
print(device.info.architecture, device.tuning.mma_intrinsic, device.tuning.subgroup)
"""
    assert run_on_null_gpu(target, "-c", source).strip() == expected


def test_transfers_are_staged_in_usm_host_memory(monkeypatch):
    """A copy into other host memory blocks on Xe2, which null hardware cannot show."""
    device = require_device("sycl:cpu")
    from syclone.devices.oneapi.loader import load_dpctl_library

    library, host_types = load_dpctl_library(), []
    get_type, enqueue_copy = library["DPCTLUSM_GetPointerType"], library.DPCTLQueue_Memcpy
    get_type.argtypes = enqueue_copy.argtypes[:2]
    context = device.runtime.queue.sycl_context.addressof_ref()

    def record_copy(queue, destination, source, nbytes):
        host_types.append([get_type(pointer, context) for pointer in (destination, source)])
        return enqueue_copy(queue, destination, source, nbytes)

    monkeypatch.setattr(library, "DPCTLQueue_Memcpy", record_copy)
    buffers = [device.put(u32, np.full(4, value, np.uint32)) for value in range(3)]
    results = [device.download_async(buffer) for buffer in buffers]
    # An abandoned download returns its staging buffer to the pool.
    device.download_async(buffers[0])
    arrays = [get_result() for get_result in results]
    del results
    device.download(buffers[0])
    assert [array.tolist() for array in arrays] == [[value] * 4 for value in range(3)]
    usm_device, usm_host = 1, 3
    assert host_types == [[usm_device, usm_host]] * 3 + [[usm_host, usm_device]] * 5


@linux_only
@pytest.mark.parametrize("selector", ["opencl:*", "opencl:cpu"])
def test_the_device_selector_may_name_only_opencl(tmp_path, selector):
    require_device("sycl:cpu")
    source = """
from syclone.devices.backends.sycl import runtime as sycl
device = sycl.create_device(sycl.list_devices()[-1])
print(device.info.id, bool(device.blas.libraries[0]._engine))
"""
    assert (
        FakeHost(tmp_path).run_script(source, ONEAPI_DEVICE_SELECTOR=selector).stdout
        == "sycl:cpu True"
    )


@linux_only
def test_onednn_loads_before_any_opencl_loader(tmp_path):
    """The system's loader, unlike the wheel's, loads none of oneDNN's dependencies."""
    require_device("sycl:cpu")
    source = """
import ctypes
from syclone.devices.oneapi.loader import import_dpctl
from syclone.utils.wheels import find_wheel_file
import_dpctl()
print(bool(ctypes.CDLL(find_wheel_file("onednn", "libdnnl.so.3"))))
"""
    assert FakeHost(tmp_path).run_script(source, ONEAPI_DEVICE_SELECTOR="!*:*").stdout == "True"


def add_card(root, address, kernel_driver, bar_bytes):
    card, node = root / "sys/bus/pci/devices" / address, f"renderD{address[5:7]}"
    (card / "drm" / node).mkdir(parents=True)
    (root / "dev/dri").mkdir(parents=True, exist_ok=True)
    (root / "dev/dri" / node).touch()
    (card / "vendor").write_text("0x8086\n")
    (card / "class").write_text("0x030000\n")
    (card / "driver").symlink_to(f"../../drivers/{kernel_driver}")
    spans = [
        (0xF5 << 24, 16 << 20),
        (0, 1),
        (1 << 38, bar_bytes),
        *[(0, 1)] * 4,
        (1 << 40, 1 << 36),
    ]
    rows = [f"{start:#018x} {start + size - 1:#018x} {0:#018x}\n" for start, size in spans]
    (card / "resource").write_text("".join(rows))


@pytest.fixture
def diagnose(tmp_path, monkeypatch):
    def diagnose_listing(listed_kinds, codename="trixie", is_installed=True):
        monkeypatch.setattr(hardware, "list_gpus", lambda: hardware.list_linux_gpus(tmp_path))
        monkeypatch.setattr(
            platform, "freedesktop_os_release", lambda: {"UBUNTU_CODENAME": codename}
        )
        monkeypatch.setattr(intel_setup, "_ICD_DIRECTORY", tmp_path)
        if is_installed:
            (tmp_path / "intel.icd").write_text("/usr/lib/intel-opencl/libigdrcl.so\n")
        listed = [replace(cpu, kind=kind) for kind in listed_kinds]
        return diagnostics.find_missing_gpu(BACKENDS["sycl"], listed)

    cpu = require_device("cpu").info
    for name in (*BACKENDS["sycl"].selector_variables, "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    return diagnose_listing


@linux_only
@pytest.mark.parametrize(
    ("kernel_driver", "bar_bytes", "codename", "is_installed", "expected"),
    [
        ("xe", 256 << 20, "trixie", True, "the card's PCI BAR is only 256 MiB.*Resizable BAR[^;]*"),
        ("xe", 16 << 30, "noble", True, "Ubuntu 24.04.*ppa:kobuk-team/intel-graphics"),
        ("xe", 256 << 20, "noble", True, ".*Resizable BAR.*ppa:kobuk-team/intel-graphics"),
        ("xe", 16 << 30, "trixie", True, "intel-opencl-icd is installed.*update it"),
        ("i915", 256 << 20, "trixie", False, "install Intel's current graphics driver.*"),
    ],
)
def test_an_unlisted_card_is_diagnosed(
    tmp_path, diagnose, kernel_driver, bar_bytes, codename, is_installed, expected
):
    add_card(tmp_path, "0000:03:00.0", kernel_driver, bar_bytes)
    assert re.fullmatch(expected, diagnose(["cpu"], codename, is_installed).remedy)


@linux_only
def test_an_integrated_gpu_does_not_hide_that_a_card_is_unlisted(tmp_path, diagnose):
    add_card(tmp_path, "0000:00:02.0", "xe", 256 << 20)
    assert diagnose(["integrated", "cpu"]) is None
    assert "BAR" not in diagnose(["cpu"]).remedy
    add_card(tmp_path, "0000:03:00.0", "xe", 256 << 20)
    assert "Resizable BAR" in diagnose(["integrated", "cpu"]).remedy
    assert diagnose(["discrete", "cpu"]) is None  # The integrated GPU is too old for the driver.
