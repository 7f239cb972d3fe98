"""Bidirectional (unmasked) attention over sequences of one fixed length, with no KV cache.

A work-group computes one head of one sequence. The score matrix is never stored.
"""

import math
from dataclasses import dataclass

from syclone.devices import Device
from syclone.kernels.attention.online_softmax import update_online_softmax
from syclone.kernels.common import (
    F16_MAX,
    F32_LOWEST,
    LOG2_E,
    add_vectors,
    dot_vectors,
    make_zeros,
    pack_f16x2,
    scale_vector,
    transpose_f16x2,
)
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.float_buffer import VECTOR_WORDS, FloatBuffer, Tensor2D, get_optional_buffer
from syclone.kernels.matmul.tile import SubgroupTile
from syclone.lang import (
    Launch,
    barrier,
    exp2,
    f32,
    group_count,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    local,
    rolled,
    subgroup_id,
    subgroup_max,
    subgroup_sum,
    thread_id,
    u32,
    wait_for_previous,
)
from syclone.utils.math import ceil_div, round_up

_QUERY, _KEY, _VALUE = range(3)
_SIMT_BLOCK_SIZE = 4
"""The number of keys per online-softmax update in the SIMT kernel."""


@dataclass(frozen=True)
class _HeadOperands:
    """Addresses the head of this work-group, in a grid of (heads, sequences).

    `launch_bidirectional_attention` gives the shapes. Indices are in elements.
    """

    out: FloatBuffer
    qkv: FloatBuffer
    query_bias: FloatBuffer
    score_bias: FloatBuffer | None
    head_dim: int
    sequence_length: int

    def get_column(self, offset: i32) -> i32:
        return group_id(0) * self.head_dim + offset

    def get_qkv_index(self, projection: int, position: i32, offset: i32) -> i32:
        """`projection` is `_QUERY`, `_KEY` or `_VALUE`."""
        row = (group_id(1) * self.sequence_length + position) * 3 + projection
        return row * group_count(0) * self.head_dim + self.get_column(offset)

    def get_score_bias_index(self, query_position: i32, key_position: i32) -> i32:
        matrix, length = group_id(1) * group_count(0) + group_id(0), self.sequence_length
        return (matrix * length + query_position) * length + key_position

    def store_output(self, position: i32, offset: i32, values: list[f32]) -> None:
        row = group_id(1) * self.sequence_length + position
        self.out.store_values(
            row * group_count(0) * self.head_dim + self.get_column(offset), values
        )


def _select_mma_tile(device: Device, is_fp16: bool) -> SubgroupTile | None:
    return (
        SubgroupTile.from_tuning(device.tuning) if is_fp16 and device.tuning.mma_intrinsic else None
    )


def get_padded_head_dim(device: Device, is_fp16: bool, head_dim: int) -> int:
    """The size to which the caller must zero-pad heads of `head_dim` elements."""
    tile = _select_mma_tile(device, is_fp16)
    return round_up(head_dim, tile.k_multiple if tile else VECTOR_WIDTH)


