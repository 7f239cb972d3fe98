"""Fake GPUs that run on the `cpu` backend, with the driver faults that `FAKE_HOST` names."""

import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from syclone.devices import Device, Gemm
from syclone.devices.backends.cpu import runtime as cpu

HOST = json.loads(os.environ["FAKE_HOST"])
FIX_MARKER = Path(os.environ["FIX_MARKER"])
FAULTS = (FIX_MARKER.read_text() if FIX_MARKER.exists() else HOST.get("fault", "")).split(", ")
"""The marker file replaces the faults, without a change in the environment fingerprint."""


def _inject_fault(stage):
    if f"crash {stage}" in FAULTS:
        print("acme: giving up", file=sys.stderr, flush=True)
        os.abort()
    if f"hang {stage}" in FAULTS:
        time.sleep(600)
    marker = FIX_MARKER.with_name("has-hung")
    if f"hang once {stage}" in FAULTS and not marker.exists():
        marker.touch()
        time.sleep(600)
    if f"slow {stage}" in FAULTS and "check" in sys.argv:
        time.sleep(7)


def list_devices():
    print("driver output", end="", file=sys.stderr, flush=True)
    _inject_fault("listing")
    if os.environ.get("ACME_VISIBLE") == "none":
        return []
    (info,) = cpu.list_devices()
    return [
        replace(info, id=f"fake:{i}", name="Acme 1", **gpu) for i, gpu in enumerate(HOST["gpus"])
    ]


def create_device(info):
    _inject_fault("opening")
    device = FakeDevice(**vars(cpu.create_device(info)))
    device = replace(device, target=replace(device.target, native=("dot4", "mma")))
    if "crash library" in FAULTS:
        return device.with_blas_libraries(FakeBlas())
    return device


class FakeBlas:
    name, half = "acmeblas", False

    def supports_gemm(self, gemm):
        return True


class FakeDevice(Device):
    """Reports the fast paths `dot4` and `mma`, but compiles for the real CPU target."""

    def compile_kernels(self, steps):
        if len(steps) > 1:  # The batch of all checks, not the one that repacks weights.
            _inject_fault("compiling")

    def record(self, steps):
        _inject_fault("launching")
        if any(isinstance(step, Gemm) for step in steps):
            _inject_fault("library")
        return Device.record(replace(self, target=cpu.create_device(self.info).target), steps)

    def download(self, buffer):
        if buffer.size > 1:
            _inject_fault("running")
            if "mma" in self.target.native:
                _inject_fault("mma")
        values = super().download(buffer)
        if "wrong" in FAULTS or ("wrong mma" in FAULTS and "mma" in self.target.native):
            values[-40:] = 0
        return values
