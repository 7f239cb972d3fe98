"""GEMM with unquantized weights and a fused epilogue: `output = activation(x @ weights.T + bias)`.

If the weights are a batch of matrices, the rows of `x` are divided evenly among them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device
from syclone.kernels.common import add_vectors, make_zeros
from syclone.kernels.elementwise.activation import apply_activation
from syclone.kernels.float_buffer import VECTOR_WORDS, FloatBuffer, Tensor2D
from syclone.lang import (
    Launch,
    barrier,
    f32,
    group_id,
    i32,
    inline,
    kernel,
    lane_id,
    local,
    mma,
    rolled,
    subgroup_count,
    subgroup_id,
    subgroup_size,
    u32,
    wait_for_previous,
)
from syclone.utils.math import ceil_div, next_power_of_two, round_up

_SIMT_MAX_THREADS = 128
MMA_M = 16
"""The M dimension of one `mma` instruction."""
_MMA_N = 8
_K_BLOCK_WORDS = 16
"""Words of a row that its four lanes load at once: the K dimension of two `mma` instructions."""
_MAX_K_BLOCKS = 4
"""K blocks per sub-group and loop iteration."""
_MAX_SUBGROUPS = 16


@dataclass(frozen=True)
class DenseLinear:
    """A linear layer with fp16 or fp32 weights."""

    weights: FloatBuffer
    """[batch_count, output_size, input size], row-major or packed by `pack_weight_panels`."""
    output_size: int
    bias: FloatBuffer | None = None
    activation: str = "none"
    batch_count: int = 1


def _get_column_pairs(device: Device) -> int:
    """Return the pairs of output columns per lane in the SIMT kernel."""
    return 2 if device.tuning.threads > device.tuning.subgroup else 1


def pack_weight_panels(
    device: Device, weights: NDArray[np.float32], is_fp16: bool
) -> NDArray[np.float32]:
    """Reorder `weights`, [batch, outputs, inputs], for `compute_dense_simt_gemm`.

    A *panel* is the output columns of one sub-group. The result is [batch, panel, input, pair,
    lane, 2] for fp16, and [batch, panel, input, pair, 2, lane] for fp32, so that consecutive lanes
    load consecutive words.
    """
    batch_count, output_size, input_size = weights.shape
    column_pairs, lane_count = _get_column_pairs(device), device.tuning.subgroup
    padding = round_up(output_size, 2 * column_pairs * lane_count) - output_size
    panels = np.pad(weights, ((0, 0), (0, padding), (0, 0)))
    panels = panels.reshape(batch_count, -1, column_pairs, lane_count, 2, input_size)
    return panels.transpose((0, 1, 5, 2, 3, 4) if is_fp16 else (0, 1, 5, 2, 4, 3))


def launch_dense_simt_gemm(
    device: Device, output: Tensor2D, x: Tensor2D, linear: DenseLinear
) -> Launch:
    """Build the GEMM that runs on any device. The weights must come from `pack_weight_panels`."""
    tuning, column_pairs = device.tuning, _get_column_pairs(device)
    row_count = x.row_count // linear.batch_count
    # A CPU with 8-lane vectors has only 16 vector registers.
    rows_per_subgroup = 4 if tuning.threads < 16 else 8
    threads = max(tuning.subgroup, min(tuning.threads, _SIMT_MAX_THREADS))
    row_blocks = ceil_div(row_count, rows_per_subgroup * threads // tuning.subgroup)
    panel_count = ceil_div(output.width, 2 * column_pairs * tuning.subgroup)
    launch = compute_dense_simt_gemm.over((row_blocks, panel_count, linear.batch_count), threads)
    operands = output.buffer, x.buffer, linear.weights, linear.bias, linear.activation
    sizes = row_count, output.width, x.row_words, panel_count
    return launch(*operands, *sizes, rows_per_subgroup, column_pairs)


@kernel
def compute_dense_simt_gemm(
    output: FloatBuffer,
    x: FloatBuffer,
    weights: FloatBuffer,
    bias: FloatBuffer | None,
    activation: str,
    row_count: i32,
    output_size: i32,
    k_words: i32,
    panel_count: i32,
    rows_per_subgroup: int,
    column_pairs: int,
) -> None:
    """Each sub-group multiplies `rows_per_subgroup` rows, which all its lanes read, by one panel.

    The grid is (row blocks, panels, batch). `row_count` is per matrix of the batch, and `k_words`
    is the length of a row of `x` in words.
    """
    first_row = (group_id(0) * subgroup_count() + subgroup_id()) * rows_per_subgroup
    batch_row, lane_count = group_id(2) * row_count, subgroup_size()
    load_count = 2 * column_pairs // x.elements_per_word
    x_offsets = [
        (batch_row + min(first_row + r, row_count - 1)) * k_words for r in range(rows_per_subgroup)
    ]
    k_stride = load_count * lane_count
    panel_offset = (
        group_id(2) * panel_count + group_id(1)
    ) * k_words * x.elements_per_word * k_stride + lane_id()
    accumulators = [make_zeros(2 * column_pairs)] * rows_per_subgroup
    for k_word in range(0, k_words, VECTOR_WORDS):
        x_vectors = [
            x.unpack_words(x.words.load(offset + k_word, VECTOR_WORDS)) for offset in x_offsets
        ]
        for k in range(x.vector_width):
            weight_index = panel_offset + (k_word * x.elements_per_word + k) * k_stride
            lane_weights = weights.unpack_words(
                [weights.words[weight_index + i * lane_count] for i in range(load_count)]
            )
            accumulators = [
                add_vectors(row, [vector[k] * w for w in lane_weights])
                for vector, row in zip(x_vectors, accumulators, strict=True)
            ]
    for pair in range(column_pairs):
        column = 2 * ((group_id(1) * column_pairs + pair) * lane_count + lane_id())
        if column < output_size:
            bias_pair = bias.load_values(column, 2) if bias else None
            for r, row in enumerate(accumulators):
                if first_row + r < row_count:
                    values = _apply_epilogue(row[2 * pair : 2 * pair + 2], bias_pair, activation)
                    output.store_values((batch_row + first_row + r) * output_size + column, values)


def _apply_epilogue(accumulators: list[f32], bias: list[f32] | None, activation: str) -> list[f32]:
    return [
        apply_activation(activation, x)
        for x in (add_vectors(accumulators, bias) if bias else accumulators)
    ]


def launch_dense_mma_gemm(
    device: Device, x: Tensor2D, layers: Sequence[tuple[Tensor2D, DenseLinear]]
) -> Launch:
    """Build one `mma` launch that applies each `(output, linear)` of `layers` to a few rows `x`.

    The operands are fp16 and the weights row-major. So small a GEMM is latency-bound. K is
    therefore split over a work-group's sub-groups, which load their weights while the previous
    kernel still runs.
    """
    batch_count = layers[0][1].batch_count
    row_count, k_blocks = x.row_count // batch_count, ceil_div(x.row_words, _K_BLOCK_WORDS)
    max_subgroups = min(_MAX_SUBGROUPS, device.tuning.threads // device.tuning.subgroup)
    subgroups = min(max_subgroups, next_power_of_two(ceil_div(k_blocks, _MAX_K_BLOCKS)))
    k_blocks_per_subgroup = min(_MAX_K_BLOCKS, ceil_div(k_blocks, subgroups))
    m_tiles = ceil_div(row_count, MMA_M)
    column_count = sum(output.width for output, _ in layers)
    n_tiles = 2 if subgroups == _MAX_SUBGROUPS else 4  # Limited by registers.
    while n_tiles > 1 and (
        batch_count * m_tiles * column_count
        < device.info.compute_unit_count * n_tiles * _MMA_N * 3 // 4
        or column_count < n_tiles * _MMA_N
    ):
        n_tiles //= 2
    stops = list(accumulate(ceil_div(output.width, n_tiles * _MMA_N) for output, _ in layers))
    problems = tuple(
        (output.buffer, linear, start, stop)
        for (output, linear), start, stop in zip(layers, [0, *stops], stops, strict=False)
    )
    grid = stops[-1], m_tiles, batch_count
    launch = compute_dense_mma_gemm.over(grid, subgroups * device.tuning.subgroup)
    return launch(problems, x.buffer, row_count, x.row_words, n_tiles, k_blocks_per_subgroup)


@kernel
def compute_dense_mma_gemm(
    problems: tuple[tuple[FloatBuffer, DenseLinear, int, int], ...],
    x: FloatBuffer,
    row_count: i32,
    k_words: int,
    n_tiles: int,
    k_blocks: int,
) -> None:
    """Each work-group computes 16 rows by `n_tiles * 8` columns of one problem.

    The grid is (column blocks, row blocks, batch). A problem is an output, a layer, and the start
    and stop of its column blocks. Each sub-group loads `k_blocks` K blocks per iteration.
    """
    for output, linear, start, stop in problems:
        if len(problems) == 1 or start <= group_id(0) < stop:
            first_column = (group_id(0) - start) * n_tiles * _MMA_N
            _compute_block(output, x, linear, first_column, row_count, k_words, n_tiles, k_blocks)


@inline
def _compute_block(
    output: FloatBuffer,
    x: FloatBuffer,
    linear: DenseLinear,
    first_column: i32,
    row_count: i32,
    k_words: int,
    n_tiles: int,
    k_blocks: int,
) -> None:
    lane_row, lane_in_row = lane_id() // 4, lane_id() % 4
    split_k, output_size = subgroup_count(), linear.output_size
    batch_row, row = group_id(2) * row_count, group_id(1) * MMA_M + lane_row
    x_offsets = [(batch_row + min(row + 8 * i, row_count - 1)) * k_words for i in range(2)]
    columns = [min(first_column + i * _MMA_N + lane_row, output_size - 1) for i in range(n_tiles)]
    weight_offsets = [(group_id(2) * output_size + column) * k_words for column in columns]
    k_offsets = [
        (subgroup_id() * k_blocks + i) * _K_BLOCK_WORDS + lane_in_row * VECTOR_WORDS
        for i in range(k_blocks)
    ]
    k_stride = split_k * k_blocks * _K_BLOCK_WORDS
    has_k_tail = k_words % k_stride != 0
    # After the main loop, each sub-group reduces some half tiles: 8 rows, two columns per lane.
    half_tile_count = 2 * n_tiles
    half_tiles = [start + subgroup_id() for start in range(0, half_tile_count, split_k)]
    output_columns = [first_column + half // 2 * _MMA_N + 2 * lane_in_row for half in half_tiles]
    biases = [
        linear.bias.load_values(min(column, output_size - 2), 2) if linear.bias else None
        for column in output_columns
    ]

    b = _load_fragments(linear.weights, weight_offsets, k_offsets, k_words, has_k_tail)
    wait_for_previous()
    accumulators = _multiply_fragments(
        [make_zeros(4)] * n_tiles, _load_fragments(x, x_offsets, k_offsets, k_words, has_k_tail), b
    )
    for k_start in rolled(k_stride, k_words, k_stride) if k_stride < k_words else []:
        next_offsets = [offset + k_start for offset in k_offsets]
        b = _load_fragments(linear.weights, weight_offsets, next_offsets, k_words, has_k_tail)
        accumulators = _multiply_fragments(
            accumulators, _load_fragments(x, x_offsets, next_offsets, k_words, has_k_tail), b
        )

    half_tile_size = 2 * subgroup_size()
    partials = local(f32, split_k * half_tile_count * half_tile_size)
    for i in range(half_tile_count):
        pair = accumulators[i // 2][i % 2 * 2 : i % 2 * 2 + 2]
        partials.store((subgroup_id() * 2 * n_tiles + i) * half_tile_size + 2 * lane_id(), pair)
    barrier()
    for half, column, bias in zip(half_tiles, output_columns, biases, strict=True):
        if half < half_tile_count and column < output_size and row + half % 2 * 8 < row_count:
            sums = make_zeros(2)
            for i in range(split_k):
                sums = add_vectors(
                    sums,
                    partials.load((i * half_tile_count + half) * half_tile_size + 2 * lane_id(), 2),
                )
            index = (batch_row + row + half % 2 * 8) * output_size + column
            output.store_values(index, _apply_epilogue(sums, bias, linear.activation))


@inline
def _load_fragments(
    source: FloatBuffer,
    row_offsets: list[i32],
    k_offsets: list[i32],
    k_words: int,
    has_k_tail: bool,
) -> list[list[list[u32]]]:
    """Return [K block][row][4] words, with zeros from `k_words` on. Offsets are in words."""
    return [
        [source.words.load(row_offset + k_offset, VECTOR_WORDS) for row_offset in row_offsets]
        if not has_k_tail or k_offset < k_words
        else [[u32(0)] * VECTOR_WORDS] * len(row_offsets)
        for k_offset in k_offsets
    ]


@inline
def _multiply_fragments(
    accumulators: list[list[f32]], a: list[list[list[u32]]], b: list[list[list[u32]]]
) -> list[list[f32]]:
    """Add `a @ b.T` to `accumulators`, [n_tiles][4]. Both operands permute K in the same way."""
    for (upper, lower), b_vectors in zip(a, b, strict=True):
        for i in (0, 2):
            a_fragment = upper[i], lower[i], upper[i + 1], lower[i + 1]
            for n, b_vector in enumerate(b_vectors):
                c = accumulators[n]
                accumulators[n] = list(
                    mma(a_fragment, (b_vector[i], b_vector[i + 1]), (c[0], c[1], c[2], c[3]))
                )
    return accumulators
