"""Fingerprints a backend's environment, and suggests remedies when it fails."""

import contextlib
import ctypes
import functools
import glob
import os
import platform
import sys
from pathlib import Path

from syclone.devices import hardware
from syclone.devices.backends.registry import Backend
from syclone.devices.discovery import intel_setup
from syclone.devices.info import DeviceInfo
from syclone.errors import DeviceError
from syclone.utils.extras import get_install_hint

_LIBRARY_PATH = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"


class UnusableError(DeviceError):
    """A backend or device that cannot be used."""

    def __init__(self, subject: str, cause: str, remedy: str | None = None) -> None:
        super().__init__(f"cannot use {subject}: {cause}" + (f"; {remedy}" if remedy else ""))
        self.subject, self.cause, self.remedy = subject, cause, remedy


@functools.cache
def get_environment_fingerprint(backend: Backend) -> str:
    """Return a string that changes with the backend's hardware, driver, packages and variables.

    It is computed once, as a runtime reads its variables once and may then modify them.
    """
    components: list[object] = [backend, sys.executable, sys.version, platform.release()]
    components += [hardware.get_cpu_fingerprint(), os.environ.get("LD_PRELOAD")]
    components += [
        (gpu, hardware.list_inaccessible_nodes(gpu)) for gpu in list_backend_gpus(backend)
    ]
    names = backend.selector_variables + backend.variable_prefixes
    components += sorted(item for item in os.environ.items() if item[0].startswith(names))
    files = [directory for directory in map(str, sys.path) if directory.endswith("-packages")]
    files += sorted(file for pattern in backend.driver_files for file in glob.glob(pattern))
    for file in [*files, *_find_shadowing_libraries(backend)]:
        with contextlib.suppress(OSError):
            components.append((file, os.stat(file).st_mtime_ns))
    return repr(components)


def list_backend_gpus(backend: Backend) -> list[hardware.Gpu]:
    return [gpu for gpu in hardware.list_gpus() if gpu.vendor in backend.vendors]


def describe_hardware(backend: Backend) -> str:
    """Name the hardware that `backend` supports."""
    if backend.is_fallback:
        return "GPU"
    return f"{' or '.join(backend.vendors)} GPU" if backend.vendors else "CPU"


def diagnose_missing_module(backend: Backend, module: str) -> UnusableError:
    hint = get_install_hint(backend.name if backend.vendors else "")
    return UnusableError(backend.name, f"{module} is missing", hint)


def find_missing_gpu(backend: Backend, listed: list[DeviceInfo]) -> UnusableError | None:
    """Explain a listing that lacks every GPU of the system, or a discrete one beside others."""
    present, listed_gpus = list_backend_gpus(backend), [info for info in listed if info.is_gpu]
    if not listed or (present and not listed_gpus):
        return diagnose_unlisted_device(backend, backend.name, "its runtime finds no GPU")
    if backend.is_fallback or any(name in os.environ for name in backend.selector_variables):
        return None
    # A container sees every card on the bus, but has device files only for its own.
    cards = [gpu for gpu in present if gpu.is_discrete and any(map(Path.exists, gpu.nodes))]
    listed_cards = [info for info in listed_gpus if info.kind == "discrete"]
    if len(listed_gpus) < len(present) and len(listed_cards) < len(cards):
        return diagnose_unlisted_device(
            backend, f"a discrete GPU on {backend.name}", "its runtime does not find it"
        )
    return None


def diagnose_unlisted_device(backend: Backend, subject: str, cause: str) -> UnusableError:
    """Return the error for a device that `backend` does not list."""
    gpus = list_backend_gpus(backend)
    remedies = [
        f"{name}={os.environ[name]!r} may hide it"
        for name in backend.selector_variables
        if name in os.environ
    ]
    remedies += [
        f"join the group that owns {node} (usually render or video) and log in again"
        for gpu in gpus
        for node in hardware.list_inaccessible_nodes(gpu)
    ]
    remedies += _find_shadowing_remedies(backend)
    if subject == "sycl:cpu" and sys.platform == "win32" and ctypes.CDLL("shell32").IsUserAnAdmin():
        remedies.append("do not run as administrator, which hides it")
    if backend.vendors and not gpus:
        cause += f", and the system shows no {describe_hardware(backend)}"
    elif backend.driver and not remedies:
        is_intel = backend.name == "sycl"
        remedies = (is_intel and intel_setup.find_remedies(gpus)) or [f"install {backend.driver}"]
    return UnusableError(subject, cause, "; ".join(remedies) or None)


def diagnose_faulty_device(backend: Backend, subject: str, cause: str, gpu: bool) -> UnusableError:
    """Return the error for a listed device that fails its probe."""
    remedies = _find_shadowing_remedies(backend) or [f"install {backend.driver}"] * gpu
    return UnusableError(subject, cause, "; ".join(remedies) or None)


def _find_shadowing_remedies(backend: Backend) -> list[str]:
    directories = {os.path.dirname(file): file for file in _find_shadowing_libraries(backend)}
    return [
        f"{file} may be of another version: remove its directory from {_LIBRARY_PATH}"
        for file in directories.values()
    ]


def _find_shadowing_libraries(backend: Backend) -> list[str]:
    """Return libraries on the search path, outside `sys.prefix`, that may shadow the wheels'."""
    directories = [
        Path(name) for name in os.environ.get(_LIBRARY_PATH, "").split(os.pathsep) if name
    ]
    return [
        str(directory / name)
        for directory in directories
        if not directory.is_relative_to(sys.prefix)
        for pattern in backend.runtime_libraries
        for name in sorted(glob.glob(pattern, root_dir=directory))
    ]
