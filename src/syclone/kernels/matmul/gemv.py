"""GEMV: quantized matrices times the activations of one token, or of a few.

It is memory-bound. Each work-group owns some row tiles, and splits their weight tiles evenly among
its sub-groups, regardless of row-tile boundaries (as in Stream-K). The sub-groups' partial sums
are reduced through local memory in a fixed order.
"""

import math
from dataclasses import dataclass

from syclone.devices import Device
from syclone.kernels.common import add_vectors, make_zeros, scale_vector
from syclone.kernels.elementwise.fusion import Epilogue
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.moe import ExpertTokenLists
from syclone.kernels.quant.activations import (
    Activations,
    PreparedActivations,
    convert_row,
    create_activations,
    get_activation_row_words,
)
from syclone.kernels.quant.format import PackedGroup
from syclone.kernels.quant.repack import WeightParts, WeightView
from syclone.lang import (
    Buffer,
    Launch,
    barrier,
    f32,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    lane_id,
    local,
    release_next,
    subgroup_count,
    subgroup_id,
    subgroup_sum,
    thread_id,
    u32,
    wait_for_previous,
)
from syclone.utils.math import ceil_div, round_up

_PREFETCH_WORDS_PER_DEPTH = 8
"""Words of weights that a lane may prefetch per unit of the tuning's `load_depth`. This lowers the
prefetch depth of wide formats."""
_MAX_GROUP_OUTPUTS = 2048
"""Maximum outputs per work-group, which bounds its local memory."""
_EXPERTS_TO_SATURATE = 4
"""The work-groups of this many experts together should occupy the whole device."""


@dataclass(frozen=True)
class _Problem:
    """One matrix of a launch, and its work-groups from `first_group` on."""

    matrix: WeightView
    output_offset: int
    first_group: int
    row_tiles_per_group: int
    prefetch_depth: int
    """Weight tiles per iteration of a sub-group's main loop."""
    prefetches: bool
    """Whether an iteration ends by loading the next one's weight tiles into registers."""

    @property
    def granularity(self) -> int:
        """Row tiles and sub-group ranges end only at multiples of this many weight tiles, so the
        other tiles need no bounds check."""
        return math.gcd(self.matrix.k_tile_count, self.prefetch_depth)

    @property
    def group_count(self) -> int:
        return ceil_div(self.matrix.row_tile_count, self.row_tiles_per_group)


def can_fuse_prologue(device: Device, matrix: WeightView) -> bool:
    """Return whether a row of activations for `matrix` fits in a work-group's local memory."""
    available_bytes = device.info.local_memory // device.tuning.gemv.resident_groups
    return 4 * (get_activation_row_words(matrix) + 2 * _MAX_GROUP_OUTPUTS) <= available_bytes


