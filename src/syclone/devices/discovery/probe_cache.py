"""The results of probing backends and devices, cached on disk."""

import functools
import json
import time
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Any

from syclone.devices import kernel_cache
from syclone.devices.backends.registry import Backend
from syclone.devices.discovery import diagnostics
from syclone.devices.discovery.probe_client import run_probe
from syclone.devices.info import DeviceInfo

_FAILURE_TTL_SECONDS = 3600
"""Lifetime of a cached failure. Some fixes do not change the environment fingerprint."""
_MAX_TTL_DOUBLINGS = 7
"""Confirming a hang costs a whole timeout, so each confirmation doubles its lifetime, to 5 days."""

type ProbeResult = dict[str, Any]


class Retry(Enum):
    """Which cached failures are probed again before they expire."""

    NEVER = auto()
    REQUESTED = auto()
    """The user needs this device: all, except a fast path that hung on an otherwise usable one."""
    ALWAYS = auto()


def list_probed_devices(backend: Backend, retry: Retry) -> list[DeviceInfo]:
    """Return the backend's devices, as a child process lists them."""

    def list_devices(previous: ProbeResult | None) -> ProbeResult:
        run_listing = functools.partial(
            run_probe, "list", backend.name, title=f"probing {backend.name}"
        )
        result = run_listing()
        if result["timed_out"] and not (previous and previous["timed_out"]):
            result = run_listing()  # The first load of a driver may be slow, as from a cold disk.
        devices = result.get("devices", [])
        gpu_count = sum(DeviceInfo(**fields).is_gpu for fields in devices)
        return result | {
            "failed": not devices or gpu_count < len(diagnostics.list_backend_gpus(backend))
        }

    result = _get_or_probe(backend, "listing", list_devices, retry)
    if result.get("missing"):
        raise diagnostics.diagnose_missing_module(backend, result["missing"])
    if result["error"]:
        raise diagnostics.diagnose_unlisted_device(backend, backend.name, result["error"])
    return [DeviceInfo(**x | {"subgroups": tuple(x["subgroups"])}) for x in result["devices"]]


def get_failed_paths(backend: Backend, info: DeviceInfo, retry: Retry) -> dict[str, str]:
    """Return the reason for each fast path that must be disabled.

    Raises `UnusableError` if the device fails even without them.
    """
    subject = f"{info.id} {info.name} {info.architecture} {info.driver}"
    result = _get_or_probe(backend, subject, lambda old: _probe_device(backend, info, old), retry)
    if result["error"]:
        raise diagnostics.diagnose_faulty_device(backend, info.id, result["error"], info.is_gpu)
    return dict(result["disabled"])


def _probe_device(backend: Backend, info: DeviceInfo, previous: ProbeResult | None) -> ProbeResult:
    """Check all fast paths at once. If that fails, start from none and add them one at a time.

    So a path is disabled only if the device passes without it, and fails a second time with it.
    """

    def check_device(disabled: Collection[str]) -> ProbeResult:
        title = f"probing {info.id}" + (f" without {', '.join(sorted(disabled))}" * bool(disabled))
        return run_probe("check", backend.name, info.id, *disabled, title=title)

    first = result = check_device(())
    if first["timed_out"] and "paths" not in first:  # The driver may only have been slow to load.
        first = result = check_device(())
    paths = first.get("paths", [])
    # Isolating a path that is known to hang would cost another timeout.
    known_failures = previous["disabled"] if previous and previous["timed_out"] else {}
    if first["timed_out"] and known_failures and not check_device(known_failures)["error"]:
        return {"error": None, "disabled": known_failures, "failed": True, "timed_out": True}
    failures: dict[str, ProbeResult] = {}
    if first["error"] and paths:
        result = check_device(paths)
    if first["error"] and not result["error"]:
        for index, path in enumerate(paths):
            if (attempt := check_device([*failures, *paths[index + 1 :]]))["error"]:
                failures[path] = attempt
    return {
        "error": result["error"],
        "disabled": {path: failure["error"] for path, failure in failures.items()},
        "failed": bool(result["error"] or failures),
        "timed_out": any(x["timed_out"] for x in (result, *failures.values())),
    }


def _get_or_probe(
    backend: Backend, subject: str, probe: Callable[[ProbeResult | None], ProbeResult], retry: Retry
) -> ProbeResult:
    """Return the cached result for `subject`, or else call `probe` with the outdated one."""
    key = f"{diagnostics.get_environment_fingerprint(backend)} {subject}"
    entry = kernel_cache.read_entry("verdicts", key)
    previous: ProbeResult | None = json.loads(entry) if entry else None
    if previous and _is_current(previous, retry):
        return previous
    result = probe(previous)
    hang_count = (previous["hang_count"] if previous else 0) + 1 if result["timed_out"] else 0
    result |= {"time": time.time(), "hang_count": hang_count}
    kernel_cache.write_entry("verdicts", key, json.dumps(result).encode())
    return result


def _is_current(result: ProbeResult, retry: Retry) -> bool:
    if not result["failed"]:
        return True
    has_hung_path = result["timed_out"] and not result["error"]
    if retry is Retry.ALWAYS or (retry is Retry.REQUESTED and not has_hung_path):
        return False
    doublings = min(max(0, result["hang_count"] - 1), _MAX_TTL_DOUBLINGS)
    return bool(abs(time.time() - result["time"]) < _FAILURE_TTL_SECONDS << doublings)
