"""One comparison of a device's results with NumPy's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from syclone.devices import Device, GraphNode


@dataclass(frozen=True)
class Check:
    name: str
    """Names the check in progress messages."""
    device: Device
    """The probed device, or a variant of it with a single BLAS library."""
    steps: Sequence[GraphNode]
    verify: Callable[[], None]
    """Downloads the result of `steps`. Raises `DeviceError` if it is wrong."""
    prepare: Callable[[], None] = lambda: None
    """Uploads the inputs that an earlier check overwrites."""
