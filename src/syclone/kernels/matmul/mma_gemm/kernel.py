"""Quantized GEMM on MMA units, for many tokens.

The weights are the A operand: each lane dequantizes its quant groups to fp16 in registers, as in
Marlin. The activations are the B operand: they pass through a multi-stage pipeline in local
memory, one K tile per stage. The epilogue transposes the accumulators through local memory.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from syclone.devices import Device
from syclone.devices.tuning import MmaGemmShape
from syclone.kernels.common import make_zeros, scale_vector
from syclone.kernels.constants import QUANT_GROUP_SIZE, VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import Epilogue, RowBuffer
from syclone.kernels.matmul.mma_gemm.b_tile import BTile, create_b_tile
from syclone.kernels.matmul.mma_gemm.pipeline import BulkCopyPipeline, GatherPipeline, StageRing
from syclone.kernels.moe import ExpertTokenLists
from syclone.kernels.quant.activations import PreparedActivations
from syclone.kernels.quant.format import PackedGroup
from syclone.kernels.quant.repack import WeightParts, WeightView
from syclone.lang import (
    Buffer,
    Launch,
    barrier,
    bitcast,
    f32,
    group_count,
    group_id,
    group_size,
    i32,
    inline,
    is_native,
    kernel,
    lane_id,
    local,
    rolled,
    subgroup_id,
    thread_id,
    u32,
    wait_for_previous,
)
from syclone.utils.math import ceil_div

_WEIGHT_BUFFERS = 2
"""K tiles of weights in registers: one is dequantized while the next one loads."""
_GROUPS_PER_TOKEN_LIST = 4
"""Work-groups that stride over an expert's token blocks. Those without a block exit immediately."""
_EPILOGUE_PADDING = 4
"""Words of padding per token in the epilogue's local memory."""
_TOKEN_METADATA_WORDS = 2
"""Words of local memory per token, for its output row and its row scale."""


@dataclass(frozen=True)
class Problem:
    """One matrix of a launch, and its `group_count` row blocks from `first_group` on."""

    matrix: WeightView
    output_offset: int
    first_group: int
    group_count: int


def get_local_words(b_tile: BTile, shape: MmaGemmShape, rows_per_tile: int) -> int:
    """Return a work-group's local memory in words. The epilogue reuses the pipeline's stages."""
    block_rows = shape.subgroups * shape.rows_per_lane * rows_per_tile
    epilogue_words = shape.tokens * (block_rows + _EPILOGUE_PADDING)
    pipeline_words = shape.stages * b_tile.stage_words
    return max(pipeline_words, epilogue_words) + _TOKEN_METADATA_WORDS * shape.tokens


def partition_work(matrices: WeightParts, shape: MmaGemmShape) -> tuple[Problem, ...]:
    """Assign consecutive indices on grid axis 1 to the row blocks of `matrices`."""
    problems, first_group = [], 0
    for output_offset, matrix in matrices:
        row_blocks = ceil_div(matrix.row_tile_count, shape.subgroups * shape.rows_per_lane)
        problems.append(Problem(matrix, output_offset, first_group, row_blocks))
        first_group += row_blocks
    return tuple(problems)


def launch_mma_gemm(
    device: Device,
    epilogue: Epilogue,
    matrices: WeightParts,
    input: PreparedActivations,
    token_count: int,
    shape: MmaGemmShape,
    token_lists: ExpertTokenLists | None = None,
) -> Launch:
    """Build one launch that multiplies `input` by all `matrices`.

    If `epilogue` is a buffer of several partial sums, K is split into that many ranges (split-K).
    With `token_lists`, `matrices` are `ExpertWeights`. Without, the buffer of `input` must be
    padded to a multiple of `shape.tokens` rows.
    """
    problems, token_blocks = partition_work(matrices, shape), ceil_div(token_count, shape.tokens)
    split_k = epilogue.split_count if isinstance(epilogue, RowBuffer) else 1
    row_blocks = sum(problem.group_count for problem in problems)
    if token_lists:
        grid = (min(token_blocks, _GROUPS_PER_TOKEN_LIST), row_blocks, token_lists.counts.size)
    else:
        grid = (token_blocks, row_blocks, split_k)
    launch = compute_mma_gemm.over(
        grid, shape.subgroups * device.tuning.subgroup, shape.resident_groups
    )
    b_tile = create_b_tile(device, shape)
    return launch(epilogue, problems, input, token_count, token_lists, b_tile, shape, split_k)


