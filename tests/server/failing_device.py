"""Runs the command line with a CPU device that fails after 100 downloads."""

import itertools

import syclone.cli
from syclone.devices.backends.cpu.runtime import CpuRuntime
from syclone.errors import DeviceError

call_counter, original_download = itertools.count(), CpuRuntime.download_async


def download_or_fail(self, buffer):
    if next(call_counter) > 100:
        raise DeviceError("injected device failure")
    return original_download(self, buffer)


if __name__ == "__main__":
    CpuRuntime.download_async = download_or_fail
    syclone.cli.main()
