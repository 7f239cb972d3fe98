"""GEMM arguments shared by cuBLAS and hipBLAS."""

from collections.abc import Callable
from ctypes import addressof, c_float, c_void_p
from typing import Any

from syclone.devices.arguments import to_c_value
from syclone.devices.gemm import Gemm

WORKSPACE_BYTES = 32 << 20
"""NVIDIA's recommendation for Hopper. With an explicit workspace, a graph allocates nothing."""

_ZERO, _ONE = c_float(0), c_float(1)


def build_gemm_arguments(
    gemm: Gemm, fp32: Any, fp16: Any, int64: Callable[[int], Any]
) -> tuple[str, list[Any]]:
    """Return the function name, and its arguments from the sizes up to the compute type.

    The libraries are column-major, so they compute the transpose `b @ a.T`: the caller must mark
    only the first operand as transposed.
    """
    batched = gemm.batch > 1

    def describe_matrix(buffer: Any, half: bool, rows: int, stride: int) -> list[Any]:
        return [
            to_c_value(buffer),
            fp16 if half else fp32,
            stride,
            *[int64(rows * stride)] * batched,
        ]

    return "GemmStridedBatchedEx" if batched else "GemmEx", [
        *(gemm.n, gemm.m, gemm.k, c_void_p(addressof(_ONE))),
        *describe_matrix(gemm.b, gemm.half, gemm.n, gemm.k),
        *describe_matrix(gemm.a, gemm.half, gemm.m, gemm.k),
        c_void_p(addressof(_ZERO)),
        *describe_matrix(gemm.out, gemm.half_out, gemm.m, gemm.stride),
        *[gemm.batch] * batched,
    ]
