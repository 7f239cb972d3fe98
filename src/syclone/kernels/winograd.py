"""3x3 convolutions on 8x8 boards by Winograd's F(4x4, 3x3), with 4 times fewer multiplications.

A board is four 4x4 tiles. The input transform turns each into 36 *coefficients*, stored as
[coefficient, board, tile, channel], and a convolution is one GEMM per coefficient. One kernel fuses
everything between two GEMMs: the output transform, bias, squeeze-and-excitation, residual,
activation, and the next input transform.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device
from syclone.kernels.common import add_vectors, make_zeros
from syclone.kernels.elementwise.activation import apply_activation, clamped_sigmoid
from syclone.kernels.float_buffer import VECTOR_WORDS, FloatBuffer, Tensor2D, get_optional_buffer
from syclone.lang import (
    Launch,
    barrier,
    f32,
    group_count,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    lane_id,
    local,
    rolled,
    subgroup_count,
    subgroup_id,
    subgroup_size,
    thread_id,
    u32,
)
from syclone.utils.math import ceil_div

COEFFICIENT_COUNT = 36
"""Winograd coefficients per tile and channel."""
TILES_PER_BOARD = 4
"""Tiles of 4x4 squares per board."""
_A, _B = math.sqrt(2), math.sqrt(0.5)
_INTERPOLATION_POINTS = (0.0, _A, -_A, _B, -_B)
"""The sixth point is infinity. These have less rounding error than the usual +-1 and +-2."""
_SQUARE_COUNT = 64
_PADDED_SIDE = 10
"""The side of a board with a border of zeros."""
_POOL_MAX_THREADS = 64


def transform_weights(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Apply the filter transform: [outputs, inputs, 9] to [36, outputs, inputs]."""
    points = _INTERPOLATION_POINTS
    rows = [
        [p**k / math.prod(p - other for other in points if other != p) for k in range(3)]
        for p in points
    ]
    transform_1d = np.array([*rows, [0, 0, 1]])
    transform_2d = np.kron(transform_1d, transform_1d).astype(np.float32)
    return (transform_2d @ weights.reshape(-1, 9).T).reshape(COEFFICIENT_COUNT, *weights.shape[:2])


def _transform_input(x: list[f32]) -> list[f32]:
    """Apply the 1D input transform: 6 values to 6 coefficients."""
    square_sum = _A * _A + _B * _B
    coefficients = [x[0] + x[4] - square_sum * x[2]]
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = x[4] - other**2 * x[2], x[3] - other**2 * x[1]
        coefficients += [even + point * odd, even - point * odd]
    return [*coefficients, x[1] + x[5] - square_sum * x[3]]


def _transform_output(m: list[f32]) -> list[f32]:
    """Apply the 1D output transform: 6 coefficients to 4 values."""
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + even[0] + even[1],
        _A * odd[0] + _B * odd[1],
        _A**2 * even[0] + _B**2 * even[1],
        m[5] + _A**3 * odd[0] + _B**3 * odd[1],
    ]


def _transform_2d(
    transform_1d: Callable[[list[f32]], list[f32]], elements: list[list[f32]]
) -> list[list[f32]]:
    """Apply `transform_1d` along both axes of `elements`, which is [6 * 6][channel]."""
    results = []
    for channel in zip(*elements, strict=True):
        rows = [transform_1d(list(channel[i : i + 6])) for i in range(0, COEFFICIENT_COUNT, 6)]
        columns = [transform_1d(list(column)) for column in zip(*rows, strict=True)]
        results.append([x for row in zip(*columns, strict=True) for x in row])
    return [list(element) for element in zip(*results, strict=True)]


@dataclass(frozen=True)
class ConvolutionOutput:
    """The GEMM output of a convolution, and the epilogue that follows its output transform."""

    coefficients: FloatBuffer
    bias: FloatBuffer
    activation: str
    add_residual: bool = False
    """Whether to add the previous contents of the feature map."""
    excitation: FloatBuffer | None = None
    """Squeeze-and-excitation, [board, 2, channel]: the logits of the scales, then the shifts."""


def launch_transform(
    device: Device,
    coefficients: Tensor2D | None,
    features: Tensor2D | None,
    source: ConvolutionOutput | None,
) -> Launch:
    """Compute the feature map `features` from `source`, and `coefficients` from that feature map.

    `features` is [board * 64, channel]. Any one of the three arguments may be None.
    """
    tuning, tensor = device.tuning, coefficients or features
    assert tensor
    board_count = tensor.row_count // (
        COEFFICIENT_COUNT * TILES_PER_BOARD if coefficients else _SQUARE_COUNT
    )
    threads = min(tuning.threads, TILES_PER_BOARD * tuning.subgroup)
    grid = ceil_div(tensor.row_words, tuning.subgroup), board_count
    launch = transform_winograd_tiles.over(grid, threads)
    return launch(
        get_optional_buffer(coefficients), get_optional_buffer(features), source, tensor.row_words
    )


