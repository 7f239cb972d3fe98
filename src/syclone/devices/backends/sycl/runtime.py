"""Runs OpenCL C in SYCL kernel bundles, on an in-order queue with USM memory."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from syclone.devices.arguments import to_c_value
from syclone.devices.backends.sycl.direct_queue import DirectQueue
from syclone.devices.backends.sycl.transfers import Transfers
from syclone.devices.backends.targets import select_sycl_target
from syclone.devices.blas.onednn import open_onednn
from syclone.devices.blas.onemkl import open_onemkl
from syclone.devices.blas.policy import BlasPolicy
from syclone.devices.compilers.opencl import LoadedKernel, OpenClCompiler
from syclone.devices.compilers.program_cache import ProgramCache
from syclone.devices.device import INTEGER_WEIGHTS, Device
from syclone.devices.info import DeviceInfo
from syclone.devices.oneapi.loader import (
    ARGUMENT_TYPES,
    SyclContext,
    check_event,
    import_dpctl,
    load_dpctl_library,
)
from syclone.devices.oneapi.opencl import query_gpu_properties
from syclone.devices.runtime import Call, KernelNode, Node, Runtime
from syclone.devices.tuning import Tuning
from syclone.devices.tuning.gpu_table import find_intel_architecture, select_tuning
from syclone.devices.tuning.presets import create_cpu_tuning
from syclone.errors import DeviceError
from syclone.lang import Buffer, Launch, u8

_ENGINES_PER_CORE = 8
"""A GPU reports vector engines as its compute units. A work-group runs on a core of 8 or 16."""
_DIRECT_LAUNCHES = "direct launches"
_MARKER_BYTES = 16
_DPAS_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"


@functools.cache
def _get_dpctl_devices() -> dict[str, Any]:
    """Return Intel's GPUs, largest first, and the CPU. Only OpenCL devices can build OpenCL C."""
    devices = [
        d for d in import_dpctl().get_devices(backend="opencl") if "Intel" in d.sycl_platform.vendor
    ]
    gpus = sorted((d for d in devices if d.is_gpu), key=lambda d: -d.max_compute_units)
    cpus = [device for device in devices if device.is_cpu]
    devices_by_id = {f"sycl:{i}": gpu for i, gpu in enumerate(gpus)}
    return devices_by_id | ({"sycl:cpu": cpus[0]} if cpus else {})


def list_devices() -> list[DeviceInfo]:
    """Discrete GPUs first: a small card may have fewer engines than the integrated GPU."""
    devices = [_describe_device(name, device) for name, device in _get_dpctl_devices().items()]
    return sorted(devices, key=lambda info: info.has_unified_memory)


