"""Load Intel's SYCL runtime from its wheels, and bind dpctl's C API."""

import contextlib
import ctypes
import functools
import importlib
import locale
import os
import sys
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_void_p
from pathlib import Path
from types import ModuleType
from typing import Any

from syclone.devices.oneapi.paths import get_linux_driver_path, get_windows_directory
from syclone.errors import DeviceError
from syclone.utils.wheels import find_wheel_file

IS_WINDOWS = sys.platform == "win32"

_SIGNATURES = {
    "DPCTLQueue_SubmitNDRange": [
        *(c_void_p, c_void_p),  # kernel, queue
        *(c_void_p, c_void_p, c_size_t),  # arguments, their types, their count
        *(c_void_p, c_void_p, c_size_t),  # global range, local range, dimensions
        *(c_void_p, c_size_t),  # events to wait for
    ],
    "DPCTLKernelBundle_GetKernel": [c_void_p, c_char_p],
    "DPCTLQueue_Memcpy": [c_void_p, c_void_p, c_void_p, c_size_t],
    "DPCTLQueue_Memset": [c_void_p, c_void_p, c_uint8, c_size_t],
    "DPCTLQueue_Create": [c_void_p, c_void_p, c_void_p, c_int],
    "DPCTLQueue_Delete": [c_void_p],
    "DPCTLEvent_WaitAndThrow": [c_void_p],
    "DPCTLEvent_GetCommandExecutionStatus": [c_void_p],
    "DPCTLEvent_Delete": [c_void_p],
}
ARGUMENT_TYPES = {"i32": 4, "u32": 5, "f32": 8, "pointer": 10}
"""Values of DPCTLKernelArgType."""
_IN_ORDER = 2
"""Of DPCTLQueuePropertyType."""
_COMPLETE = 3
"""Of DPCTLSyclEventStatusType."""
_CAPSULE = b"SyclQueueRef"
_LINUX_DEPENDENCIES = ("libintlc.so.5", "libsvml.so", "libimf.so", "libirng.so", "libtbb.so.12")
"""The wheels' libOpenCL.so.1 and libdnnl.so.3 need these, and have no search path to find them."""
_VISUAL_CPP = ("MSVCP140.dll", "VCRUNTIME140_1.dll")
_VISUAL_CPP_REMEDY = (
    "install Microsoft's Visual C++ Redistributable (winget install Microsoft.VCRedist.2015+.x64)"
)


@functools.cache
def import_dpctl() -> ModuleType:
    """Import dpctl, with the wheel's CPU device visible alongside the system's GPU drivers."""
    driver = find_wheel_file(
        "intel-opencl-rt", "intelocl64.dll" if IS_WINDOWS else "libintelocl.so"
    )
    if IS_WINDOWS:
        _load_on_windows()
    else:
        _load_on_linux()
    if driver:
        # The wheel registers its driver under a nonexistent path. The loader adds the drivers in
        # this variable to the system's.
        icd_files = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
        icd_files.append(driver.name if IS_WINDOWS else str(get_linux_driver_path(driver)))
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(dict.fromkeys(filter(None, icd_files)))
    try:
        importlib.import_module("dpctl.memory")
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        raise DeviceError(f"the SYCL runtime does not load: {error}") from error
    return sys.modules["dpctl"]


def _load_on_linux() -> None:
    """Load `_LINUX_DEPENDENCIES` by path, so that later lookups by name find them."""
    if runtime := find_wheel_file("intel-sycl-rt", "libsycl.so.9"):
        for name in _LINUX_DEPENDENCIES:
            with contextlib.suppress(OSError):  # The library that needs it reports its absence.
                ctypes.CDLL(str(runtime.with_name(name)))


def _load_on_windows() -> None:
    """Preload libraries by path, as Windows does not search the wheels for them by name."""
    if sys.platform == "win32" and (runtime := find_wheel_file("intel-sycl-rt", "sycl9.dll")):
        for name in _VISUAL_CPP:
            try:
                ctypes.CDLL(name)
            except OSError as error:
                raise DeviceError(f"{name} is missing: {_VISUAL_CPP_REMEDY}") from error
        directory = get_windows_directory(runtime.parent)
        if directory != runtime.parent:
            # The runtime still resolves the long path, and throws if the C locale cannot encode it.
            locale.setlocale(locale.LC_CTYPE, ".UTF-8")
        os.add_dll_directory(str(directory))
        ctypes.CDLL(str(directory / runtime.name))
        for name in ("OpenCL.dll", "intelocl64.dll"):
            with contextlib.suppress(OSError):  # A GPU does not need them.
                ctypes.CDLL(str(directory / name))


@functools.cache
def load_dpctl_library() -> ctypes.CDLL:
    """Return dpctl's C library, whose functions accept arguments that were converted in advance."""
    name = "DPCTLSyclInterface.dll" if IS_WINDOWS else "libDPCTLSyclInterface.so"
    library = ctypes.CDLL(str(Path(import_dpctl().__path__[0], name)))
    for function, arguments in _SIGNATURES.items():
        getattr(library, function).argtypes = arguments
        getattr(library, function).restype = c_void_p
    library.DPCTLEvent_GetCommandExecutionStatus.restype = c_int
    return library


def check_event(event: int | None) -> int:
    """Return the event of a submitted command. dpctl reports a failure as a null event."""
    if not event:
        raise DeviceError("the SYCL queue rejected a command")
    return event


class SyclContext:
    """A device's SYCL context. It collects the asynchronous errors of all its queues.

    dpctl's waits swallow SYCL exceptions, and its queues have no asynchronous error handler.
    """

    def __init__(self, device: Any) -> None:
        self._device, self._context = device, import_dpctl().SyclContext(device)
        self._errors: list[int] = []
        self._handler = ctypes.CFUNCTYPE(None, c_int)(self._errors.append)

    def create_queue(self) -> Any:
        """Create an in-order dpctl queue."""
        owners = self._context.addressof_ref(), self._device.addressof_ref()
        reference = load_dpctl_library().DPCTLQueue_Create(*owners, self._handler, _IN_ORDER)
        if not reference:
            raise DeviceError("the SYCL runtime cannot create a queue")
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)
        capsule = signature(("PyCapsule_New", ctypes.pythonapi))(reference, _CAPSULE, None)
        queue = import_dpctl().SyclQueue(capsule)  # dpctl copies the queue.
        load_dpctl_library().DPCTLQueue_Delete(reference)
        return queue

    def finish_event(self, event: int) -> bool:
        """Wait for `event` and delete it. Return whether all commands up to it succeeded."""
        library = load_dpctl_library()
        library.DPCTLEvent_WaitAndThrow(event)
        status = library.DPCTLEvent_GetCommandExecutionStatus(event)
        library.DPCTLEvent_Delete(event)
        return status == _COMPLETE and not self._errors
