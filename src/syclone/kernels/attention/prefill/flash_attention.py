"""Causal FlashAttention over the paged KV cache. The score matrix is never stored.

A work-group computes one head of one query tile. If a head's accumulators do not fit a lane's
registers, the value dimension is split over several work-groups, which each recompute the scores.
"""

from syclone.kernels.attention.kv_cache import PagedKVCache
from syclone.kernels.attention.online_softmax import update_online_softmax
from syclone.kernels.attention.output import AttentionOutput
from syclone.kernels.attention.prefill.kv_blocks import KVPipeline, KVRange
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import (
    F32_LOWEST,
    LOG2_E,
    apply_softcap,
    make_zeros,
    pack_f16x2,
    scale_vector,
)
from syclone.lang import (
    Buffer,
    f32,
    group_count,
    group_id,
    i32,
    kernel,
    local,
    subgroup_id,
    subgroup_max,
    subgroup_sum,
    u32,
)


@kernel
def compute_prefill_attention(
    out: AttentionOutput,
    queries: Buffer[u32],
    cache: PagedKVCache,
    batch: BatchBuffers,
    query_tiles: Buffer[i32],
    pipeline: KVPipeline,
    rows_per_lane: int,
) -> None:
    """The grid is (query heads * value splits, query tiles).

    `queries` is f16x2 [row, head, word], and `query_tiles` is [tile, (first row, row count)].
    """
    config, tile, block_size = cache.config, pipeline.tile, pipeline.block_size
    value_split_count = config.head_words // pipeline.value_words
    head = group_id(0) // value_split_count
    first_value_word = group_id(0) % value_split_count * pipeline.value_words
    # Later query tiles attend to more keys, so they are scheduled first.
    first_row, row_count = query_tiles.load(2 * (group_count(1) - 1 - group_id(1)), 2)
    sequence_offset, first_position = batch.locate_row(first_row)
    stop = first_position + row_count if row_count > 0 else 0
    row_offsets = [
        subgroup_id() * rows_per_lane * tile.rows_per_subgroup + tile.get_row(r)
        for r in range(rows_per_lane)
    ]
    dims_per_lane, scores_per_lane = (
        2 * config.head_words // tile.lanes_per_row,
        block_size // tile.lanes_per_row,
    )

    query_fragment = [[u32(0)] * (dims_per_lane // 2)] * rows_per_lane
    for r, row_offset in enumerate(row_offsets):
        if row_offset < row_count:
            query_start = (
                (first_row + row_offset) * config.query_head_count + head
            ) * config.head_words
            vectors = [
                queries.load(query_start + pipeline.get_column(i) // 2, pipeline.vector_width // 2)
                for i in range(0, dims_per_lane, pipeline.vector_width)
            ]
            query_fragment[r] = [word for vector in vectors for word in vector]

    kv_head = head // config.gqa_ratio
    staging = local(u32, pipeline.local_words)
    kv_range = KVRange(
        cache,
        batch,
        kv_head,
        first_value_word,
        sequence_offset,
        config.get_window_start(first_position),
        stop,
        staging,
    )
    pipeline.start_prefetch(kv_range)
    row_max, row_sum = [f32(F32_LOWEST)] * rows_per_lane, make_zeros(rows_per_lane)
    accumulators = [make_zeros(dims_per_lane // value_split_count)] * rows_per_lane
    for block_start in range(kv_range.start, stop, block_size):
        scores = pipeline.multiply_keys(
            [make_zeros(scores_per_lane)] * rows_per_lane, query_fragment, kv_range, block_start
        )
        scores = [
            [apply_softcap(score, config.softcap * LOG2_E) for score in row] for row in scores
        ]
        # Only blocks on the causal diagonal or at the edge of the sliding window need a mask.
        if block_start + block_size > first_position + 1 or (
            config.sliding_window > 0 and block_start < config.get_window_start(stop - 1)
        ):
            scores = [
                [
                    score
                    if _is_visible(
                        config.sliding_window,
                        first_position + row_offset - block_start - pipeline.get_column(i),
                    )
                    else F32_LOWEST
                    for i, score in enumerate(row)
                ]
                for row, row_offset in zip(scores, row_offsets, strict=True)
            ]
        for r in range(rows_per_lane):  # The probabilities replace the scores.
            row_max[r], row_sum[r], rescale, scores[r] = update_online_softmax(
                row_max[r], row_sum[r], scores[r], subgroup_max(max(scores[r]), tile.lanes_per_row)
            )
            accumulators[r] = scale_vector(accumulators[r], rescale)
        accumulators = pipeline.multiply_values(
            accumulators, [pack_f16x2(row) for row in scores], kv_range, block_start
        )

    store_width = min(4, pipeline.vector_width, config.head_dim & -config.head_dim)
    for r, row_offset in enumerate(row_offsets):
        normalizer = out.compute_normalizer(
            head, row_max[r], subgroup_sum(row_sum[r], tile.lanes_per_row)
        )
        for i in range(0, dims_per_lane // value_split_count, store_width):
            index = 2 * first_value_word + pipeline.get_column(i)
            if row_offset < row_count and index < config.head_dim:
                output = scale_vector(accumulators[r][i : i + store_width], normalizer)
                out.rows.store_values(
                    first_row + row_offset, head * config.head_dim + index, output
                )


def _is_visible(sliding_window: int, distance: i32) -> bool:
    """The causal and sliding-window mask. `distance` is the query's position minus the key's."""
    return u32(distance) < sliding_window if sliding_window else distance >= 0
