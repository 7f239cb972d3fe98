"""The OpenCL objects under SYCL's, and the OpenCL calls that dpctl does not wrap.

This module alone uses libsycl's C++ ABI. In both C++ ABIs a reference is a pointer, and a returned
object is constructed at a hidden first argument.
"""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from syclone.devices.oneapi.loader import IS_WINDOWS
from syclone.errors import DeviceError

# The linker's names for the functions behind `sycl::get_native` and `sycl::make_kernel_bundle`.
_SYMBOLS = {
    "context": ("_ZNK4sycl3_V17context9getNativeEv", "?getNative@context@_V1@sycl@@AEBA_KXZ"),
    "device": ("_ZNK4sycl3_V16device9getNativeEv", "?getNative@device@_V1@sycl@@AEBA_KXZ"),
    "queue": ("_ZNK4sycl3_V15queue9getNativeERi", "?getNative@queue@_V1@sycl@@AEBA_KAEAH@Z"),
    "bundle": (
        "_ZN4sycl3_V16detail18make_kernel_bundleEmRKNS0_7contextEbNS0_12bundle_stateENS0_7backendE",
        "?make_kernel_bundle@detail@_V1@sycl@@YA?AV?$shared_ptr@Vkernel_bundle_impl@detail@_V1@sycl"
        "@@@std@@_KAEBVcontext@23@_NW4bundle_state@23@W4backend@23@@Z",
    ),
}
_EXECUTABLE_STATE, _OPENCL_BACKEND = 2, 1
"""Values of `sycl::bundle_state` and `sycl::backend`."""
_DEVICE_EXTENSIONS, _DEVICE_PLATFORM, _DEVICE_HOST_UNIFIED_MEMORY = 0x1030, 0x1031, 0x1035
_DEVICE_IP_VERSION_INTEL = 0x4250
_POINTER_RESULTS = (
    "clCreateKernel",
    "clCreateProgramWithBinary",
    "clCreateProgramWithSource",
    "clGetExtensionFunctionAddressForPlatform",
)


class GpuProperties(NamedTuple):
    """What the OpenCL driver reports of an Intel GPU, and dpctl does not."""

    ip_version: tuple[int, int, int]
    """The architecture, release and revision; zeros if the driver does not report them."""
    has_unified_memory: bool
    extensions: frozenset[str]


@functools.cache
def load_opencl() -> ctypes.CDLL:
    """Return the OpenCL loader, which the SYCL runtime has loaded already."""
    library = ctypes.CDLL("OpenCL.dll" if IS_WINDOWS else "libOpenCL.so.1")
    for name in _POINTER_RESULTS:
        getattr(library, name).restype = c_void_p
    return library


def check_status(status: int) -> None:
    if status:
        raise DeviceError(f"the SYCL device's driver failed with OpenCL error {status}")


def create_object(function: Any, *arguments: Any) -> c_void_p:
    """Call an OpenCL constructor, whose last parameter receives the status."""
    handle = c_void_p(function(*arguments, byref(status := c_int())))
    check_status(status.value)
    return handle


def query_info(function: Any, *arguments: Any) -> bytes:
    """Call a `clGet*Info` function for a value of any size. Return b"" if the key is unknown."""
    if function(*arguments, c_size_t(0), None, byref(size := c_size_t())):
        return b""
    value = ctypes.create_string_buffer(size.value)
    check_status(function(*arguments, size, value, None))
    return value.raw


def get_native_handle(kind: str, owner: Any) -> c_void_p:
    """Return a new reference to the OpenCL object under a dpctl "context", "device" or "queue"."""
    extra_arguments = [byref(c_int())] * (kind == "queue")
    return c_void_p(_get_symbol(kind)(c_void_p(owner.addressof_ref()), *extra_arguments))


def wrap_program(program: c_void_p, context: Any) -> "ctypes.Array[c_void_p]":
    """Return a `sycl::kernel_bundle` (one `std::shared_ptr`) for a built program, never freed."""
    bundle = (c_void_p * 2)()
    owner = c_void_p(context.addressof_ref())
    _get_symbol("bundle")(bundle, program, owner, True, _EXECUTABLE_STATE, _OPENCL_BACKEND)
    return bundle


def query_gpu_properties(device: Any) -> GpuProperties:
    """Query the driver of a dpctl device."""
    version = int.from_bytes(_query_device(device, _DEVICE_IP_VERSION_INTEL), "little")
    return GpuProperties(
        (version >> 22, version >> 14 & 0xFF, version & 0x3F),
        any(_query_device(device, _DEVICE_HOST_UNIFIED_MEMORY)),
        frozenset(_query_device(device, _DEVICE_EXTENSIONS).rstrip(b"\0").decode().split()),
    )


def get_extension_function(device: Any, name: str, *argument_types: Any) -> Any:
    """Return a function of a dpctl device's platform. It returns a status."""
    platform = c_void_p.from_buffer_copy(_query_device(device, _DEVICE_PLATFORM))
    address = load_opencl().clGetExtensionFunctionAddressForPlatform(platform, name.encode())
    if not address:
        raise DeviceError(f"the driver has no {name}")
    return ctypes.CFUNCTYPE(c_int, *argument_types)(address)


def _query_device(device: Any, key: int) -> bytes:
    return query_info(load_opencl().clGetDeviceInfo, get_native_handle("device", device), key)


@functools.cache
def _get_symbol(name: str) -> Any:
    library = ctypes.CDLL("sycl9.dll" if IS_WINDOWS else "libsycl.so.9")
    function = library[_SYMBOLS[name][IS_WINDOWS]]
    function.restype = c_void_p
    return function
