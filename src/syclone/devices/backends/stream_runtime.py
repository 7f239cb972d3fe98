"""The runtime that CUDA and HIP share: one stream, with steps captured as graphs."""

import ctypes
import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from syclone.devices.arguments import get_address, to_c_value
from syclone.devices.kernel_cache import Binary
from syclone.devices.runtime import Call, KernelNode, Node, Runtime
from syclone.errors import DeviceError
from syclone.lang import Buffer, Launch
from syclone.lang.codegen.c.writer import get_entry_point_name


@dataclass(frozen=True)
class Driver:
    """A vendor's bindings. Functions are looked up by their CUDA names, without the prefix."""

    title: str
    module: ModuleType
    prefix: str
    aliases: Mapping[str, str]
    non_blocking_flag: Any
    """Creates a stream that does not synchronize with the default stream."""
    no_timing_flag: Any
    """Creates an event without a timestamp."""
    relaxed_capture_mode: Any
    """The capture mode that permits other driver calls during a capture."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self.module, self.prefix + self.aliases.get(name, name))

    def __call__(self, name: str, *args: Any) -> Any:
        status, *results = (function := self[name])(*args)
        if status:
            raise DeviceError(f"{self.title} failed with {status.name} in {function.__name__}")
        return results[0] if len(results) == 1 else results


@dataclass(eq=False)
class Handle:
    """A driver object or allocation, which is released when this is garbage-collected."""

    address: int


class StreamRuntime(Runtime):
    driver: ClassVar[Driver]

    def __init__(self) -> None:
        """Create the streams. `_make_current` must already work."""
        flags, destroy = self.driver.non_blocking_flag, self.driver["StreamDestroy"]
        self._stream_handle = self._wrap_handle(self._call_driver("StreamCreate", flags), destroy)
        self._stream: Any = self._stream_handle.address
        # Graphs are captured on a separate stream, so the main one can be synchronized meanwhile.
        self._capture_stream = self._wrap_handle(self.driver("StreamCreate", flags), destroy)
        self._readback_buffers: dict[int, list[tuple[Handle, Handle]]] = {}

    @property
    def capture_stream(self) -> int:
        """The stream on which a BLAS library must enqueue its calls."""
        return self._capture_stream.address

    def download_async(self, buffer: Buffer[Any]) -> Callable[[], NDArray[Any]]:
        pool = self._readback_buffers.setdefault(buffer.nbytes.bit_length(), [])
        pinned, event = (
            pool.pop() if pool else self._create_staging_buffer(1 << buffer.nbytes.bit_length())
        )
        self._call_driver(
            "MemcpyDtoHAsync", pinned.address, get_address(buffer), buffer.nbytes, self._stream
        )
        self.driver("EventRecord", event.address, self._stream)

        @functools.cache
        def get_result() -> NDArray[Any]:
            self._call_driver("EventSynchronize", event.address)
            array = np.empty(buffer.size, buffer.dtype.numpy)
            ctypes.memmove(array.ctypes.data, pinned.address, buffer.nbytes)
            pool.append((pinned, event))
            return array

        return get_result

    def wait_until_idle(self) -> None:
        self._call_driver("StreamSynchronize", self._stream)

    def get_free_bytes(self) -> int:
        return int(self._call_driver("MemGetInfo")[0])

    def _call_driver(self, name: str, *args: Any) -> Any:
        """Call the driver with this device current, as any thread may be the caller."""
        self._make_current()
        return self.driver(name, *args)

    def _wrap_handle(self, raw: Any, destroy: Callable[[int], Any]) -> Handle:
        handle = Handle(int(raw))
        weakref.finalize(handle, self._get_releaser(), destroy, handle.address).atexit = False
        return handle

    def _create_staging_buffer(self, nbytes: int) -> tuple[Handle, Handle]:
        """Return pinned host memory for a copy, and an event for the copy's completion."""
        driver = self.driver
        pinned = self._wrap_handle(self._allocate_pinned(nbytes), driver["MemFreeHost"])
        return pinned, self._wrap_handle(
            driver("EventCreate", driver.no_timing_flag), driver["EventDestroy"]
        )

    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> None:
        # The driver has read pageable memory by the time this returns.
        self._call_driver(
            "MemcpyHtoDAsync", get_address(buffer), array.ctypes.data, array.nbytes, self._stream
        )

    def load_binary(self, binary: Binary) -> Any:
        module = self._call_driver("ModuleLoadData", binary.code)
        return self.driver("ModuleGetFunction", module, get_entry_point_name(binary.name).encode())

    def record_graph(self, nodes: Sequence[Node], fast_paths: Collection[str]) -> Call:
        self._make_current()
        driver, capture = self.driver, self._capture_stream.address
        can_overlap = "wait_for_previous" in fast_paths
        calls = [
            self._bind_kernel(node.launch, node.program, overlaps=can_overlap and index > 0)
            if isinstance(node, KernelNode)
            else node.library.bind_gemm(node.gemm)
            for index, node in enumerate(nodes)
        ]
        driver("StreamBeginCapture", capture, driver.relaxed_capture_mode)
        try:
            for call in calls:
                call()
        finally:
            graph = self._wrap_handle(driver("StreamEndCapture", capture), driver["GraphDestroy"])
        executable = self._wrap_handle(
            driver("GraphInstantiate", graph.address, 0), driver["GraphExecDestroy"]
        )

        def replay_graph(_keep_alive: Sequence[Node] = nodes) -> None:
            self._call_driver("GraphLaunch", executable.address, self._stream)

        return replay_graph

    def _bind_kernel(self, launch: Launch, program: Any, overlaps: bool) -> Call:
        name, *leading_arguments = self._get_launch_call(launch, program, overlaps)
        values = [to_c_value(argument) for argument in launch.arguments]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))

        def enqueue_kernel(_keep_alive: list[Any] = values) -> None:
            self.driver(name, *leading_arguments, ctypes.addressof(table), 0)

        return enqueue_kernel

    @abstractmethod
    def _make_current(self) -> None: ...

    @abstractmethod
    def _get_releaser(self) -> Callable[[Any, int], None]:
        """Return a function of (destroy, handle). It must not reference this runtime.

        The garbage collector may call it while another device is current.
        """

    @abstractmethod
    def _allocate_pinned(self, nbytes: int) -> Any:
        """Allocate pinned host memory."""

    @abstractmethod
    def _get_launch_call(self, launch: Launch, program: Any, overlaps: bool) -> tuple[Any, ...]:
        """Return the launch function's name, and its arguments before the kernel's own.

        `overlaps` permits the kernel to start before the previous one finishes.
        """