def _describe_device(name: str, device: Any) -> DeviceInfo:
    info = DeviceInfo(
        id=name,
        name=device.name.strip(),
        architecture="cpu",
        driver=device.driver_version,
        compute_unit_count=device.max_compute_units,
        memory=device.global_mem_size,
        max_allocation=device.max_mem_alloc_size,
        local_memory=device.local_mem_size,
        max_threads=device.max_work_group_size,
        subgroups=tuple(device.sub_group_sizes),
    )
    if device.is_cpu:
        return info
    properties = query_gpu_properties(device)
    return replace(
        info,
        architecture=find_intel_architecture(*properties.ip_version[:2]).name,
        compute_unit_count=max(1, info.compute_unit_count // _ENGINES_PER_CORE),
        kind="integrated" if properties.has_unified_memory else "discrete",
        has_dpas=_DPAS_EXTENSION in properties.extensions,
    )


@functools.cache
def _get_context(name: str) -> SyclContext:
    return SyclContext(_get_dpctl_devices()[name])


@dataclass(eq=False)
class _Allocation:
    address: int


def _wait_before_free(direct: DirectQueue, allocation: Any) -> None:
    direct.wait_until_idle()
    allocation.sycl_queue.wait()


def create_device(info: DeviceInfo, tuning: Tuning | None = None) -> Device:
    device = _get_dpctl_devices()[info.id]
    if tuning is None:
        lane_count = max(8, device.native_vector_width_float)
        tuning = create_cpu_tuning(lane_count) if device.is_cpu else select_tuning("sycl", info)
    runtime = SyclRuntime(info.id)
    compiler = OpenClCompiler(runtime.queue)
    onednn, onemkl = open_onednn(runtime.queue), open_onemkl(runtime.queue)
    # On a CPU, dequantized weights stay in the cache, so integer weights would gain nothing.
    features = (_DIRECT_LAUNCHES, *[INTEGER_WEIGHTS] * bool(onednn and device.is_gpu))
    blas = BlasPolicy(tuple(library for library in (onednn, onemkl) if library))
    target = select_sycl_target(info.architecture, tuning)
    programs = ProgramCache(compiler, compiler.load_kernel)
    return Device(info, target, tuning, tuning, runtime, programs, blas, features)


class SyclRuntime(Runtime):
    def __init__(self, device_id: str) -> None:
        self._device_id = device_id
        self.queue = _get_context(device_id).create_queue()
        """The dpctl queue."""
        self._queue_ref = self.queue.addressof_ref()
        self._direct = DirectQueue(self.queue)
        self._library = load_dpctl_library()
        self._transfers = Transfers(_get_context(device_id), self.queue)
        self._marker: Buffer[u8] = Buffer(u8, self.allocate_memory(_MARKER_BYTES), 1)

    def download_async(self, buffer: Buffer[Any]) -> Callable[[], NDArray[Any]]:
        return self._transfers.download_async(buffer)

    def wait_until_idle(self) -> None:
        # Unlike a wait on the queue, a download reports a failure.
        self._transfers.download_async(self._marker)()

    def get_free_bytes(self) -> None:
        return None  # dpctl can query only Level Zero, not OpenCL.

    def allocate_memory(self, nbytes: int) -> _Allocation:
        try:
            usm = import_dpctl().memory.MemoryUSMDevice(nbytes, alignment=256, queue=self.queue)
        except import_dpctl().memory.USMAllocationError as error:
            raise DeviceError(f"{self._device_id} cannot allocate {nbytes:,} bytes") from error
        memory = _Allocation(usm.__sycl_usm_array_interface__["data"][0])
        # The finalizer holds the allocation, which is thus freed only once the queue is idle.
        weakref.finalize(memory, _wait_before_free, self._direct, usm)
        event = self._library.DPCTLQueue_Memset(self._queue_ref, memory.address, 0, nbytes)
        self._library.DPCTLEvent_Delete(check_event(event))
        return memory

    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> None:
        self._transfers.upload_async(buffer, array)

    def record_graph(self, nodes: Sequence[Node], fast_paths: Collection[str]) -> Call:
        direct = _DIRECT_LAUNCHES in fast_paths and all(
            isinstance(node, KernelNode) for node in nodes
        )
        bind_kernel = self._direct.bind_kernel if direct else self._bind_kernel
        calls = [
            bind_kernel(node.launch, node.program)
            if isinstance(node, KernelNode)
            else node.library.bind_gemm(node.gemm)
            for node in nodes
        ]

        def replay_graph(_keep_alive: Sequence[Node] = nodes) -> None:
            if direct != self._direct.is_active:  # The two paths are not ordered with each other.
                self.wait_until_idle()
                self._direct.is_active = direct
            for call in calls:
                call()

        return replay_graph

    def _bind_kernel(self, launch: Launch, kernel: LoadedKernel) -> Call:
        values = [to_c_value(argument) for argument in launch.arguments]
        kinds = ["pointer" if isinstance(x, Buffer) else x.dtype.name for x in launch.arguments]
        # A pointer is passed as itself, and a scalar by its address.
        table = [
            value.value if kind == "pointer" else ctypes.addressof(value)
            for value, kind in zip(values, kinds, strict=True)
        ]
        x, y, z = launch.groups
        arguments = (
            *(kernel.sycl_kernel, self._queue_ref),
            (ctypes.c_void_p * len(table))(*table),
            (ctypes.c_int * len(kinds))(*(ARGUMENT_TYPES[kind] for kind in kinds)),
            len(table),
            # SYCL's last axis is OpenCL's first.
            (ctypes.c_size_t * 3)(z, y, x * launch.threads),
            (ctypes.c_size_t * 3)(1, 1, launch.threads),
            *(3, None, 0),
        )
        submit, delete = self._library.DPCTLQueue_SubmitNDRange, self._library.DPCTLEvent_Delete

        def enqueue_kernel(_keep_alive: Any = (values, self.queue)) -> None:
            delete(check_event(submit(*arguments)))

        return enqueue_kernel
