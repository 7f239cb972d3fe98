"""The properties of a device, as its driver reports them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DeviceInfo:
    id: str
    name: str
    architecture: str
    driver: str
    compute_unit_count: int
    """Streaming multiprocessors, Xe cores or CPU threads."""
    memory: int
    max_allocation: int
    local_memory: int
    max_threads: int
    subgroups: tuple[int, ...]
    kind: Literal["discrete", "integrated", "cpu", "emulated"] = "cpu"
    """`emulated` is a software implementation of a GPU."""
    vendor: str = ""
    """The GPU vendor. Set only by backends that support several vendors."""
    has_dpas: bool = False
    """Whether an Intel GPU's runtime reports XMX matrix units."""

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("discrete", "integrated")

    @property
    def has_unified_memory(self) -> bool:
        """Whether it shares the host's memory."""
        return self.kind != "discrete"
