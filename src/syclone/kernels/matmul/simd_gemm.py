"""Quantized GEMM without an MMA unit, for CPUs. It is compute-bound.

Each lane unpacks one quant group of a few rows, and multiplies it by all of the work-group's
tokens, a few at a time. The accumulators are in local memory, so one specialization handles any
token count.
"""

from dataclasses import dataclass

from syclone.devices import Device
from syclone.devices.tuning import SimdGemmShape
from syclone.kernels.common import scale_vector
from syclone.kernels.elementwise.fusion import Epilogue
from syclone.kernels.moe import ExpertTokenLists
from syclone.kernels.quant.activations import Activations, PreparedActivations
from syclone.kernels.quant.repack import WeightView
from syclone.lang import (
    Buffer,
    Launch,
    barrier,
    f32,
    group_id,
    i32,
    inline,
    kernel,
    lane_id,
    local,
    rolled,
    subgroup_size,
)
from syclone.utils.math import ceil_div, round_up


@dataclass(frozen=True)
class _TokenBlock:
    """`length` tokens from `first_token` on, in the batch or in an expert's token list."""

    first_token: i32
    length: i32
    batch_size: i32
    token_lists: ExpertTokenLists | None

    def get_output_row(self, index: i32) -> i32:
        token = self.first_token + index
        return (
            self.token_lists.get_assignment(self.batch_size, token) if self.token_lists else token
        )

    def get_input_row(self, index: i32) -> i32:
        return self.get_output_row(index) // (
            self.token_lists.assignments_per_row if self.token_lists else 1
        )


def launch_simd_gemm(
    device: Device,
    epilogue: Epilogue,
    output_offset: int,
    matrix: WeightView,
    input: PreparedActivations,
    token_count: int,
    token_lists: ExpertTokenLists | None = None,
) -> Launch:
    """Build the launch for `input @ matrix.T`, which fills output columns from `output_offset` on.

    With `token_lists`, `matrix` is an `ExpertWeights`.
    """
    shape = device.tuning.gemm.simd_shape
    assert shape, "the tuning has no SIMD GEMM shape"
    assert matrix.layout.lanes_per_row == 1, "SIMD GEMM requires lanes_per_row == 1"
    row_blocks = ceil_div(matrix.row_tile_count, shape.rows)
    token_blocks = ceil_div(token_count, shape.group_tokens)
    grid = (row_blocks, 1, token_lists.counts.size) if token_lists else (row_blocks, token_blocks)
    launch = compute_simd_gemm.over(grid, device.tuning.subgroup)
    return launch(epilogue, output_offset, matrix, input, shape, token_count, token_lists)


@kernel
def compute_simd_gemm(
    epilogue: Epilogue,
    output_offset: int,
    matrix: WeightView,
    input: PreparedActivations,
    shape: SimdGemmShape,
    token_count: i32,
    token_lists: ExpertTokenLists | None,
) -> None:
    """The grid is (row blocks, token blocks, experts). A work-group is one sub-group."""
    block_tokens, block_rows = shape.group_tokens, shape.rows * subgroup_size()
    accumulators, start = local(f32, block_tokens * block_rows), group_id(1) * block_tokens
    stop = token_lists.get_length() if token_lists else min(token_count, start + block_tokens)
    for first_token in range(start, stop, block_tokens):
        block = _TokenBlock(
            first_token, min(block_tokens, stop - first_token), token_count, token_lists
        )
        _run_main_loop(accumulators, matrix, input.activations, block, shape)
        barrier()
        for i in range(block.length):
            output_row, row_scale = (
                block.get_output_row(i),
                input.row_scales[block.get_input_row(i)],
            )
            width = epilogue.min_store_width
            for row in rolled(width * lane_id(), block_rows, width * subgroup_size()):
                matrix_row = group_id(0) * block_rows + row
                if matrix.row_count % block_rows == 0 or matrix_row < matrix.row_count:
                    values = scale_vector(accumulators.load(i * block_rows + row, width), row_scale)
                    epilogue.store_values(output_row, output_offset + matrix_row, values)
        barrier()


@inline
def _run_main_loop(
    accumulators: Buffer[f32],
    matrix: WeightView,
    activations: Activations,
    block: _TokenBlock,
    shape: SimdGemmShape,
) -> None:
    """Compute `accumulators`, [token][block_rows]. Row tiles and tokens are clamped to the last."""
    lane_count, block_rows = subgroup_size(), shape.rows * subgroup_size()
    row_tile = group_id(0) * shape.rows
    for offset in range(0, round_up(block.length, shape.tokens) * block_rows, lane_count):
        accumulators[offset + lane_id()] = 0.0
    first_tiles = [
        min(row_tile + r, matrix.row_tile_count - 1) * matrix.k_tile_count
        for r in range(shape.rows)
    ]
    for k_tile in rolled(matrix.k_tile_count):  # With one lane per row, a K tile is a quant group.
        weights = [
            activations.unpack_weights(matrix.format, matrix.load_tile(tile + k_tile, lane_id()))
            for tile in first_tiles
        ]
        for token in range(0, block.length, shape.tokens):
            tokens = [token, *[min(token + t, block.length - 1) for t in range(1, shape.tokens)]]
            terms = activations.compute_dot_terms(
                weights, [block.get_input_row(t) for t in tokens], k_tile
            )
            indices = [token * block_rows + i * lane_count + lane_id() for i in range(len(terms))]
            sums = [accumulators[index] for index in indices]
            for k in range(len(terms[0][0])):
                sums = [x + a[k] * b[k] for x, (a, b) in zip(sums, terms, strict=True)]
            for index, value in zip(indices, sums, strict=True):
                accumulators[index] = value
