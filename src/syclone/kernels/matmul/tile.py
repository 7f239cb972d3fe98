"""Small fp16 matmuls within one sub-group, `C += A @ B.T`, on MMA units or with SIMT code.

The *A fragment* [M, K] and the fp32 accumulators [M, N] are in registers. Lane
`g * lanes_per_row + t` holds rows g, g + `rows_per_subgroup`, ... and, of every `block_width`
columns, the t-th vector of 8. The *B tile* [N, K] is in local memory.
"""

from dataclasses import dataclass

from syclone.devices.tuning import MAX_LANES_PER_ROW, Tuning
from syclone.kernels.common import make_zeros
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.matmul.microkernels import (
    F32_MICROKERNEL,
    MICROKERNELS,
    FragmentShape,
    get_contiguous_columns,
    get_matrix_column,
    make_indexable,
)
from syclone.lang import Buffer, f32, i32, lane_id, subgroup_size, u32

_MMA_K = 16
"""The K dimension of every supported MMA instruction."""


@dataclass(frozen=True)
class SubgroupTile:
    """The lane layout of a sub-group's matmul, and the instruction that computes it."""

    lanes_per_row: int
    """Lanes that share a row of A and of the accumulators."""
    mma_intrinsic: str | None
    """The name of the MMA intrinsic, or None for SIMT. `mma` needs an even row count per lane."""
    pad_b_rows: bool = True
    """Whether rows of B may be padded to avoid bank conflicts."""
    use_f32: bool = False
    """Whether SIMT code converts both operands to fp32 before it multiplies."""

    @classmethod
    def from_tuning(cls, tuning: Tuning, words_per_row: int = 0) -> "SubgroupTile":
        """Return the tile with the same lane layout as the weights.

        If the `words_per_row` that a kernel keeps in registers would exceed a lane's budget, the
        tile gets more lanes per row, and so fewer rows.
        """
        default_lanes = lanes = min(tuning.lanes_per_row, MAX_LANES_PER_ROW)
        while lanes < MAX_LANES_PER_ROW and words_per_row > lanes * tuning.tile_registers:
            lanes *= 2
        supports_mma = lanes == default_lanes or tuning.mma_intrinsic == "dpas"
        instruction = tuning.mma_intrinsic if supports_mma else None
        use_f32 = tuning.fp32_tiles and lanes == 1 and not instruction
        return cls(lanes, instruction, use_f32=use_f32)

    @property
    def block_width(self) -> int:
        """Columns covered by one vector from each lane of a row."""
        return VECTOR_WIDTH * self.lanes_per_row

    @property
    def k_multiple(self) -> int:
        """The MMA unit needs K to be a multiple of this. Any other K falls back to SIMT code."""
        return max(self.block_width, _MMA_K) if self.mma_intrinsic else self.block_width

    @property
    def rows_per_subgroup(self) -> int:
        """Rows covered by one row from each lane."""
        return subgroup_size() // self.lanes_per_row

    def get_row(self, index: int) -> i32:
        """Return the matrix row of this lane's row `index`."""
        return index * self.rows_per_subgroup + lane_id() // self.lanes_per_row

    def get_column(self, index: int, count: int = VECTOR_WIDTH) -> i32:
        """Return the matrix column of element `index`, of the `count` that a lane has per row."""
        return get_matrix_column(
            self.lanes_per_row, get_contiguous_columns(count), lane_id() % self.lanes_per_row, index
        )

    def get_allocated_rows(self, row_count: int) -> int:
        """Return the rows to allocate for a B tile of `row_count` rows, as MMA may overread."""
        return row_count + VECTOR_WIDTH if row_count % self.block_width else row_count

    def get_b_stride(self, row_words: int) -> int:
        """Return the stride in words for B rows of `row_words`, padded against bank conflicts."""
        if not self.pad_b_rows or self.mma_intrinsic in (None, "dpas"):
            return row_words
        if self.mma_intrinsic == "mma":
            return row_words + 16 if row_words % 32 == 0 else row_words
        return row_words + 4

    def multiply_accumulate(
        self,
        accumulators: list[list[f32]],
        a_fragment: list[list[u32]],
        b_tile: Buffer[u32],
        b_stride: int,
    ) -> list[list[f32]]:
        """Return `accumulators + a_fragment @ b_tile.T`. Every lane must call this.

        `accumulators` is [row][N / lanes_per_row], and `a_fragment` is [row][K / lanes_per_row / 2]
        words of packed fp16. Rows of `b_tile` are `b_stride` words apart.
        """
        row_count, column_count = len(accumulators), len(accumulators[0])
        a_words = len(a_fragment[0])
        use_mma = self.mma_intrinsic and 2 * a_words * self.lanes_per_row % self.k_multiple == 0
        microkernel = (
            F32_MICROKERNEL
            if self.use_f32
            else MICROKERNELS[self.mma_intrinsic if use_mma else None]
        )
        padding = make_zeros(-column_count % microkernel.column_multiple)
        shape = FragmentShape(
            lanes_per_row=self.lanes_per_row,
            row_count=row_count,
            a_words=a_words,
            column_count=column_count + len(padding),
            b_stride=b_stride,
            contiguous_columns=get_contiguous_columns(column_count),
        )
        flat_c = make_indexable([x for row in accumulators for x in [*row, *padding]])
        flat_a = make_indexable([x for row in a_fragment for x in row])
        flat_c = microkernel.multiply_accumulate(flat_c, flat_a, b_tile, shape)
        return [
            [flat_c[r * shape.column_count + n] for n in range(column_count)]
            for r in range(row_count)
        ]
