"""Device buffers for kernel tests, with guard values that detect out-of-bounds writes."""

import numpy as np

from support.tiny_models import dequantize_rows, make_random_rows
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.quant.repack import WeightMatrix, WeightUploader
from syclone.kernels.quant.types import WEIGHT_FORMATS
from syclone.lang import f32
from syclone.utils.math import round_up

GUARD_VALUE = np.float32(-12345)


class GuardedMatrix:
    """An fp32 matrix on a device, surrounded by `GUARD_VALUE`. Pass `rows` to kernels."""

    def __init__(self, device, values):
        self._device, (self._row_count, width) = device, values.shape
        stride = round_up(width, VECTOR_WIDTH) + VECTOR_WIDTH
        padded = np.full((self._row_count + 2, stride), GUARD_VALUE)
        padded[1:-1, :width] = values
        self._buffer = device.put(f32, padded)
        self.rows = RowBuffer(self._buffer.slice(stride), width, stride)

    @classmethod
    def create_unwritten(cls, device, row_count, width) -> "GuardedMatrix":
        """Return a matrix of NaN, so that elements that a kernel does not write are detected."""
        return cls(device, np.full((row_count, width), np.nan))

    def download_values(self):
        """Return the matrix, and assert that the guard values are intact."""
        padded = self._device.download(self._buffer).reshape(self._row_count + 2, -1)
        values = padded[1:-1, : self.rows.width].copy()
        padded[1:-1, : self.rows.width] = GUARD_VALUE
        assert (padded == GUARD_VALUE).all(), "a kernel wrote out of bounds"
        return values


def make_random_matrix(
    device, rng, tensor_type, row_count, column_count
) -> tuple[WeightMatrix, np.ndarray]:
    """Return a matrix on `device`, and its weights as the `gguf` package dequantizes them."""
    blocks = make_random_rows(rng, tensor_type, row_count, column_count)
    matrix = WeightMatrix.allocate_on_device(
        device, WEIGHT_FORMATS[tensor_type], row_count, column_count
    )
    WeightUploader(device).upload_rows(blocks, matrix)
    return matrix, dequantize_rows(blocks, tensor_type)
