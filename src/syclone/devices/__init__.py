"""Devices: memory, copies, compilation and kernel launches, independent of any model."""

from syclone.devices.device import Device, GraphNode
from syclone.devices.discovery.selection import open_device
from syclone.devices.gemm import Gemm
from syclone.devices.info import DeviceInfo
from syclone.devices.tuning import Tuning

__all__ = ["Device", "DeviceInfo", "Gemm", "GraphNode", "Tuning", "open_device"]