def launch_gemv(
    device: Device,
    epilogue: Epilogue,
    matrices: WeightParts,
    input: MatmulInput | PreparedActivations,
    token_count: int = 1,
    token_lists: ExpertTokenLists | None = None,
) -> Launch:
    """Build one launch that multiplies `input` by all `matrices`, which share an activation type.

    An `input` that is not yet `PreparedActivations` is one token, which each work-group converts
    into its local memory. A `token_count` above the tuning's tokens per pass must be a multiple of
    it. With `token_lists`, `matrices` are `ExpertWeights`.
    """
    tuning = device.tuning
    block_tokens = (
        tuning.gemv.max_tokens if token_lists else min(token_count, tuning.gemv.max_tokens)
    )
    problems = _partition_work(device, matrices, block_tokens, token_lists is not None)
    groups = sum(problem.group_count for problem in problems)
    if token_lists:
        grid: tuple[int, ...] = (1, groups, token_lists.counts.size)
    else:
        grid = (token_count // block_tokens, groups)
    resident = tuning.gemv.resident_groups if block_tokens == 1 else 1
    launch = compute_gemv.over(grid, tuning.gemv.threads, resident)
    return launch(epilogue, problems, input, block_tokens, token_count, token_lists)


def _partition_work(
    device: Device, matrices: WeightParts, block_tokens: int, per_expert: bool
) -> tuple[_Problem, ...]:
    """Give each work-group the fewest bytes of weights with which all groups run concurrently."""
    tuning = device.tuning
    target_groups = ceil_div(
        device.info.compute_unit_count * tuning.gemv.groups_per_compute_unit,
        _EXPERTS_TO_SATURATE if per_expert else 1,
    )
    rows_per_tile = matrices[0][1].layout.rows_per_tile
    max_row_tiles = max(1, _MAX_GROUP_OUTPUTS // (block_tokens * rows_per_tile))
    bytes_per_group = sum(matrix.nbytes for _, matrix in matrices) / target_groups
    while True:
        problems, groups = [], 0
        for output_offset, matrix in matrices:
            row_tiles = ceil_div(int(bytes_per_group * matrix.row_tile_count), matrix.nbytes) or 1
            words = sum(field.word_count for field in matrix.format.fields)
            depth = min(
                tuning.gemv.load_depth, tuning.gemv.load_depth * _PREFETCH_WORDS_PER_DEPTH // words
            )
            problem = _Problem(
                matrix,
                output_offset,
                first_group=groups,
                row_tiles_per_group=min(max_row_tiles, row_tiles),
                prefetch_depth=max(1, depth if block_tokens == 1 else depth // 2),
                prefetches=tuning.gemv.prefetch,
            )
            problems.append(problem)
            groups += problem.group_count
        at_limit = any(problem.row_tiles_per_group == max_row_tiles for problem in problems)
        if groups <= max(target_groups, len(problems)) or at_limit:
            return tuple(problems)
        bytes_per_group = bytes_per_group * 1.02 + 1


@kernel
def compute_gemv(
    epilogue: Epilogue,
    problems: tuple[_Problem, ...],
    input: MatmulInput | PreparedActivations,
    block_tokens: int,
    token_count: i32,
    token_lists: ExpertTokenLists | None,
) -> None:
    """Multiply `block_tokens` tokens per pass over the weights.

    The grid is (token blocks, row blocks, experts), so consecutive work-groups read the same
    weights and hit in the cache.
    """
    group, first_matrix = group_id(1), problems[0].matrix
    slot_count = max([problem.row_tiles_per_group for problem in problems]) + subgroup_count() - 1
    partial_sums = local(f32, slot_count * block_tokens * first_matrix.layout.rows_per_tile)
    square_sums = local(f32, subgroup_count())
    if isinstance(input, PreparedActivations):
        activations = input.activations
    else:
        activations = create_activations(
            first_matrix, local(u32, get_activation_row_words(first_matrix))
        )
        input.prefetch_norm_weight()
    loads_early = first_matrix.can_load_early and not token_lists
    if not loads_early:
        wait_for_previous()
        release_next()
    list_length = token_lists.get_length() if token_lists else 0

    for problem in problems:
        first_group = problem.first_group
        if len(problems) == 1 or first_group <= group < first_group + problem.group_count:
            matrix, max_row_tiles = problem.matrix, problem.row_tiles_per_group
            k_tile_count, rows_per_tile = matrix.k_tile_count, matrix.layout.rows_per_tile
            first_row_tile = (group - first_group) * max_row_tiles
            row_tiles = min(max_row_tiles, matrix.row_tile_count - first_row_tile)
            tiles_per_subgroup = round_up(
                ceil_div(max_row_tiles * k_tile_count, subgroup_count()), problem.granularity
            )
            start = first_row_tile * k_tile_count + subgroup_id() * tiles_per_subgroup
            stop = min(start + tiles_per_subgroup, (first_row_tile + row_tiles) * k_tile_count)

            for token in (
                range(0, list_length, block_tokens)
                if token_lists
                else [group_id(0) * block_tokens if block_tokens > 1 else 0]
            ):
                prefetched = _prefetch_weights(problem, start, stop)
                if loads_early:
                    wait_for_previous()
                if isinstance(input, MatmulInput):
                    square_sum = subgroup_sum(convert_row(activations, input, 0, 0)[1])
                    if input.norm and lane_id() == 0:
                        square_sums[subgroup_id()] = square_sum
                    barrier()
                output_rows = [
                    token_lists.get_assignment(token_count, min(token + t, list_length - 1))
                    if token_lists
                    else token + t
                    for t in range(block_tokens)
                ]
                input_rows = [
                    row // token_lists.assignments_per_row if token_lists else row
                    for row in output_rows
                ]
                _run_main_loop(
                    partial_sums,
                    problem,
                    activations,
                    prefetched,
                    input_rows,
                    start,
                    stop,
                    tiles_per_subgroup,
                )
                barrier()

                row_count = min(
                    row_tiles * rows_per_tile, matrix.row_count - first_row_tile * rows_per_tile
                )
                width = epilogue.min_store_width
                for row in range(width * thread_id(), row_count, width * group_size()):
                    for t in range(block_tokens):
                        if not token_lists or token + t < list_length:
                            values = _reduce_partial_sums(
                                partial_sums,
                                matrix,
                                row,
                                width,
                                t,
                                block_tokens,
                                tiles_per_subgroup,
                            )
                            column = problem.output_offset + first_row_tile * rows_per_tile + row
                            row_scale = _get_row_scale(input, square_sums, input_rows[t])
                            epilogue.store_values(
                                output_rows[t], column, scale_vector(values, row_scale)
                            )
                if token_lists:
                    barrier()


@inline
def _prefetch_weights(problem: _Problem, start: i32, stop: i32) -> list[PackedGroup]:
    """Load `prefetch_depth` weight tiles from `start` on. Those from `stop` on are zero."""
    if not problem.prefetches:
        return []
    matrix, depth = problem.matrix, problem.prefetch_depth
    prefetched = [[[u32(0)] * field.word_count for field in matrix.format.fields]] * depth
    for offset in range(0, depth, problem.granularity):
        if start + offset < stop:
            for i in range(offset, offset + problem.granularity):
                prefetched[i] = matrix.load_tile(start + i, lane_id())
    return prefetched


@inline
def _run_main_loop(
    partial_sums: Buffer[f32],
    problem: _Problem,
    activations: Activations,
    prefetched: list[PackedGroup],
    input_rows: list[i32],
    start: i32,
    stop: i32,
    tiles_per_subgroup: int,
) -> None:
    """Multiply this sub-group's weight tiles, `start` to `stop`, by `input_rows` of `activations`.

    `partial_sums` is [slot][token][rows_per_tile]. The sums for the work-group's r-th row tile go
    to slot `r + subgroup_id()`, which no other sub-group writes.
    """
    matrix, granularity, block_tokens = problem.matrix, problem.granularity, len(input_rows)
    rows_per_tile, lanes_per_row = matrix.layout.rows_per_tile, matrix.layout.lanes_per_row
    k_tile = subgroup_id() * tiles_per_subgroup % matrix.k_tile_count
    slot = subgroup_id() * tiles_per_subgroup // matrix.k_tile_count + subgroup_id()
    accumulators = make_zeros(block_tokens)
    for weight_tile in range(start, stop, problem.prefetch_depth):
        for offset in range(0, problem.prefetch_depth, granularity):
            if offset == 0 or weight_tile + offset < stop:
                for i in range(granularity):
                    packed = (
                        prefetched[offset + i]
                        if prefetched
                        else matrix.load_tile(weight_tile + offset + i, lane_id())
                    )
                    quant_group = (k_tile + i) * lanes_per_row + lane_id() % lanes_per_row
                    accumulators = [
                        activations.accumulate_dot(
                            matrix.format, packed, row, quant_group, accumulator
                        )
                        for row, accumulator in zip(input_rows, accumulators, strict=True)
                    ]
                k_tile += granularity
                if k_tile == matrix.k_tile_count or weight_tile + offset + granularity == stop:
                    for t in range(block_tokens):
                        row_sum = subgroup_sum(accumulators[t], lanes_per_row)
                        if lane_id() % lanes_per_row == 0:
                            partial_sums[
                                (slot * block_tokens + t) * rows_per_tile
                                + lane_id() // lanes_per_row
                            ] = row_sum
                    accumulators, k_tile, slot = make_zeros(block_tokens), 0, slot + 1
        prefetched = _prefetch_weights(problem, weight_tile + problem.prefetch_depth, stop)


@inline
def _reduce_partial_sums(
    partial_sums: Buffer[f32],
    matrix: WeightView,
    row: i32,
    width: int,
    token: int,
    block_tokens: int,
    tiles_per_subgroup: int,
) -> list[f32]:
    """Return `width` outputs of `token`, from the work-group's matrix row `row` on.

    They are summed over the slots of the sub-groups that worked on that row tile.
    """
    rows_per_tile, k_tile_count = matrix.layout.rows_per_tile, matrix.k_tile_count
    row_tile = row // rows_per_tile
    first_subgroup = row_tile * k_tile_count // tiles_per_subgroup
    last_subgroup = (row_tile * k_tile_count + k_tile_count - 1) // tiles_per_subgroup
    values = make_zeros(width)
    for i in range(min(subgroup_count(), ceil_div(k_tile_count - 1, tiles_per_subgroup) + 1)):
        if i == 0 or first_subgroup + i <= last_subgroup:
            partials = partial_sums.load(
                ((row_tile + first_subgroup + i) * block_tokens + token) * rows_per_tile
                + row % rows_per_tile,
                width,
            )
            values = add_vectors(values, partials)
    return values


@inline
def _get_row_scale(
    input: MatmulInput | PreparedActivations, square_sums: Buffer[f32], input_row: i32
) -> f32:
    """Return the scale of the outputs of `input_row`. `square_sums` has one entry per sub-group."""
    if isinstance(input, PreparedActivations):
        return input.row_scales[input_row]
    return (
        input.compute_inverse_rms(sum(square_sums.load(0, subgroup_count()))) if input.norm else 1.0
    )
