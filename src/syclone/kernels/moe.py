"""Mixture of experts: routing, and the weight views, prologues and epilogues of expert matmuls.

An *assignment* is one (token, expert) pair, with index `token * top_k + rank`. The weights of all
experts are stacked in one matrix, [expert_count * row_count, column_count].
"""

from dataclasses import dataclass

from syclone.kernels.common import F32_LOWEST, LOG2_E, add_vectors, is_nan, make_zeros, scale_vector
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import Epilogue, Prologue, RowBuffer
from syclone.kernels.quant.format import PackedGroup, WeightFormat
from syclone.kernels.quant.repack import WeightLayout, WeightMatrix, WeightView
from syclone.lang import (
    Buffer,
    barrier,
    bitcast,
    exp2,
    f32,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    lane_id,
    local,
    rolled,
    shuffle_xor,
    subgroup_count,
    subgroup_id,
    subgroup_max,
    subgroup_size,
    thread_id,
)
from syclone.utils.math import round_up

_EXCLUDED_KEY = -(2**31) + 1
"""Less than the sort key of any logit."""


@dataclass(frozen=True)
class RoutingResult:
    """The expert and the routing weight of each assignment, both [token_count, top_k]."""

    expert_ids: Buffer[i32]
    weights: Buffer[f32]
    top_k: int


@kernel
def select_experts(
    routing: RoutingResult, logits: RowBuffer, expert_count: int, expert_scales: Buffer[f32] | None
) -> None:
    """Select each token's `top_k` experts, with one sub-group per token.

    The weights are the softmax of the selected `logits`, times `expert_scales`. Ties go to the
    lower expert id, and NaN ranks lowest.
    """
    top_k = routing.top_k
    row, top_logits, top_experts = group_id(), local(f32, top_k), local(i32, top_k)
    starts = [start + 4 * lane_id() for start in range(0, expert_count, 4 * subgroup_size())]
    experts = [start + i for start in starts for i in range(4)]
    last_start = round_up(expert_count, 4) - 4
    scores = [x for start in starts for x in logits.load_values(row, min(start, last_start), 4)]
    keys = [
        _toggle_sort_key(bitcast(F32_LOWEST if is_nan(x) else max(x, F32_LOWEST), i32))
        if expert < expert_count
        else _EXCLUDED_KEY
        for x, expert in zip(scores, experts, strict=True)
    ]
    for rank in rolled(top_k):
        max_key, candidates = subgroup_max(max(keys)), list(zip(keys, experts, strict=True))
        selected = -subgroup_max(
            max([-expert if key == max_key else _EXCLUDED_KEY for key, expert in candidates])
        )
        keys = [_EXCLUDED_KEY if expert == selected else key for key, expert in candidates]
        if lane_id() == 0:
            top_logits[rank], top_experts[rank] = bitcast(_toggle_sort_key(max_key), f32), selected
    barrier()
    for rank in range(thread_id(), top_k, group_size()):
        exp_sum = sum([exp2((top_logits[i] - top_logits[0]) * LOG2_E) for i in range(top_k)])
        weight = exp2((top_logits[rank] - top_logits[0]) * LOG2_E) / exp_sum
        routing.expert_ids[row * top_k + rank] = top_experts[rank]
        routing.weights[row * top_k + rank] = (
            weight * expert_scales[top_experts[rank]] if expert_scales else weight
        )


def _toggle_sort_key(bits: i32) -> i32:
    """Map fp32 bits to an integer with the same ordering. The function is its own inverse."""
    return bits ^ bits >> 31 & 0x7FFFFFFF


@dataclass(frozen=True)
class ExpertTokenLists:
    """The assignments, grouped by expert. In a matmul, `group_id(2)` is the expert.

    An assignment reads input row `assignment // assignments_per_row`, and writes output row
    `assignment`.
    """

    counts: Buffer[i32]
    """[expert_count]: the length of each list."""
    assignments: Buffer[i32]
    """[expert_count, token_count]."""
    top_k: int
    assignments_per_row: int = 1
    """`top_k` if the input has one row per token, or 1 if it has one per assignment."""

    def get_length(self) -> i32:
        return self.counts[group_id(2)]

    def get_assignment(self, token_count: i32, index: i32) -> i32:
        return self.assignments[group_id(2) * token_count + index]


@kernel
def build_expert_token_lists(
    token_lists: ExpertTokenLists, routing: RoutingResult, token_count: i32
) -> None:
    """Collect each expert's assignments, with one work-group per expert.

    Threads count their matches, take an exclusive prefix sum, and scatter. This needs no atomics,
    so the order is deterministic.
    """
    expert, assignment_count = group_id(), token_count * routing.top_k
    match_count = i32(0)
    for assignment in range(4 * thread_id(), assignment_count, 4 * group_size()):
        for i, expert_id in enumerate(routing.expert_ids.load(assignment, 4)):
            match_count += 1 if expert_id == expert and assignment + i < assignment_count else 0
    offset = i32(0)
    for level in range(subgroup_size().bit_length() - 1):
        partner_count = shuffle_xor(match_count, 1 << level)
        offset += partner_count if lane_id() >> level & 1 == 1 else 0
        match_count += partner_count
    subgroup_counts = local(i32, subgroup_count())
    if lane_id() == 0:
        subgroup_counts[subgroup_id()] = match_count
    barrier()
    offset += sum([subgroup_counts[i] if i < subgroup_id() else 0 for i in range(subgroup_count())])
    for assignment in range(4 * thread_id(), assignment_count, 4 * group_size()):
        for i, expert_id in enumerate(routing.expert_ids.load(assignment, 4)):
            if expert_id == expert and assignment + i < assignment_count:
                token_lists.assignments[expert * token_count + offset] = assignment + i
                offset += 1
    if thread_id() == group_size() - 1:
        token_lists.counts[expert] = offset


