"""Provides paths that Intel's libraries can parse, as they load files from their directory.

On Linux, the CPU driver truncates its path at a space, and the OpenCL loader at a colon. On
Windows, that driver and the SYCL runtime lose characters outside the system code page.
"""

import contextlib
import ctypes
import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
from pathlib import Path

from syclone.errors import DeviceError
from syclone.utils.paths import get_cache_directory

_UNSUPPORTED_CHARACTERS = re.compile(r"[\s:]")
_MAX_PATH_LENGTH = 1 << 15


def get_linux_driver_path(driver: Path) -> Path:
    """Return `driver`, or if its path is unsupported, a cached copy among links to its siblings."""
    if not _UNSUPPORTED_CHARACTERS.search(str(driver)):
        return driver
    relative_path = _get_relative_path(f"{driver} {driver.stat().st_mtime_ns}")
    for get_root in (get_cache_directory, _get_private_directory):
        with contextlib.suppress(OSError):
            directory = get_root().resolve() / relative_path
            if not _UNSUPPORTED_CHARACTERS.search(str(directory)):
                if not (directory / driver.name).exists():
                    _mirror_driver(driver, directory)
                return directory / driver.name
    return driver


def get_windows_directory(directory: Path) -> Path:
    """Return `directory`, its short name, or a junction to it in the cache."""
    if encodable := _find_code_page_path(directory):
        return encodable
    link = get_cache_directory().absolute() / _get_relative_path(str(directory))
    with contextlib.suppress(OSError):  # Another process may have created it.
        link.parent.mkdir(parents=True, exist_ok=True)
        if sys.platform == "win32":
            import _winapi

            _winapi.CreateJunction(str(directory), str(link))
    if link.exists() and (encodable := _find_code_page_path(link)):
        return encodable
    raise DeviceError(
        f"the SYCL runtime cannot use the path {directory}: move it, or set SYCLONE_CACHE, to a "
        "directory with an ASCII path"
    )


def _find_code_page_path(directory: Path) -> Path | None:
    short = ctypes.create_unicode_buffer(_MAX_PATH_LENGTH)
    ctypes.CDLL("kernel32").GetShortPathNameW(str(directory), short, len(short))
    for name in filter(None, (str(directory), short.value)):
        if name.encode("mbcs", "replace").decode("mbcs") == name:
            return Path(name)
    return None


def _get_relative_path(key: str) -> Path:
    return Path("drivers", hashlib.sha256(os.fsencode(key)).hexdigest()[:32])


def _mirror_driver(driver: Path, directory: Path) -> None:
    """The driver is copied last and atomically, as other processes may run concurrently."""
    directory.mkdir(parents=True, exist_ok=True)
    for file in set(driver.parent.iterdir()) - {driver}:
        with contextlib.suppress(FileExistsError):
            (directory / file.name).symlink_to(file)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        os.replace(shutil.copy(driver, temporary_directory), directory / driver.name)


def _get_private_directory() -> Path:
    """Code is loaded from it, so it must be owned by this user and writable by no other."""
    directory = Path(tempfile.gettempdir(), f"syclone-{os.getuid()}")
    directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if (status.st_uid, status.st_mode & ~stat.S_ISGID) != (os.getuid(), stat.S_IFDIR | 0o700):
        raise PermissionError(directory)
    return directory
