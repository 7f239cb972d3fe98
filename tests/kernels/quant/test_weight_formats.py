"""Each tensor type, through each kernel that reads weights."""

import gguf
import numpy as np
import pytest
from support.buffers import GuardedMatrix, make_random_matrix
from support.numpy_reference import compute_relative_error

from syclone.kernels.batch import BatchBuffers
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.matmul.gemv import launch_gemv
from syclone.kernels.quant.activations import FloatActivations, uses_int8_activations
from syclone.kernels.quant.dequantize import gather_embeddings, launch_dequantize
from syclone.kernels.quant.types import WEIGHT_FORMATS
from syclone.lang import i32, u32

ROW_COUNT = 77


def get_column_count(tensor_type):
    block_size, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor_type]]
    return {1: 200, 32: 352, 64: 320, 256: 768}[block_size]


@pytest.mark.parametrize("tensor_type", WEIGHT_FORMATS)
def test_embedding_and_gemv_match_gguf_dequantization(device, rng, tensor_type):
    column_count = get_column_count(tensor_type)
    matrix, weights = make_random_matrix(device, rng, tensor_type, ROW_COUNT, column_count)

    tokens = rng.permutation(ROW_COUNT).astype(np.int32)
    row_positions = np.stack([np.zeros(ROW_COUNT), np.arange(ROW_COUNT)], axis=1).astype(np.int32)
    batch = BatchBuffers(
        device.put(i32, tokens), device.alloc(i32, 1), device.put(i32, row_positions)
    )
    embeddings = GuardedMatrix.create_unwritten(device, ROW_COUNT, column_count)
    device.run(
        gather_embeddings.over(ROW_COUNT, device.tuning.subgroup)(embeddings.rows, matrix, 0, batch)
    )
    np.testing.assert_array_equal(embeddings.download_values(), weights[tokens])

    # Integers with a 127 in each quant group quantize to int8 exactly, leaving only fp32 rounding.
    x = rng.integers(-127, 128, (1, column_count)).astype(np.float32)
    x[0, ::32] = 127
    output = GuardedMatrix.create_unwritten(device, 1, ROW_COUNT)
    device.run(
        launch_gemv(device, output.rows, [(0, matrix)], MatmulInput(GuardedMatrix(device, x).rows))
    )
    assert compute_relative_error(output.download_values(), x @ weights.T) < 3e-6


@pytest.mark.parametrize(
    ("tensor_type", "is_fp16"), [("Q4_K", True), ("Q5_0", False), ("F16", True)]
)
def test_dequantize_writes_only_the_requested_rows(device, rng, tensor_type, is_fp16):
    matrix, weights = make_random_matrix(
        device, rng, tensor_type, 2 * ROW_COUNT, get_column_count(tensor_type)
    )
    lanes_per_row, width = (
        matrix.layout.lanes_per_row,
        matrix.layout.get_padded_width(matrix.column_count),
    )
    dtype = np.float16 if is_fp16 else np.float32
    data = device.put(u32, np.full((ROW_COUNT + 5, width), 7, dtype))
    device.run(
        launch_dequantize(
            device, FloatActivations(data, width, lanes_per_row, is_fp16), 3, matrix, 64, ROW_COUNT
        )
    )

    stored = device.download(data).view(dtype).reshape(ROW_COUNT + 5, -1, 4, lanes_per_row, 8)
    expected = np.full((ROW_COUNT + 5, width), 7.0)
    expected[3:-2] = np.pad(
        weights[64 : 64 + ROW_COUNT], ((0, 0), (0, width - matrix.column_count))
    )
    actual = stored.swapaxes(2, 3).reshape(expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=1e-3 if is_fp16 else 1e-6, atol=1e-7)


@pytest.mark.parametrize("tensor_type", WEIGHT_FORMATS)
def test_repacked_size_is_close_to_the_gguf_size(tensor_type):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor_type]]
    format = WEIGHT_FORMATS[tensor_type]
    bits_per_weight = sum(field.bits / field.shared_by for field in format.fields) / 32
    assert format.block_bytes / format.block_size == block_bytes / block_size
    assert bits_per_weight <= 1.08 * 8 * block_bytes / block_size
    assert uses_int8_activations(format) == (block_size > 1)
