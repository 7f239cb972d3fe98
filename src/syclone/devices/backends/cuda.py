"""The `cuda` backend: NVIDIA GPUs through the driver API, with graphs and dependent launch."""

import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from syclone.devices.backends.stream_runtime import Driver, Handle, StreamRuntime
from syclone.devices.backends.targets import select_cuda_target
from syclone.devices.blas.column_major import WORKSPACE_BYTES
from syclone.devices.blas.cublas import Cublas
from syclone.devices.compilers import nvrtc
from syclone.devices.compilers.compiler import PerKernelCompiler
from syclone.devices.compilers.program_cache import ProgramCache
from syclone.devices.device import Device
from syclone.devices.info import DeviceInfo
from syclone.devices.kernel_cache import Binary
from syclone.devices.tuning.gpu_table import select_tuning
from syclone.errors import DeviceError
from syclone.lang import Launch, u8
from syclone.lang.codegen.c.cuda import WARP_SIZE

_MIN_COMPUTE_CAPABILITY = 75
"""The lowest compute capability that NVRTC 13 compiles for."""
_OVERLAP = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_DRIVER = Driver(
    "CUDA",
    cu,
    "cu",
    {},
    non_blocking_flag=cu.CUstream_flags.CU_STREAM_NON_BLOCKING,
    no_timing_flag=cu.CUevent_flags.CU_EVENT_DISABLE_TIMING,
    relaxed_capture_mode=cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
)


def list_devices() -> list[DeviceInfo]:
    try:
        _DRIVER("Init", 0)
    except RuntimeError as error:
        raise DeviceError("the NVIDIA driver is not installed") from error
    return [_describe_device(index) for index in range(_DRIVER("DeviceGetCount"))]


def _describe_device(index: int) -> DeviceInfo:
    device = _DRIVER("DeviceGet", index)

    def get_attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_DRIVER("DeviceGetAttribute", key, device))

    major, minor = divmod(_DRIVER("DriverGetVersion") // 10, 100)
    capability = 10 * get_attribute("COMPUTE_CAPABILITY_MAJOR")
    capability += get_attribute("COMPUTE_CAPABILITY_MINOR")
    memory = _DRIVER("DeviceTotalMem", device)
    return DeviceInfo(
        id=f"cuda:{index}",
        name=_DRIVER("DeviceGetName", 256, device).partition(b"\0")[0].decode(),
        architecture=f"sm_{capability}",
        driver=f"CUDA {major}.{minor}, NVRTC {nvrtc.get_version()}",
        compute_unit_count=get_attribute("MULTIPROCESSOR_COUNT"),
        memory=memory,
        max_allocation=memory,
        local_memory=get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        max_threads=get_attribute("MAX_THREADS_PER_BLOCK"),
        subgroups=(WARP_SIZE,),
        kind="integrated" if get_attribute("INTEGRATED") else "discrete",
    )


@functools.cache
def _get_primary_context(index: int) -> Any:
    return _DRIVER("DevicePrimaryCtxRetain", _DRIVER("DeviceGet", index))


def _release_handle(context: Any, destroy: Any, handle: int) -> None:
    cu.cuCtxPushCurrent(context)
    destroy(handle)
    cu.cuCtxPopCurrent()


def create_device(info: DeviceInfo) -> Device:
    if int(info.architecture.removeprefix("sm_")) < _MIN_COMPUTE_CAPABILITY:
        raise DeviceError(
            f"{info.name} is {info.architecture}; sm_{_MIN_COMPUTE_CAPABILITY} is the minimum"
        )
    tuning = select_tuning("cuda", info)
    target = select_cuda_target(info.architecture, tuning)
    runtime = CudaRuntime(int(info.id.partition(":")[2]))
    programs = ProgramCache(
        PerKernelCompiler(info.driver, nvrtc.compile_cubin), runtime.load_binary
    )
    device = Device(info, target, tuning, tuning, runtime, programs)
    return device.with_blas_libraries(
        Cublas(runtime.capture_stream, device.alloc(u8, WORKSPACE_BYTES))
    )


class CudaRuntime(StreamRuntime):
    driver = _DRIVER

    def __init__(self, device_index: int) -> None:
        self._context = _get_primary_context(device_index)
        super().__init__()
        self._stream = cu.CUstream(self._stream_handle.address)

    def _make_current(self) -> None:
        cu.cuCtxSetCurrent(self._context)

    def _get_releaser(self) -> Callable[[Any, int], None]:
        return functools.partial(_release_handle, self._context)

    def _allocate_pinned(self, nbytes: int) -> Any:
        return self._call_driver("MemAllocHost", nbytes)

    def allocate_memory(self, nbytes: int) -> Handle:
        stream = self._stream_handle

        def free_allocation(pointer: int) -> None:
            cu.cuMemFreeAsync(pointer, stream.address)
            cu.cuStreamSynchronize(stream.address)  # The pool releases memory only on a sync.

        # The driver's pool packs allocations, where cuMemAlloc would round each up to 2 MiB.
        memory = self._wrap_handle(
            self._call_driver("MemAllocAsync", nbytes, self._stream), free_allocation
        )
        _DRIVER("MemsetD8Async", memory.address, 0, nbytes, self._stream)
        return memory

    def load_binary(self, binary: Binary) -> tuple[Any, int]:
        function = super().load_binary(binary)
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _DRIVER("FuncSetAttribute", function, attribute, binary.local_bytes)
        return function, binary.local_bytes

    def _get_launch_call(self, launch: Launch, program: Any, overlaps: bool) -> tuple[Any, ...]:
        function, local_bytes = program
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.groups
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = local_bytes, self._capture_stream.address
        if overlaps:
            overlap = cu.CUlaunchAttribute()
            overlap.id = _OVERLAP
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        return "LaunchKernelEx", config, function
