"""Build and run the probe's checks."""

from collections.abc import Callable, Sequence

from syclone.devices import Device
from syclone.probe.blas import build_blas_checks
from syclone.probe.check import Check
from syclone.probe.known_answers import build_model_checks
from syclone.probe.mma import build_mma_checks


def build_checks(device: Device) -> list[Check]:
    """Allocate and upload the inputs of every check of `device`, in the order in which they run."""
    return [*build_mma_checks(device), *build_blas_checks(device), *build_model_checks(device)]


def record_checks(device: Device, checks: Sequence[Check]) -> list[Callable[[], None]]:
    """Compile the kernels of all `checks` together. Return a function that queues each check."""
    device.compile_kernels([step for check in checks for step in check.steps])
    return [check.device.record(check.steps) for check in checks]
