"""Resolves a device name to an open device that has passed the probe."""

import logging
import os
from collections.abc import Iterator

from syclone.devices import hardware
from syclone.devices.backends.registry import BACKENDS, Backend
from syclone.devices.device import Device
from syclone.devices.discovery import diagnostics, probe_cache
from syclone.devices.discovery.diagnostics import UnusableError
from syclone.devices.discovery.probe_cache import Retry
from syclone.devices.info import DeviceInfo
from syclone.errors import DeviceError, InputError

_log = logging.getLogger(__name__)


def resolve_device_name(name: str | None) -> str:
    """Return `name`, which defaults to `SYCLONE_DEVICE`, and then to `auto`."""
    if not isinstance(name, str | None):
        raise InputError(f"a device must be a name such as 'sycl:0', not {name!r}")
    return name or os.environ.get("SYCLONE_DEVICE") or "auto"


def open_device(name: str | None = None, threads: int | None = None) -> Device:
    """Open `auto`, a backend's best device, or a device by its id. `threads` is for `cpu`."""
    name = resolve_device_name(name)
    if name == "auto":
        return next(open_best_devices(threads))
    backend = BACKENDS.get(name.partition(":")[0])
    if backend is None:
        raise DeviceError(f"unknown device '{name}': use auto, {', '.join(BACKENDS)} or an id")
    infos = probe_cache.list_probed_devices(backend, retry=Retry.REQUESTED)
    candidates = [info for info in infos if info.id == name]
    if name == backend.name:
        candidates = [info for info in infos if info.is_gpu] or infos
    if not candidates:
        others = ", ".join(info.id for info in infos) or "no device"
        raise diagnostics.diagnose_unlisted_device(backend, name, f"{backend.name} has {others}")
    if name == backend.name and (error := diagnostics.find_missing_gpu(backend, infos)):
        _log.warning("%s", error)
    for info in candidates[:-1]:
        if device := _try_open_device(backend, info, threads, retry=Retry.REQUESTED):
            return device
    return open_probed_device(backend, candidates[-1], threads, retry=Retry.REQUESTED)


def open_best_devices(threads: int | None = None) -> Iterator[Device]:
    """Yield at least one usable device, best first. Each is probed and opened lazily."""
    has_gpu = False
    for gpu in _GpuSearch(threads).open_gpus():
        has_gpu = True
        yield gpu
    for backend, info in _list_cpu_devices():
        if device := _try_open_device(backend, info, threads):
            yield device
            return
    if not has_gpu:
        raise DeviceError("no device works: `syclone devices` reports why")


def open_probed_device(
    backend: Backend, info: DeviceInfo, threads: int | None, retry: Retry
) -> Device:
    """Open a listed device, without the fast paths that fail on it."""
    disabled = probe_cache.get_failed_paths(backend, info, retry)
    try:
        present = {x.id: x for x in backend.list_devices()}.get(info.id)
        if present is None:
            raise DeviceError("it is no longer listed")
        if (present.name, present.driver) != (info.name, info.driver):
            disabled = probe_cache.get_failed_paths(backend, present, retry)
        device = backend.open_device(present, threads).disable_features(disabled)
    except UnusableError:
        raise
    except DeviceError as error:
        raise diagnostics.diagnose_unlisted_device(backend, info.id, str(error)) from error
    for path, reason in disabled.items():
        _log.warning("%s runs without %s: %s", info.id, path, reason)
    return device


class _GpuSearch:
    """Opens each GPU once: through its vendor's native backend, or else a fallback backend."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._untried: dict[str, list[DeviceInfo]] = {}
        self._working: list[tuple[Backend, DeviceInfo]] = []

    def open_gpus(self) -> Iterator[Device]:
        """Yield discrete GPUs, then integrated ones. Query only backends that may add one."""
        backends = sorted(
            filter(diagnostics.list_backend_gpus, BACKENDS.values()), key=lambda x: x.is_fallback
        )
        # A native backend may report a discrete GPU as integrated, and fail only in that pass.
        for kinds in (("discrete",), ("discrete", "integrated")):
            for backend in backends:
                if not backend.is_fallback or any(
                    self._has_unclaimed_gpu(x, kinds[-1]) for x in backend.vendors
                ):
                    yield from self._open_backend_gpus(backend, kinds)

    def _open_backend_gpus(self, backend: Backend, kinds: tuple[str, ...]) -> Iterator[Device]:
        if backend.name not in self._untried:
            self._untried[backend.name] = _list_gpus(backend)
        untried = self._untried[backend.name]
        for info in [info for info in untried if info.kind in kinds]:
            if not backend.is_fallback or self._has_unclaimed_gpu(info.vendor, info.kind):
                untried.remove(info)
                if device := _try_open_device(backend, info, self._threads):
                    self._working.append((backend, info))
                    yield device

    def _has_unclaimed_gpu(self, vendor: str, kind: str) -> bool:
        """Whether `vendor` has a GPU that no backend has claimed, and that may be of `kind`.

        Backends have no common identifier for a GPU, so this compares counts.
        """
        native = [
            backend
            for backend in BACKENDS.values()
            if vendor in backend.vendors and not backend.is_fallback
        ]
        if any(name in os.environ for backend in native for name in backend.selector_variables):
            return False  # The user has selected which GPUs may be used.
        if any(backend in native and info.kind == kind for backend, info in self._working):
            return False
        claimed_count = sum(
            backend in native or info.vendor == vendor for backend, info in self._working
        )
        claimed_count += sum(len(self._untried.get(backend.name, ())) for backend in native)
        return claimed_count < sum(gpu.vendor == vendor for gpu in hardware.list_gpus())


def _list_gpus(backend: Backend) -> list[DeviceInfo]:
    try:
        infos = probe_cache.list_probed_devices(backend, retry=Retry.NEVER)
        if error := diagnostics.find_missing_gpu(backend, infos):
            _log.warning("%s", error)
        return [info for info in infos if info.is_gpu]
    except UnusableError as error:
        _log.warning("%s", error)
        return []


def _list_cpu_devices() -> Iterator[tuple[Backend, DeviceInfo]]:
    """Yield the `cpu` backend's device, then the other backends' CPU devices."""
    for backend in sorted(BACKENDS.values(), key=lambda backend: bool(backend.vendors)):
        try:
            infos = probe_cache.list_probed_devices(
                backend, Retry.NEVER if backend.vendors else Retry.REQUESTED
            )
        except UnusableError as error:
            if not backend.vendors:
                _log.warning("%s", error)
            continue
        yield from ((backend, info) for info in infos if info.kind == "cpu")


def _try_open_device(
    backend: Backend, info: DeviceInfo, threads: int | None, retry: Retry = Retry.NEVER
) -> Device | None:
    try:
        # A cached CPU failure is always retried, as there is no further fallback.
        return open_probed_device(backend, info, threads, retry if info.is_gpu else Retry.REQUESTED)
    except UnusableError as error:
        _log.warning("%s", error)
        return None
