"""The paged KV cache of one attention layer."""

from dataclasses import dataclass

from syclone.kernels.attention.config import HEAD_BLOCK_SIZE, AttentionConfig
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import pack_f16x2_saturated, quantize_int8x4
from syclone.kernels.constants import PAGE_SIZE, VECTOR_WIDTH
from syclone.lang import Buffer, f32, i32, inline, pack_halves, subgroup_max, u16, u32
from syclone.lang.intrinsics.async_copy import copy_async
from syclone.lang.intrinsics.fp16 import convert_bytes_to_f16x2

KEY, VALUE = range(2)
"""The values of `kv_index`, the outermost axis of a page."""
_MAX_QUANTIZED_VALUE = 65024.0
"""The largest fp16 value that is 127 times another fp16 value."""


@dataclass(frozen=True)
class CacheSlot:
    """The location of one KV head of one token. `page_offset` is in tokens."""

    page: i32
    page_offset: i32
    kv_head: i32

    @classmethod
    def from_token_index(cls, batch: BatchBuffers, token_index: i32, kv_head: i32) -> "CacheSlot":
        return cls(batch.get_page(token_index), token_index % PAGE_SIZE, kv_head)


@dataclass(frozen=True)
class PagedKVCache:
    """One layer's keys and values. The layout of a page is [kv_index, kv_head, token, element].

    Elements are fp16. If `quantized`, they are 8-bit integers biased by 128, and the page ends with
    one fp16 scale per `HEAD_BLOCK_SIZE` elements. In both cases, a `word` parameter is an offset
    into a head in pairs of elements.
    """

    data: Buffer[u32]
    config: AttentionConfig
    quantized: bool = False

    @staticmethod
    def get_page_words(config: AttentionConfig, quantized: bool) -> int:
        """The size of one page, in 32-bit words."""
        element_count = 2 * config.kv_head_count * PAGE_SIZE * 2 * config.head_words
        if quantized:
            return element_count // 4 + element_count // HEAD_BLOCK_SIZE // 2
        return element_count // 2

    @inline
    def store_kv(
        self,
        batch: BatchBuffers,
        token_index: i32,
        kv_head: i32,
        word: i32,
        kv_vectors: list[list[f32]],
        enabled: bool,
    ) -> None:
        """If `enabled`, store `kv_vectors`, of shape [kv_index, VECTOR_WIDTH].

        Adjacent lanes hold adjacent vectors of the head. All lanes must call this.
        """
        abs_maxima = [
            subgroup_max(max([abs(x) for x in vector]), HEAD_BLOCK_SIZE // VECTOR_WIDTH)
            for vector in kv_vectors
        ]
        if enabled:
            slot = CacheSlot.from_token_index(batch, token_index, kv_head)
            for kv_index, (vector, abs_max) in enumerate(zip(kv_vectors, abs_maxima, strict=True)):
                index, scale_index = self._get_indices(slot, kv_index, word)
                if self.quantized:
                    quants = quantize_int8x4(vector, 127.0 / max(abs_max, 1e-30))
                    self.data.store(index, [packed ^ 0x80808080 for packed in quants])
                    if word % (HEAD_BLOCK_SIZE // 2) == 0:
                        scale = min(abs_max, _MAX_QUANTIZED_VALUE) * (1 / 127)
                        self.data.view(u16)[scale_index] = pack_halves(scale, 0.0)
                else:
                    self.data.store(index, pack_f16x2_saturated(vector))

    @inline
    def load_kv(
        self, batch: BatchBuffers, token_index: i32, kv_head: i32, word: i32, is_valid: bool
    ) -> list[list[u32]]:
        """Four f16x2 words of a key and of its value, as [kv_index, 4]. Zeros unless `is_valid`."""
        kv_words = [[u32(0)] * 4] * 2
        if is_valid:
            slot = CacheSlot.from_token_index(batch, token_index, kv_head)
            kv_words = [
                self.decode_raw(self.load_raw(slot, kv_index, word)) for kv_index in (KEY, VALUE)
            ]
        return kv_words

    def start_local_copy(
        self, slot: CacheSlot, kv_index: int, word: i32, destination: Buffer[u32], offset: i32
    ) -> None:
        """Copy four f16x2 words to `offset` in local memory, asynchronously unless `quantized`."""
        if self.quantized:
            destination.store(offset, self.decode_raw(self.load_raw(slot, kv_index, word)))
        else:
            copy_async(destination, offset, self.data, self._get_indices(slot, kv_index, word)[0])

    def load_raw(self, slot: CacheSlot, kv_index: int, word: i32, word_count: int = 4) -> list[u32]:
        """The stored form of `word_count` f16x2 words; if `quantized`, it ends with the scale.

        Nothing depends on the loads until `decode_raw`, so their latency can be hidden.
        """
        index, scale_index = self._get_indices(slot, kv_index, word)
        if not self.quantized:
            return self.data.load(index, word_count)
        scale = self.data.view(u16)[scale_index]
        if word_count == 1:
            return [self.data.view(u16)[2 * index + word % 2], scale]
        return [*self.data.load(index, word_count // 2), scale]

    def decode_raw(self, raw: list[u32]) -> list[u32]:
        """Convert the result of `load_raw` to f16x2 words."""
        if not self.quantized:
            return raw
        return [
            x for quants in raw[:-1] for x in convert_bytes_to_f16x2(quants, 128, raw[-1] * 0x10001)
        ]

    def _get_indices(self, slot: CacheSlot, kv_index: int, word: i32) -> tuple[i32, i32]:
        """The index of `word` in `data`, and the index of its scale in the u16 view of `data`."""
        config, shift, block_words = self.config, int(self.quantized), HEAD_BLOCK_SIZE // 2
        page_start = slot.page * self.get_page_words(config, self.quantized)
        offset = (slot.kv_head * PAGE_SIZE + slot.page_offset) * config.head_words + word
        kv_stride = config.kv_head_count * PAGE_SIZE * config.head_words
        scale_index = (
            2 * (page_start + kv_stride)
            + offset // block_words
            + kv_index * kv_stride // block_words
        )
        return page_start + (offset >> shift) + (kv_index * kv_stride >> shift), scale_index
