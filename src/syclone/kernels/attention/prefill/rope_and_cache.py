"""The first kernel of prefill attention, which prepares the queries and extends the KV cache."""

from syclone.kernels.attention.kv_cache import PagedKVCache
from syclone.kernels.attention.qkv import QKVProjections
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import pack_f16x2_saturated
from syclone.lang import (
    Buffer,
    group_id,
    kernel,
    lane_id,
    subgroup_count,
    subgroup_id,
    subgroup_size,
    u32,
)


@kernel
def apply_rope_and_cache(
    queries: Buffer[u32], cache: PagedKVCache, qkv: QKVProjections, batch: BatchBuffers
) -> None:
    """Store the rotated, scaled queries as f16x2 [row, head, word], and cache the keys and values.

    The grid is (rows,).
    """
    row, config = group_id(), cache.config
    heads_per_subgroup = subgroup_size() // qkv.lanes_per_head
    sequence_offset, position = batch.locate_row(row)
    stride, head_offset = heads_per_subgroup * subgroup_count(), lane_id() // qkv.lanes_per_head
    if position >= 0:
        for first_head in range(
            subgroup_id() * heads_per_subgroup, config.query_head_count, stride
        ):
            head = first_head + head_offset
            vectors = qkv.load_query(row, min(head, config.query_head_count - 1))
            if head < config.query_head_count:
                for word, vector in zip(qkv.lane_words, vectors, strict=True):
                    index = (row * config.query_head_count + head) * config.head_words + word
                    queries.store(index, pack_f16x2_saturated(vector))
        # KV heads start at the last sub-group, which had the fewest query heads.
        reversed_id = subgroup_count() - 1 - subgroup_id()
        for first_head in (
            range(reversed_id * heads_per_subgroup, config.kv_head_count, stride)
            if qkv.keys
            else []
        ):
            head = first_head + head_offset
            kv = qkv.load_kv(row, min(head, config.kv_head_count - 1))
            for word, kv_vectors in zip(qkv.lane_words, kv, strict=True):
                cache.store_kv(
                    batch,
                    sequence_offset + position,
                    head,
                    word,
                    kv_vectors,
                    head < config.kv_head_count,
                )
