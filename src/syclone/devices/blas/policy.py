"""Selects the BLAS library for a GEMM."""

import os
from dataclasses import dataclass

from syclone.devices.blas.fallback import launch_fallback_gemm
from syclone.devices.gemm import BlasLibrary, Gemm
from syclone.devices.runtime import GemmNode
from syclone.errors import InputError
from syclone.lang import Launch

_MATMUL_NAMES = ("auto", "onednn", "onemkl", "cublas", "hipblas", "builtin")


def resolve_matmul_name(name: str | None) -> str:
    """Validate the `matmul` option. It defaults to `SYCLONE_MATMUL`, and then to `auto`."""
    name = name or os.environ.get("SYCLONE_MATMUL") or "auto"
    if name not in _MATMUL_NAMES:
        raise InputError(f"unknown matmul '{name}': use {', '.join(_MATMUL_NAMES)}")
    return name


@dataclass(frozen=True)
class BlasPolicy:
    libraries: tuple[BlasLibrary, ...] = ()
    """The device's libraries, in the default order of preference."""
    preferred: str | None = None
    """The value of the `matmul` option."""

    def rank_libraries(self) -> list[BlasLibrary]:
        """Return the enabled libraries, with the preferred one first."""
        name = resolve_matmul_name(self.preferred)
        if name == "builtin":
            return []
        libraries = list(self.libraries)
        disables_onednn = os.environ.get("GGML_SYCL_DISABLE_DNN", "").strip() not in ("", "0")
        if disables_onednn and name != "onednn":
            libraries = [library for library in libraries if library.name != "onednn"]
        return sorted(libraries, key=lambda library: library.name != name)

    def find_library(self, gemm: Gemm) -> BlasLibrary | None:
        return next((x for x in self.rank_libraries() if x.supports_gemm(gemm)), None)

    def lower_gemm(self, gemm: Gemm, subgroup_size: int) -> GemmNode | Launch:
        """Assign `gemm` to the first library that supports it, or else to the fallback kernel."""
        library = self.find_library(gemm)
        return GemmNode(gemm, library) if library else launch_fallback_gemm(gemm, subgroup_size)
