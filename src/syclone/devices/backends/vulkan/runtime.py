"""Runs kernels on any vendor's GPU through wgpu, which uses Metal on macOS."""

import functools
import itertools
import json
import math
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.devices.arguments import to_c_value
from syclone.devices.backends.vulkan.adapters import METAL, get_adapters
from syclone.devices.backends.vulkan.aliasing import AliasingProgramCache, compile_shader
from syclone.devices.backends.vulkan.queue import (
    PassCall,
    Pipeline,
    build_dispatch_calls,
    get_shared_queue,
)
from syclone.devices.compilers.compiler import PerKernelCompiler
from syclone.devices.device import Device
from syclone.devices.info import DeviceInfo
from syclone.devices.kernel_cache import Binary
from syclone.devices.runtime import Call, KernelNode, Node, Runtime
from syclone.devices.tuning.config import Tuning, update_tuning
from syclone.devices.tuning.gpu_table import clamp_to_limits
from syclone.devices.tuning.presets import AMD_32, NVIDIA, XE_LP
from syclone.errors import DeviceError
from syclone.lang import Buffer, Launch, i32, kernel, thread_id, u8, u32
from syclone.lang.codegen.c.writer import get_entry_point_name
from syclone.lang.codegen.wgsl.writer import Shader, make_wgsl_target
from syclone.utils.math import round_up

_GROUPS_PER_UNIT = 512
"""Approximate work-groups per compute unit in one submission.

The OS resets a GPU that spends seconds on one submission, as a small GPU would on a prefill.
"""
_pipeline_executor = ThreadPoolExecutor()

Grid = tuple[int, ...]


def list_devices() -> list[DeviceInfo]:
    order = ("discrete", "integrated", "emulated")
    infos = [adapter.info for adapter in get_adapters().values()]
    return sorted(infos, key=lambda info: order.index(info.kind))


def create_device(info: DeviceInfo) -> Device:
    if min(info.subgroups, default=0) < 4:
        raise DeviceError("its driver has no sub-group operations over 4 lanes or more")
    tuning = _select_tuning(info)
    target = make_wgsl_target(info.architecture, tuning.subgroup, METAL)
    runtime = VulkanRuntime(info, tuning.subgroup)
    programs = AliasingProgramCache(
        PerKernelCompiler(info.driver, compile_shader), runtime.load_binary
    )
    return Device(info, target, tuning, tuning, runtime, programs)


def _select_tuning(info: DeviceInfo) -> Tuning:
    """Adapt the vendor's preset: no MMA, and the smallest sub-group size the driver may choose."""
    tuning = update_tuning(
        {"NVIDIA": NVIDIA, "AMD": AMD_32}.get(info.vendor, XE_LP),
        subgroup=min(info.subgroups),
        mma_intrinsic=None,
        # WGSL has no launch bounds, so a work-group may use all local memory.
        gemv={"resident_groups": 1},
        gemm={"mma_shapes": ()},
        prefill_attention={"subgroups": 4, "rows_per_lane": 1, "block_keys": 32},
    )
    if info.local_memory < 64 << 10:
        # At the largest head size, attention needs 16 KB for each lane that shares a row.
        tuning = replace(tuning, lanes_per_row=2, tile_registers=1 << 16)
    return clamp_to_limits(tuning, info)


