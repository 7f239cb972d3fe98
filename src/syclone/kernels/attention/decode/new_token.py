"""The prologue of both decode kernels, which loads the new token and appends it to the KV cache."""

from syclone.kernels.attention.kv_cache import PagedKVCache
from syclone.kernels.attention.qkv import QKVProjections
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import pack_f16x2_saturated
from syclone.lang import (
    Buffer,
    barrier,
    f32,
    group_id,
    i32,
    inline,
    lane_id,
    local,
    subgroup_count,
    subgroup_id,
    subgroup_size,
    u32,
)


@inline
def stage_new_token(
    cache: PagedKVCache,
    qkv: QKVProjections,
    batch: BatchBuffers,
    token_index: i32,
    is_valid: bool,
    heads_per_group: int,
) -> tuple[Buffer[f32], Buffer[u32]]:
    """Append a row's token to the cache, in a grid of (KV splits, head groups, rows).

    Returns two buffers in local memory: the work-group's queries as fp32 [heads_per_group, padded
    head_dim], and the token's key and value as f16x2 [kv_index, head_words]. `is_valid` is false in
    a padding row. Ends with a barrier.
    """
    config, heads_per_subgroup = cache.config, subgroup_size() // qkv.lanes_per_head
    row, first_head = group_id(2), group_id(1) * heads_per_group
    queries, new_kv = (
        local(f32, heads_per_group * 2 * config.head_words),
        local(u32, 2 * config.head_words),
    )
    head_offset, stride = lane_id() // qkv.lanes_per_head, subgroup_count() * heads_per_subgroup
    for start in range(subgroup_id() * heads_per_subgroup, heads_per_group, stride):
        vectors = qkv.load_query(row, first_head + min(start + head_offset, heads_per_group - 1))
        if start + head_offset < heads_per_group:
            for word, vector in zip(qkv.lane_words, vectors, strict=True):
                queries.store(2 * ((start + head_offset) * config.head_words + word), vector)
    if subgroup_id() == subgroup_count() - 1:
        kv_head = first_head // config.gqa_ratio
        is_writer = (
            is_valid
            and head_offset == 0
            and group_id(0) == 0
            and first_head % config.gqa_ratio == 0
        )
        if qkv.keys:
            kv = qkv.load_kv(row, kv_head)
            for word, kv_vectors in zip(qkv.lane_words, kv, strict=True):
                cache.store_kv(batch, token_index, kv_head, word, kv_vectors, is_writer)
            kv_words = [
                [pack_f16x2_saturated(vector) for vector in kv_vectors] for kv_vectors in kv
            ]
        else:
            kv_words = [
                cache.load_kv(batch, token_index, kv_head, word, is_valid)
                for word in qkv.lane_words
            ]
        if head_offset == 0:
            for word, (key, value) in zip(qkv.lane_words, kv_words, strict=True):
                new_kv.store(word, key)
                new_kv.store(config.head_words + word, value)
    barrier()
    return queries, new_kv
