"""A device for a GPU that is not present. It collects launches, and executes nothing."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.devices.backends.registry import BACKENDS
from syclone.devices.blas.policy import BlasPolicy
from syclone.devices.compilers.offline import Toolchain
from syclone.devices.device import Device
from syclone.devices.gemm import Gemm
from syclone.devices.info import DeviceInfo
from syclone.devices.runtime import Call, Node, Runtime
from syclone.devices.tuning.gpu_table import ARCHITECTURES, clamp_to_limits, find_architecture
from syclone.errors import InputError
from syclone.lang import Buffer, Launch, Target

_MEMORY_BYTES = 1 << 50


def create_compile_only_device(target_name: str) -> Device:
    """Create a device for a compiler's GPU name, such as sm_80, gfx90a or acm-g10."""
    row = find_architecture(target_name)
    offline = BACKENDS[row.backend].offline if row else None
    if row is None or offline is None or target_name == row.name:
        intel = ", ".join(x.targets for x in ARCHITECTURES if x.backend == "sycl" and x.targets)
        raise InputError(
            f"unknown target '{target_name}': use sm_75 or later, a gfx name, or {intel}"
        )
    info = DeviceInfo(
        id=target_name,
        name=row.name,
        architecture=target_name,
        driver="none",
        compute_unit_count=row.compute_unit_count,
        memory=_MEMORY_BYTES,
        max_allocation=_MEMORY_BYTES,
        local_memory=row.local_memory,
        max_threads=row.max_threads,
        subgroups=(row.tuning.subgroup,),
        kind="discrete",
        has_dpas=row.tuning.mma_intrinsic == "dpas",
    )
    tuning = clamp_to_limits(row.tuning, info)
    target = offline.select_target(target_name, tuning)
    collector = _LaunchCollector(offline.toolchain)
    blas = BlasPolicy((_NullBlas(offline.blas_name),))
    return Device(info, target, tuning, tuning, _NullRuntime(), collector, blas, offline.features)


def get_collected_launches(device: Device) -> dict[str, Launch]:
    """Return one launch per specialization that a compile-only device or its variants received."""
    return _get_collector(device).launches


def get_offline_toolchain(device: Device) -> Toolchain:
    """Return the toolchain that compiles the launches of a compile-only device."""
    return _get_collector(device).toolchain


@dataclass(frozen=True)
class _LaunchCollector:
    """A `ProgramLoader` that defers compilation to `toolchain`."""

    toolchain: Toolchain
    launches: dict[str, Launch] = field(default_factory=dict)

    def load_programs(
        self, launches: Sequence[Launch], target: Target, info: DeviceInfo
    ) -> list[Any]:
        self.launches.update((launch.specialization_key, launch) for launch in launches)
        return [None] * len(launches)


def _get_collector(device: Device) -> _LaunchCollector:
    assert isinstance(device.program_loader, _LaunchCollector), "not a compile-only device"
    return device.program_loader


@dataclass
class _NullBlas:
    """Supports every GEMM, so that graphs match those of a GPU with its vendor's library."""

    name: str
    half = True

    def supports_gemm(self, gemm: Gemm) -> bool:
        return True

    def bind_gemm(self, gemm: Gemm) -> Call:
        return lambda: None


class _NullRuntime(Runtime):
    """Discards all work. Downloads return zeros."""

    def allocate_memory(self, nbytes: int) -> object:
        return object()

    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> None:
        pass

    def download_async(self, buffer: Buffer[Any]) -> Callable[[], NDArray[Any]]:
        return lambda: np.zeros(buffer.size, buffer.dtype.numpy)

    def wait_until_idle(self) -> None:
        pass

    def get_free_bytes(self) -> None:
        return None

    def record_graph(self, nodes: Sequence[Node], fast_paths: Collection[str]) -> Call:
        return lambda: None
