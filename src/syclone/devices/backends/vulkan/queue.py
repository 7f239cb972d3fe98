"""A wgpu device and its queue.

Setup uses wgpu's Python API. Per-step operations call its C library, as the Python API is slow and
can wait only for the whole queue.
"""

import atexit
import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native import ffi, lib, lib_path
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf

from syclone.errors import DeviceError
from syclone.lang.codegen.wgsl.writer import Shader

_USAGE = wgpu.BufferUsage
_UPLOAD_CHUNK_BYTES = 16 << 20
"""wgpu holds a staging copy of each chunk until the device has received it."""
_MAX_STAGED_BYTES = 4 * _UPLOAD_CHUNK_BYTES
_MAX_POOLED_BYTES = 64 << 20
"""Larger readback buffers are not reused."""

Bytes = NDArray[np.uint8]
PassCall = tuple[Any, tuple[Any, ...]]
"""A C function of a compute pass, and its arguments after the pass."""

# These calls hold the GIL: they are too short to be worth reacquiring it.
_library = ctypes.PyDLL(lib_path)
_set_pipeline = _library.wgpuComputePassEncoderSetPipeline
_set_group = _library.wgpuComputePassEncoderSetBindGroup
_dispatch = _library.wgpuComputePassEncoderDispatchWorkgroups

# This callback runs no Python code, which would swallow a Ctrl-C received during the wait.
_map_statuses: set[int] = set()
_on_mapped = ffi.callback("void(WGPUMapAsyncStatus)", _map_statuses.add)
_MAP_REQUEST = {
    "mode": lib.WGPUCallbackMode_AllowProcessEvents,
    "callback": ffi.cast("WGPUBufferMapCallback", _on_mapped),
}


@dataclass(frozen=True)
class Pipeline:
    raw: Any
    layout: Any
    argument_indices: list[int]
    """The launch arguments whose allocations are bound."""


@contextlib.contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        raise DeviceError(f"wgpu failed to {action}: {error}") from error


