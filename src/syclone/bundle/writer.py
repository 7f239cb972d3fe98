"""Assembles a bundle in its output directory."""

import compileall
import csv
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from py_compile import PycInvalidationMode

from syclone.bundle import interpreter, linux, packages, windows
from syclone.bundle.files import copy_files, get_directory_bytes
from syclone.bundle.packages import Package
from syclone.errors import InputError

_PLATFORM = windows if sys.platform == "win32" else linux


def write_bundle(output_directory: Path, backends: Collection[str] | None = None) -> dict[str, int]:
    """Write a bundle to `output_directory`, which must be new or empty.

    `backends` defaults to those that are installed. Returns the bytes that each one adds; `cpu` is
    always present, and includes the interpreter.
    """
    if sys.platform not in ("linux", "win32"):
        raise InputError(f"bundling requires Linux or Windows, not {sys.platform}")
    packages_by_backend = packages.select_packages(backends)
    output_directory = output_directory.resolve()
    try:
        if output_directory.exists() and (
            output_directory.is_file() or any(output_directory.iterdir())
        ):
            raise InputError(f"{output_directory} already exists: use a new or empty directory")
        output_directory.mkdir(parents=True, exist_ok=True)
        try:
            return _write_contents(output_directory, packages_by_backend)
        except BaseException:
            for name in ("python", "licenses"):
                shutil.rmtree(output_directory / name, ignore_errors=True)
            raise
    except OSError as error:
        raise InputError(f"cannot write the bundle to {output_directory}: {error}") from error


def _write_contents(
    output_directory: Path, packages_by_backend: dict[str, list[Package]]
) -> dict[str, int]:
    python_home, license_directory = output_directory / "python", output_directory / "licenses"
    site_packages = python_home / interpreter.get_site_packages_path()
    executable = python_home / interpreter.EXECUTABLE
    copy_files(interpreter.collect_files(), python_home)
    copy_files(interpreter.collect_licenses(), license_directory / "python")
    byte_counts = dict.fromkeys(packages_by_backend, 0)
    for backend, backend_packages in packages_by_backend.items():
        for package in backend_packages:
            byte_counts[backend] += _install_package(package, site_packages)
            copy_files(package.licenses, license_directory / package.name)
    libraries = _PLATFORM.collect_libraries(python_home)
    copy_files(libraries, python_home)
    copy_files(_PLATFORM.collect_licenses(libraries.values()), license_directory)
    executable.chmod(0o755)
    interpreter.write_path_file(python_home)
    _compile_bytecode(python_home, output_directory)
    _check_launcher(_PLATFORM.write_launcher(output_directory, executable))
    byte_counts["cpu"] += get_directory_bytes(output_directory) - sum(byte_counts.values())
    return byte_counts


def _install_package(package: Package, site_packages: Path) -> int:
    """Copy `package` into `site_packages` and extend its RECORD. Return the bytes copied."""
    byte_count = copy_files(package.files, site_packages)
    # syclone locates runtime libraries through RECORD, so it must list only the bundled files.
    with open(site_packages / package.record_path, "a", encoding="utf-8", newline="") as record:
        csv.writer(record).writerows((path.as_posix(), "", "") for path in package.files)
    return byte_count


def _compile_bytecode(python_home: Path, output_directory: Path) -> None:
    """Precompile `python_home`, since the bundle may be read-only where it runs."""
    # PYTHONPYCACHEPREFIX would put the bytecode outside the bundle.
    pycache_prefix, sys.pycache_prefix = sys.pycache_prefix, None
    try:
        compileall.compile_dir(
            python_home,
            force=True,
            quiet=2,
            stripdir=str(output_directory),
            # Installers do not preserve modification times.
            invalidation_mode=PycInvalidationMode.UNCHECKED_HASH,
        )
    finally:
        sys.pycache_prefix = pycache_prefix


def _check_launcher(launcher: Path) -> None:
    """Run `launcher`, and delete it if it fails: some Python builds are not relocatable."""
    result = subprocess.run([launcher, "--version"], input=b"", capture_output=True)
    if result.returncode:
        launcher.unlink()
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(
            f"the copy of {sys.base_prefix} does not start: use another Python. {last_line}"
        )
