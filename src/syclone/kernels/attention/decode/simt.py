"""Decode attention with SIMT arithmetic.

Adjacent lanes divide a head. If a sub-group has more lanes than that, they take adjacent tokens.
"""

from syclone.kernels.attention.decode.new_token import stage_new_token
from syclone.kernels.attention.kv_cache import PagedKVCache
from syclone.kernels.attention.online_softmax import update_online_softmax
from syclone.kernels.attention.output import AttentionOutput
from syclone.kernels.attention.qkv import QKVProjections
from syclone.kernels.attention.split_kv import PartialResults, merge_and_store
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import (
    F32_LOWEST,
    LOG2_E,
    apply_softcap,
    dot_vectors,
    make_zeros,
    unpack_f16x2,
)
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.lang import (
    barrier,
    f32,
    group_count,
    group_id,
    i32,
    kernel,
    lane_id,
    subgroup_count,
    subgroup_id,
    subgroup_max,
    subgroup_size,
    subgroup_sum,
    u32,
    wait_for_previous,
)
from syclone.utils.math import ceil_div, round_up


def _load_kv_block(
    cache: PagedKVCache,
    batch: BatchBuffers,
    kv_head: i32,
    words: list[i32],
    token_indices: list[i32],
    end: i32,
) -> list[list[list[list[u32]]]]:
    """A lane's f16x2 words as [token, vector, kv_index, 4], zero from token index `end` on."""
    return [
        [cache.load_kv(batch, index, kv_head, word, index < end) for word in words]
        for index in token_indices
    ]


@kernel
def compute_decode_attention_simt(
    out: AttentionOutput | PartialResults,
    cache: PagedKVCache,
    qkv: QKVProjections,
    batch: BatchBuffers,
    heads_per_group: int,
    prefetch_depth: int,
    cache_written_in_graph: bool,
) -> None:
    """The grid is (KV splits, head groups, rows). Sub-groups take blocks of tokens round-robin.

    `prefetch_depth` is the number of key vectors that a lane loads before it uses any.
    """
    config, split = cache.config, group_id(0)
    first_head, row = group_id(1) * heads_per_group, group_id(2)
    kv_head = first_head // config.gqa_ratio
    head_lanes, words = qkv.lanes_per_head, qkv.lane_words
    token_lanes, tokens_per_lane = (
        subgroup_size() // head_lanes,
        max(1, prefetch_depth // len(words)),
    )
    token_offsets = [i * token_lanes + lane_id() // head_lanes for i in range(tokens_per_lane)]
    block_size = tokens_per_lane * token_lanes
    stride = subgroup_count() * block_size

    sequence_offset, position = batch.locate_row(row)
    window_start = config.get_window_start(position)
    split_size = round_up(ceil_div(position + 1 - window_start, group_count(0)), block_size)
    start = window_start + split * split_size + subgroup_id() * tokens_per_lane * token_lanes
    stop = min(position + 1, window_start + split * split_size + split_size)
    cached_stop = min(stop, position)
    if cache_written_in_graph:
        wait_for_previous()
    kv_block = _load_kv_block(
        cache,
        batch,
        kv_head,
        words,
        [sequence_offset + start + offset for offset in token_offsets],
        sequence_offset + cached_stop,
    )

    if not cache_written_in_graph:
        wait_for_previous()
    staged_queries, new_kv = stage_new_token(
        cache, qkv, batch, sequence_offset + position, position >= 0, heads_per_group
    )

    queries = [
        [
            x
            for word in words
            for x in staged_queries.load(2 * (h * config.head_words + word), VECTOR_WIDTH)
        ]
        for h in range(heads_per_group)
    ]
    row_max, row_sum = [f32(F32_LOWEST)] * heads_per_group, make_zeros(heads_per_group)
    accumulators = [make_zeros(VECTOR_WIDTH * len(words))] * heads_per_group
    for block_start in range(start, stop, stride):
        for i, offset in enumerate(token_offsets):
            if block_start + offset == position:
                kv_block[i] = [
                    [new_kv.load(w, 4), new_kv.load(config.head_words + w, 4)] for w in words
                ]
        keys = [[x for key, _ in token for x in unpack_f16x2(key)] for token in kv_block]
        values = [[x for _, value in token for x in unpack_f16x2(value)] for token in kv_block]
        for h in range(heads_per_group):
            scores = [subgroup_sum(dot_vectors(queries[h], key), head_lanes) for key in keys]
            scores = [apply_softcap(score, config.softcap * LOG2_E) for score in scores]
            scores = [
                score if block_start + offset < stop else F32_LOWEST
                for score, offset in zip(scores, token_offsets, strict=True)
            ]
            row_max[h], row_sum[h], rescale, probabilities = update_online_softmax(
                row_max[h], row_sum[h], scores, subgroup_max(max(scores), token_lanes, head_lanes)
            )
            accumulators[h] = [
                dot_vectors(probabilities, [value[j] for value in values], x * rescale)
                for j, x in enumerate(accumulators[h])
            ]
        next_indices = [sequence_offset + block_start + stride + offset for offset in token_offsets]
        kv_block = _load_kv_block(
            cache, batch, kv_head, words, next_indices, sequence_offset + cached_stop
        )

    partials = PartialResults.allocate_local(config, heads_per_group * subgroup_count())
    for h in range(heads_per_group):
        record = h * subgroup_count() + subgroup_id()
        reduced_sum, *reduced = [
            subgroup_sum(x, token_lanes, head_lanes) for x in [row_sum[h], *accumulators[h]]
        ]
        if lane_id() < head_lanes:
            for i, word in enumerate(words):
                partials.data.store(
                    partials.get_accumulator_offset(record) + 2 * word,
                    reduced[VECTOR_WIDTH * i : VECTOR_WIDTH * (i + 1)],
                )
        if lane_id() == 0:
            partials.data.store(partials.get_stats_offset(record), [row_max[h], reduced_sum])
    barrier()
    merge_and_store(out, partials, subgroup_count(), heads_per_group)
