"""The `hip` backend: AMD GPUs through the HIP runtime, with graphs."""

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from rocm.bindings import hip

from syclone.devices.arguments import get_address
from syclone.devices.backends.stream_runtime import Driver, Handle, StreamRuntime
from syclone.devices.backends.targets import select_hip_target
from syclone.devices.blas.column_major import WORKSPACE_BYTES
from syclone.devices.blas.hipblas import Hipblas
from syclone.devices.compilers import hiprtc
from syclone.devices.compilers.compiler import PerKernelCompiler
from syclone.devices.compilers.program_cache import ProgramCache
from syclone.devices.device import Device
from syclone.devices.info import DeviceInfo
from syclone.devices.tuning.gpu_table import select_tuning
from syclone.errors import DeviceError
from syclone.lang import Buffer, Launch, u8

_DRIVER = Driver(
    "HIP",
    hip,
    "hip",
    {
        "StreamCreate": "StreamCreateWithFlags",
        "EventCreate": "EventCreateWithFlags",
        "GraphInstantiate": "GraphInstantiateWithFlags",
        "MemFreeHost": "HostFree",
    },
    non_blocking_flag=hip.hipStreamNonBlocking,
    no_timing_flag=hip.hipEventDisableTiming,
    relaxed_capture_mode=hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed,
)
_STAGING_BYTES, _STAGING_BUFFER_COUNT = 64 << 10, 64
"""Size and number of the pinned buffers for small uploads."""


def list_devices() -> list[DeviceInfo]:
    try:
        status, count = hip.hipGetDeviceCount()
    except RuntimeError as error:
        raise DeviceError(f"ROCm does not load: {error}") from error
    if status == hip.hipError_t.hipErrorNoDevice:
        return []
    if status:
        raise DeviceError(f"HIP failed with {status.name} in hipGetDeviceCount")
    return sorted(map(_describe_device, range(count)), key=lambda info: info.has_unified_memory)


def _describe_device(index: int) -> DeviceInfo:
    device = _DRIVER("GetDeviceProperties", index)
    return DeviceInfo(
        id=f"hip:{index}",
        name=device.name,
        # Code compiled without a feature suffix, such as `xnack-`, runs in either mode.
        architecture=device.gcnArchName.partition(":")[0],
        driver=f"HIP {_DRIVER('RuntimeGetVersion')}",
        compute_unit_count=device.multiProcessorCount,
        memory=device.totalGlobalMem,
        max_allocation=device.totalGlobalMem,
        local_memory=device.sharedMemPerBlock,
        max_threads=device.maxThreadsPerBlock,
        subgroups=(device.warpSize,),
        kind="integrated" if device.integrated else "discrete",
    )


def _release_handle(index: int, destroy: Any, handle: int) -> None:
    _, previous_index = hip.hipGetDevice()
    hip.hipSetDevice(index)
    destroy(handle)
    hip.hipSetDevice(previous_index)


def create_device(info: DeviceInfo) -> Device:
    tuning = select_tuning("hip", info)
    target = select_hip_target(info.architecture, tuning)
    runtime = HipRuntime(int(info.id.partition(":")[2]))
    compiler = PerKernelCompiler(info.driver, hiprtc.compile_code_object)
    device = Device(
        info, target, tuning, tuning, runtime, ProgramCache(compiler, runtime.load_binary)
    )
    return device.with_blas_libraries(
        Hipblas(runtime.capture_stream, device.alloc(u8, WORKSPACE_BYTES))
    )


class HipRuntime(StreamRuntime):
    driver = _DRIVER

    def __init__(self, device_index: int) -> None:
        self._index = device_index
        super().__init__()
        self._staging_buffers: deque[tuple[Handle, Handle]] = deque()

    def _make_current(self) -> None:
        hip.hipSetDevice(self._index)

    def _get_releaser(self) -> Callable[[Any, int], None]:
        return functools.partial(_release_handle, self._index)

    def _allocate_pinned(self, nbytes: int) -> Any:
        return self._call_driver("HostMalloc", nbytes, hip.hipHostMallocDefault)

    def allocate_memory(self, nbytes: int) -> Handle:
        # hipFree waits for the work that uses the allocation.
        memory = self._wrap_handle(self._call_driver("Malloc", nbytes), _DRIVER["Free"])
        _DRIVER("MemsetD8Async", memory.address, 0, nbytes, self._stream)
        return memory

    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> None:
        """A copy from pageable memory blocks on the stream, so small uploads are staged."""
        if array.nbytes > _STAGING_BYTES:
            return super().upload_async(buffer, array)
        is_full = len(self._staging_buffers) == _STAGING_BUFFER_COUNT
        pinned, event = (
            self._staging_buffers.popleft()
            if is_full
            else self._create_staging_buffer(_STAGING_BYTES)
        )
        self._staging_buffers.append((pinned, event))
        if is_full:
            self._call_driver("EventSynchronize", event.address)
        ctypes.memmove(pinned.address, array.ctypes.data, array.nbytes)
        self._call_driver(
            "MemcpyHtoDAsync", get_address(buffer), pinned.address, array.nbytes, self._stream
        )
        _DRIVER("EventRecord", event.address, self._stream)

    def _get_launch_call(self, launch: Launch, program: Any, overlaps: bool) -> tuple[Any, ...]:
        # Local memory is declared in the kernel, so none is added here.
        sizes = *launch.groups, launch.threads, 1, 1, 0
        return "ModuleLaunchKernel", program, *sizes, self._capture_stream.address
