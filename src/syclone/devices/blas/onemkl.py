"""oneMKL's GEMM on a SYCL queue. It has only a C++ API, which is called by mangled name.

In both C++ ABIs, a reference is a pointer, and a returned event is constructed at a hidden first
argument.
"""

import ctypes
import functools
import os
import sys
from ctypes import c_float, c_int8, c_int64, c_uint64, c_void_p
from typing import Any

from syclone.devices.arguments import to_c_value
from syclone.devices.gemm import Gemm
from syclone.devices.oneapi.loader import IS_WINDOWS, load_dpctl_library
from syclone.devices.runtime import Call
from syclone.errors import DeviceError
from syclone.utils.wheels import find_wheel_file

_NOT_TRANSPOSED, _TRANSPOSED = c_int8(0), c_int8(1)
_STANDARD_MODE = c_uint64(1 << 61)
"""A `compute_mode` that prevents environment variables from lowering the precision."""
_DEPENDENCIES = ("libmkl_core.so.3", "libmkl_tbb_thread.so.3", "libmkl_intel_ilp64.so.3")
_EVENT_BYTES = 16
_NO_EVENTS = (c_void_p * 3)()
"""An empty `std::vector`."""


class _Scalar(ctypes.Structure):
    """A `value_or_pointer<float>`."""

    _fields_ = (("value", c_float), ("pointer", c_void_p))


def get_gemm_symbol(batched: bool, half: bool, windows: bool = IS_WINDOWS) -> str:
    """Return the mangled `oneapi::mkl::blas::row_major::gemm` or `gemm_batch`, for fp32 output."""
    name = "gemm_batch" if batched else "gemm"
    if windows:
        element, sizes = "Vhalf@half_impl@detail@67@" if half else "M", "2" * (1 + batched)
        return (
            f"?{name}@row_major@blas@mkl@oneapi@@YA?AVevent@_V1@sycl@@AEAVqueue@67@W4transpose@34@"
            f"1_J22V?$value_or_pointer@M@34@PEB{element}{sizes}4{sizes}3PEAM{sizes}{'2' * batched}"
            "W4compute_mode@234@AEBV?$vector@Vevent@_V1@sycl@@V?$allocator@Vevent@_V1@sycl@@@std@@"
            "@std@@@Z"
        )
    element, substitution, event = (
        ("NS4_6detail9half_impl4halfE", "E", "I") if half else ("f", "B", "F")
    )
    sizes = "l" * (1 + batched)
    return (
        f"_ZN6oneapi3mkl4blas9row_major{len(name)}{name}ERN4sycl3_V15queueENS0_9transposeES7_lll"
        f"NS0_16value_or_pointerIfEEPK{element}{sizes}"
        f"S{substitution}_{sizes}S9_Pf{sizes}{'l' * batched}"
        f"NS1_12compute_modeERKSt6vectorINS4_5eventESaIS{event}_EE"
    )


def open_onemkl(queue: Any) -> "OneMkl | None":
    """Return the library for a dpctl queue, or None if it is not installed."""
    name = "mkl_sycl_blas.6.dll" if IS_WINDOWS else "libmkl_sycl_blas.so.6"
    path = find_wheel_file("onemkl-sycl-blas", name)
    return OneMkl(str(path), queue) if path else None


@functools.cache
def _load_library(path: str) -> ctypes.CDLL:
    # On Linux, the application must load the dependencies. They are circular, so they need lazy
    # binding, which ctypes does not offer.
    if sys.platform != "win32":
        for name in _DEPENDENCIES:
            file = os.fsencode(find_wheel_file("mkl", name) or name)
            ctypes.CDLL(None).dlopen(file, os.RTLD_LAZY | os.RTLD_GLOBAL)
    return ctypes.CDLL(path)


class OneMkl:
    """Loads the library on first use, so that a device can run without a broken one."""

    name = "onemkl"

    def __init__(self, path: str, queue: Any) -> None:
        self._path, self._queue = path, queue
        self.half = bool(queue.sycl_device.is_gpu and queue.sycl_device.has_aspect_fp16)

    def supports_gemm(self, gemm: Gemm) -> bool:
        # Its GEMM with fp16 output may also accumulate in fp16.
        has_type = not gemm.half or self._queue.sycl_device.has_aspect_fp16
        return has_type and not gemm.half_out and gemm.scales is None

    def bind_gemm(self, gemm: Gemm) -> Call:
        batched = gemm.batch > 1
        function = _load_library(self._path)[get_gemm_symbol(batched, gemm.half)]

        def describe_matrix(buffer: Any, rows: int, stride: int) -> list[Any]:
            return [to_c_value(buffer), c_int64(stride), *[c_int64(rows * stride)] * batched]

        arguments = (
            *(c_void_p(self._queue.addressof_ref()), _NOT_TRANSPOSED, _TRANSPOSED),
            *map(c_int64, (gemm.m, gemm.n, gemm.k)),
            *(
                _Scalar(1),
                *describe_matrix(gemm.a, gemm.m, gemm.k),
                *describe_matrix(gemm.b, gemm.n, gemm.k),
            ),
            *(
                _Scalar(0),
                *describe_matrix(gemm.out, gemm.m, gemm.stride),
                *[c_int64(gemm.batch)] * batched,
            ),
            *(_STANDARD_MODE, _NO_EVENTS),
        )
        runtime = ctypes.CDLL("ucrtbase" if IS_WINDOWS else None)
        allocate, delete = runtime["malloc"], load_dpctl_library().DPCTLEvent_Delete
        allocate.restype = c_void_p

        def enqueue_gemm() -> None:
            event = c_void_p(allocate(_EVENT_BYTES))
            if not event:
                raise DeviceError("out of host memory")
            function(event, *arguments)
            delete(event)

        return enqueue_gemm
