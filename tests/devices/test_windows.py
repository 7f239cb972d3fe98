"""Windows-specific failures."""

import pytest

import syclone
from syclone.devices.oneapi import loader
from syclone.utils.wheels import find_wheel_file


@pytest.mark.skipif(
    not find_wheel_file("intel-sycl-rt", "sycl9.dll"), reason="needs SYCL on Windows"
)
def test_a_missing_system_library_is_reported_with_a_remedy(monkeypatch):
    monkeypatch.setattr(loader, "_VISUAL_CPP", ["MSVCP141.dll"])
    with pytest.raises(syclone.DeviceError, match=r"MSVCP141\.dll is missing: .* Redistributable"):
        loader.import_dpctl.__wrapped__()
