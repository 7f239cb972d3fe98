"""The codebook I-quants: each index selects 4 or 8 weights from a grid that `gguf` supplies."""

from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from syclone.kernels.quant.format import (
    BlockReader,
    Field,
    IntegerFormat,
    PackedGroup,
    UnpackedGroup,
    broadcast_byte,
    make_symmetric_group,
    pack_bitmask,
    unpack_low_f16,
    unpack_planes,
)
from syclone.lang import Buffer, f32, i32, u32


class _CodebookFormat(IntegerFormat):
    block_size = 256
    entry_count: ClassVar[int]
    entry_words: ClassVar[int] = 2
    bits: ClassVar[int] = 7
    """The codebook stores each grid value as `entry_scale * value + 2 ** (bits - 1)`."""
    entry_scale: ClassVar[int] = 1
    _codebook: Buffer[u32]

    @property
    def codebook_bytes(self) -> int:
        return self.entry_count * self.entry_words * 4

    def build_codebook(self) -> NDArray[np.uint8]:
        from gguf import quants

        gguf_type = getattr(quants, repr(self))
        gguf_type.init_grid()
        grid = gguf_type.grid.reshape(self.codebook_bytes)
        return np.asarray(grid * self.entry_scale + (1 << self.bits - 1), np.uint8)

    def bind_codebook(self, data: Buffer[u32]) -> Self:
        bound = type(self)()
        bound._codebook = data
        return bound

    def _look_up_entries(
        self, low_indices: list[u32], high_bits: u32 = 0, bit_stride: int = 0
    ) -> list[u32]:
        """Return a group's 8 words from the codebook.

        Index i has byte i of `low_indices` as its low 8 bits. Its other bits start at bit
        `i * bit_stride` of `high_bits`.
        """
        words = []
        for i in range(4 * len(low_indices)):
            index = low_indices[i // 4] >> 8 * (i % 4) & 0xFF
            if self.entry_count > 256:
                index |= (high_bits << 8) >> bit_stride * i & self.entry_count - 256
            words += self._codebook.load(i32(index) * self.entry_words, self.entry_words)
        return words

    def _apply_signs(self, words: list[u32], signs: u32, scales: list[f32]) -> UnpackedGroup:
        """Negate the values whose bit is set in the bit plane `signs`."""
        mask, pairs = (1 << self.bits) - 1, zip(words, unpack_planes([signs]), strict=True)
        return make_symmetric_group(
            [(word ^ sign * mask) + sign for word, sign in pairs], self.bits, scales
        )


def _decode_scales(block_scale: u32, step: float, *nibbles: u32) -> list[f32]:
    """Return `block_scale * (2 * n + 1) * step` for each n in `nibbles`."""
    return [unpack_low_f16(block_scale) * (f32(n) * (2 * step) + step) for n in nibbles]


def _compute_parities(signs: u32) -> u32:
    """Return a word whose bit 2i is the parity of weights 8i to 8i + 7 in the plane `signs`."""
    for shift in (16, 8, 1):
        signs ^= signs >> shift
    return signs & 0x55


def _pack_signs(sign_septets: list[u32], payload: u32) -> u32:
    """Return a bit plane of signs whose parities encode the four even bits of `payload`.

    GGUF stores seven signs per eight weights, because the number of negative weights is always
    even. The eighth sign is therefore redundant, and is XORed with a payload bit.
    """
    (signs,) = pack_bitmask(sum((septet & 0x7F) << 8 * i for i, septet in enumerate(sign_septets)))
    return signs | (_compute_parities(signs) ^ payload) << 25


def _unpack_signs(word: u32) -> tuple[u32, u32]:
    payload = _compute_parities(word)
    return word ^ payload << 25, payload


def _pack_scaled_signs(word: u32) -> u32:
    """Repack a `word` of 4 x 7 signs below a 4-bit scale. The scale becomes the payload."""
    scale = word >> 28
    return _pack_signs([word >> 7 * i for i in range(4)], (scale | scale << 3) & 0x55)


def _unpack_scaled_signs(word: u32) -> tuple[u32, u32]:
    signs, payload = _unpack_signs(word)
    return signs, (payload | payload >> 3) & 15


class IQ2_XXS(_CodebookFormat):
    """An fp16 block scale, then per group 4 index bytes and a word of 28 signs and a scale."""

    block_bytes, entry_count = 66, 256
    fields = (Field(16, shared_by=8), Field(64))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        indices, sign_word = block.read_words(2 + 8 * group_index, 2)
        return [[block.read_u16(0)], [indices, _pack_scaled_signs(sign_word)]]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (indices, sign_word) = packed
        signs, scale = _unpack_scaled_signs(sign_word)
        return self._apply_signs(
            self._look_up_entries([indices]), signs, _decode_scales(block_scale, 1 / 8, scale)
        )


class IQ2_XS(_CodebookFormat):
    """An fp16 block scale, 32 x (9-bit index, 7 signs), then a 4-bit scale per 16 weights."""

    block_bytes, entry_count = 74, 512
    fields = (Field(16, shared_by=8), Field(8), Field(64))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        codes = [block.read_u16(2 + 8 * group_index + 2 * i) for i in range(4)]
        low_indices = sum((code & 0xFF) << 8 * i for i, code in enumerate(codes))
        high_bits = sum((code >> 8 & 1) << 2 * i for i, code in enumerate(codes))
        signs = _pack_signs([code >> 9 for code in codes], high_bits)
        return [[block.read_u16(0)], [block.read_u8(66 + group_index)], [low_indices, signs]]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (metadata,), (low_indices, sign_word) = packed
        signs, high_bits = _unpack_signs(sign_word)
        scales = _decode_scales(block_scale, 1 / 8, metadata & 15, metadata >> 4)
        return self._apply_signs(self._look_up_entries([low_indices], high_bits, 2), signs, scales)


class IQ2_S(_CodebookFormat):
    """An fp16 scale, 32 index bytes, 256 signs, 2 high bits per index, a scale per 16 weights."""

    block_bytes, entry_count = 82, 1024
    fields = (Field(16, shared_by=8), Field(16), Field(64))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        metadata = block.read_u8(66 + group_index) | block.read_u8(74 + group_index) << 8
        signs = pack_bitmask(block.read_u32(34 + 4 * group_index))
        return [[block.read_u16(0)], [metadata], [block.read_u32(2 + 4 * group_index), *signs]]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (metadata,), (low_indices, signs) = packed
        scales = _decode_scales(block_scale, 1 / 8, metadata >> 8 & 15, metadata >> 12)
        return self._apply_signs(self._look_up_entries([low_indices], metadata, 2), signs, scales)


class IQ3_XXS(_CodebookFormat):
    """An fp16 block scale, 64 index bytes, then per group a word of 28 signs and a scale."""

    block_bytes, entry_count, entry_words = 98, 256, 1
    fields = (Field(16, shared_by=8), Field(32), Field(64))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        sign_word = _pack_scaled_signs(block.read_u32(66 + 4 * group_index))
        return [[block.read_u16(0)], [sign_word], block.read_words(2 + 8 * group_index, 2)]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (sign_word,), indices = packed
        signs, scale = _unpack_scaled_signs(sign_word)
        return self._apply_signs(
            self._look_up_entries(indices), signs, _decode_scales(block_scale, 1 / 4, scale)
        )


class IQ3_S(_CodebookFormat):
    """An fp16 scale, 64 index bytes, a ninth bit per index, 256 signs, a 4-bit scale per group."""

    block_bytes, entry_count, entry_words, bits = 110, 512, 1, 5
    fields = (Field(16, shared_by=8), Field(16), Field(32), Field(64))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        metadata = (
            block.read_u8(66 + group_index) | (block.read_u32(106) >> 4 * group_index & 15) << 8
        )
        signs = pack_bitmask(block.read_u32(74 + 4 * group_index))
        return [[block.read_u16(0)], [metadata], signs, block.read_words(2 + 8 * group_index, 2)]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (metadata,), (signs,), low_indices = packed
        return self._apply_signs(
            self._look_up_entries(low_indices, metadata, 1),
            signs,
            _decode_scales(block_scale, 1, metadata >> 8),
        )


class IQ1_S(_CodebookFormat):
    """An fp16 block scale, 32 index bytes, then 16 bits per group.

    From the least significant, those are 3 high bits per index, a 3-bit scale, and the sign of a
    delta of 1/8 that is added to the grid's -1, 0 or 1.
    """

    block_bytes, entry_count, bits, entry_scale = 50, 2048, 5, 8
    fields = (Field(16, shared_by=8), Field(16), Field(32))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [
            [block.read_u16(0)],
            [block.read_u16(34 + 2 * group_index)],
            [block.read_u32(2 + 4 * group_index)],
        ]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (metadata,), low_indices = packed
        (scale,) = _decode_scales(block_scale, 1 / 8, metadata >> 12 & 7)
        offset = scale * (f32(metadata >> 15) * -2 - 15)
        return UnpackedGroup(
            self._look_up_entries(low_indices, metadata, 3), self.bits, [scale], [offset]
        )


class IQ1_M(_CodebookFormat):
    """32 index bytes, a nibble per index, then four 16-bit values.

    A nibble has the 3 high bits of its index, below the sign of a delta as in IQ1_S. Each 16-bit
    value has four 3-bit scales, one per 16 weights, below a nibble of the fp16 block scale.
    """

    block_bytes, entry_count, bits, entry_scale = 56, 2048, 5, 8
    fields = (Field(16, shared_by=8), Field(8), Field(16), Field(32))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        block_scale = sum(block.read_u16(48 + 2 * i) >> 12 << 4 * i for i in range(4))
        scales = block.read_u16(48 + group_index // 2 * 2) >> group_index % 2 * 6 & 63
        return [
            [block_scale],
            [scales],
            [block.read_u16(32 + 2 * group_index)],
            [block.read_u32(4 * group_index)],
        ]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (metadata,), (high_bits,), low_indices = packed
        deltas = [(high_bits >> 4 * i + 3 & 1) * broadcast_byte(2) for i in range(4)]
        words = [
            word - deltas[i // 2]
            for i, word in enumerate(self._look_up_entries(low_indices, high_bits, 4))
        ]
        scales = _decode_scales(block_scale, 1 / 8, metadata & 7, metadata >> 3)
        return UnpackedGroup(words, self.bits, scales, [scale * -15 for scale in scales])
