"""Compile OpenCL C to a device's native binaries, and load those as SYCL kernels."""

import contextlib
import ctypes
import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_size_t, c_void_p
from dataclasses import replace
from typing import Any, NamedTuple

from syclone.devices.host import count_usable_cores
from syclone.devices.kernel_cache import Binary
from syclone.devices.oneapi.loader import load_dpctl_library
from syclone.devices.oneapi.opencl import (
    check_status,
    create_object,
    get_native_handle,
    load_opencl,
    query_gpu_properties,
    query_info,
    wrap_program,
)
from syclone.errors import DeviceError
from syclone.lang.codegen.c.opencl import get_build_options, write_opencl
from syclone.lang.codegen.c.writer import get_entry_point_name
from syclone.lang.ir import Function

_PROGRAM_BINARY_SIZES, _PROGRAM_BINARIES, _PROGRAM_BUILD_LOG = 0x1165, 0x1166, 0x1183
_MIN_PROGRAM_CHARACTERS = 100_000
"""Less source than this is not worth a program of its own: each costs about 0.2 CPU-seconds."""
_COMPILER_VARIABLES = ("IGC_", "NEO", "CL_CONFIG_")
"""Prefixes of the environment variables that change what Intel's compilers generate."""
_MAX_LOG_CHARACTERS = 2000


class LoadedKernel(NamedTuple):
    """A kernel in a program that stays loaded until the process ends."""

    program: c_void_p
    entry_point: bytes
    sycl_kernel: int
    """A `DPCTLSyclKernelRef`."""


class OpenClCompiler:
    """The driver's compiler for the device and context of a dpctl queue."""

    def __init__(self, queue: Any, options: str = "") -> None:
        """`options` are appended to each kernel's own build options."""
        self._device, self._context, self._options = queue.sycl_device, queue.sycl_context, options
        self._native_device = get_native_handle("device", self._device)
        self._native_context = get_native_handle("context", self._context)
        self._programs: dict[bytes, tuple[c_void_p, Any]] = {}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies the device's instruction set, the compiler and its settings."""
        device = self._device
        components = [device.name, device.driver_version, device.native_vector_width_float]
        components += [query_gpu_properties(device).ip_version, self._options]
        components += sorted(x for x in os.environ.items() if x[0].startswith(_COMPILER_VARIABLES))
        with contextlib.suppress(OSError):  # Linux packages the compiler apart from the driver.
            components.append(os.stat("/etc/ld.so.cache").st_mtime_ns)
        return repr(components)

    def compile_functions(self, functions: Iterable[Function]) -> list[Binary]:
        """Compile `functions` as a few programs, in parallel. Return the binary of each."""
        functions = [replace(x, name=f"{x.name}_{index}") for index, x in enumerate(functions)]
        sources = list(map(write_opencl, functions))
        options = list(map(get_build_options, functions))
        batches = partition_sources(sources, options, count_usable_cores())
        programs = ["\n".join(sources[index] for index in batch) for batch in batches]
        with ThreadPoolExecutor(len(programs)) as pool:
            results = pool.map(self._compile_source, programs, [options[x[0]] for x in batches])
            codes = {i: code for batch, code in zip(batches, results, strict=True) for i in batch}
        return [Binary(x.name, x.get_local_offsets()[1], codes[i]) for i, x in enumerate(functions)]

    def load_kernel(self, binary: Binary) -> LoadedKernel:
        if binary.code not in self._programs:
            program = self._load_program(binary.code)
            self._programs[binary.code] = program, wrap_program(program, self._context)
        program, bundle = self._programs[binary.code]
        entry_point = get_entry_point_name(binary.name).encode()
        if not (kernel := load_dpctl_library().DPCTLKernelBundle_GetKernel(bundle, entry_point)):
            raise DeviceError(f"the SYCL runtime cannot load kernel {binary.name}")
        return LoadedKernel(program, entry_point, kernel)

    def _compile_source(self, source: str, options: str) -> bytes:
        opencl = load_opencl()
        strings = 1, byref(c_char_p(source.encode())), None
        program = create_object(opencl.clCreateProgramWithSource, self._native_context, *strings)
        try:
            self._build_program(program, f"{options} {self._options}")
            size = query_info(opencl.clGetProgramInfo, program, _PROGRAM_BINARY_SIZES)
            code = ctypes.create_string_buffer(c_size_t.from_buffer_copy(size).value)
            pointer = c_void_p(ctypes.addressof(code))
            table = c_size_t(ctypes.sizeof(pointer)), byref(pointer), None
            check_status(opencl.clGetProgramInfo(program, _PROGRAM_BINARIES, *table))
            return code.raw
        finally:
            opencl.clReleaseProgram(program)

    def _load_program(self, code: bytes) -> c_void_p:
        devices = 1, byref(self._native_device)
        binaries = byref(c_size_t(len(code))), byref(c_char_p(code)), None
        create = load_opencl().clCreateProgramWithBinary
        program = create_object(create, self._native_context, *devices, *binaries)
        self._build_program(program, self._options)
        return program

    def _build_program(self, program: c_void_p, options: str) -> None:
        opencl, device = load_opencl(), self._native_device
        if status := opencl.clBuildProgram(program, 1, byref(device), options.encode(), None, None):
            log = query_info(opencl.clGetProgramBuildInfo, program, device, _PROGRAM_BUILD_LOG)
            summary = " ".join(log.rstrip(b"\0").decode(errors="replace").split())
            raise DeviceError(
                f"{self._device.name.strip()} cannot build a program "
                f"(OpenCL error {status}): {summary[:_MAX_LOG_CHARACTERS]}"
            )


def partition_sources(
    sources: Sequence[str], options: Sequence[str], worker_count: int
) -> list[list[int]]:
    """Group the indices of `sources` into programs of similar size, for `worker_count` threads.

    Build options apply to a whole program, so kernels with different `options` never share one.
    """
    by_options = defaultdict(list)
    for index in sorted(range(len(sources)), key=lambda index: -len(sources[index])):
        by_options[options[index]].append(index)
    target_size = max(_MIN_PROGRAM_CHARACTERS, sum(map(len, sources)) / worker_count)
    batches: list[list[int]] = []
    for indices in by_options.values():
        program_count = round(sum(len(sources[index]) for index in indices) / target_size)
        programs: list[list[int]] = [[] for _ in range(max(1, min(program_count, len(indices))))]
        for index in indices:
            min(programs, key=lambda program: sum(len(sources[i]) for i in program)).append(index)
        batches += programs
    return batches
