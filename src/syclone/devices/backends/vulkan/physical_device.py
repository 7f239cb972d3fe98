"""Vulkan properties that wgpu does not expose: memory, sub-group sizes and compute units."""

import ctypes
import functools
import sys
from ctypes import Structure, byref, c_char, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from syclone.errors import DeviceError

_VERSION_1_1 = 1 << 22 | 1 << 12
_DEVICE_LOCAL = 1
_MAX_HEAPS, _MAX_MEMORY_TYPES = 16, 32


def _define_struct(struct_type: int, **fields: Any) -> Any:
    """Return a constructor for a structure with Vulkan's `sType` and `pNext` header."""
    members = [("sType", c_uint32), ("pNext", c_void_p), *fields.items()]
    return functools.partial(type("Struct", (Structure,), {"_fields_": members}), sType=struct_type)


class _Heap(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class _Extension(Structure):
    _fields_ = (("name", c_char * 256), ("version", c_uint32))


_Application = _define_struct(0, names_and_versions=c_uint32 * 7, apiVersion=c_uint32)
_Instance = _define_struct(
    1, flags=c_uint32, pApplicationInfo=c_void_p, layers_and_more=c_uint64 * 4
)
_Properties = _define_struct(
    1000059001,
    **dict.fromkeys(("apiVersion", "driverVersion", "vendorID", "deviceID", "type"), c_uint32),
    deviceName=c_char * 256,
    limits_and_more=c_uint64 * 68,
)
_Subgroups = _define_struct(1000225000, minSize=c_uint32, maxSize=c_uint32, more=c_uint32 * 2)
_COMPUTE_UNIT_STRUCTS = {
    "VK_NV_shader_sm_builtins": _define_struct(
        1000154001, compute_unit_count=c_uint32, warps=c_uint32
    ),
    "VK_AMD_shader_core_properties2": _define_struct(
        1000227000, features=c_uint32, compute_unit_count=c_uint32
    ),
}
_Memory = _define_struct(
    1000059006,
    types=c_uint32 * (1 + 2 * _MAX_MEMORY_TYPES),
    heapCount=c_uint32,
    heaps=_Heap * _MAX_HEAPS,
)
_Budget = _define_struct(1000237000, budget=c_uint64 * _MAX_HEAPS, usage=c_uint64 * _MAX_HEAPS)


@dataclass(frozen=True)
class PhysicalDevice:
    """A `VkPhysicalDevice`."""

    handle: c_void_p
    name: str
    subgroups: tuple[int, ...]
    compute_unit_count: int | None
    has_budget: bool

    def query_memory(self) -> tuple[int, int | None]:
        """Return the total and free bytes of the largest device-local heap."""
        budget = _Budget()
        memory = _Memory(pNext=ctypes.addressof(budget) if self.has_budget else None)
        _get_instance()[0].vkGetPhysicalDeviceMemoryProperties2(self.handle, byref(memory))
        heaps = enumerate(memory.heaps[: memory.heapCount])
        size, i = max((heap.size, i) for i, heap in heaps if heap.flags & _DEVICE_LOCAL)
        return size, budget.budget[i] - budget.usage[i] if self.has_budget else None


def list_physical_devices() -> list[PhysicalDevice]:
    library, instance = _get_instance()
    handles = _enumerate_items(library.vkEnumeratePhysicalDevices, c_void_p, instance)
    return [_describe_device(library, c_void_p(handle)) for handle in handles]


@functools.cache
def _get_instance() -> tuple[ctypes.CDLL, c_void_p]:
    try:
        library = ctypes.CDLL("vulkan-1" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError as error:
        raise DeviceError("the Vulkan loader is not installed") from error
    application, instance = _Application(apiVersion=_VERSION_1_1), c_void_p()
    request = _Instance(pApplicationInfo=ctypes.addressof(application))
    if status := library.vkCreateInstance(byref(request), None, byref(instance)):
        raise DeviceError(f"no Vulkan driver starts (error {status})")
    return library, instance


def _enumerate_items(function: Any, struct_type: Any, *arguments: Any) -> list[Any]:
    count = c_uint32()
    function(*arguments, byref(count), None)
    items = (struct_type * count.value)()
    function(*arguments, byref(count), items)
    return list(items[: count.value])


def _describe_device(library: ctypes.CDLL, handle: c_void_p) -> PhysicalDevice:
    listed = _enumerate_items(
        library.vkEnumerateDeviceExtensionProperties, _Extension, handle, None
    )
    extensions = {extension.name.decode() for extension in listed}
    units = next(
        (
            create_struct()
            for name, create_struct in _COMPUTE_UNIT_STRUCTS.items()
            if name in extensions
        ),
        None,
    )
    # A driver skips a structure that it does not know, which leaves the sizes 0.
    sizes = _Subgroups(pNext=None if units is None else ctypes.addressof(units))
    properties = _Properties(pNext=ctypes.addressof(sizes))
    library.vkGetPhysicalDeviceProperties2(handle, byref(properties))
    return PhysicalDevice(
        handle,
        properties.deviceName.decode(errors="replace"),
        tuple(1 << i for i in range(8) if sizes.minSize <= 1 << i <= sizes.maxSize),
        None if units is None else units.compute_unit_count,
        "VK_EXT_memory_budget" in extensions,
    )
