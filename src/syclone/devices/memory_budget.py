"""The memory budget of a device, allowing for unreliable driver reports."""

import contextlib

import psutil

from syclone.devices.device import Device
from syclone.errors import DeviceError

RESERVED_BYTES = 256 << 20
"""Reserved for compiled code, recorded graphs, the BLAS library and weight upload staging."""
_DESKTOP_RESERVE_DIVISOR = 16
"""If the driver reports no free memory, the total divided by this is left for the desktop."""


def estimate_free_bytes(device: Device) -> int | None:
    """Return the free memory, or None if unknown. Drivers may raise, or report 0 or the total."""
    estimates = []
    with contextlib.suppress(DeviceError):
        if (free := device.get_free_bytes()) and 0 < free < device.info.memory:
            estimates.append(free)
    if device.info.has_unified_memory:
        estimates.append(min(device.info.memory, get_available_host_bytes()))
    return min(estimates, default=None)


def get_available_host_bytes() -> int:
    return int(psutil.virtual_memory().available)


def get_available_bytes(device: Device, reserved_host_bytes: int = 0) -> int:
    """Return the bytes available to a model, excluding host memory reserved for other devices."""
    total = device.info.memory
    free = estimate_free_bytes(device) or total - total // _DESKTOP_RESERVE_DIVISOR
    if device.info.has_unified_memory:
        free = min(free, get_available_host_bytes() - reserved_host_bytes)
    return max(0, free - RESERVED_BYTES)
