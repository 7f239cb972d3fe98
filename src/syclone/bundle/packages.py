"""Selects the installed distributions that a bundle includes, and their files."""

import re
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import syclone
from syclone.bundle.files import FileMap, matches_any, walk_files
from syclone.devices.backends.registry import BACKENDS
from syclone.errors import InputError
from syclone.utils.extras import get_install_hint, is_extra_supported
from syclone.utils.wheels import list_recorded_files

_SYCL_CPU = "sycl:cpu"
_SYCL_CPU_DATA_FILES = ("cl.cfg", "clbltfn*.rtl", "cllibrary*", "libocl_svml_*")
_RUNTIME_FILES = {
    "sycl": (
        *("sycl9.dll", "ur_win_proxy_loader.dll", "OpenCL.dll", "libmmd.dll"),
        *("dnnl.dll", "svml_dispmd.dll", "tbb12.dll", "tbbmalloc.dll"),
    ),
    _SYCL_CPU: ("intelocl64.dll", "common_clang64.dll", *_SYCL_CPU_DATA_FILES),
}
"""Patterns for the files that each backend loads, of those installed outside site-packages."""
if sys.platform != "win32":
    _RUNTIME_FILES = {
        "sycl": (
            *("libsycl.so.9", "libOpenCL.so.1", "libintlc.so.5", "libimf.so", "libirng.so"),
            *("libdnnl.so.3", "libsvml.so", "libtbb.so.12", "libtbbmalloc.so.2"),
        ),
        _SYCL_CPU: ("libintelocl.so", "libcommon_clang.so.*", *_SYCL_CPU_DATA_FILES),
    }
_EXCLUDED_DIRECTORIES = {"__pycache__", "tests", "include"}
_EXCLUDED_FILES = (
    *("*.a", "*.lib", "*.pdb", "*.pxd", "*.pyx", "*.pyi", "*.pth", "*nvblas*", "*nvrtc*.alt.*"),
    *("RECORD", "direct_url.json"),
)
_LICENSE_PATTERN = re.compile(r"licen[cs]|copying|notice|eula|third-party|redist", re.IGNORECASE)
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyi")


@dataclass(frozen=True)
class Package:
    """The bundled subset of an installed distribution."""

    name: str
    files: FileMap
    """Destinations are relative to site-packages."""
    licenses: FileMap
    """Destinations are relative to the package's directory under licenses/."""
    record_path: Path
    """The RECORD file, relative to site-packages."""


def select_packages(backends: Collection[str] | None) -> dict[str, list[Package]]:
    """Return each backend's packages, without the files that an earlier backend includes.

    `backends` defaults to those that are installed. `cpu` is always first, and `sycl:cpu`
    implies `sycl`.
    """
    known_backends = ["cpu", *(name for name in BACKENDS if name != "cpu"), _SYCL_CPU]
    if backends is None:
        backends = [name for name in BACKENDS if _is_installed(name)]
    if unknown := sorted(set(backends) - set(known_backends)):
        raise InputError(f"unknown backend '{unknown[0]}': use {', '.join(known_backends)}")
    requested = {"cpu", *backends, *(name.partition(":")[0] for name in backends)}
    packages_by_backend: dict[str, list[Package]] = {}
    included_paths: set[Path] = set()
    for backend in (name for name in known_backends if name in requested):
        packages_by_backend[backend] = []
        for distribution in _resolve_distributions(backend.partition(":")[0]):
            package = _build_package(distribution, _RUNTIME_FILES.get(backend, ()))
            new_files = {
                path: source for path, source in package.files.items() if path not in included_paths
            }
            if new_files:
                packages_by_backend[backend].append(replace(package, files=new_files))
                included_paths |= new_files.keys()
    return packages_by_backend


def _is_installed(backend: str) -> bool:
    try:
        return bool(_resolve_distributions(backend))
    except InputError:
        return False


def _resolve_distributions(backend: str) -> list[metadata.Distribution]:
    """Return the transitive dependencies of the extra named `backend`, or of syclone for `cpu`."""
    extra = "" if backend == "cpu" else backend
    if not is_extra_supported(extra):
        raise InputError(f"cannot bundle {backend}: {get_install_hint(extra)}")
    pending = _get_extra_requirements(extra) if extra else [Requirement("syclone")]
    if not pending:
        raise InputError(f"cannot bundle {backend}: it has no packages for this platform")
    distributions, seen = {}, set()
    while pending:
        if (requirement := pending.pop()) not in seen:
            seen.add(requirement)
            try:
                distribution = metadata.distribution(requirement.name)
            except metadata.PackageNotFoundError:
                raise InputError(
                    f"cannot bundle {backend}: {requirement.name} is missing; "
                    f"{get_install_hint(extra)}"
                ) from None
            distributions[distribution.name] = distribution
            pending += _get_requirements(distribution, requirement.extras)
    return [distributions[name] for name in sorted(distributions)]


def _get_extra_requirements(extra: str) -> list[Requirement]:
    """Return the requirements that `extra` adds to syclone's core requirements."""
    distribution = metadata.distribution("syclone")
    core_requirements = _get_requirements(distribution, [])
    requirements = _get_requirements(distribution, [extra])
    return [requirement for requirement in requirements if requirement not in core_requirements]


def _get_requirements(
    distribution: metadata.Distribution, extras: Iterable[str]
) -> list[Requirement]:
    """Return the direct requirements of `distribution` with `extras`, on this platform."""
    environments = [{"extra": extra} for extra in ("", *extras)]
    return [
        requirement
        for requirement in map(Requirement, distribution.requires or ())
        if not requirement.marker or any(map(requirement.marker.evaluate, environments))
    ]


def _build_package(distribution: metadata.Distribution, runtime_files: Sequence[str]) -> Package:
    """Select the files of `distribution`; outside site-packages, only `runtime_files`."""
    name = canonicalize_name(distribution.name)
    installed = {
        Path(path): Path(str(distribution.locate_file(path)))
        for path in list_recorded_files(distribution)
    }
    metadata_path = next((path for path in installed if path.match("*.dist-info/METADATA")), None)
    if metadata_path is None:
        raise InputError(f"{name} has no RECORD file: create the bundle in a virtual environment")
    dist_info = metadata_path.parts[0]
    if name == "syclone":  # The RECORD of an editable installation omits the sources.
        root = Path(syclone.__file__).parent
        installed = {
            path: source for path, source in installed.items() if path.parts[0] == dist_info
        }
        installed |= {source.relative_to(root.parent): source for source in walk_files(root)}
    files = {path: source for path, source in installed.items() if _is_bundled(path, runtime_files)}
    licenses = {
        Path(*(part for part in path.parts if part not in ("..", dist_info))): source
        for path, source in installed.items()
        if path == metadata_path or _is_license(path)
    }
    return Package(name, files, licenses, metadata_path.with_name("RECORD"))


def _is_bundled(path: Path, runtime_files: Sequence[str]) -> bool:
    if path.parts[0] == "..":
        return matches_any(path.name, runtime_files)
    is_excluded = matches_any(path.name, _EXCLUDED_FILES)
    return not is_excluded and _EXCLUDED_DIRECTORIES.isdisjoint(path.parts)


def _is_license(path: Path) -> bool:
    return bool(_LICENSE_PATTERN.search(path.as_posix())) and path.suffix not in _PYTHON_SUFFIXES
