"""Device selection, with faults injected into real probe processes."""

import importlib.util
import json
import os
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.fake_host import DISCRETE, OPEN_DEVICE_SCRIPT, FakeHost
from support.tiny_models import write_llama

import syclone
from syclone.devices import hardware, open_device
from syclone.devices.backends.registry import BACKENDS
from syclone.devices.discovery import probe_cache, selection
from syclone.devices.discovery.diagnostics import UnusableError
from syclone.utils.extras import get_install_hint

needs_sycl = pytest.mark.skipif(not importlib.util.find_spec("dpctl"), reason="no sycl extra")
# On Windows, Python's own `platform` may start a child.
NO_CHILDREN = """
import sys
def reject_probe(event, details):
    if event == "subprocess.Popen":
        assert sys.platform == "win32" and "syclone.probe" not in str(details[1])
sys.addaudithook(reject_probe)
"""
PRINT_FAST_PATHS = """
import sys
from syclone.devices import open_device
print(open_device(*sys.argv[1:]).fast_paths)
"""
SHORT_TIMEOUT = {"SYCLONE_PROBE_SECONDS": "3"}


@pytest.fixture(scope="module", autouse=True)
def _probed_cpu():
    open_device("cpu")


def test_a_real_device_keeps_all_its_fast_paths(real_device):
    backend = BACKENDS[real_device.info.id.partition(":")[0]]
    assert real_device.fast_paths == backend.open_device(real_device.info).fast_paths


def test_auto_selects_a_real_nvidia_gpu_unless_it_is_hidden(real_device, tmp_path):
    if not real_device.info.id.startswith("cuda"):
        pytest.skip("not an NVIDIA GPU")
    host = FakeHost(tmp_path)
    assert (host.run_open_device().stdout, host.run_open_device().stderr) == (
        real_device.info.id,
        "",
    )
    hidden = host.run_open_device(CUDA_VISIBLE_DEVICES="")
    assert hidden.stdout == "cpu" and "CUDA_VISIBLE_DEVICES=''" in hidden.stderr
    assert "CUDA_VISIBLE_DEVICES=''" in host.run_open_device("cuda", CUDA_VISIBLE_DEVICES="").stderr


def test_with_no_gpu_no_vendor_runtime_is_loaded_and_a_warm_start_has_no_child(tmp_path):
    host = FakeHost(tmp_path, vendors=[])
    host.run_open_device()
    result = host.run_script(
        NO_CHILDREN + OPEN_DEVICE_SCRIPT + "print({'dpctl', 'cuda', 'wgpu'} & set(sys.modules))"
    )
    assert (result.stdout, result.stderr) == ("cpu\nset()", "")


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (["emulated", "cpu", "integrated", "discrete"], "fake:3"),
        (["emulated", "integrated"], "fake:1"),
        (["emulated", "cpu"], "cpu"),
    ],
)
def test_the_order_of_preference(tmp_path, kinds, expected):
    assert (
        FakeHost(tmp_path, gpus=[{"kind": kind} for kind in kinds]).run_open_device().stdout
        == expected
    )


def test_a_gpu_that_no_backend_lists_is_diagnosed_and_never_emulated(tmp_path):
    if hardware.list_gpus():
        pytest.skip("this machine has a GPU")
    result = FakeHost(tmp_path, vendors=["AMD"]).run_open_device()
    assert result.stdout == "cpu"
    line = result.stderr.splitlines()[-1]
    assert line.startswith("cannot use vulkan: ")
    assert "mesa-vulkan-drivers" in line or 'pip install "syclone[vulkan]"' in line


