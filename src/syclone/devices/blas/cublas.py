"""cuBLAS, through its C interface."""

import ctypes
import functools
import weakref
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from syclone.devices.arguments import get_address
from syclone.devices.blas.column_major import build_gemm_arguments
from syclone.devices.gemm import Gemm
from syclone.devices.runtime import Call
from syclone.errors import DeviceError
from syclone.lang import Buffer

_NOT_TRANSPOSED, _TRANSPOSED = 0, 1
_R_32F, _R_16F = 0, 2
_COMPUTE_32F = 68
_DEFAULT_ALGORITHM = -1


@functools.cache
def _load_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError as error:
        raise DeviceError('cuBLAS is missing: install syclone with its "cuda" extra') from error


def _call_library(name: str, *args: Any) -> None:
    if status := getattr(_load_library(), name)(*args):
        raise DeviceError(f"cuBLAS failed with status {status} in {name}")


class Cublas:
    """Loads the library when the first GEMM is bound, since loading is slow."""

    name = "cublas"
    half = True

    def __init__(self, stream: int, workspace: Buffer[int]) -> None:
        self._stream, self._workspace = stream, workspace

    @functools.cached_property
    def _handle(self) -> c_void_p:
        handle = c_void_p()
        _call_library("cublasCreate_v2", byref(handle))
        weakref.finalize(self, _load_library().cublasDestroy_v2, handle).atexit = False
        _call_library("cublasSetStream_v2", handle, c_void_p(self._stream))
        workspace = c_void_p(get_address(self._workspace))
        _call_library("cublasSetWorkspace_v2", handle, workspace, c_size_t(self._workspace.nbytes))
        return handle

    def supports_gemm(self, gemm: Gemm) -> bool:
        return gemm.scales is None

    def bind_gemm(self, gemm: Gemm) -> Call:
        name, arguments = build_gemm_arguments(gemm, _R_32F, _R_16F, c_int64)
        return functools.partial(
            _call_library,
            f"cublas{name}",
            *(
                self._handle,
                _TRANSPOSED,
                _NOT_TRANSPOSED,
                *arguments,
                _COMPUTE_32F,
                _DEFAULT_ALGORITHM,
            ),
        )
