"""Collects the kernels of a model by running it on a compile-only device."""

import os
from typing import Any

from syclone.api.model import load
from syclone.devices import Device


def collect_kernels(model: str | os.PathLike[str], device: Device, **options: Any) -> None:
    """Run loading and every prefill and batch size on `device`, which collects the launches.

    `options` are passed to `load`.
    """
    with load(model, device, **options) as loaded:
        loaded.warm_up()
