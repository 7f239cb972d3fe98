"""Package selection for bundles, and error handling in `write_bundle`."""

from pathlib import Path

import pytest

import syclone
from syclone.bundle import interpreter, packages, write_bundle
from syclone.devices.oneapi import paths
from syclone.devices.oneapi.loader import IS_WINDOWS
from syclone.utils import extras
from syclone.utils.wheels import find_wheel_file


@pytest.mark.skipif(not find_wheel_file("dpctl", "METADATA"), reason="needs the sycl extra")
def test_sycl_backend_includes_onednn_but_not_cpu_device():
    packages_by_backend = packages.select_packages(["sycl"])
    files = [file for package in packages_by_backend["sycl"] for file in package.files.values()]
    assert list(packages_by_backend) == ["cpu", "sycl"]
    names = " ".join(file.name for file in files)
    assert "dnnl." in names and "intelocl" not in names
    assert "dpctl" not in {package.name for package in packages.select_packages([])["cpu"]}


@pytest.mark.parametrize("backend", ["sycl", "sycl:cpu"])
def test_backend_without_wheels_names_required_python(tmp_path, monkeypatch, backend):
    monkeypatch.setitem(extras.MAX_PYTHON_VERSIONS, "sycl", (3, 11))
    with pytest.raises(syclone.InputError, match=r"cannot bundle sycl: .* use Python 3\.11 "):
        write_bundle(tmp_path / "out", [backend])
    assert not any(tmp_path.iterdir())


def test_existing_output_is_rejected_and_preserved(tmp_path):
    (tmp_path / "existing").write_text("kept")
    for output_path in (tmp_path, tmp_path / "existing"):
        with pytest.raises(syclone.InputError, match="new or empty directory"):
            write_bundle(output_path, [])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_failure_removes_partial_output(tmp_path, monkeypatch):
    files = {Path("first"): Path(__file__), Path("second"): tmp_path / "missing"}
    monkeypatch.setattr(interpreter, "collect_files", lambda: files)
    with pytest.raises(syclone.InputError, match=r"cannot write the bundle.*missing"):
        write_bundle(tmp_path / "out", [])
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.skipif(IS_WINDOWS, reason="spaces in the driver path fail only on Linux")
@pytest.mark.parametrize("cache_name", ["cache", "my cache"])
def test_cpu_driver_path_has_no_spaces(tmp_path, monkeypatch, cache_name):
    monkeypatch.setenv("SYCLONE_CACHE", str(tmp_path / cache_name))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (driver_directory := tmp_path / "My App").mkdir()
    for name in ("driver.so", "cl.cfg"):
        (driver_directory / name).write_text(name)
    driver = paths.get_linux_driver_path(driver_directory / "driver.so").resolve()
    assert " " not in str(driver)
    assert [driver.read_text(), driver.with_name("cl.cfg").read_text()] == ["driver.so", "cl.cfg"]
