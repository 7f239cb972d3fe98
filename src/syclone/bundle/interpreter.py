"""The files of the running Python interpreter that a bundle includes."""

import os
import site
import sys
import sysconfig
from pathlib import Path

from syclone.bundle.files import FileMap, walk_files

EXECUTABLE = Path("python.exe" if sys.platform == "win32" else "python")
"""The interpreter's path, relative to the bundle's Python home."""
_STDLIB_DIRECTORY = Path(sysconfig.get_path("stdlib"))
_EXTENSION_DIRECTORY = (
    Path(sys.base_prefix, "DLLs") if sys.platform == "win32" else _STDLIB_DIRECTORY / "lib-dynload"
)
_EXCLUDED_NAMES = (
    *("site-packages", "dist-packages", "sitecustomize.py", "config-*", "lib-dynload"),
    *("test", "_test*", "_ctypes_test*", "xx*", "_xx*", "ensurepip", "venv", "lib2to3"),
    *("idlelib", "tkinter", "_tkinter*", "turtle*", "pydoc_data", "*.pdb", "*.dll"),
    *("curses", "_curses*", "dbm", "_dbm*", "_gdbm*", "nis.*", "_crypt.*", "readline.*"),
)


def get_site_packages_path() -> Path:
    """Return the relative site-packages path that `site` reports: NVIDIA's packages search it."""
    return Path(site.getsitepackages([os.curdir])[-1])


def collect_files() -> FileMap:
    """Return the base installation's executable and standard library, which a venv only links."""
    if sys.platform == "win32":
        files = {EXECUTABLE: Path(sys.base_prefix, EXECUTABLE)}
    else:
        files = {EXECUTABLE: Path(vars(sys)["_base_executable"]).resolve()}
    for directory in (_STDLIB_DIRECTORY, _EXTENSION_DIRECTORY):
        if directory.is_dir():  # Some builds link all extension modules statically.
            sources = walk_files(directory, _EXCLUDED_NAMES)
            files |= {source.relative_to(sys.base_prefix): source for source in sources}
    return files


def collect_licenses() -> FileMap:
    sources = [*Path(sys.base_prefix).glob("LICENSE*.txt"), *_STDLIB_DIRECTORY.glob("LICENSE.txt")]
    return {Path(source.name): source for source in sources}


def write_path_file(python_home: Path) -> None:
    """Pin `sys.path`. Python then ignores PYTHON* variables, the registry and the user site."""
    paths = (
        _STDLIB_DIRECTORY.relative_to(sys.base_prefix),
        _EXTENSION_DIRECTORY.relative_to(sys.base_prefix),
        get_site_packages_path(),
    )
    (python_home / "python._pth").write_text("".join(f"{path}\n" for path in paths), "utf-8")