@kernel
def transform_winograd_tiles(
    coefficients: FloatBuffer | None,
    features: FloatBuffer | None,
    source: ConvolutionOutput | None,
    row_words: i32,
) -> None:
    """One work-group per board, and one lane per word of the `row_words` words of channels.

    Adjacent tiles exchange their halos through a zero-padded board in local memory.
    """
    lane_count, board, codec = subgroup_size(), group_id(1), coefficients or features
    assert codec
    word = group_id(0) * lane_count + lane_id()
    coefficient_stride = group_count(1) * TILES_PER_BOARD * row_words
    side = _PADDED_SIDE
    padded_board = local(u32, side * side * lane_count if coefficients else 1)
    for first_tile in rolled(0, TILES_PER_BOARD, subgroup_count()):
        tile = first_tile + subgroup_id()
        top, left = tile // 2 * 4, tile % 2 * 4
        tile_offset = (board * _SQUARE_COUNT + top * 8 + left) * row_words + word
        indices = [tile_offset + (i // 4 * 8 + i % 4) * row_words for i in range(16)]
        if word < row_words:
            loads_features = features and (source is None or source.add_residual)
            values = [features.words[i] for i in indices] if features and loads_features else []
            if source:
                start = (board * TILES_PER_BOARD + tile) * row_words + word
                gemm_output = [
                    source.coefficients.words[start + i * coefficient_stride]
                    for i in range(COEFFICIENT_COUNT)
                ]
                values = _compute_output_tile(source, gemm_output, values, word, row_words)
                for index, value in zip(indices, values, strict=True) if features else []:
                    features.words[index] = value  # type: ignore[union-attr]
            if coefficients:
                interior = ((top + 1) * side + left + 1) * lane_count + lane_id()
                for i, value in enumerate(values):
                    padded_board[interior + (i // 4 * side + i % 4) * lane_count] = value
                # Each tile zeroes its quarter of the border.
                for i in range(5):
                    padded_board[
                        (tile // 2 * 9 * side + tile % 2 * 5 + i) * lane_count + lane_id()
                    ] = 0
                for i in range(4):
                    padded_board[((top + 1 + i) * side + tile % 2 * 9) * lane_count + lane_id()] = 0
    if coefficients:
        barrier()
        for first_tile in rolled(0, TILES_PER_BOARD, subgroup_count()):
            tile = first_tile + subgroup_id()
            window_offset = (tile // 2 * 4 * side + tile % 2 * 4) * lane_count + lane_id()
            if word < row_words:
                window = [
                    padded_board[window_offset + (i // 6 * side + i % 6) * lane_count]
                    for i in range(COEFFICIENT_COUNT)
                ]
                start = (board * TILES_PER_BOARD + tile) * row_words + word
                for i, coefficient in enumerate(
                    _transform_2d(_transform_input, [codec.unpack_words([x]) for x in window])
                ):
                    coefficients.words[start + i * coefficient_stride] = codec.pack_values(
                        coefficient
                    )[0]


@inline
def _compute_output_tile(
    source: ConvolutionOutput,
    gemm_output: list[u32],
    residual: list[u32],
    word: i32,
    row_words: i32,
) -> list[u32]:
    """Apply the output transform and the epilogue to 36 words of `gemm_output`. Returns 16."""
    codec = source.coefficients
    scales, shifts = None, codec.unpack_words([source.bias.words[word]])
    if source.excitation:
        logit_word, shift_word = (
            source.excitation.words[(2 * group_id(1) + i) * row_words + word] for i in (0, 1)
        )
        scales = [clamped_sigmoid(x) for x in codec.unpack_words([logit_word])]
        shifts = add_vectors(
            [a * b for a, b in zip(scales, shifts, strict=True)], codec.unpack_words([shift_word])
        )
    squares = _transform_2d(_transform_output, [codec.unpack_words([x]) for x in gemm_output])
    if scales:
        squares = [[a * b for a, b in zip(scales, square, strict=True)] for square in squares]
    squares = [add_vectors(square, shifts) for square in squares]
    if residual:
        squares = [
            add_vectors(square, codec.unpack_words([x]))
            for square, x in zip(squares, residual, strict=True)
        ]
    return [
        codec.pack_values([apply_activation(source.activation, x) for x in square])[0]
        for square in squares
    ]


def launch_average_pool(device: Device, means: Tensor2D, coefficients: Tensor2D) -> Launch:
    """Average-pool each tile of a convolution's output, directly from its `coefficients`.

    `means` is [board, tile, channel].
    """
    word_count = coefficients.row_count // COEFFICIENT_COUNT * coefficients.row_words
    threads = max(device.tuning.subgroup, min(device.tuning.threads, _POOL_MAX_THREADS))
    launch = pool_winograd_tiles.over(ceil_div(word_count, threads * VECTOR_WORDS), threads)
    return launch(means.buffer, coefficients.buffer, word_count)


@kernel
def pool_winograd_tiles(means: FloatBuffer, coefficients: FloatBuffer, word_count: i32) -> None:
    """The output transform is linear, so a tile's mean is a weighted sum of its coefficients."""
    weights = [sum(_transform_output([float(i == j) for j in range(6)])) / 4 for i in range(6)]
    word = (group_id() * group_size() + thread_id()) * VECTOR_WORDS
    if word < word_count:
        vectors = [
            coefficients.words.load(i * word_count + word, VECTOR_WORDS)
            for i in range(COEFFICIENT_COUNT)
        ]
        sums = make_zeros(coefficients.vector_width)
        for i, vector in enumerate(vectors):
            weight = weights[i // 6] * weights[i % 6]
            sums = add_vectors(sums, [weight * x for x in coefficients.unpack_words(vector)])
        means.words.store(word, means.pack_values(sums))
