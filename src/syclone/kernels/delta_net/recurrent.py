"""The recurrent form of the gated delta rule, for one new token per sequence."""

from syclone.kernels.common import dot_vectors, scale_vector
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.delta_net.operands import DeltaNetInputs, RecurrentStateCache
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.lang import (
    exp2,
    group_id,
    group_size,
    kernel,
    lane_id,
    subgroup_sum,
    thread_id,
    wait_for_previous,
)


@kernel
def apply_delta_rule_step(
    out: RowBuffer, inputs: DeltaNetInputs, states: RecurrentStateCache, rows_per_lane: int
) -> None:
    """The grid is (blocks of the value dimension, value heads, batch rows).

    Each team of `lanes_per_head` adjacent lanes updates `rows_per_lane` rows of S.
    """
    head, row = group_id(1), group_id(2)
    head_dim, lanes = inputs.config.head_dim, inputs.lanes_per_head
    team = (group_id(0) * group_size() + thread_id()) // lanes
    value_indices = [team * rows_per_lane + i for i in range(rows_per_lane)]
    state_offsets = [
        [(head * head_dim + value_index) * head_dim + i for i in inputs.lane_offsets]
        for value_index in value_indices
    ]
    state_rows = [
        [x for offset in offsets for x in states.load_state(row, offset, VECTOR_WIDTH)]
        for offsets in state_offsets
    ]
    wait_for_previous()
    if states.load_chunk(row)[1] > 0:
        key = [x for vector in inputs.load_key(row, head) for x in vector]
        query = [x for vector in inputs.load_query(row, head) for x in vector]
        beta, log2_decay = inputs.load_gates(row, head)
        values = [inputs.load_value(row, head, value_index) for value_index in value_indices]
        for value_index, offsets, state, value in zip(
            value_indices, state_offsets, state_rows, values, strict=True
        ):
            state = scale_vector(state, exp2(log2_decay))
            delta = beta * (value - subgroup_sum(dot_vectors(state, key), lanes))
            state = [x + delta * k for x, k in zip(state, key, strict=True)]
            for i, offset in enumerate(offsets):
                states.store_state(row, offset, state[i * VECTOR_WIDTH : (i + 1) * VECTOR_WIDTH])
            output = subgroup_sum(dot_vectors(state, query), lanes)
            if lane_id() % lanes == 0:
                out.store_values(row, head * head_dim + value_index, [output])
