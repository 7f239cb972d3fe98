"""Host-side padding and packing of weights for the dense GEMM, in fp32 or fp16."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device, Gemm
from syclone.graph.parameters import Linear
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.matmul.dense import pack_weight_panels
from syclone.lang import Buffer, u32
from syclone.utils.math import round_up

_NUMPY_DTYPES = {"F32": np.float32, "F16": np.float16}


def pad_groups(
    array: NDArray[np.float32],
    axis: int,
    group_count: int = 1,
    group_size: int = 0,
    fill: float = 0,
) -> NDArray[np.float32]:
    """Split `axis` into `group_count` equal groups, and pad each with `fill` to `group_size`.

    The default `group_size` is the next multiple of `VECTOR_WIDTH`.
    """
    leading, trailing = array.shape[:axis], array.shape[axis + 1 :]
    length = array.shape[axis] // group_count
    padding = (group_size or round_up(length, VECTOR_WIDTH)) - length
    if not padding:
        return array
    pad_widths = [(0, padding * (i == axis + 1)) for i in range(array.ndim + 1)]
    groups = array.reshape(*leading, group_count, length, *trailing)
    return np.pad(groups, pad_widths, constant_values=fill).reshape(*leading, -1, *trailing)


def get_padded_shape(linear: Linear) -> tuple[int, int, int]:
    """Return (matrices, rows, cols) of `linear`, with rows and cols padded to `VECTOR_WIDTH`."""
    matrix_count = math.prod(linear.tensors[0].shape[:-2])
    return matrix_count, round_up(linear.rows, VECTOR_WIDTH), round_up(linear.cols, VECTOR_WIDTH)


@dataclass(frozen=True)
class DenseLayout:
    """The dense GEMM implementations of a device at one precision, and the layout they read.

    Weights are row-major if BLAS or MMA is available, and in the SIMT kernel's panels otherwise.
    """

    device: Device
    fp16: bool
    has_blas: bool
    has_mma: bool

    @classmethod
    def for_device(cls, device: Device, fp16: bool) -> Self:
        placeholder: Buffer[u32] = Buffer(u32, None)
        gemm = Gemm(placeholder, placeholder, placeholder, 64, 64, 64, 64, fp16, half_out=fp16)
        library = device.find_blas_library(gemm)
        has_blas = library is not None and (library.half or not fp16)
        return cls(device, fp16, has_blas, fp16 and device.tuning.mma_intrinsic == "mma")

    def count_weights(self, linear: Linear) -> int:
        """Return the element count of `pack_weights(linear)`, without reading any weight."""
        matrix_count, rows, cols = get_padded_shape(linear)
        column = self._reorder_weights(np.zeros((1, rows, 1), np.float32))
        return matrix_count * column.size * cols

    def pack_weights(self, linear: Linear) -> NDArray[Any]:
        """Return the F32 or F16 tensors of `linear`, padded and in the device's layout."""
        assert not linear.interleaved, "the dense GEMM does not support interleaved tensors"
        stacks: list[NDArray[Any]] = [
            tensor.data.view(_NUMPY_DTYPES[tensor.type]).reshape(-1, *tensor.shape[-2:])
            for tensor in linear.tensors
        ]
        stack = np.concatenate(stacks, axis=1, dtype=np.float32)
        return self.convert_values(self._reorder_weights(pad_groups(pad_groups(stack, 1), 2)))

    def convert_values(self, values: NDArray[Any]) -> NDArray[Any]:
        """Convert `values` to this precision. Those outside the fp16 range become infinite."""
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values, np.float16 if self.fp16 else np.float32)

    def _reorder_weights(self, stack: NDArray[np.float32]) -> NDArray[np.float32]:
        return (
            stack
            if self.has_blas or self.has_mma
            else pack_weight_panels(self.device, stack, self.fp16)
        )
