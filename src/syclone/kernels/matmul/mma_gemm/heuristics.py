"""The cost model that selects the MMA GEMM's tile shape and split-K factor."""

from syclone.devices import Device
from syclone.devices.tuning import MmaGemmShape
from syclone.kernels.matmul.mma_gemm.b_tile import create_b_tile
from syclone.kernels.matmul.mma_gemm.kernel import get_local_words, partition_work
from syclone.kernels.moe import ExpertTokenLists
from syclone.kernels.quant.repack import WeightParts
from syclone.utils.math import ceil_div

_MAX_SPLIT_K = 8
_FIXED_COST_K_TILES = 3
"""The cost of a work-group's prologue and epilogue, in main-loop iterations."""
_SPLIT_COST_K_TILES = 5
"""The cost of storing and reloading one split's partial sums, in main-loop iterations."""
_DEQUANTIZE_COST_TOKENS = 40
"""Dequantizing the weights costs as much as multiplying them by this many more tokens."""
_SINGLE_PASS_TOKENS = 128
"""Up to this token count, the weights are read only once if any shape allows it."""
_MEMORY_BOUND_TOKENS = 64
"""Up to this token count, sub-groups mostly wait for memory. Fewer sub-groups per compute unit
then run no faster, and a block with unused tokens costs little."""


def list_tile_shapes(device: Device) -> list[MmaGemmShape]:
    """Return the tuning's shapes that fit the device's limits. If none do, MMA GEMM is not used."""
    tuning, info = device.tuning, device.info
    rows_per_tile = tuning.subgroup // tuning.lanes_per_row
    return [
        shape
        for shape in tuning.gemm.mma_shapes
        if tuning.mma_intrinsic
        and shape.subgroups * tuning.subgroup <= info.max_threads
        and 4 * get_local_words(create_b_tile(device, shape), shape, rows_per_tile)
        <= info.local_memory
    ]


def select_tile_shape(
    device: Device, matrices: WeightParts, token_count: int, max_split_k: int = 1
) -> tuple[MmaGemmShape, int]:
    """Return the shape and the split-K factor with the lowest estimated time for `token_count`.

    Split-K lets a matrix with few rows occupy the whole device.
    """
    group_words = max(
        sum(field.word_count for field in matrix.format.fields) for _, matrix in matrices
    )
    shapes = [shape for shape in list_tile_shapes(device) if shape.max_quant_words >= group_words]
    max_tokens = next((s.tokens for s in shapes if s.tokens >= token_count), shapes[-1].tokens)
    min_tokens = max_tokens // 2 if token_count > _SINGLE_PASS_TOKENS else max_tokens
    shapes = [shape for shape in shapes if min_tokens <= shape.tokens <= max_tokens]

    k_tile_count = matrices[0][1].k_tile_count
    row_tile_count = sum(matrix.row_tile_count for _, matrix in matrices)
    split_cost = row_tile_count * _SPLIT_COST_K_TILES * (token_count + _DEQUANTIZE_COST_TOKENS)
    is_memory_bound = max_tokens <= _MEMORY_BOUND_TOKENS
    min_occupancy = max(s.resident_groups * s.subgroups for s in shapes) if is_memory_bound else 0
    costs = {}
    for shape in shapes:
        row_blocks = sum(problem.group_count for problem in partition_work(matrices, shape))
        groups = ceil_div(token_count, shape.tokens) * row_blocks
        groups_per_wave = device.info.compute_unit_count * shape.resident_groups
        subgroups_per_wave = device.info.compute_unit_count * max(
            min_occupancy, shape.resident_groups * shape.subgroups
        )
        step_cost = (
            subgroups_per_wave * shape.rows_per_lane * (shape.tokens + _DEQUANTIZE_COST_TOKENS)
        )
        split_limit = min(max_split_k, _MAX_SPLIT_K, k_tile_count // 2, groups_per_wave // groups)
        for split_k in range(1, max(1, split_limit) + 1):
            waves = ceil_div(groups * split_k, groups_per_wave)
            steps = ceil_div(k_tile_count, split_k) + _FIXED_COST_K_TILES
            costs[shape, split_k] = waves * steps * step_cost + split_k * split_cost
    return min(costs, key=costs.__getitem__)


def estimate_expert_tokens(token_lists: ExpertTokenLists, token_count: int) -> int:
    """Return a block size that covers most experts' token lists in one pass.

    Short lists deviate most from their mean, so they get a larger margin.
    """
    mean = token_count * token_lists.top_k / token_lists.counts.size
    return max(1, min(token_count, int(max(2 * mean, min(4 * mean, _MEMORY_BOUND_TOKENS)))))


def get_split_k_scratch_size(device: Device) -> int:
    """Return an upper bound on the fp32 partial sums of a split-K GEMM: the outputs of one wave."""
    tuning = device.tuning
    sizes = [
        s.resident_groups * s.subgroups * s.rows_per_lane * s.tokens
        for s in list_tile_shapes(device)
    ]
    return (
        device.info.compute_unit_count
        * max(sizes, default=0)
        * tuning.subgroup
        // tuning.lanes_per_row
    )
