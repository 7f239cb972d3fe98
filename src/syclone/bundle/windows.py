"""A bundle's launcher on Windows, and the DLLs that a clean installation of Windows lacks."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from syclone.bundle.files import FileMap
from syclone.errors import InputError
from syclone.utils.wheels import find_wheel_file

_MSVC_RUNTIME = re.compile(r"(msvcp|vcruntime|concrt|vcomp)140(_\w+)?\.dll")
_SYSTEM_DLL_PREFIXES = ("api-ms-", "ucrtbase")


def collect_libraries(python_home: Path) -> FileMap:
    """Return the DLLs that the binaries under `python_home` import, transitively.

    Only DLLs from the base Python installation and the Visual C++ runtime are included.
    """
    base_prefix = Path(sys.base_prefix)
    python_directories = [base_prefix, base_prefix / "DLLs", base_prefix / "Library" / "bin"]
    system_directory = Path(os.environ["SYSTEMROOT"], "System32")
    pending = [
        path for path in python_home.rglob("*") if path.suffix.lower() in (".exe", ".pyd", ".dll")
    ]
    # A wheel's private copy of the Visual C++ runtime is not on the other wheels' search path.
    seen = {name for path in pending if not _MSVC_RUNTIME.fullmatch(name := path.name.lower())}
    libraries = {}
    while pending:
        for name in _read_imported_dlls(pending.pop()) - seen:
            seen.add(name)
            is_msvc_runtime = bool(_MSVC_RUNTIME.fullmatch(name))
            directories = python_directories + [system_directory] * is_msvc_runtime
            candidates = (directory / name for directory in directories)
            if source := next(filter(Path.exists, candidates), None):
                libraries[Path(name)] = source
                pending.append(source)
            elif is_msvc_runtime:
                raise InputError(
                    f"{name} is missing: install Microsoft's Visual C++ Redistributable"
                )
    return libraries


def collect_licenses(libraries: Iterable[Path]) -> FileMap:
    """Return the launcher's license. Python's own license covers the `libraries` that it ships."""
    source = find_wheel_file("distlib", "LICENSE.txt")
    return {Path("distlib", source.name): source} if source else {}


def write_launcher(output_directory: Path, executable: Path) -> Path:
    """Write an .exe that runs syclone with `executable`. Return its path.

    A batch file would let cmd.exe execute commands embedded in its arguments.
    """
    from distlib.scripts import ScriptMaker

    maker = ScriptMaker(None, str(output_directory))
    maker.executable = f"<launcher_dir>\\{executable.relative_to(output_directory)}"
    maker.variants = {""}
    return Path(maker.make("syclone = syclone.cli:main")[0])


def _read_imported_dlls(binary: Path) -> set[str]:
    """Return the lowercase names in the import table of `binary`, except for system DLLs."""
    import pefile

    with pefile.PE(str(binary), fast_load=True) as image:
        import_table = pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"]
        image.parse_data_directories([import_table], import_dllnames_only=True)
        entries = getattr(image, "DIRECTORY_ENTRY_IMPORT", ())
        names = {entry.dll.decode().lower() for entry in entries}
    return {name for name in names if not name.startswith(_SYSTEM_DLL_PREFIXES)}