@kernel
def compute_mma_gemm(
    epilogue: Epilogue,
    problems: tuple[Problem, ...],
    input: PreparedActivations,
    token_count: i32,
    token_lists: ExpertTokenLists | None,
    b_tile: BTile,
    shape: MmaGemmShape,
    split_k: int,
) -> None:
    """The grid is (token blocks, row blocks, K splits or experts).

    With `token_lists`, the kernel contains code for several block sizes, and each token block uses
    the smallest that covers its tokens.
    """
    local_words = get_local_words(b_tile, shape, problems[0].matrix.layout.rows_per_tile)
    scratch, token_stop = local(u32, local_words), token_count
    metadata = scratch.shifted(local_words - _TOKEN_METADATA_WORDS * shape.tokens).view(i32)
    use_bulk_copies = is_native("bulk_copy") and b_tile.has_contiguous_stages and not token_lists
    mbarriers = BulkCopyPipeline.create_mbarriers(shape.stages) if use_bulk_copies else None
    block_sizes = [*shape.tail_tokens, shape.tokens] if token_lists else [shape.tokens]
    if token_lists:
        wait_for_previous()
        token_stop = token_lists.get_length()
    for problem in problems:
        row_block, token_start = group_id(1) - problem.first_group, group_id(0) * shape.tokens
        if len(problems) == 1 or 0 <= row_block < problem.group_count:
            for first_token in (
                range(token_start, token_stop, group_count(0) * shape.tokens)
                if token_lists
                else [token_start]
            ):
                for smaller_size, size in pairwise([0, *block_sizes]):
                    remaining = token_stop - first_token
                    if (smaller_size == 0 or remaining > smaller_size) and (
                        size == shape.tokens or remaining <= size
                    ):
                        block = _TokenBlock(
                            shape=shape,
                            b_tile=replace(b_tile, token_count=size),
                            input_layout=b_tile,
                            input=input,
                            token_lists=token_lists,
                            batch_size=token_count,
                            first_token=first_token,
                            token_stop=token_stop,
                            metadata=metadata,
                        )
                        accumulators = _run_main_loop(
                            block, scratch, mbarriers, problem.matrix, row_block, split_k
                        )
                        _run_epilogue(
                            epilogue,
                            block,
                            scratch.view(f32),
                            accumulators,
                            problem,
                            row_block,
                            split_k,
                        )


@dataclass(frozen=True)
class _TokenBlock:
    """The tokens from `first_token` on, in the batch or in an expert's token list."""

    shape: MmaGemmShape
    b_tile: BTile
    """The B tile for this block's size, which may be less than `shape.tokens`."""
    input_layout: BTile
    """The B tile for `shape.tokens`, which determines the layout of `input`."""
    input: PreparedActivations
    token_lists: ExpertTokenLists | None
    batch_size: i32
    first_token: i32
    token_stop: i32
    """The length of the batch or of the token list."""
    metadata: Buffer[i32]
    """Local memory, [token][_TOKEN_METADATA_WORDS]."""

    @inline
    def count_valid_tokens(self) -> i32:
        return min(self.b_tile.token_count, self.token_stop - self.first_token)

    @inline
    def stage_metadata(self) -> None:
        """Fill `metadata` for the epilogue. This overlaps with the pipeline's first loads."""
        for token in [i + thread_id() for i in range(0, self.b_tile.token_count, group_size())]:
            if token < self.count_valid_tokens():
                input_row, output_row = self.locate_token(token)
                self.metadata.store(
                    _TOKEN_METADATA_WORDS * token,
                    [output_row, bitcast(self.input.row_scales[input_row], i32)],
                )

    @inline
    def locate_token(self, token: i32) -> tuple[i32, i32]:
        """Return the input row and the output row of `token`, clamped to a token list's end."""
        if not self.token_lists:
            return self.first_token + token, self.first_token + token
        assignment = self.token_lists.get_assignment(
            self.batch_size, min(self.first_token + token, self.token_stop - 1)
        )
        return assignment // self.token_lists.assignments_per_row, assignment


