"""Runs kernels as SIMD code from LLVM, on a thread pool."""

import ctypes
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from syclone.devices.arguments import get_address, to_c_value
from syclone.devices.backends.cpu.pool import LOCAL_MEMORY, get_shared_pool
from syclone.devices.compilers import llvm_jit
from syclone.devices.compilers.compiler import PerKernelCompiler
from syclone.devices.compilers.program_cache import ProgramCache
from syclone.devices.device import Device
from syclone.devices.host import HostMemory, count_usable_cores, get_cpu_name
from syclone.devices.info import DeviceInfo
from syclone.devices.kernel_cache import Binary
from syclone.devices.runtime import Call, KernelNode, Node, Runtime
from syclone.devices.tuning.presets import create_llvm_tuning
from syclone.errors import DeviceError, InputError
from syclone.lang import Buffer, Launch
from syclone.lang.codegen.c.writer import get_entry_point_name
from syclone.lang.codegen.llvm.writer import make_llvm_target, write_llvm
from syclone.lang.ir import Function

_MAX_THREADS = 1024
_MAX_QUEUED_UPLOAD_BYTES = 1 << 20
"""A larger upload waits for the queue instead, which saves a copy."""


def list_devices() -> list[DeviceInfo]:
    _, cpu_name, features = llvm_jit.get_host_target()
    lanes, memory = 16 if "avx512bw" in features else 8, psutil.virtual_memory().total
    return [
        DeviceInfo(
            id="cpu",
            name=get_cpu_name(),
            architecture=cpu_name,
            driver=llvm_jit.get_version(),
            compute_unit_count=count_usable_cores(),
            memory=memory,
            max_allocation=memory,
            local_memory=LOCAL_MEMORY,
            max_threads=lanes,
            subgroups=(lanes,),
        )
    ]


def create_device(info: DeviceInfo, threads: int | None = None) -> Device:
    threads = info.compute_unit_count if threads is None else threads
    if not 1 <= threads <= _MAX_THREADS:
        raise InputError(f"threads must be from 1 to {_MAX_THREADS}, not {threads}")
    tuning = create_llvm_tuning(info.subgroups[0])
    info = replace(info, compute_unit_count=threads, max_threads=tuning.subgroup)
    target = make_llvm_target(*llvm_jit.get_host_target(), tuning.subgroup)
    programs = ProgramCache(PerKernelCompiler(info.driver, _compile_function), _load_binary)
    return Device(info, target, tuning, tuning, CpuRuntime(threads), programs)


def _compile_function(function: Function) -> bytes:
    return llvm_jit.compile_object(write_llvm(function), function.target.arch)


def _load_binary(binary: Binary) -> int:
    return llvm_jit.load_object(binary.code, get_entry_point_name(binary.name))[0]


class CpuRuntime(Runtime):
    def __init__(self, thread_count: int) -> None:
        self._pool = get_shared_pool(thread_count)

    def download_async(self, buffer: Buffer[Any]) -> Callable[[], NDArray[Any]]:
        array = np.empty(buffer.size, buffer.dtype.numpy)
        addresses = array.ctypes.data, get_address(buffer)
        fence = self._pool.submit_copy(*addresses, array.nbytes, (array, buffer), signal=True)

        def get_result() -> NDArray[Any]:
            self._pool.wait_for(fence)
            return array

        return get_result

    def wait_until_idle(self) -> None:
        self._pool.wait_until_idle()

    def get_free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def allocate_memory(self, nbytes: int) -> HostMemory:
        try:
            return HostMemory(nbytes, use_huge_pages=True)
        except OSError as error:
            raise DeviceError(f"cpu cannot allocate {nbytes:,} bytes") from error

    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> None:
        if self._pool.is_idle or array.nbytes > _MAX_QUEUED_UPLOAD_BYTES:
            self._pool.wait_until_idle()
            ctypes.memmove(get_address(buffer), array.ctypes.data, array.nbytes)
        else:
            keep_alive = array.copy()
            self._pool.submit_copy(
                get_address(buffer), keep_alive.ctypes.data, keep_alive.nbytes, (keep_alive, buffer)
            )

    def record_graph(self, nodes: Sequence[Node], fast_paths: Collection[str]) -> Call:
        calls, tables = [], []
        for node in nodes:
            assert isinstance(node, KernelNode), "this backend has no BLAS library"
            tables.append(table := _pack_arguments(node.launch))
            calls.append((node.program, table.ctypes.data, math.prod(node.launch.groups)))
        steps, keep_alive = self._pool.encode_steps(calls), (nodes, tables)

        def replay_graph() -> None:
            self._pool.submit_steps(steps, keep_alive)

        return replay_graph


def _pack_arguments(launch: Launch) -> NDArray[np.uint64]:
    """Pack the grid and the arguments in the layout that a kernel's entry point reads."""
    values = [int.from_bytes(bytes(to_c_value(x)), "little") for x in launch.arguments]
    return np.array([*launch.groups, *values], np.uint64)