# A listed GPU is its vendor's initial, then "d" or "i" for its kind, then "!" if it is broken.
@pytest.mark.parametrize(
    ("bus", "listed", "expected"),
    [
        ("N", {"cuda": "Nd"}, "cuda:0"),
        ("I", {"sycl": "Ii"}, "sycl:0"),
        ("N", {"cuda": "", "vulkan": "Ne Nd"}, "vulkan:1"),
        ("N", {"cuda": "Nd!", "vulkan": "Nd"}, "vulkan:0"),
        ("N", {"cuda": "Nd!", "vulkan": "Nd! Ne"}, ""),
        ("NN", {"cuda": "Nd Nd!", "vulkan": "Nd Nd"}, "cuda:0"),
        ("NI", {"cuda": "Nd", "sycl": "", "vulkan": "Nd Ii"}, "cuda:0 vulkan:1"),
        ("NI", {"cuda": "", "sycl": "Ii", "vulkan": "Nd Ii"}, "vulkan:0 sycl:0"),
        ("II", {"sycl": "Id! Ii", "vulkan": "Id Ii"}, "vulkan:0 sycl:1"),
        ("I", {"sycl": "Ii!", "vulkan": "Id"}, "vulkan:0"),
        ("A", {"hip": "", "vulkan": "Ad Ad"}, "vulkan:0"),  # two drivers for one card
        ("N", {"cuda": "", "CUDA_VISIBLE_DEVICES": ""}, ""),
    ],
)
def test_vulkan_opens_only_unclaimed_gpus(monkeypatch, bus, listed, expected):
    vendors = {"N": "NVIDIA", "I": "Intel", "A": "AMD"}
    kinds = {"d": "discrete", "i": "integrated", "e": "emulated"}
    cpu = open_device("cpu").info

    def list_devices(backend, retry):  # Querying any other backend fails the test.
        if backend.name == "cpu":
            return [cpu]
        return [
            replace(cpu, id=f"{backend.name}:{i}", name=x, vendor=vendors[x[0]], kind=kinds[x[1]])
            for i, x in enumerate(listed[backend.name].split())
        ]

    def open_probed_device(backend, info, *_):
        if info.name.endswith("!"):
            raise UnusableError(info.id, "it is broken")
        return SimpleNamespace(info=info)

    for name in (name for backend in BACKENDS.values() for name in backend.selector_variables):
        monkeypatch.delenv(name, raising=False)
        if name in listed:
            monkeypatch.setenv(name, listed[name])
    monkeypatch.setattr(hardware, "list_gpus", lambda: [hardware.Gpu(vendors[x], "") for x in bus])
    monkeypatch.setattr(probe_cache, "list_probed_devices", list_devices)
    monkeypatch.setattr(selection, "open_probed_device", open_probed_device)
    assert [device.info.id for device in selection.open_best_devices()] == [
        *expected.split(),
        "cpu",
    ]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("crash listing", "acme: giving up"),
        ("crash running", "it crashed with"),
        ("hang listing", "no answer in 3 s"),
        ("hang launching", "no answer in 3 s"),
        ("hang running", "no answer in 3 s"),
        ("wrong", "wrong results"),
    ],
)
def test_a_broken_driver_falls_back_with_one_warning_and_is_never_loaded(tmp_path, fault, reason):
    host = FakeHost(tmp_path, gpus=[DISCRETE], fault=fault)
    limit = SHORT_TIMEOUT if "hang" in fault else {}
    host.run_open_device("cpu")
    first = host.run_open_device(**limit)
    assert first.stdout == "cpu"
    (line,) = first.stderr.splitlines()
    assert reason in line and line.endswith("install Acme's driver")
    again = host.run_script(
        NO_CHILDREN + OPEN_DEVICE_SCRIPT + "print('fake_backend' in sys.modules)"
    )
    assert (again.stdout, again.stderr) == ("cpu\nFalse", line)


def test_a_named_device_fails_with_the_reason(tmp_path):
    host = FakeHost(tmp_path, gpus=[DISCRETE], fault="wrong")
    result = host.run_cli("run", write_llama(tmp_path / "m.gguf"), "Hi", "--device", "fake")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "cannot use fake:0: it gave wrong results" in line


@pytest.mark.parametrize(
    ("fault", "disabled", "remaining"),
    [("wrong mma", "mma", "['dot4']"), ("crash library", "acmeblas", "['dot4', 'mma']")],
)
def test_only_the_failing_fast_path_is_disabled(tmp_path, fault, disabled, remaining):
    result = FakeHost(tmp_path, gpus=[DISCRETE], fault=fault).run_script(PRINT_FAST_PATHS)
    (line,) = result.stderr.splitlines()
    assert result.stdout == remaining and line.startswith(f"fake:0 runs without {disabled}: it ")


@pytest.mark.parametrize("fault", ["slow compiling", "hang once listing", "hang once running"])
def test_a_healthy_device_keeps_its_fast_paths_despite_the_timeout(tmp_path, fault):
    host = FakeHost(tmp_path, gpus=[DISCRETE], fault=fault)
    for source in PRINT_FAST_PATHS, NO_CHILDREN + PRINT_FAST_PATHS:
        result = host.run_script(source, "fake", **SHORT_TIMEOUT)
        assert (result.stdout, result.stderr) == ("['dot4', 'mma']", "")


def test_a_slow_probe_reports_its_progress(tmp_path):
    host = FakeHost(tmp_path, gpus=[DISCRETE], fault="slow compiling")
    _, stderr = host.start_python("-c", OPEN_DEVICE_SCRIPT).communicate()
    assert re.search(r"probing fake:0: compiling kernels \(\d+ s\)", stderr)


