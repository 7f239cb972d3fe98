"""Stores the parameter values that `syclone tune` selects for a device in the disk cache."""

import json
from collections.abc import Mapping

from syclone.devices import kernel_cache
from syclone.devices.info import DeviceInfo
from syclone.devices.tuning.config import Tuning, replace_parameters
from syclone.errors import InputError
from syclone.utils.paths import get_cache_directory


def save_overrides(info: DeviceInfo, default: Tuning, overrides: Mapping[str, int]) -> None:
    """Replace the stored overrides of `default`. Their keys are `syclone tune` parameter names."""
    kernel_cache.write_entry("tunings", _get_key(info, default), json.dumps(overrides).encode())
    if load_tuning(info, default) != replace_parameters(default, overrides):
        raise InputError(f"cannot store the tuned values: {get_cache_directory()} is not writable")


def load_tuning(info: DeviceInfo, default: Tuning) -> Tuning:
    """Return `default` with the stored overrides applied."""
    entry = kernel_cache.read_entry("tunings", _get_key(info, default))
    return replace_parameters(default, json.loads(entry)) if entry else default


def _get_key(info: DeviceInfo, default: Tuning) -> str:
    """GPUs of the same model share their overrides, until the driver changes."""
    return (
        f"{info.id.partition(':')[0]} {info.name} {info.driver} {info.compute_unit_count} {default}"
    )
