"""The description of a GEMM, and the interface of the BLAS libraries that execute one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from syclone.lang import Buffer

SCALE_GROUP_SIZE = 32
"""Consecutive integer weights that share a scale."""


@dataclass(frozen=True)
class Gemm:
    """`out[m, n] = a[m, k] @ b[n, k].T`, with a row stride of `stride` elements in `out`.

    `a` and `b` hold packed fp16 if `half` is set, and otherwise fp32. `half_out` selects fp16 for
    `out`, and requires `half`. Accumulation is always in fp32.

    Each buffer holds `batch` contiguous matrices. If `scales` is set, `b` holds signed integers of
    `bits` bits, packed from the low bits of a byte, and `b[i, j]` is multiplied by the fp16 value
    `scales[j // SCALE_GROUP_SIZE, i]`.
    """

    out: Buffer[Any]
    a: Buffer[Any]
    b: Buffer[Any]
    m: int
    n: int
    k: int
    stride: int
    half: bool
    half_out: bool = False
    batch: int = 1
    scales: Buffer[Any] | None = None
    bits: int = 0


class BlasLibrary(Protocol):
    """A vendor's BLAS library, bound to one device's queue."""

    name: str

    @property
    def half(self) -> bool:
        """Whether its operands should be fp16."""

    def supports_gemm(self, gemm: Gemm) -> bool:
        """Whether it supports the shapes and types of `gemm`, whose buffers may be unallocated."""

    def bind_gemm(self, gemm: Gemm) -> Callable[[], None]:
        """Return a function that enqueues `gemm`."""
