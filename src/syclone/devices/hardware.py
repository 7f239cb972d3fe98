"""The GPUs that the operating system reports. This reads a few files and loads no driver."""

import contextlib
import functools
import glob
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

VENDORS = {"8086": "Intel", "10de": "NVIDIA", "1002": "AMD"}
"""By PCI vendor id."""
_DISPLAY_CLASS, _ACCELERATOR_CLASS = "0x03", "0x12"
"""AMD's MI300 and later are accelerators. So are Intel's NPUs, which are not GPUs."""
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_INTEL_INTEGRATED_ADDRESS = ":00:02.0"
_DRIVER_FILES = {
    "NVIDIA": ("dev/nvidiactl", "dev/nvgpu", "usr/lib/wsl/lib/libcuda.so*"),
    "Intel": ("usr/lib/wsl/drivers/iigd_dch*",),
}
"""Files that indicate a GPU without a visible PCI bus: in sandboxes, on Jetson and under WSL."""


class Gpu(NamedTuple):
    vendor: str
    identity: str
    """Changes with the GPU model, and with the driver version if the OS reports it."""
    nodes: tuple[Path, ...] = ()
    """The device files that a process must be able to open."""
    is_discrete: bool = False
    """Set only where it is known: for Intel's GPUs on Linux."""
    kernel_driver: str = ""
    bar_bytes: int = 0
    """Its largest PCI BAR, through which the host maps its memory; 0 if it is not known."""


@functools.cache
def list_gpus() -> list[Gpu]:
    if sys.platform == "darwin":
        return [Gpu("Apple", platform.release())] if platform.machine() == "arm64" else []
    return _list_windows_gpus() if sys.platform == "win32" else list_linux_gpus(Path("/"))


def list_linux_gpus(root: Path) -> list[Gpu]:
    gpus: list[Gpu] = []
    for card in sorted(root.glob("sys/bus/pci/devices/*")):
        pci_class = _read_text(card / "class")[:4]
        if pci_class not in (_DISPLAY_CLASS, _ACCELERATOR_CLASS):
            continue
        vendor = VENDORS.get(_read_text(card / "vendor").removeprefix("0x"))
        if vendor and (pci_class == _DISPLAY_CLASS or vendor == "AMD"):
            identity = f"{_read_text(card / 'device')} {_read_text(card / 'driver/module/version')}"
            nodes = [root / "dev/dri" / node.name for node in card.glob("drm/renderD*")]
            if vendor == "NVIDIA":
                nodes = [root / "dev/nvidiactl"]
            is_discrete = vendor == "Intel" and not card.name.endswith(_INTEL_INTEGRATED_ADDRESS)
            driver = (card / "driver").resolve().name if (card / "driver").is_symlink() else ""
            gpus.append(
                Gpu(vendor, identity, tuple(nodes), is_discrete, driver, _read_bar_size(card))
            )
    for vendor, patterns in _DRIVER_FILES.items():
        driver_files = sorted(
            path for pattern in patterns for path in glob.glob(pattern, root_dir=root)
        )
        if driver_files and all(gpu.vendor != vendor for gpu in gpus):
            gpus.append(Gpu(vendor, " ".join(driver_files)))
    return gpus


def _read_bar_size(card: Path) -> int:
    """Return the bytes in the largest BAR. `resource` starts with six rows of: start end flags."""
    rows = [row.split() for row in _read_text(card / "resource").splitlines()[:6]]
    spans = [(int(start, 16), int(end, 16)) for start, end, _ in rows]
    return max((end - start + 1 for start, end in spans if end), default=0)


def _list_windows_gpus() -> list[Gpu]:
    gpus: list[Gpu] = []
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _DISPLAY_ADAPTERS) as adapters:
            for index in range(winreg.QueryInfoKey(adapters)[0]):
                name = winreg.EnumKey(adapters, index)
                # Sibling keys of the adapters lack these values, or are not readable.
                with contextlib.suppress(OSError), winreg.OpenKey(adapters, name) as adapter:
                    device = winreg.QueryValueEx(adapter, "MatchingDeviceId")[0].lower()
                    version = winreg.QueryValueEx(adapter, "DriverVersion")[0]
                    if vendor := VENDORS.get(device.partition("ven_")[2][:4]):
                        gpus.append(Gpu(vendor, f"{device} {version}"))
    return gpus


def get_cpu_fingerprint() -> str:
    """Return the CPU's feature flags, or its model."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return os.environ.get("PROCESSOR_IDENTIFIER", "")


def list_inaccessible_nodes(gpu: Gpu) -> list[Path]:
    """Return the GPU's device files that exist, but that this process may not open."""
    return [node for node in gpu.nodes if node.exists() and not os.access(node, os.R_OK | os.W_OK)]


def _read_text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
