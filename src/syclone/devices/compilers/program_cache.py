"""From launches to loaded programs, through an in-memory cache, the disk cache and a compiler."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from syclone.devices import kernel_cache
from syclone.devices.compilers.compiler import Compiler
from syclone.devices.info import DeviceInfo
from syclone.devices.kernel_cache import Binary
from syclone.errors import DeviceError
from syclone.lang import Launch, Target
from syclone.lang.ir import Function

_loaded_programs: dict[tuple[str, str, int, int], dict[str, Any]] = {}
"""By device, compile environment and limits, then by specialization. Never unloaded."""


class ProgramLoader(Protocol):
    def load_programs(
        self, launches: Sequence[Launch], target: Target, info: DeviceInfo
    ) -> list[Any]:
        """Return the backend's handle of the loaded kernel for each of `launches`."""


@dataclass(frozen=True)
class ProgramCache:
    """A `ProgramLoader` that compiles all cache misses in one batch."""

    compiler: Compiler
    load_binary: Callable[[Binary], Any]
    """Loads a binary into the driver. Raises `DeviceError` if the driver rejects it."""

    def load_programs(
        self, launches: Sequence[Launch], target: Target, info: DeviceInfo
    ) -> list[Any]:
        environment = f"{target} {self.compiler.fingerprint}"
        device_key = info.id, environment, info.local_memory, info.max_threads
        loaded = _loaded_programs.setdefault(device_key, {})
        requested = {launch.specialization_key: launch for launch in launches}
        unloaded = [launch for key, launch in requested.items() if key not in loaded]
        for launch, binary in kernel_cache.read_binaries(unloaded, environment):
            _check_limits(launch, binary.local_bytes, info)
            with contextlib.suppress(DeviceError):  # A binary that the driver rejects is rebuilt.
                loaded[launch.specialization_key] = self.load_binary(binary)
        if missing := [launch for launch in unloaded if launch.specialization_key not in loaded]:
            # Lazily, so that a kernel compiles while the next one is translated.
            functions = (translate_within_limits(launch, target, info) for launch in missing)
            built = list(zip(missing, self.compiler.compile_functions(functions), strict=True))
            kernel_cache.write_binaries(built, environment)
            loaded |= {
                launch.specialization_key: self.load_binary(binary) for launch, binary in built
            }
        return [loaded[launch.specialization_key] for launch in launches]


def translate_within_limits(launch: Launch, target: Target, info: DeviceInfo) -> Function:
    """Return the IR of `launch`. Raises `DeviceError` if it exceeds the limits in `info`."""
    function = launch.build_ir(target)
    _check_limits(launch, function.get_local_offsets()[1], info)
    return function


def _check_limits(launch: Launch, local_bytes: int, info: DeviceInfo) -> None:
    if local_bytes > info.local_memory or launch.threads > info.max_threads:
        raise DeviceError(
            f"kernel {launch.kernel.name} needs {launch.threads} threads and {local_bytes:,} "
            f"bytes of local memory; {info.id} has {info.max_threads} and {info.local_memory:,}"
        )