@dataclass(frozen=True)
class ExpertWeights(WeightView):
    """The weights of expert `group_id(2)`, for a grouped matmul over `ExpertTokenLists`."""

    stacked: WeightMatrix
    expert_count: int

    @property
    def format(self) -> WeightFormat:
        return self.stacked.format

    @property
    def layout(self) -> WeightLayout:
        return self.stacked.layout

    @property
    def row_count(self) -> int:
        return self.stacked.row_count // self.expert_count

    @property
    def column_count(self) -> int:
        return self.stacked.column_count

    def load_tile(self, weight_tile: i32, lane: i32) -> PackedGroup:
        return self.stacked.load_tile(self._map_tile(weight_tile), lane)

    def _map_tile(self, weight_tile: i32) -> i32:
        """Return the index in `stacked` of this view's `weight_tile`."""
        return group_id(2) * self._tiles_per_expert + weight_tile

    @property
    def _tiles_per_expert(self) -> int:
        return self.stacked.row_tile_count // self.expert_count * self.stacked.k_tile_count


@dataclass(frozen=True)
class RowConcatExperts(ExpertWeights):
    """For a batch of one token: its selected experts, concatenated along the output dimension."""

    routing: RoutingResult
    can_load_early = False

    @property
    def row_count(self) -> int:
        return super().row_count * self.routing.top_k

    def _map_tile(self, weight_tile: i32) -> i32:
        tile_count = self._tiles_per_expert
        expert_start = self.routing.expert_ids[weight_tile // tile_count] * tile_count
        return expert_start + weight_tile % tile_count


@dataclass(frozen=True)
class ColumnConcatExperts(ExpertWeights):
    """The same experts concatenated along K, so that one GEMV also sums their outputs.

    This view reads `routing` before `wait_for_previous`. It must therefore follow a GEMV with
    `RowConcatExperts`, which calls `release_next` only after the routing is complete.
    """

    routing: RoutingResult

    @property
    def column_count(self) -> int:
        return self.layout.get_padded_width(self.stacked.column_count) * self.routing.top_k

    def _map_tile(self, weight_tile: i32) -> i32:
        k_tiles, top_k = self.stacked.k_tile_count, self.routing.top_k
        expert_start = (
            self.routing.expert_ids[weight_tile // k_tiles % top_k] * self._tiles_per_expert
        )
        return expert_start + weight_tile // (k_tiles * top_k) * k_tiles + weight_tile % k_tiles


@dataclass(frozen=True)
class SplitExpertsEpilogue:
    """The epilogue for `RowConcatExperts`: splits the output into one row per assignment."""

    epilogue: Epilogue
    expert_width: int
    """Outputs per expert."""
    output_offset: int

    @property
    def min_store_width(self) -> int:
        return self.epilogue.min_store_width

    def store_values(self, row: i32, index: i32, values: list[f32]) -> None:
        width = self.expert_width
        self.epilogue.store_values(index // width, self.output_offset + index % width, values)


@dataclass(frozen=True)
class ConcatExpertsPrologue:
    """The prologue for `ColumnConcatExperts`: concatenates the rows of `top_k` assignments.

    Each is padded with zeros to `padded_width`.
    """

    prologue: Prologue
    padded_width: int
    top_k: int

    @property
    def width(self) -> int:
        return self.padded_width * self.top_k

    @inline
    def load_values(self, row: i32, index: i32) -> list[f32]:
        stride, width = self.padded_width, self.prologue.width
        in_bounds = stride == width or index % stride < width
        return (
            self.prologue.load_values(index // stride, index % stride)
            if in_bounds
            else make_zeros(VECTOR_WIDTH)
        )


@dataclass(frozen=True)
class RoutingWeightPrologue:
    """A prologue that multiplies each assignment's row by its routing weight."""

    prologue: Prologue
    routing: RoutingResult

    @property
    def width(self) -> int:
        return self.prologue.width

    def load_values(self, row: i32, index: i32) -> list[f32]:
        return scale_vector(self.prologue.load_values(row, index), self.routing.weights[row])


@dataclass(frozen=True)
class ExpertBiasEpilogue:
    """An epilogue that adds the expert's bias for each assignment in an output row."""

    epilogue: Epilogue
    bias: Buffer[f32]
    """[expert_count, expert_width]."""
    expert_width: int
    routing: RoutingResult
    assignments_per_row: int = 1
    """`top_k` if an output row is the sum over a token's experts."""
    apply_routing_weight: bool = False

    @property
    def min_store_width(self) -> int:
        return self.epilogue.min_store_width

    def store_values(self, row: i32, index: i32, values: list[f32]) -> None:
        for i in range(self.assignments_per_row):
            assignment = row * self.assignments_per_row + i
            expert = self.routing.expert_ids[assignment]
            bias = self.bias.load(expert * self.expert_width + index, len(values))
            if self.apply_routing_weight:
                bias = scale_vector(bias, self.routing.weights[assignment])
            values = add_vectors(values, bias)
        self.epilogue.store_values(row, index, values)
