"""The interface that each backend implements: memory, copies and graph replay on one queue."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from syclone.devices.gemm import BlasLibrary, Gemm
from syclone.lang import Buffer, Launch

type Call = Callable[[], None]


class KernelNode(NamedTuple):
    launch: Launch
    program: Any
    """The backend's handle of the loaded kernel."""


class GemmNode(NamedTuple):
    gemm: Gemm
    library: BlasLibrary


type Node = KernelNode | GemmNode


class Runtime(ABC):
    """One in-order queue on a device."""

    @abstractmethod
    def allocate_memory(self, nbytes: int) -> Any:
        """Return a zero-filled allocation, which is freed when it is garbage-collected."""

    @abstractmethod
    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> list[Launch] | None:
        """Enqueue a copy of the current contents of the contiguous `array` to `buffer`.

        A driver that cannot copy unaligned bytes returns launches for them, which the caller runs.
        """

    @abstractmethod
    def download_async(self, buffer: Buffer[Any]) -> Callable[[], NDArray[Any]]:
        """Enqueue a copy to the host. The result waits for only that copy, and returns it."""

    @abstractmethod
    def wait_until_idle(self) -> None:
        """Wait for all enqueued work."""

    @abstractmethod
    def get_free_bytes(self) -> int | None:
        """Return the free memory that the driver reports, or None if it has no such query."""

    @abstractmethod
    def record_graph(self, nodes: Sequence[Node], fast_paths: Collection[str]) -> Call:
        """Return a function that enqueues `nodes`, using no optional feature but `fast_paths`."""
