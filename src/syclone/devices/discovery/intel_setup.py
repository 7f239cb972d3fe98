"""Why Intel's compute runtime on Linux does not list a GPU that is on the PCI bus."""

import contextlib
import platform
from collections.abc import Sequence
from pathlib import Path

from syclone.devices.hardware import Gpu

_MIN_CARD_BYTES = 4 << 30
"""No Arc card has less memory, so a smaller BAR cannot map all of it."""
_ICD_DIRECTORY = Path("/etc/OpenCL/vendors")
_GPU_DRIVER = b"libigdrcl"


def find_remedies(gpus: Sequence[Gpu]) -> list[str]:
    """Return what to do about the causes that the system shows. Empty if it shows none."""
    remedies = []
    # Under the i915 kernel driver, the runtime only warns about a small BAR.
    for gpu in (gpu for gpu in gpus if gpu.is_discrete and gpu.kernel_driver == "xe"):
        if 0 < gpu.bar_bytes < _MIN_CARD_BYTES:
            remedies.append(
                f"the card's PCI BAR is only {gpu.bar_bytes >> 20} MiB, so the runtime ignores it: "
                "enable Resizable BAR and Above 4G Decoding in the firmware settings"
            )
    if _get_ubuntu_codename() == "noble":
        remedies.append(
            "Ubuntu 24.04's own intel-opencl-icd finds no GPU from Battlemage and Lunar Lake on: "
            "install it from ppa:kobuk-team/intel-graphics"
        )
    elif not remedies and _is_driver_installed():
        remedies.append("intel-opencl-icd is installed, but may be older than the GPU: update it")
    return remedies


def _get_ubuntu_codename() -> str | None:
    """Distributions that derive from Ubuntu set this key too."""
    with contextlib.suppress(OSError):
        return platform.freedesktop_os_release().get("UBUNTU_CODENAME")
    return None


def _is_driver_installed() -> bool:
    with contextlib.suppress(OSError):
        return any(_GPU_DRIVER in path.read_bytes() for path in _ICD_DIRECTORY.glob("*.icd"))
    return False