class VulkanRuntime(Runtime):
    def __init__(self, info: DeviceInfo, subgroup_size: int) -> None:
        self._info, self._subgroup_size = info, subgroup_size
        self._adapter = get_adapters()[info.id]
        self._queue = get_shared_queue(info.id, self._adapter.raw)

    def download_async(self, buffer: Buffer[Any]) -> Callable[[], NDArray[Any]]:
        if not buffer.size:
            return lambda: np.empty(0, buffer.dtype.numpy)
        skipped = buffer.offset % 4
        nbytes = round_up(skipped + buffer.nbytes, 4)
        read = self._queue.read_async(buffer.memory, buffer.offset - skipped, nbytes)
        return functools.cache(lambda: read()[skipped:][: buffer.nbytes].view(buffer.dtype.numpy))

    def wait_until_idle(self) -> None:
        self._queue.wait_until_idle()

    def get_free_bytes(self) -> int | None:
        self.wait_until_idle()  # Memory is released only once the queue is done with it.
        return self._adapter.physical.query_memory()[1] if self._adapter.physical else None

    def allocate_memory(self, nbytes: int) -> Any:
        return self._queue.create_buffer(round_up(nbytes, 16))

    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> list[Launch]:
        data, target = array.reshape(-1).view(np.uint8), buffer.view(u8)
        start = min(-buffer.offset % 4, data.size)
        stop = data.size - (data.size - start) % 4
        self._queue.write_async(buffer.memory, buffer.offset + start, data[start:stop])
        launch = store_bytes.over(1, self._subgroup_size)
        return [
            launch(target.slice(offset), int.from_bytes(unaligned, "little"), unaligned.size)
            for offset, unaligned in ((0, data[:start]), (stop, data[stop:]))
            if unaligned.size
        ]

    def load_binary(self, binary: Binary) -> Future[Pipeline]:
        shader = Shader(**json.loads(binary.code))
        limit = self._queue.limits["max-storage-buffers-per-shader-stage"]
        if len(shader.bindings) > limit:
            raise DeviceError(
                f"kernel {binary.name} needs {len(shader.bindings)} buffers; "
                f"{self._info.id} binds {limit}"
            )
        return _pipeline_executor.submit(
            self._queue.create_pipeline, shader, get_entry_point_name(binary.name)
        )

    def record_graph(self, nodes: Sequence[Node], fast_paths: Collection[str]) -> Call:
        queue, limits = self._queue, self._queue.limits
        kernel_nodes = [node for node in nodes if isinstance(node, KernelNode)]
        assert len(kernel_nodes) == len(nodes), "this backend has no BLAS library"
        dispatches = [
            (node, origin, grid)
            for node in kernel_nodes
            for origin, grid in _split_grid(
                node.launch, limits["max-compute-workgroups-per-dimension"]
            )
        ]
        if not dispatches:
            return lambda: None
        blocks = [_pack_arguments(node.launch, origin) for node, origin, _ in dispatches]
        alignment = limits["min-uniform-buffer-offset-alignment"]
        size = round_up(max(map(len, blocks)), alignment)
        uniforms = queue.create_uniform_buffer(np.array(blocks, f"S{size}").view(np.uint8))

        submissions: list[list[PassCall]] = []
        keep_alive, remaining_groups = [], 0
        for i, (node, _, grid) in enumerate(dispatches):
            pipeline, arguments = node.program.result(), node.launch.arguments
            buffers = [arguments[index].memory for index in pipeline.argument_indices]
            group = queue.create_bind_group(
                pipeline, uniforms, range(i * size, (i + 1) * size), buffers
            )
            keep_alive += [pipeline, group]
            if remaining_groups <= 0:
                submissions.append([])
                remaining_groups = _GROUPS_PER_UNIT * self._info.compute_unit_count
            submissions[-1] += build_dispatch_calls(pipeline, group, grid)
            remaining_groups -= math.prod(grid)

        def replay_graph(_keep_alive: list[Any] = keep_alive) -> None:
            for calls in submissions:
                queue.submit_compute_pass(calls)

        return replay_graph


@kernel
def store_bytes(target: Buffer[u8], word: u32, count: i32) -> None:
    """Store `count` unaligned bytes of `word`, as wgpu copies only aligned words."""
    if thread_id() < count:
        target[thread_id()] = word >> 8 * thread_id()


def _split_grid(launch: Launch, limit: int) -> Iterator[tuple[Grid, Grid]]:
    """Yield the origin and size of each sub-grid, with at most `limit` groups per axis."""
    for origin in itertools.product(*(range(0, count, limit) for count in launch.groups)):
        yield origin, tuple(min(limit, n - i) for n, i in zip(launch.groups, origin, strict=True))


def _pack_arguments(launch: Launch, origin: Grid) -> bytes:
    """Pack the uniform block at a shader's binding 0."""
    words = [
        struct.pack("i", x.offset) if isinstance(x, Buffer) else bytes(to_c_value(x))
        for x in launch.arguments
    ]
    return struct.pack("6i", *origin, *launch.groups) + b"".join(words)
