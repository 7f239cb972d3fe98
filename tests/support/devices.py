"""Helpers for tests that inject faults into a device, or run the probe's checks in-process."""

import copy
import functools
import os
from dataclasses import replace

import pytest

import syclone
from support.emulated_devices import GPU_TABLE_ROWS, create_emulated_device
from syclone.devices import open_device


def override_runtime(device, **methods):
    """Return a variant of `device` whose runtime has `methods` replaced. They take no `self`."""
    runtime = copy.copy(device.runtime)
    vars(runtime).update(methods)
    return replace(device, runtime=runtime)


def run_checks(checks):
    for check in checks:
        check.prepare()
        check.device.run(*check.steps)
        check.verify()


@functools.cache
def _open_cached_device(name):
    try:
        device = open_device("sycl:cpu" if name in GPU_TABLE_ROWS else name)
    except syclone.DeviceError as error:
        if name in os.environ.get("SYCLONE_TEST_REQUIRE", "").split(","):
            raise
        return str(error)
    return (
        create_emulated_device(device.info, GPU_TABLE_ROWS[name])
        if name in GPU_TABLE_ROWS
        else device
    )


def require_device(name):
    """Return the real or emulated device `name`, or skip the test if it is unavailable."""
    device = _open_cached_device(name)
    if isinstance(device, str):
        pytest.skip(device)
    return device
