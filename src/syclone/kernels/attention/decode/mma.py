"""Decode attention on MMA units, which pays off when several query heads share a KV head.

Keys and values are the A fragments: they go from the cache to registers, one block ahead of their
use. The heads' queries and probabilities are the B tiles, in local memory.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from syclone.devices import Device
from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.attention.decode.new_token import stage_new_token
from syclone.kernels.attention.kv_cache import KEY, VALUE, CacheSlot, PagedKVCache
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
    pack_f16x2_saturated,
    transpose_f16x2,
    unpack_f16x2,
)
from syclone.kernels.constants import PAGE_SIZE, VECTOR_WIDTH
from syclone.kernels.matmul.tile import SubgroupTile
from syclone.lang import (
    Buffer,
    barrier,
    f32,
    group_count,
    group_id,
    i32,
    inline,
    kernel,
    lane_id,
    local,
    pack_halves,
    subgroup_count,
    subgroup_id,
    subgroup_max,
    subgroup_size,
    subgroup_sum,
    u16,
    u32,
    unpack_halves,
    wait_for_previous,
)
from syclone.utils.math import ceil_div, round_up

MAX_HEADS_PER_GROUP = 8
"""The smallest number of result columns of an MMA instruction. Each head takes one column."""
_SCORE_ROW_PADDING = 4


@dataclass(frozen=True)
class MmaTiling:
    """The division of a KV block among a work-group's sub-groups.

    The sub-groups form a grid of `head_subgroups` across a head by `token_subgroups` along the
    context. Each takes a fragment: `fragment_width` elements of the keys and values of one MMA
    depth of tokens.
    """

    tile: SubgroupTile
    fragment_width: int
    head_subgroups: int
    token_subgroups: int
    thread_count: int

    @classmethod
    def from_device(cls, device: Device, config: AttentionConfig) -> "MmaTiling | None":
        """None if `device` has no MMA unit, or too little local memory or too few threads."""
        tuning, tile = device.tuning, SubgroupTile.from_tuning(device.tuning)
        fragment_width = math.gcd(2 * tuning.subgroup, 2 * config.head_words)
        head_subgroups = 2 * config.head_words // fragment_width
        token_subgroups = max(
            1, tuning.decode_attention.threads // tuning.subgroup // head_subgroups
        )
        thread_count = head_subgroups * token_subgroups * tuning.subgroup
        tiling = cls(tile, fragment_width, head_subgroups, token_subgroups, thread_count)
        fits_local_memory = 4 * tiling._estimate_local_words(config) <= device.info.local_memory
        if tile.mma_intrinsic and fits_local_memory and thread_count <= device.info.max_threads:
            return tiling
        return None

    @property
    def block_size(self) -> int:
        """The number of tokens that the work-group processes per iteration."""
        return self.token_subgroups * self.tile.k_multiple

    @property
    def score_stride(self) -> int:
        return self.block_size + _SCORE_ROW_PADDING

    @property
    def first_word(self) -> i32:
        """The offset of this sub-group's fragment in a head, in f16x2 words."""
        return subgroup_id() % self.head_subgroups * (self.fragment_width // 2)

    @property
    def first_token(self) -> i32:
        """The offset of this sub-group's fragment in a block, in tokens."""
        return subgroup_id() // self.head_subgroups * self.tile.k_multiple

    @property
    def value_word_count(self) -> int:
        """The adjacent words of each value that a lane loads. Their elements are its MMA rows."""
        return self.fragment_width // 2 // self.tile.rows_per_subgroup

    @property
    def first_value_word(self) -> i32:
        return self.first_word + self.tile.get_row(0) * self.value_word_count

    def _estimate_local_words(self, config: AttentionConfig) -> int:
        """An upper bound of the kernel's local memory, in words."""
        b_row_words = self.tile.get_b_stride(config.head_words) + self.tile.get_b_stride(
            self.block_size // 2
        )
        score_words = self.head_subgroups * self.score_stride
        record_words = (self.token_subgroups + 2) * PartialResults.get_record_size(config)
        b_tile_words = self.tile.get_allocated_rows(MAX_HEADS_PER_GROUP) * b_row_words
        return b_tile_words + MAX_HEADS_PER_GROUP * (score_words + record_words)


@dataclass(frozen=True)
class _FragmentLoader:
    """Loads a sub-group's fragments of one KV head, as `load_raw` results [token, vector, word].

    Positions are clamped to `last_position`: later slots may hold NaN, which a probability of 0
    would not cancel. With no cached tokens, it reads the page that the page table names for
    position 0, and the result is unused.
    """

    tiling: MmaTiling
    cache: PagedKVCache
    batch: BatchBuffers
    kv_head: i32
    sequence_offset: i32
    last_position: i32

    def load_page_id(self, block_start: i32) -> i32:
        """The page of this sub-group's fragment of the block at position `block_start`."""
        return self.batch.get_page(self.sequence_offset + self._get_fragment_start(block_start))

    def load_keys(self, page: i32, block_start: i32) -> list[list[list[u32]]]:
        tiling, tile = self.tiling, self.tiling.tile
        lane_token, token_offsets = (
            tile.get_row(0),
            range(0, tile.k_multiple, tile.rows_per_subgroup),
        )
        columns = range(0, tiling.fragment_width // tile.lanes_per_row, VECTOR_WIDTH)
        words = [tiling.first_word + tile.get_column(i) // 2 for i in columns]
        return self._load_raw(
            page, block_start, KEY, (lane_token, token_offsets), words, VECTOR_WIDTH // 2
        )

    def load_values(self, page: i32, block_start: i32) -> list[list[list[u32]]]:
        tiling, tile = self.tiling, self.tiling.tile
        token_offsets = [
            i + j for i in range(0, tile.k_multiple, tile.block_width) for j in range(VECTOR_WIDTH)
        ]
        tokens, words = (tile.get_column(0), token_offsets), [tiling.first_value_word]
        return self._load_raw(page, block_start, VALUE, tokens, words, tiling.value_word_count)

    @inline
    def _load_raw(
        self,
        page: i32,
        block_start: i32,
        kv_index: int,
        tokens: tuple[i32, Iterable[int]],
        words: list[i32],
        word_count: int,
    ) -> list[list[list[u32]]]:
        """`tokens` is this lane's first token in the fragment, and its tokens' offsets from it."""
        start, (lane_token, token_offsets) = self._get_fragment_start(block_start), tokens
        max_offset = self.last_position - start - lane_token
        slots = [
            CacheSlot(page, start % PAGE_SIZE + lane_token + min(offset, max_offset), self.kv_head)
            for offset in token_offsets
        ]
        return [
            [self.cache.load_raw(slot, kv_index, word, word_count) for word in words]
            for slot in slots
        ]

    @inline
    def _get_fragment_start(self, block_start: i32) -> i32:
        return min(block_start + self.tiling.first_token, self.last_position)


@kernel
def compute_decode_attention_mma(
    out: AttentionOutput | PartialResults,
    cache: PagedKVCache,
    qkv: QKVProjections,
    batch: BatchBuffers,
    heads_per_group: int,
    tiling: MmaTiling,
    cache_written_in_graph: bool,
) -> None:
    """The grid is (KV splits, head groups, rows)."""
    config, tile, split = cache.config, tiling.tile, group_id(0)
    sequence_offset, position = batch.locate_row(group_id(2))
    window_start = config.get_window_start(position)
    # No fragment may span two pages.
    aligned_start = window_start // tile.k_multiple * tile.k_multiple
    split_size = round_up(
        ceil_div(max(0, position - aligned_start), group_count(0)), tile.k_multiple
    )
    start = aligned_start + split * split_size
    stop = min(position, start + split_size)
    kv_head = group_id(1) * heads_per_group // config.gqa_ratio
    loader = _FragmentLoader(tiling, cache, batch, kv_head, sequence_offset, max(0, stop - 1))
    if cache_written_in_graph:
        wait_for_previous()
    page, next_page = loader.load_page_id(start), loader.load_page_id(start + tiling.block_size)
    keys, values = loader.load_keys(page, start), loader.load_values(page, start)
    if not cache_written_in_graph:
        wait_for_previous()
    fp32_queries, new_kv = stage_new_token(
        cache, qkv, batch, sequence_offset + position, position >= 0, heads_per_group
    )

    # Each sub-group computes the softmax of some heads. In split 0, the new token initializes it.
    softmax_heads = [h + subgroup_id() for h in range(0, heads_per_group, subgroup_count())]
    heads_per_lane = MAX_HEADS_PER_GROUP // tile.lanes_per_row
    lane_heads = [tile.get_column(i, heads_per_lane) for i in range(heads_per_lane)]
    query_tile = _HeadTile.allocate_local(tile, config.head_words)
    probability_tile = _HeadTile.allocate_local(tile, tiling.block_size // 2)
    has_new_token = split == 0 and position >= 0
    row_max = [
        _stage_query(query_tile, fp32_queries, new_kv, config, h, heads_per_group)
        for h in softmax_heads
    ]
    row_max = [score if has_new_token else F32_LOWEST for score in row_max]
    row_sum = [1.0 if has_new_token and lane_id() == 0 else 0.0] * len(softmax_heads)
    new_value = unpack_f16x2(
        new_kv.load(config.head_words + tiling.first_value_word, tiling.value_word_count)
    )
    accumulators = [
        [x if has_new_token and tiling.first_token == 0 else 0.0] * heads_per_lane
        for x in new_value
    ]
    stride = tiling.score_stride
    partial_scores = local(f32, tiling.head_subgroups * MAX_HEADS_PER_GROUP * stride)
    rescales = local(f32, MAX_HEADS_PER_GROUP)
    barrier()

    for block_start in range(start, stop, tiling.block_size):
        key_fragment = [[word for raw in key for word in cache.decode_raw(raw)] for key in keys]
        fragment_scores = query_tile.multiply_fragment(
            [make_zeros(heads_per_lane)] * len(key_fragment), key_fragment, tiling.first_word
        )
        page, next_page = next_page, loader.load_page_id(block_start + 2 * tiling.block_size)
        keys = loader.load_keys(page, block_start + tiling.block_size)
        for r, token_scores in enumerate(fragment_scores):
            for h, score in zip(lane_heads, token_scores, strict=True):
                score_row = subgroup_id() % tiling.head_subgroups * MAX_HEADS_PER_GROUP + h
                partial_scores[score_row * stride + tiling.first_token + tile.get_row(r)] = score
        barrier()
        for i, h in enumerate(softmax_heads):
            scores = _reduce_scores(
                partial_scores, tiling, config, h, window_start - block_start, stop - block_start
            )
            row_max[i], row_sum[i], rescale, probabilities = update_online_softmax(
                row_max[i], row_sum[i], scores, subgroup_max(max(scores))
            )
            if h < heads_per_group:
                probability_tile.store_row(h, probabilities)
                if lane_id() == 0:
                    rescales[h] = rescale
        barrier()
        rescaled = [
            [x * rescales[h] for x, h in zip(row, lane_heads, strict=True)] for row in accumulators
        ]
        value_fragment = transpose_f16x2(
            [cache.decode_raw(raw)[: tiling.value_word_count] for (raw,) in values]
        )
        accumulators = probability_tile.multiply_fragment(
            rescaled, value_fragment, tiling.first_token // 2
        )
        if block_start + tiling.block_size < stop:
            values = loader.load_values(page, block_start + tiling.block_size)

    records_per_head = tiling.token_subgroups
    partials = PartialResults.allocate_local(config, heads_per_group * records_per_head)
    for i, h in enumerate(lane_heads):
        if h < heads_per_group:
            record = h * records_per_head + subgroup_id() // tiling.head_subgroups
            partials.data.store(
                partials.get_accumulator_offset(record) + 2 * tiling.first_value_word,
                [row[i] for row in accumulators],
            )
    # A head's records share one `row_max`, so only the first carries `row_sum`.
    for h, head_max, head_sum in zip(
        softmax_heads, row_max, map(subgroup_sum, row_sum), strict=True
    ):
        for j in range(lane_id(), records_per_head if h < heads_per_group else 0, subgroup_size()):
            stats = [head_max, head_sum if j == 0 else 0.0]
            partials.data.store(partials.get_stats_offset(h * records_per_head + j), stats)
    barrier()
    merge_and_store(out, partials, records_per_head, heads_per_group)


@dataclass(frozen=True)
class _HeadTile:
    """A B tile in local memory, with one row of `row_words` f16x2 words per head."""

    tile: SubgroupTile
    data: Buffer[u32]
    row_words: int

    @classmethod
    def allocate_local(cls, tile: SubgroupTile, row_words: int) -> "_HeadTile":
        data = local(
            u32, tile.get_allocated_rows(MAX_HEADS_PER_GROUP) * tile.get_b_stride(row_words)
        )
        return cls(tile, data, row_words)

    def get_row(self, head: i32) -> Buffer[u32]:
        return self.data.shifted(head * self.tile.get_b_stride(self.row_words))

    @inline
    def store_row(self, head: i32, values: list[f32]) -> None:
        """Store a row whose elements are interleaved over the sub-group's lanes."""
        for i, x in enumerate(values):
            index = i * subgroup_size() + lane_id()
            if (i + 1) * subgroup_size() <= 2 * self.row_words or index < 2 * self.row_words:
                self.get_row(head).view(u16)[index] = pack_halves(x, 0.0)

    def multiply_fragment(
        self, accumulators: list[list[f32]], a_fragment: list[list[u32]], first_word: i32
    ) -> list[list[f32]]:
        """`accumulators + a_fragment @ data[:, first_word:].T`."""
        stride = self.tile.get_b_stride(self.row_words)
        return self.tile.multiply_accumulate(
            accumulators, a_fragment, self.data.shifted(first_word), stride
        )


@inline
def _stage_query(
    query_tile: _HeadTile,
    fp32_queries: Buffer[f32],
    new_kv: Buffer[u32],
    config: AttentionConfig,
    head: i32,
    heads_per_group: int,
) -> f32:
    """Round the query of `head` into `query_tile`, and return its score for the new token."""
    score = f32(0)
    for word in range(
        lane_id(), config.head_words if head < heads_per_group else 0, subgroup_size()
    ):
        pair = fp32_queries.load(2 * (head * config.head_words + word), 2)
        query_tile.get_row(head)[word] = pack_f16x2_saturated(pair)[0]
        score = dot_vectors(pair, list(unpack_halves(new_kv[word])), score)
    return apply_softcap(subgroup_sum(score), config.softcap * LOG2_E)


@inline
def _reduce_scores(
    partial_scores: Buffer[f32],
    tiling: MmaTiling,
    config: AttentionConfig,
    head: i32,
    start: i32,
    stop: i32,
) -> list[f32]:
    """A head's scores for one block, interleaved over the lanes.

    Sums `partial_scores`, of shape [head_subgroups, head, token], over its first axis, and masks
    the tokens outside `start` to `stop`, which are relative to the block.
    """
    scores, stride = make_zeros(0), tiling.score_stride
    for token in [i + lane_id() for i in range(0, tiling.block_size, subgroup_size())]:
        offset = min(head, MAX_HEADS_PER_GROUP - 1) * stride + min(token, tiling.block_size - 1)
        score = sum(
            [
                partial_scores[i * MAX_HEADS_PER_GROUP * stride + offset]
                for i in range(tiling.head_subgroups)
            ]
        )
        is_visible = start <= token < min(stop, tiling.block_size)
        scores = [
            *scores,
            apply_softcap(score, config.softcap * LOG2_E) if is_visible else F32_LOWEST,
        ]
    return scores
