"""Dequantization: chunks of a matrix for a BLAS library, and single rows for token embeddings."""

from dataclasses import dataclass

from syclone.devices import Device
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import scale_vector
from syclone.kernels.constants import QUANT_GROUP_SIZE, VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.quant.activations import FloatActivations
from syclone.kernels.quant.format import IntegerFormat, PackedGroup, WeightFormat, broadcast_byte
from syclone.kernels.quant.repack import WeightMatrix
from syclone.lang import (
    Buffer,
    Launch,
    group_id,
    group_size,
    i32,
    kernel,
    lane_id,
    pack_halves,
    pick_bytes,
    subgroup_count,
    subgroup_id,
    thread_id,
    u16,
    u32,
    wait_for_previous,
)
from syclone.utils.math import ceil_div

_MAX_THREADS = 256
_TILES_PER_SUBGROUP = 2

INTEGER_WEIGHT_BITS = {"Q4_0": 4, "Q5_0": 8, "Q8_0": 8, "IQ4_NL": 8}
"""The types that `IntegerWeights` represents exactly, and the bits per weight that each needs."""


@dataclass(frozen=True)
class IntegerWeights:
    """Signed int4 or int8 weights with an fp16 scale per quant group, for a BLAS library."""

    data: Buffer[u32]
    """[row_count, width] integers of `bits` bits."""
    scales: Buffer[u16]
    """[width / QUANT_GROUP_SIZE, row_count]."""
    width: int
    row_count: int
    bits: int

    def store_group(
        self, row: i32, quant_group: i32, format: WeightFormat, packed: PackedGroup
    ) -> None:
        assert isinstance(format, IntegerFormat)
        unpacked = format.unpack_group(packed)
        # The addition moves each byte's zero point to 128, and never carries into the next byte.
        bias = broadcast_byte(128 - (1 << unpacked.bits - 1))
        words = [(word + bias) ^ broadcast_byte(128) for word in unpacked.words]
        if self.bits == 4:
            nibbles = [word & 0x000F000F | word >> 4 & 0x00F000F0 for word in words]
            words = [pick_bytes(nibbles[i], nibbles[i + 1], (0, 2, 4, 6)) for i in (0, 2, 4, 6)]
        self.data.store((row * (self.width // QUANT_GROUP_SIZE) + quant_group) * len(words), words)
        self.scales[quant_group * self.row_count + row] = pack_halves(unpacked.scales[0], 0)


def launch_dequantize(
    device: Device,
    output: FloatActivations | IntegerWeights,
    output_row: int,
    matrix: WeightMatrix,
    first_row: int,
    row_count: int,
) -> Launch:
    """Dequantize `row_count` rows of `matrix` from `first_row` on, to `output` at `output_row`.

    `first_row` must be the start of a row tile.
    """
    threads = min(_MAX_THREADS, device.tuning.threads)
    tile_count = ceil_div(row_count, matrix.layout.rows_per_tile) * matrix.k_tile_count
    grid = ceil_div(tile_count, _TILES_PER_SUBGROUP * threads // device.tuning.subgroup)
    return dequantize_weights.over(grid, threads)(output, output_row, matrix, first_row, row_count)


@kernel
def dequantize_weights(
    output: FloatActivations | IntegerWeights,
    output_row: i32,
    matrix: WeightMatrix,
    first_row: i32,
    row_count: i32,
) -> None:
    """Each sub-group loads its weight tiles while the previous kernel may still read `output`."""
    rows_per_tile, lanes_per_row = matrix.layout.rows_per_tile, matrix.layout.lanes_per_row
    tiles = [
        (group_id() * subgroup_count() + subgroup_id()) * _TILES_PER_SUBGROUP + i
        for i in range(_TILES_PER_SUBGROUP)
    ]
    first_tile = first_row // rows_per_tile * matrix.k_tile_count
    last_tile = matrix.row_tile_count * matrix.k_tile_count - 1
    prefetched = [matrix.load_tile(min(first_tile + tile, last_tile), lane_id()) for tile in tiles]
    wait_for_previous()
    for tile, packed in zip(tiles, prefetched, strict=True):
        row = tile // matrix.k_tile_count * rows_per_tile + lane_id() // lanes_per_row
        if row < row_count:
            quant_group = tile % matrix.k_tile_count * lanes_per_row + lane_id() % lanes_per_row
            if isinstance(output, IntegerWeights):
                output.store_group(output_row + row, quant_group, matrix.format, packed)
            else:
                weights = matrix.format.dequantize_f32(packed)
                for i in range(QUANT_GROUP_SIZE // VECTOR_WIDTH):
                    output.store_in_group(
                        output_row + row,
                        quant_group,
                        i,
                        weights[i * VECTOR_WIDTH : (i + 1) * VECTOR_WIDTH],
                    )


@kernel
def gather_embeddings(
    output: RowBuffer,
    matrix: WeightMatrix,
    first_token: i32,
    batch: BatchBuffers,
    scale: float = 1.0,
) -> None:
    """Write each row's token embedding times `scale`, one work-group per row of the batch.

    `matrix` holds the embeddings from token id `first_token` on. Other tokens are skipped.
    """
    row = group_id()
    matrix_row = batch.get_token(row) - first_token
    if 0 <= matrix_row < matrix.row_count:
        for quant_group in range(
            thread_id(), ceil_div(matrix.column_count, QUANT_GROUP_SIZE), group_size()
        ):
            weights = matrix.format.dequantize_f32(
                matrix.load_tile(*matrix.locate_group(matrix_row, quant_group))
            )
            for i in range(0, QUANT_GROUP_SIZE, VECTOR_WIDTH):
                if quant_group * QUANT_GROUP_SIZE + i < matrix.column_count:
                    output.store_values(
                        row,
                        quant_group * QUANT_GROUP_SIZE + i,
                        scale_vector(weights[i : i + VECTOR_WIDTH], scale),
                    )
