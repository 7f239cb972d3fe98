"""The GPUs that wgpu exposes through Vulkan, or through Metal on macOS."""

import contextlib
import functools
import os
import sys
from dataclasses import dataclass
from typing import Any, Literal

import psutil
from wgpu.backends.wgpu_native import extras, gpu

from syclone.devices.backends.vulkan.physical_device import PhysicalDevice, list_physical_devices
from syclone.devices.hardware import VENDORS
from syclone.devices.info import DeviceInfo

METAL = sys.platform == "darwin"
_BACKEND = "Metal" if METAL else "Vulkan"
_KINDS: dict[str, Literal["discrete", "emulated"]] = {"DiscreteGPU": "discrete", "CPU": "emulated"}
_DEFAULT_COMPUTE_UNITS = {"discrete": 64, "integrated": 16, "emulated": 4}
"""Used if the driver does not report a count. Only grid sizes depend on it."""
_MAX_ALLOCATION = (1 << 31) - 16
"""Shaders address a buffer within its allocation by an i32 offset."""


@dataclass(frozen=True)
class Adapter:
    info: DeviceInfo
    raw: Any
    physical: PhysicalDevice | None
    """None on a Mac."""


@functools.cache
def get_adapters() -> dict[str, Adapter]:
    """Return the adapters by device id, numbered in the drivers' order."""
    if sys.platform == "linux" and not {"XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT"} & {*os.environ}:
        # Without a desktop session, Mesa's device selection layer only prints errors.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    physicals = [] if METAL else list_physical_devices()
    with contextlib.suppress(RuntimeError):  # The application may have started wgpu itself.
        extras.set_instance_extras(backends=[_BACKEND], flags=[])
    adapters: dict[str, Adapter] = {}
    for raw in gpu.enumerate_adapters_sync():
        if raw.info["backend_type"] == _BACKEND:
            physical = next((x for x in physicals if x.name == raw.info["device"]), None)
            if physical:
                physicals.remove(physical)
            if physical or METAL:
                name = f"vulkan:{len(adapters)}"
                adapters[name] = Adapter(describe_adapter(name, raw, physical), raw, physical)
    return adapters


def describe_adapter(name: str, raw: Any, physical: PhysicalDevice | None) -> DeviceInfo:
    """`physical` is None for a Metal adapter."""
    properties, limits = raw.info, raw.limits
    kind = _KINDS.get(properties["adapter_type"]) or "integrated"
    if physical:
        vendor = VENDORS.get(f"{properties['vendor_id']:04x}", "")
        memory = physical.query_memory()[0]
        subgroups = physical.subgroups
        units = physical.compute_unit_count
    else:  # Apple's GPUs have 32 lanes, and Metal lets them use two thirds of the memory or more.
        vendor = "Apple" if properties["device"].startswith("Apple") else ""
        memory, units = psutil.virtual_memory().total * 2 // 3, None
        subgroups = (32,) if vendor else (4, 8, 16, 32, 64)
    max_binding_bytes = min(
        limits["max-buffer-size"], limits["max-storage-buffer-binding-size"], memory
    )
    model = f"{vendor} {properties['device_id']:04x}".strip().lower() if physical else "metal"
    return DeviceInfo(
        id=name,
        name=properties["device"],
        architecture="cpu" if kind == "emulated" else model,
        driver=f"{_BACKEND}, {properties['vendor']} {properties['description']}".strip(" ,"),
        compute_unit_count=units or _DEFAULT_COMPUTE_UNITS[kind],
        memory=memory,
        max_allocation=min(max_binding_bytes, _MAX_ALLOCATION) // 16 * 16,
        local_memory=limits["max-compute-workgroup-storage-size"],
        max_threads=min(
            limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
        ),
        subgroups=subgroups if "subgroup" in raw.features else (),
        kind=kind,
        vendor=vendor,
    )