def launch_bidirectional_attention(
    device: Device,
    out: Tensor2D,
    qkv: Tensor2D,
    query_bias: FloatBuffer,
    score_bias: Tensor2D | None,
    head_count: int,
    sequence_length: int,
) -> Launch:
    """`out = softmax((Q + query_bias) @ K.T + score_bias) @ V`. The caller scales Q and its bias.

    Shapes, with `head_dim` from `get_padded_head_dim`:
        out: [sequence * position, head, head_dim]
        qkv: [sequence * position, (Q, K, V), head, head_dim]
        query_bias: [head, head_dim]
        score_bias: [sequence, head, query position, key position]

    `sequence_length` must be a power of two that fills whole tiles and sub-groups, as 64 does. One
    head's keys and values must fit local memory.
    """
    tuning, grid = device.tuning, (head_count, out.row_count // sequence_length)
    head_dim = out.width // head_count
    operands = _HeadOperands(
        out.buffer,
        qkv.buffer,
        query_bias,
        get_optional_buffer(score_bias),
        head_dim,
        sequence_length,
    )
    if tile := _select_mma_tile(device, out.buffer.is_fp16):
        thread_count = (
            sequence_length // tuning.prefill_attention.rows_per_lane * tile.lanes_per_row
        )
        launch = compute_bidirectional_attention_mma.over(grid, thread_count)
        return launch(operands, tile, tuning.prefill_attention.rows_per_lane)
    thread_count = min(tuning.threads, sequence_length)
    return compute_bidirectional_attention_simt.over(grid, thread_count)(operands)


@inline
def _clamp_score_bias(values: list[f32]) -> list[f32]:
    """Trained networks have biases that overflow fp16. Those only select which key dominates."""
    return [max(min(x, F16_MAX), -F16_MAX) for x in values]


@kernel
def compute_bidirectional_attention_simt(operands: _HeadOperands) -> None:
    """Each thread computes whole queries, against keys and values in local memory."""
    head_dim, length, qkv = operands.head_dim, operands.sequence_length, operands.qkv
    keys, values = local(f32, length * head_dim), local(f32, length * head_dim)
    for index in range(
        thread_id() * qkv.vector_width, length * head_dim, group_size() * qkv.vector_width
    ):
        for projection, staged in (_KEY, keys), (_VALUE, values):
            staged.store(
                index,
                qkv.load_values(
                    operands.get_qkv_index(projection, index // head_dim, index % head_dim),
                    qkv.vector_width,
                ),
            )
    barrier()
    for first_position in rolled(0, length, group_size()):
        position = first_position + thread_id()
        query = qkv.load_values(operands.get_qkv_index(_QUERY, position, 0), head_dim)
        query = add_vectors(
            query, operands.query_bias.load_values(operands.get_column(0), head_dim)
        )
        row_max, row_sum, accumulators = f32(F32_LOWEST), f32(0), make_zeros(head_dim)
        for block_start in rolled(0, length, _SIMT_BLOCK_SIZE):
            scores = make_zeros(_SIMT_BLOCK_SIZE)
            if operands.score_bias:
                scores = operands.score_bias.load_values(
                    operands.get_score_bias_index(position, block_start), _SIMT_BLOCK_SIZE
                )
                scores = _clamp_score_bias(scores) if qkv.is_fp16 else scores
            scores = [
                dot_vectors(query, keys.load((block_start + i) * head_dim, head_dim), bias)
                for i, bias in enumerate(scores)
            ]
            row_max, row_sum, rescale, probabilities = update_online_softmax(
                row_max, row_sum, scores, max(scores), LOG2_E, sequential_sum=True
            )
            accumulators = scale_vector(accumulators, rescale)
            for i, probability in enumerate(probabilities):
                accumulators = add_vectors(
                    accumulators,
                    [probability * x for x in values.load((block_start + i) * head_dim, head_dim)],
                )
        normalizer = 1.0 / row_sum
        operands.store_output(position, 0, scale_vector(accumulators, normalizer))


@kernel
def compute_bidirectional_attention_mma(
    operands: _HeadOperands, tile: SubgroupTile, rows_per_lane: int
) -> None:
    """For fp16. All keys form one block, so the softmax takes a single pass.

    The kernel is memory-bound, so it issues all global loads before it uses any.
    """
    length, qkv = operands.sequence_length, operands.qkv
    head_words, pair_count = operands.head_dim // 2, length // 2
    positions = [
        subgroup_id() * rows_per_lane * tile.rows_per_subgroup + tile.get_row(r)
        for r in range(rows_per_lane)
    ]
    dims_per_lane, scores_per_lane = (
        operands.head_dim // tile.lanes_per_row,
        length // tile.lanes_per_row,
    )
    offsets = [tile.get_column(i) for i in range(0, dims_per_lane, VECTOR_WIDTH)]
    query_bias = [
        x
        for offset in offsets
        for x in operands.query_bias.load_values(operands.get_column(offset), VECTOR_WIDTH)
    ]
    wait_for_previous()

    # A work item is one vector of the keys and values of a pair of positions. Up to four lanes load
    # contiguous vectors, and the next lanes take the next pairs.
    item_count, lanes = (
        pair_count * head_words // VECTOR_WORDS,
        math.gcd(head_words // VECTOR_WORDS, 4),
    )
    pass_starts = range(0, ceil_div(item_count, group_size()) * group_size(), group_size())
    items = [(start + thread_id()) % item_count for start in pass_starts]
    coordinates = [
        (i // lanes % pair_count, VECTOR_WORDS * (i // (lanes * pair_count) * lanes + i % lanes))
        for i in items
    ]
    loaded = [
        [
            qkv.words.load(
                operands.get_qkv_index(projection, 2 * pair + i, 2 * word) // 2, VECTOR_WORDS
            )
            for projection in (_KEY, _VALUE)
            for i in range(2)
        ]
        for pair, word in coordinates
    ]
    queries = [
        [
            x
            for offset in offsets
            for x in qkv.load_values(operands.get_qkv_index(_QUERY, position, offset), VECTOR_WIDTH)
        ]
        for position in positions
    ]
    scores = [make_zeros(scores_per_lane)] * rows_per_lane
    if operands.score_bias:
        for r, position in enumerate(positions):
            indices = [
                operands.get_score_bias_index(position, tile.get_column(i))
                for i in range(0, scores_per_lane, VECTOR_WIDTH)
            ]
            scores[r] = _clamp_score_bias(
                [
                    x
                    for index in indices
                    for x in operands.score_bias.load_values(index, VECTOR_WIDTH)
                ]
            )

    key_stride, value_stride = tile.get_b_stride(head_words), tile.get_b_stride(pair_count)
    keys, values = local(u32, length * key_stride), local(u32, operands.head_dim * value_stride)
    for (pair, word), (key, next_key, value, next_value) in zip(coordinates, loaded, strict=True):
        keys.store(2 * pair * key_stride + word, key)
        keys.store((2 * pair + 1) * key_stride + word, next_key)
        for i, (packed,) in enumerate(transpose_f16x2([value, next_value])):
            values[(2 * word + i) * value_stride + pair] = packed
    barrier()

    query_fragment = [pack_f16x2(add_vectors(query, query_bias)) for query in queries]
    scores = tile.multiply_accumulate(scores, query_fragment, keys, key_stride)
    for r in range(rows_per_lane):  # The probabilities replace the scores.
        row_max = subgroup_max(max(scores[r]), tile.lanes_per_row)
        scores[r] = [exp2((score - row_max) * LOG2_E) for score in scores[r]]
    probability_fragment = [pack_f16x2(row) for row in scores]
    accumulators = tile.multiply_accumulate(
        [make_zeros(dims_per_lane)] * rows_per_lane, probability_fragment, values, value_stride
    )
    for position, row, probabilities in zip(positions, accumulators, scores, strict=True):
        normalizer = 1.0 / subgroup_sum(sum(probabilities), tile.lanes_per_row)
        for i, offset in enumerate(offsets):
            operands.store_output(
                position,
                offset,
                scale_vector(row[i * VECTOR_WIDTH : (i + 1) * VECTOR_WIDTH], normalizer),
            )