def test_a_fast_path_that_hangs_is_not_probed_at_every_start(tmp_path):
    host = FakeHost(tmp_path, gpus=[DISCRETE], fault="hang mma")

    def open_after(hours, prelude=""):
        clock = f"import time\nnow = time.time() + {hours} * 3600\ntime.time = lambda: now\n"
        return host.run_script(clock + prelude + PRINT_FAST_PATHS, "fake", **SHORT_TIMEOUT)

    first = open_after(0)
    assert first.stdout == "['dot4']" and "without mma: it hung while running" in first.stderr
    assert open_after(0.9, NO_CHILDREN).stdout == "['dot4']"
    # The hang is confirmed, which doubles the lifetime of the cached result.
    assert open_after(1.1).stdout == "['dot4']"
    assert open_after(3, NO_CHILDREN).stdout == "['dot4']"
    host.fix_marker.touch()
    assert open_after(3.2).stdout == "['dot4', 'mma']"


def test_a_timeout_while_opening_does_not_prevent_isolating_a_faulty_path(tmp_path):
    host = FakeHost(tmp_path, gpus=[DISCRETE], fault="hang once opening, wrong mma")
    assert host.run_script(PRINT_FAST_PATHS, "fake", **SHORT_TIMEOUT).stdout == "['dot4']"


def test_a_device_that_hangs_is_not_mistaken_for_its_known_hanging_path(tmp_path):
    host = FakeHost(tmp_path, gpus=[DISCRETE], fault="hang mma")
    assert host.run_script(PRINT_FAST_PATHS, "fake", **SHORT_TIMEOUT).stdout == "['dot4']"
    host.fix_marker.write_text("hang running")
    clock = "import time\nlater = time.time() + 3601\ntime.time = lambda: later"
    result = host.run_script(clock + OPEN_DEVICE_SCRIPT, **SHORT_TIMEOUT)
    assert result.stdout == "cpu" and "cannot use fake:0: it hung" in result.stderr


def test_hidden_gpus(tmp_path):
    host = FakeHost(tmp_path, gpus=[DISCRETE])
    assert host.run_open_device().stdout == "fake:0"
    automatic = host.run_open_device(ACME_VISIBLE="none")
    assert automatic.stdout == "cpu" and "ACME_VISIBLE='none' may hide it" in automatic.stderr
    named = host.run_open_device("fake:0", ACME_VISIBLE="none")
    assert named.returncode and "fake has no device; ACME_VISIBLE='none'" in named.stderr


@pytest.mark.parametrize("trigger", ["new driver", "an hour", "named"])
def test_a_cached_failure_is_retried_after_a_fix(tmp_path, trigger):
    host = FakeHost(tmp_path, gpus=[DISCRETE], fault="crash listing")
    assert host.run_open_device().stdout == "cpu"
    host.fix_marker.touch()
    if trigger == "new driver":
        os.utime(host.driver_file, (1, 1))
    elif trigger == "an hour":
        host.run_script(
            "import time\nlater = time.time() + 3601\ntime.time = lambda: later"
            + OPEN_DEVICE_SCRIPT
        )
    else:
        host.run_open_device("fake")
    assert host.run_open_device().stdout == "fake:0"


def test_the_devices_command(tmp_path):
    gpus = [DISCRETE | {"memory": 3 << 30}]
    host = FakeHost(tmp_path, gpus=gpus, vendors=["Acme", "AMD"], fault="crash running")
    hidden = {"ONEAPI_DEVICE_SELECTOR": "!*:*", "CUDA_VISIBLE_DEVICES": ""}
    hidden |= dict.fromkeys(["HIP_VISIBLE_DEVICES", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"], "-1")
    reports = {x["id"]: x for x in json.loads(host.run_cli("devices", "--json", **hidden).stdout)}
    assert {name: x["usable"] for name, x in reports.items()} == {
        **dict.fromkeys([*BACKENDS, "fake:0"], False),
        "cpu": True,
    }
    assert re.search(r"VK_DRIVER_FILES='-1' may hide it|syclone\[vulkan", reports["vulkan"]["cure"])
    cpu, gpu = reports["cpu"], reports["fake:0"]
    assert 0 < cpu["free_memory"] <= cpu["total_memory"] and cpu["unified_memory"]
    assert cpu["matmul"] == "builtin" and cpu["subgroups"] and cpu["architecture"] and cpu["driver"]
    assert (gpu["total_memory"], gpu["unified_memory"]) == (3 << 30, False)
    assert "crashed" in gpu["reason"] and gpu["cure"] == "install Acme's driver"
    host.fix_marker.touch()
    text = host.run_cli("devices", **hidden).stdout
    assert "Acme 1: usable" in text and "3.0 GiB total" in text and "Intel GPU: not usable" in text


def test_a_missing_extra_is_named(tmp_path):
    (tmp_path / "dpctl.py").write_text("raise ModuleNotFoundError(name='dpctl')")
    host = FakeHost(tmp_path, vendors=["Intel"])
    host.env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), host.env["PYTHONPATH"]])
    result = host.run_open_device(SYCL_TEST=str(tmp_path))
    assert result.stdout == "cpu"
    line = result.stderr.splitlines()[0]
    assert line == f"cannot use sycl: dpctl is missing; {get_install_hint('sycl')}"
    assert line.endswith('pip install "syclone[sycl]"')


