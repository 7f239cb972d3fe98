"""A bundle's launcher on Linux, and the shared libraries of its interpreter."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from syclone.bundle import interpreter
from syclone.bundle.files import FileMap

_SYSTEM_LIBRARY = re.compile(r"(ld-|lib(c|m|dl|rt|util|pthread|resolv|gcc_s|stdc\+\+|z)\.so)")
"""Never bundled: every system has these, and its GPU drivers require the system's versions."""
_LAUNCHER_TEMPLATE = """\
#!/bin/sh
self=$(command -p readlink -f -- "$0")
# The dynamic linker expands $ORIGIN, so the bundle's path may contain any character.
export LD_LIBRARY_PATH='$ORIGIN/lib'${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "${self%/*}/EXECUTABLE" -m syclone "$@"
"""


def collect_libraries(python_home: Path) -> FileMap:
    """Return the shared libraries that the interpreter links to. Wheels vendor their own."""
    files = interpreter.collect_files()
    extensions = (source for source in files.values() if source.suffix == ".so")
    output = _capture_stdout("ldd", files[interpreter.EXECUTABLE], *extensions)
    libraries = re.findall(r"^\t([^/\s]+) => (/.*) \(0x", output, re.MULTILINE)
    return {
        Path("lib", name): Path(path) for name, path in libraries if not _SYSTEM_LIBRARY.match(name)
    }


def collect_licenses(libraries: Iterable[Path]) -> FileMap:
    """Return the copyright files of the Debian packages that own `libraries`."""
    if not shutil.which("dpkg-query"):
        return {}
    patterns = (f"*/{library.parent.name}/{library.resolve().name}" for library in libraries)
    output = _capture_stdout("dpkg-query", "-S", *patterns)
    paths = (Path(name, "copyright") for name in re.findall(r"^([\w.+-]+):", output, re.MULTILINE))
    return {path: source for path in paths if (source := "/usr/share/doc" / path).exists()}


def write_launcher(output_directory: Path, executable: Path) -> Path:
    """Write a shell script that runs syclone with `executable`. Return its path."""
    launcher = output_directory / "syclone"
    relative_path = str(executable.relative_to(output_directory))
    launcher.write_text(_LAUNCHER_TEMPLATE.replace("EXECUTABLE", relative_path), "ascii")
    launcher.chmod(0o755)
    return launcher


def _capture_stdout(*command: str | Path) -> str:
    """Ignore the exit status: ldd and dpkg-query fail on one unknown file but report the others."""
    return subprocess.run(command, capture_output=True, text=True, errors="surrogateescape").stdout
