"""The probe's entry point.

`list BACKEND` reports the devices. `check BACKEND ID [PATH...]` tests one with the given fast paths
disabled.
"""

import os
import sys
from dataclasses import asdict

import numpy as np

from syclone.devices.backends.registry import BACKENDS
from syclone.devices.discovery.probe_client import report_result, report_stage
from syclone.errors import DeviceError, Error
from syclone.lang import u32


def _run_command(command: str, name: str, device_id: str = "", *disabled: str) -> None:
    backend = BACKENDS[name]
    report_stage("loading the driver")
    infos = {info.id: info for info in backend.list_devices()}
    if command == "list":
        return report_result(devices=[asdict(info) for info in infos.values()])
    if device_id not in infos:
        raise DeviceError("it is no longer listed")
    from syclone.probe.checks import build_checks, record_checks

    # The result must stay valid if the user later prefers another BLAS library.
    for variable in ("SYCLONE_MATMUL", "GGML_SYCL_DISABLE_DNN"):
        os.environ.pop(variable, None)
    report_stage("opening the device")
    device = backend.open_device(infos[device_id]).disable_features(disabled)
    report_result(paths=device.fast_paths)
    device.download(device.put(u32, np.zeros(1, np.uint32)))  # A dead queue hangs here already.
    # Repacking weights runs a kernel, which must not get the compiler's long timeout.
    report_stage("uploading inputs")
    checks = build_checks(device)
    device.wait_until_idle()
    report_stage("compiling kernels", is_compiling=True)
    for check, replay in zip(checks, record_checks(device, checks), strict=True):
        report_stage(f"running {check.name}")
        check.prepare()
        replay()
        check.verify()


if __name__ == "__main__":
    try:
        _run_command(*sys.argv[1:])
        report_result(error=None)
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        report_result(error=" ".join(cause.split())[:400], missing=missing)
    os._exit(0)  # A driver that has failed may never finish cleaning up.