def _to_pointer(handle: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(int(ffi.cast("uintptr_t", handle)))


def build_dispatch_calls(pipeline: Pipeline, group: Any, grid: Sequence[int]) -> list[PassCall]:
    """Return the calls of one dispatch. The caller keeps `pipeline` and `group` alive."""
    return [
        (_set_pipeline, (_to_pointer(pipeline.raw._internal),)),
        (_set_group, (0, _to_pointer(group._internal), ctypes.c_size_t(0), None)),
        (_dispatch, tuple(grid)),
    ]


class Queue:
    def __init__(self, adapter: Any) -> None:
        with _translate_errors("open the device"):
            self._device = adapter.request_device_sync(required_features=["subgroup"])
        self.limits: dict[str, int] = self._device.limits
        self._handle, self._queue = self._device._internal, self._device.queue._internal
        self._readback_buffers: dict[int, list[Any]] = {}
        """Idle mappable buffers, by size. They stay mapped until their next use."""
        self._staged_bytes = 0
        atexit.register(self.wait_until_idle)  # Pending downloads need `_on_mapped` to exist.

    def create_buffer(self, nbytes: int, usage: int = _USAGE.STORAGE | _USAGE.COPY_SRC) -> Any:
        with _translate_errors(f"allocate {nbytes:,} bytes"):
            return self._device.create_buffer(size=nbytes, usage=usage | _USAGE.COPY_DST)

    def create_uniform_buffer(self, data: Bytes) -> Any:
        buffer = self.create_buffer(data.size, _USAGE.UNIFORM)
        self.write_async(buffer, 0, data)
        return buffer

    def create_pipeline(self, shader: Shader, entry: str) -> Pipeline:
        """Compile `shader` as trusted: wgpu adds no bounds checks and no loop counters."""
        code = ffi.from_buffer(shader.source.encode())
        source = ffi.new("WGPUShaderSourceWGSL *")
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        source.chain.sType, source.code = lib.WGPUSType_ShaderSourceWGSL, (code, len(code))
        descriptor.nextInChain = ffi.addressof(source, "chain")
        kinds = ["storage" if written else "read-only-storage" for _, written in shader.bindings]
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for i, kind in enumerate(["uniform", *kinds])
        ]
        with _translate_errors(f"compile {entry}"):
            checks = lib.WGPUShaderRuntimeChecks_None
            handle = libf.wgpuDeviceCreateShaderModuleTrusted(self._handle, descriptor, checks)
            layout = self._device.create_bind_group_layout(entries=entries)
            raw = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": GPUShaderModule("", handle, self._device), "entry_point": entry},
            )
        return Pipeline(raw, layout, [argument for argument, _ in shader.bindings])

    def create_bind_group(
        self, pipeline: Pipeline, uniforms: Any, byte_range: range, buffers: Sequence[Any]
    ) -> Any:
        resources = [{"buffer": uniforms, "offset": byte_range.start, "size": len(byte_range)}]
        resources += [{"buffer": buffer, "offset": 0, "size": buffer.size} for buffer in buffers]
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        with _translate_errors("bind a kernel"):
            return self._device.create_bind_group(layout=pipeline.layout, entries=entries)

    def submit_compute_pass(self, calls: Sequence[PassCall]) -> None:
        """wgpu cannot resubmit a command buffer, so `calls` are encoded each time."""

        def encode_pass(encoder: Any) -> None:
            compute = libf.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
            try:
                pointer = _to_pointer(compute)
                for function, arguments in calls:
                    function(pointer, *arguments)
                libf.wgpuComputePassEncoderEnd(compute)
            finally:
                lib.wgpuComputePassEncoderRelease(compute)

        self._submit_commands(encode_pass)

    def write_async(self, buffer: Any, offset: int, data: Bytes) -> None:
        """Enqueue an upload of aligned words. It is flushed with the next submission."""
        for start in range(0, data.size, _UPLOAD_CHUNK_BYTES):
            chunk = data[start : start + _UPLOAD_CHUNK_BYTES]
            if self._staged_bytes + chunk.size > _MAX_STAGED_BYTES:
                self.wait_until_idle()
            self._staged_bytes += chunk.size
            with _translate_errors("upload"):
                destination = self._queue, buffer._internal, offset + start
                libf.wgpuQueueWriteBuffer(*destination, ffi.from_buffer(chunk), chunk.size)

    def read_async(self, buffer: Any, offset: int, nbytes: int) -> Callable[[], Bytes]:
        """Enqueue a download of aligned words. The result waits for only that copy."""
        size = 1 << nbytes.bit_length()
        pool = self._readback_buffers.setdefault(size, []) if size <= _MAX_POOLED_BYTES else []
        with _translate_errors("download"):
            try:
                readback_buffer = pool.pop()
                libf.wgpuBufferUnmap(readback_buffer._internal)
            except IndexError:
                readback_buffer = self.create_buffer(
                    size if size <= _MAX_POOLED_BYTES else nbytes, _USAGE.MAP_READ
                )
            copy = buffer._internal, offset, readback_buffer._internal, 0, nbytes
            fence = self._submit_commands(
                lambda x: libf.wgpuCommandEncoderCopyBufferToBuffer(x, *copy)
            )
            libf.wgpuBufferMapAsync(
                readback_buffer._internal, lib.WGPUMapMode_Read, 0, nbytes, _MAP_REQUEST
            )

        def get_result() -> Bytes:
            self._wait_for(fence)
            if lib.WGPUMapAsyncStatus_Error in _map_statuses:
                raise DeviceError("wgpu failed to download: the device is lost")
            mapped = lib.wgpuBufferGetConstMappedRange(readback_buffer._internal, 0, nbytes)
            data = np.frombuffer(ffi.buffer(mapped, nbytes), np.uint8).copy()
            pool.append(readback_buffer)
            return data

        return get_result

    def wait_until_idle(self) -> None:
        self._staged_bytes = 0
        self._wait_for(self._submit_commands(lambda _: None))

    def _wait_for(self, fence: int) -> None:
        lib.wgpuDevicePoll(self._handle, True, [fence])

    def _submit_commands(self, encode: Callable[[Any], None]) -> int:
        # `libf` raises wgpu's errors. Submitting invalid commands would abort the process.
        with _translate_errors("queue commands"), contextlib.ExitStack() as stack:
            encoder = libf.wgpuDeviceCreateCommandEncoder(self._handle, ffi.NULL)
            stack.callback(lib.wgpuCommandEncoderRelease, encoder)
            encode(encoder)
            commands = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
            stack.callback(lib.wgpuCommandBufferRelease, commands)
            return int(lib.wgpuQueueSubmitForIndex(self._queue, 1, [commands]))


_queues: dict[str, Queue] = {}
_queues_lock = threading.Lock()


def get_shared_queue(name: str, adapter: Any) -> Queue:
    """Devices of one id share a queue, as they share compiled code."""
    with _queues_lock:
        if name not in _queues:
            _queues[name] = Queue(adapter)
        return _queues[name]
