"""Pipelines that stage KV blocks in local memory, and do the two matmuls of prefill attention.

In both pipelines, `block_size` is the number of tokens per KV block, and `value_words` is the part
of a head's `head_words` for which one work-group computes the output.
"""

from dataclasses import dataclass, replace

from syclone.devices import Device
from syclone.kernels.attention.config import HEAD_BLOCK_SIZE, AttentionConfig
from syclone.kernels.attention.kv_cache import KEY, VALUE, CacheSlot, PagedKVCache
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import transpose_f16x2
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.matmul.tile import SubgroupTile
from syclone.lang import (
    Buffer,
    barrier,
    group_size,
    i32,
    inline,
    rolled,
    subgroup_id,
    thread_id,
    u32,
)
from syclone.lang.intrinsics.async_copy import commit_copies, wait_copies
from syclone.lang.intrinsics.wgmma import (
    WGMMA_MAX_COLUMNS,
    Accumulators,
    count_b_tile_words,
    fence_async_proxy,
    get_accumulator_column,
    get_swizzled_offset,
    start_wgmma,
    sync_named_barrier,
    wait_wgmma,
)
from syclone.utils.math import ceil_div

_STAGE_COUNT = 3
"""KV blocks in local memory: one in flight, one in use, and one that lagging warpgroups use."""
_MAX_VALUE_SPLITS = 4
"""The work-group of each split of the value dimension recomputes the scores."""


@dataclass(frozen=True)
class KVRange:
    """The positions that a work-group iterates over, `start` to `stop`, in one KV head."""

    cache: PagedKVCache
    batch: BatchBuffers
    kv_head: i32
    first_value_word: i32
    """The offset of the work-group's split of each value."""
    sequence_offset: i32
    start: i32
    stop: i32
    staging: Buffer[u32]
    """The pipeline's `local_words` of local memory."""


