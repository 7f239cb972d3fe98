"""Print how long a first start spends on building kernels for an Intel GPU. No kernel has to run.

    .ci/intel-driver python build/intel bmg-g21 .venv benchmarks/intel_builds.py MODEL.gguf

Each row is a new process, with the driver's own cache off. The times cover translation,
compilation and loading. The probe's also cover oneDNN's code generation.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import support_path  # noqa: F401
from support.null_gpu import ZeroDownloadDevice

import syclone
from syclone.devices.backends.sycl import runtime as sycl
from syclone.probe.checks import build_checks, record_checks

WORKLOADS = ("probe", "first answer", "warm_up")
PROMPT_LENGTH = 30


class TimedLoader:
    """Sums the CPU time and wall time of a `ProgramLoader`."""

    def __init__(self, loader):
        self._loader, self.seconds = loader, np.zeros(2)

    def load_programs(self, launches, target, info):
        start = read_clocks()
        programs = self._loader.load_programs(launches, target, info)
        self.seconds += read_clocks() - start
        return programs


def read_clocks() -> np.ndarray:
    return np.array([time.process_time(), time.perf_counter()])


def time_workload(workload: str, model_path: str) -> np.ndarray:
    device = sycl.create_device(next(info for info in sycl.list_devices() if info.is_gpu))
    loader = TimedLoader(device.program_loader)
    device = ZeroDownloadDevice(**vars(device) | {"program_loader": loader})
    if workload == "probe":
        start = read_clocks()
        record_checks(device, build_checks(device))
        return read_clocks() - start
    with syclone.load(model_path, device) as model:
        if workload == "warm_up":
            model.warm_up()
        else:
            list(model.generate(range(PROMPT_LENGTH), 4, ignore_eos=True))
    return loader.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--workload", choices=WORKLOADS, help="time only this, in this process")
    args = parser.parse_args()
    if args.workload:
        print(json.dumps(time_workload(args.workload, args.model).tolist()))
        return
    print("| Builds for | Cold: CPU s | Cold: wall s | Warm: CPU s |\n|---|--:|--:|--:|")
    for workload in WORKLOADS:
        command = [sys.executable, __file__, args.model, "--workload", workload]
        with tempfile.TemporaryDirectory() as cache_directory:
            env = os.environ | {"SYCLONE_CACHE": cache_directory, "NEO_CACHE_PERSISTENT": "0"}
            cold, warm = (json.loads(subprocess.check_output(command, env=env)) for _ in range(2))
        print(f"| {workload} | {cold[0]:.1f} | {cold[1]:.1f} | {warm[0]:.2f} |")


if __name__ == "__main__":
    main()
