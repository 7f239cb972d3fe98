"""Configures a fake host at startup, in a test's subprocess and in its children.

`FAKE_HOST` is JSON: the `vendors` of the GPUs on the PCI bus, and the `gpus` and `fault` of
`fake_backend`.
"""

import json
import os

from syclone.devices import hardware
from syclone.devices.backends import registry

host = json.loads(os.environ["FAKE_HOST"])
if "vendors" in host:
    hardware.list_gpus = lambda: [hardware.Gpu(vendor, "") for vendor in host["vendors"]]
if "gpus" in host:
    fake = registry.Backend(
        "fake",
        "fake_backend",
        vendors=("Acme",),
        driver="Acme's driver",
        selector_variables=("ACME_VISIBLE",),
        variable_prefixes=("FAKE_HOST",),
        driver_files=(os.environ["DRIVER_FILE"],),
    )
    registry.BACKENDS["fake"] = fake