@dataclass(frozen=True)
class _SynchronousPipeline:
    """Copies each block right before its use, as keys [token, word] and values [element, token]."""

    tile: SubgroupTile
    head_words: int
    value_words: int
    block_size: int
    vector_width = VECTOR_WIDTH
    """The number of adjacent columns that a lane holds."""

    @property
    def local_words(self) -> int:
        return self._values_offset + 2 * self.value_words * self.tile.get_b_stride(
            self.block_size // 2
        )

    def get_column(self, index: int) -> i32:
        """The matrix column of this lane's `index`-th element of a row."""
        return self.tile.get_column(index)

    def start_prefetch(self, kv_range: KVRange) -> None:
        pass

    def multiply_keys(
        self,
        accumulators: Accumulators,
        queries: list[list[u32]],
        kv_range: KVRange,
        block_start: i32,
    ) -> Accumulators:
        """`accumulators + queries @ K.T`, for the block at position `block_start`."""
        barrier()
        self._stage_block(kv_range, block_start)
        barrier()
        stride = self.tile.get_b_stride(self.head_words)
        return self.tile.multiply_accumulate(accumulators, queries, kv_range.staging, stride)

    def multiply_values(
        self,
        accumulators: Accumulators,
        probabilities: list[list[u32]],
        kv_range: KVRange,
        block_start: i32,
    ) -> Accumulators:
        """`accumulators + probabilities @ V`. Must follow `multiply_keys` for the same block."""
        values = kv_range.staging.shifted(self._values_offset)
        stride = self.tile.get_b_stride(self.block_size // 2)
        return self.tile.multiply_accumulate(accumulators, probabilities, values, stride)

    @property
    def _values_offset(self) -> int:
        return self.block_size * self.tile.get_b_stride(self.head_words)

    @inline
    def _stage_block(self, kv_range: KVRange, block_start: i32) -> None:
        """Positions from `kv_range.stop` on become zeros.

        A work item is four words of the keys and values of a pair of tokens.
        """
        head_words, pair_count = self.head_words, self.block_size // 2
        key_stride, value_stride = (
            self.tile.get_b_stride(head_words),
            self.tile.get_b_stride(pair_count),
        )
        keys, values = kv_range.staging, kv_range.staging.shifted(self._values_offset)
        item_count = pair_count * head_words // 4
        pass_count = ceil_div(item_count, group_size())
        unroll = pass_count if pass_count <= 4 else 1
        # Two lanes load 32 contiguous bytes, and the next lanes take the next token pairs.
        # With SIMD lanes, contiguous stores matter more than contiguous loads.
        lanes = 1 if self.tile.use_f32 else 2
        for first_item in rolled(0, item_count, group_size()) if unroll < pass_count else [0]:
            items = [first_item + i * group_size() + thread_id() for i in range(unroll)]
            coordinates = [
                (i // lanes % pair_count, 4 * (i // (lanes * pair_count) * lanes + i % lanes))
                for i in items
            ]
            loaded = [
                [
                    kv_range.cache.load_kv(
                        kv_range.batch,
                        kv_range.sequence_offset + position,
                        kv_range.kv_head,
                        word,
                        position < kv_range.stop and word < head_words,
                    )
                    for position in (block_start + 2 * pair, block_start + 2 * pair + 1)
                ]
                for pair, word in coordinates
            ]
            first_word = kv_range.first_value_word
            for (pair, word), ((key, value), (next_key, next_value)) in zip(
                coordinates, loaded, strict=True
            ):
                if item_count % group_size() == 0 or word < head_words:
                    keys.store(2 * pair * key_stride + word, key)
                    keys.store((2 * pair + 1) * key_stride + word, next_key)
                    if self.value_words == head_words or 0 <= word - first_word < self.value_words:
                        for i, (packed,) in enumerate(transpose_f16x2([value, next_value])):
                            values[(2 * (word - first_word) + i) * value_stride + pair] = packed


@dataclass(frozen=True)
class _WgmmaPipeline:
    """Warpgroups of four sub-groups run `wgmma`, while the next block is copied asynchronously.

    Odd warpgroups lag: they pass a block's barrier one matmul later than the even ones. So one
    warpgroup computes its softmax while another multiplies (ping-pong scheduling). The methods are
    those of `_SynchronousPipeline`.
    """

    tile: SubgroupTile
    head_words: int
    value_words: int
    block_size: int
    vector_width = 2

    @property
    def local_words(self) -> int:
        row_words = self.head_words, self.value_words
        return _STAGE_COUNT * sum(count_b_tile_words(self.block_size, words) for words in row_words)

    def get_column(self, index: int) -> i32:
        return get_accumulator_column(index)

    @inline
    def start_prefetch(self, kv_range: KVRange) -> None:
        self._prefetch_block(kv_range, kv_range.start)
        _wait_for_block()
        if _is_lagging_warpgroup():
            self._prefetch_block(kv_range, kv_range.start + self.block_size)

    @inline
    def multiply_keys(
        self,
        accumulators: Accumulators,
        queries: list[list[u32]],
        kv_range: KVRange,
        block_start: i32,
    ) -> Accumulators:
        accumulators = wait_wgmma(
            start_wgmma(accumulators, queries, self._get_stage(kv_range, block_start, KEY))
        )
        if _is_lagging_warpgroup():
            _wait_for_block()
        self._prefetch_block(
            kv_range,
            block_start + (2 * self.block_size if _is_lagging_warpgroup() else self.block_size),
        )
        return accumulators

    @inline
    def multiply_values(
        self,
        accumulators: Accumulators,
        probabilities: list[list[u32]],
        kv_range: KVRange,
        block_start: i32,
    ) -> Accumulators:
        values = self._get_stage(kv_range, block_start, VALUE)
        accumulators = wait_wgmma(start_wgmma(accumulators, probabilities, values, transposed=True))
        if not _is_lagging_warpgroup():
            _wait_for_block()
        return accumulators

    def _get_stage(self, kv_range: KVRange, block_start: i32, kv_index: int) -> Buffer[u32]:
        """The local memory for the keys or the values of the block at position `block_start`."""
        offset = block_start // self.block_size % _STAGE_COUNT * (self.local_words // _STAGE_COUNT)
        key_words = count_b_tile_words(self.block_size, self.head_words)
        return kv_range.staging.shifted(offset + kv_index * key_words)

    @inline
    def _prefetch_block(self, kv_range: KVRange, block_start: i32) -> None:
        """Start the copies of one block. Positions are clamped to `kv_range.stop - 1`."""
        cache, block_size, vector_count = kv_range.cache, self.block_size, self.head_words // 4
        keys, values = [self._get_stage(kv_range, block_start, i) for i in (KEY, VALUE)]
        if block_start < kv_range.stop:
            for item in range(0, block_size * vector_count, group_size()):
                token = item // vector_count + (item % vector_count + thread_id()) // vector_count
                vector = (item % vector_count + thread_id()) % vector_count
                if block_size * vector_count % group_size() == 0 or token < block_size:
                    token_index = kv_range.sequence_offset + min(
                        block_start + token, kv_range.stop - 1
                    )
                    slot = CacheSlot.from_token_index(kv_range.batch, token_index, kv_range.kv_head)
                    value_vector = vector - kv_range.first_value_word // 4
                    cache.start_local_copy(
                        slot, KEY, 4 * vector, keys, get_swizzled_offset(block_size, token, vector)
                    )
                    if (
                        self.value_words == self.head_words
                        or 0 <= value_vector < self.value_words // 4
                    ):
                        offset = get_swizzled_offset(block_size, token, value_vector)
                        cache.start_local_copy(slot, VALUE, 4 * vector, values, offset)
        commit_copies()


def _is_lagging_warpgroup() -> bool:
    return subgroup_id() // 4 % 2 == 1


def _wait_for_block() -> None:
    wait_copies(0)
    fence_async_proxy()
    sync_named_barrier()


type KVPipeline = _SynchronousPipeline | _WgmmaPipeline


def select_kv_pipeline(device: Device, config: AttentionConfig) -> KVPipeline:
    """The pipeline with the largest `block_size`, up to the tuned one, that fits local memory."""
    tuning, available_words = device.tuning, device.info.local_memory // 4
    # A tile row holds an fp16 query and its fp32 accumulators.
    tile = SubgroupTile.from_tuning(
        tuning, 3 * config.head_words * tuning.prefill_attention.rows_per_lane
    )
    has_wgmma = "wgmma" in device.target.native and tuning.prefill_attention.subgroups % 4 == 0
    # A quarter of the registers is reserved for the scores.
    row_registers = (
        tile.lanes_per_row
        * tuning.tile_registers
        * 3
        // 4
        // tuning.prefill_attention.rows_per_lane
    )
    max_accumulators = row_registers - config.head_words
    candidates = [
        config.head_words // n
        for n in range(1, _MAX_VALUE_SPLITS + 1)
        if 2 * config.head_words % (n * HEAD_BLOCK_SIZE) == 0
    ]
    value_words = next((n for n in candidates if 2 * n <= max_accumulators), candidates[-1])
    use_wgmma = has_wgmma and 2 * value_words <= WGMMA_MAX_COLUMNS
    pipeline_type = _WgmmaPipeline if use_wgmma else _SynchronousPipeline
    pipeline: KVPipeline = pipeline_type(
        tile, config.head_words, value_words, tuning.prefill_attention.block_keys
    )
    while pipeline.block_size > tile.k_multiple and pipeline.local_words > available_words:
        pipeline = replace(pipeline, block_size=pipeline.block_size // 2)
    return replace(pipeline, tile=replace(tile, pad_b_rows=pipeline.local_words <= available_words))
