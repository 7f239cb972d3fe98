"""Reports on every backend and device, usable or not."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from syclone.devices.backends.registry import BACKENDS, Backend
from syclone.devices.discovery import diagnostics, probe_cache
from syclone.devices.discovery.diagnostics import UnusableError
from syclone.devices.discovery.probe_cache import Retry
from syclone.devices.discovery.selection import open_probed_device
from syclone.devices.info import DeviceInfo
from syclone.devices.memory_budget import estimate_free_bytes


@dataclass(frozen=True)
class DeviceReport:
    """A device, or a backend without one. Field names are JSON keys. Unknown values are None."""

    id: str
    layer: str
    name: str
    usable: bool = False
    reason: str | None = None
    cure: str | None = None
    kind: str | None = None
    architecture: str | None = None
    driver: str | None = None
    total_memory: int | None = None
    free_memory: int | None = None
    unified_memory: bool | None = None
    subgroups: tuple[int, ...] | None = None
    matmul: str | None = None
    failed_paths: dict[str, str] | None = None


def list_device_reports() -> Iterator[DeviceReport]:
    """Yield a report for each device. Cached failures are probed again."""
    for backend in BACKENDS.values():
        try:
            infos = probe_cache.list_probed_devices(backend, retry=Retry.ALWAYS)
            yield from (_build_report(backend, info) for info in infos)
            if error := diagnostics.find_missing_gpu(backend, infos):
                raise error
        except UnusableError as error:
            name = diagnostics.describe_hardware(backend)
            yield DeviceReport(
                backend.name, backend.name, name, reason=error.cause, cure=error.remedy
            )


def _build_report(backend: Backend, info: DeviceInfo) -> DeviceReport:
    report = DeviceReport(
        info.id,
        backend.name,
        info.name,
        kind=info.kind,
        architecture=info.architecture,
        driver=info.driver,
        total_memory=info.memory,
        unified_memory=info.has_unified_memory,
        subgroups=info.subgroups,
    )
    try:
        device = open_probed_device(backend, info, None, retry=Retry.ALWAYS)
        disabled = probe_cache.get_failed_paths(backend, device.info, retry=Retry.NEVER)
    except UnusableError as error:
        return replace(report, reason=error.cause, cure=error.remedy)
    matmul, free = device.matmul_name, estimate_free_bytes(device)
    return replace(report, usable=True, free_memory=free, matmul=matmul, failed_paths=disabled)
