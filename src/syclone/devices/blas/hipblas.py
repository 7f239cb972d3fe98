"""hipBLAS, through AMD's bindings."""

import functools
import importlib
import weakref
from types import ModuleType
from typing import Any

from rocm.bindings import hip

from syclone.devices.arguments import get_address
from syclone.devices.blas.column_major import build_gemm_arguments
from syclone.devices.gemm import Gemm
from syclone.devices.runtime import Call
from syclone.errors import DeviceError
from syclone.lang import Buffer


def _load_library() -> ModuleType:
    return importlib.import_module("rocm.bindings.hipblas")


def _call_library(name: str, *args: Any) -> Any:
    status, *results = getattr(_load_library(), f"hipblas{name}")(*args)
    if status:
        raise DeviceError(f"hipBLAS failed with {status.name} in hipblas{name}")
    return results


class Hipblas:
    """Loads the library when the first GEMM is bound, since loading is slow."""

    name = "hipblas"
    half = True

    def __init__(self, stream: int, workspace: Buffer[int]) -> None:
        self._stream, self._workspace = stream, workspace

    @functools.cached_property
    def _handle(self) -> Any:
        (handle,) = _call_library("Create")
        weakref.finalize(self, _load_library().hipblasDestroy, handle).atexit = False
        _call_library("SetStream", handle, self._stream)
        _call_library("SetWorkspace", handle, get_address(self._workspace), self._workspace.nbytes)
        return handle

    def supports_gemm(self, gemm: Gemm) -> bool:
        return gemm.scales is None

    def bind_gemm(self, gemm: Gemm) -> Call:
        library, types = _load_library(), hip.hipDataType
        name, arguments = build_gemm_arguments(gemm, types.HIP_R_32F, types.HIP_R_16F, int)
        transposes = (
            library.hipblasOperation_t.HIPBLAS_OP_T,
            library.hipblasOperation_t.HIPBLAS_OP_N,
        )
        compute_type = library.hipblasComputeType_t.HIPBLAS_COMPUTE_32F
        handle, algorithm = self._handle, library.hipblasGemmAlgo_t.HIPBLAS_GEMM_DEFAULT

        def enqueue_gemm() -> None:
            _call_library(name, handle, *transposes, *arguments, compute_type, algorithm)

        return enqueue_gemm