@needs_sycl
@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_LIBRARY_PATH")
@pytest.mark.parametrize("foreign", [None, "libsycl.so.7", "libsycl.so.9", "libur_loader.so.0"])
def test_another_oneapi_runs_or_is_named(tmp_path, foreign):
    source = """
from syclone.devices.discovery.probe_cache import Retry, list_probed_devices
from syclone.devices.backends.registry import BACKENDS
print(list_probed_devices(BACKENDS["sycl"], Retry.ALWAYS)[-1].id)
"""
    if foreign:
        (tmp_path / foreign).write_bytes(b"\x7fELF of another version")
    result = FakeHost(tmp_path).run_script(source, LD_LIBRARY_PATH=str(tmp_path) if foreign else "")
    named = f"{tmp_path}/{foreign} may be of another version: remove its directory from LD_"
    assert result.stdout == "sycl:cpu" or named in result.stderr


def test_invalid_device_names_and_timeouts(monkeypatch, tmp_path):
    with pytest.raises(syclone.InputError, match="a device must be a name"):
        open_device(0)
    with pytest.raises(syclone.DeviceError, match="unknown device 'tpu': use auto, cuda"):
        open_device("tpu")
    with pytest.raises(syclone.DeviceError, match="cannot use cpu:7: cpu has cpu"):
        open_device("cpu:7")
    monkeypatch.setenv("SYCLONE_CACHE", str(tmp_path))
    monkeypatch.setenv("SYCLONE_PROBE_SECONDS", "soon")
    with pytest.raises(syclone.InputError, match="SYCLONE_PROBE_SECONDS"):
        open_device("cpu")


@pytest.mark.skipif(sys.platform == "win32", reason="names of PCI devices have colons")
def test_gpus_are_found_in_a_linux_file_system(tmp_path):
    cards = [("0x8086", "0x030000"), ("0x8086", "0x020000"), ("0x1002", "0x038000")]
    cards += [("0x1002", "0x120000"), ("0x8086", "0x120000")]  # An MI300, and an NPU.
    for i, (vendor, kind) in enumerate([*cards, ("0x1a03", "0x030000")]):
        card = tmp_path / f"sys/bus/pci/devices/0000:0{i}:00.0"
        (card / f"drm/renderD{128 + i}").mkdir(parents=True)
        (card / "vendor").write_text(vendor + "\n")
        (card / "class").write_text(kind + "\n")
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    actual = hardware.list_linux_gpus(tmp_path)
    assert [gpu.vendor for gpu in actual] == ["Intel", "AMD", "AMD", "NVIDIA"]
    assert actual[0].nodes == (tmp_path / "dev/dri/renderD128",)


def test_an_inaccessible_device_file_suggests_joining_its_group(tmp_path):
    source = f"""
import os, pathlib
from syclone.devices import hardware
hardware.list_gpus = lambda: [hardware.Gpu("Acme", "", (pathlib.Path(__file__),))]
os.access = lambda *_: False
{OPEN_DEVICE_SCRIPT}"""
    assert "join the group that owns" in FakeHost(tmp_path, gpus=[]).run_script(source).stderr


@pytest.mark.parametrize("trigger", ["handler", "status"])
def test_the_sycl_backend_reports_an_asynchronous_error(real_device, monkeypatch, trigger):
    if not real_device.info.id.startswith("sycl"):
        pytest.skip("not a SYCL device")
    from syclone.devices.backends.sycl import runtime as sycl
    from syclone.devices.oneapi import loader

    context = sycl._get_context(real_device.info.id)
    real_device.wait_until_idle()
    if trigger == "handler":
        context._handler(1)
    else:
        library = loader.load_dpctl_library()
        monkeypatch.setattr(library, "DPCTLEvent_GetCommandExecutionStatus", lambda _: 0)
    try:
        with pytest.raises(syclone.DeviceError, match="failed to finish"):
            real_device.wait_until_idle()
    finally:
        context._errors.clear()