@inline
def _run_main_loop(
    block: _TokenBlock,
    scratch: Buffer[u32],
    mbarriers: Buffer[u32] | None,
    matrix: WeightView,
    row_block: i32,
    split_k: int,
) -> list[list[f32]]:
    """Return this lane's accumulators, [row][token_count / lanes_per_row], for its range of K.

    Each K tile has two phases of 16 weights per lane. One phase is dequantized while the MMA of
    the previous one is in flight.
    """
    shape, b_tile = block.shape, block.b_tile
    tiles_per_split = ceil_div(matrix.k_tile_count, split_k)
    k_start = group_id(2) * tiles_per_split if split_k > 1 else 0
    k_stop = min(k_start + tiles_per_split, matrix.k_tile_count)
    first_tiles = [
        row_tile * matrix.k_tile_count
        for row_tile in _get_row_tiles(shape, matrix.row_tile_count, row_block)
    ]
    packed = [
        _load_weights(matrix, first_tiles, k_start + i, k_stop) for i in range(_WEIGHT_BUFFERS)
    ]
    if not block.token_lists:
        wait_for_previous()

    ring = StageRing(
        scratch,
        shape.stages,
        b_tile,
        block.input.activations,
        block.input_layout,
        k_start,
        k_stop - k_start,
    )
    pipeline = (
        BulkCopyPipeline(ring, block.first_token, mbarriers)
        if mbarriers
        else _create_gather_pipeline(ring, block, matrix)
    )
    pipeline.fill_stages()
    block.stage_metadata()
    a_fragment = _dequantize_phase(matrix, packed[0], 0)
    accumulators = [
        make_zeros(b_tile.token_count // matrix.layout.lanes_per_row)
    ] * shape.rows_per_lane
    has_no_tail = (
        tiles_per_split % _WEIGHT_BUFFERS == 0 and matrix.k_tile_count % tiles_per_split == 0
    )
    for first_step in rolled(0, ring.step_count, _WEIGHT_BUFFERS):
        for i, step in enumerate([first_step + i for i in range(_WEIGHT_BUFFERS)]):
            if i == 0 or has_no_tail or step < ring.step_count:
                pipeline.acquire_stage(step)
                accumulators = b_tile.issue_mma(accumulators, a_fragment, ring.get_stage(step), 0)
                a_fragment = _dequantize_phase(matrix, packed[i], 1)
                packed[i] = _load_weights(
                    matrix, first_tiles, k_start + step + _WEIGHT_BUFFERS, k_stop
                )
                accumulators = b_tile.issue_mma(
                    b_tile.wait_mma(accumulators), a_fragment, ring.get_stage(step), 1
                )
                a_fragment = _dequantize_phase(matrix, packed[(i + 1) % _WEIGHT_BUFFERS], 0)
                pipeline.prefetch_stage(step)
                accumulators = b_tile.wait_mma(accumulators)
                pipeline.release_stage(step)
    return accumulators


@inline
def _get_row_tiles(shape: MmaGemmShape, row_tile_count: int, row_block: i32) -> list[i32]:
    """Return this sub-group's row tiles, clamped to the matrix.

    If possible they are clamped together, so that their loads share one base address.
    """
    count = shape.rows_per_lane
    first_row_tile = (row_block * shape.subgroups + subgroup_id()) * count
    if row_tile_count % count:
        return [min(first_row_tile + r, row_tile_count - 1) for r in range(count)]
    return [min(first_row_tile, row_tile_count - count) + r for r in range(count)]


def _create_gather_pipeline(
    ring: StageRing, block: _TokenBlock, matrix: WeightView
) -> GatherPipeline:
    """Distribute a stage's vectors over the threads, with consecutive threads in one token."""
    token_count = block.b_tile.token_count
    vectors_per_token = QUANT_GROUP_SIZE // VECTOR_WIDTH * matrix.layout.lanes_per_row
    tokens_per_pass = group_size() // vectors_per_token
    tokens = [i + thread_id() // vectors_per_token for i in range(0, token_count, tokens_per_pass)]
    input_rows = [block.locate_token(token)[0] for token in tokens]
    vector = thread_id() % vectors_per_token
    return GatherPipeline(ring, vector, tokens, input_rows, token_count % tokens_per_pass == 0)


@inline
def _load_weights(
    matrix: WeightView, first_tiles: list[i32], k_tile: i32, k_stop: i32
) -> list[PackedGroup]:
    """Load `k_tile`, clamped below `k_stop`, of the row tiles that begin at `first_tiles`."""
    return [matrix.load_tile(tile + min(k_tile, k_stop - 1), lane_id()) for tile in first_tiles]


def _dequantize_phase(matrix: WeightView, groups: list[PackedGroup], phase: int) -> list[list[u32]]:
    """Return the A fragment for `phase` (0 or 1): that half of each quant group, as packed fp16."""
    words = QUANT_GROUP_SIZE // 4
    return [
        matrix.format.dequantize_f16x2(packed)[phase * words : (phase + 1) * words]
        for packed in groups
    ]


@inline
def _run_epilogue(
    epilogue: Epilogue,
    block: _TokenBlock,
    scratch: Buffer[f32],
    accumulators: list[list[f32]],
    problem: Problem,
    row_block: i32,
    split_k: int,
) -> None:
    """Transpose `accumulators` through `scratch`, so each thread stores consecutive outputs."""
    shape, layout = block.shape, problem.matrix.layout
    block_rows = shape.subgroups * shape.rows_per_lane * layout.rows_per_tile
    token_stride = block_rows + _EPILOGUE_PADDING
    barrier()
    for r, row_accumulators in enumerate(accumulators):
        row = (
            subgroup_id() * shape.rows_per_lane + r
        ) * layout.rows_per_tile + lane_id() // layout.lanes_per_row
        for n, accumulator in enumerate(row_accumulators):
            scratch[block.b_tile.get_accumulator_token(n) * token_stride + row] = accumulator
    barrier()
    width = math.gcd(4 * epilogue.min_store_width, problem.output_offset, problem.matrix.row_count)
    stores_per_token = block_rows // width
    split_offset = (
        group_id(2) * (epilogue.stride // split_k)
        if isinstance(epilogue, RowBuffer) and split_k > 1
        else 0
    )
    for index in range(thread_id(), block.count_valid_tokens() * stores_per_token, group_size()):
        token, row = index // stores_per_token, index % stores_per_token * width
        if row_block * block_rows + row < problem.matrix.row_count:
            output_row, row_scale = block.metadata.load(
                _TOKEN_METADATA_WORDS * token, _TOKEN_METADATA_WORDS
            )
            values = scratch.load(token * token_stride + row, width)
            column = problem.output_offset + row_block * block_rows + row + split_offset
            epilogue.store_values(output_row, column, scale_vector(values, bitcast(row_scale, f32)))
    if block.token_lists:
        barrier()
