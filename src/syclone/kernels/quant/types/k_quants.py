"""The K-quants: super-blocks of 256 weights, with integer scales under an fp16 block scale."""

from typing import ClassVar

from syclone.kernels.quant.format import (
    BlockReader,
    Field,
    IntegerFormat,
    PackedGroup,
    UnpackedGroup,
    make_symmetric_group,
    pack_plane,
    unpack_low_f16,
    unpack_planes,
)
from syclone.lang import extract_signed_byte, f32, i32, inline, unpack_halves


class Q2_K(IntegerFormat):
    """16 scale bytes, 64 bytes of 2-bit values, then two fp16 block scales.

    A scale byte covers 16 weights: the scale is in its low nibble, the minimum in its high one.
    """

    block_size, block_bytes = 256, 84
    fields = (Field(32, shared_by=8), Field(16), Field(64))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [
            [block.read_u32(80)],
            [block.read_u16(2 * group_index)],
            block.read_plane(16, group_index, 2),
        ]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scales,), (group_scales,), plane = packed
        scale, minimum = unpack_halves(block_scales)
        scales = [scale * f32(group_scales >> shift & 15) for shift in (0, 8)]
        offsets = [-minimum * f32(group_scales >> shift & 15) for shift in (4, 12)]
        return UnpackedGroup(unpack_planes(plane), 2, scales, offsets)


class Q4_K(IntegerFormat):
    """Two fp16 block scales, a 6-bit scale and minimum for each of 8 groups, then nibbles.

    Each 32 bytes of nibbles hold two groups, the first in the low nibbles.
    """

    block_size, block_bytes = 256, 144
    fields: ClassVar[tuple[Field, ...]] = (Field(32, shared_by=8), Field(16), Field(128))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return self._repack_low_bits(block, group_index, nibble_offset=16)

    @inline
    def _repack_low_bits(
        self, block: BlockReader, group_index: i32, nibble_offset: int
    ) -> PackedGroup:
        # Groups 0 to 3 use the low 6 bits of bytes 4 to 11. Groups 4 to 7 use the top 2 bits of
        # those bytes as their high bits, and a nibble of bytes 12 to 15 as their low bits.
        a, b, c = [block.read_u8(4 + 4 * i + group_index % 4) for i in range(3)]
        scale = a & 63 if group_index < 4 else a >> 6 << 4 | c & 15
        minimum = b & 63 if group_index < 4 else b >> 6 << 4 | c >> 4
        return [
            [block.read_u32(0)],
            [scale | minimum << 8],
            block.read_plane(nibble_offset, group_index, 4),
        ]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scales,), (group_scales,), *planes = packed
        scale, minimum = unpack_halves(block_scales)
        scales, offsets = [scale * f32(group_scales & 0xFF)], [-minimum * f32(group_scales >> 8)]
        return UnpackedGroup(unpack_planes(*planes), sum(map(len, planes)), scales, offsets)


class Q5_K(Q4_K):
    """Like Q4_K, with 32 bytes before the nibbles, whose bit g is the fifth bit for group g."""

    block_bytes = 176
    fields = (*Q4_K.fields, Field(32))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [
            *self._repack_low_bits(block, group_index, nibble_offset=48),
            block.read_plane(16, group_index, 1),
        ]


class Q6_K(IntegerFormat):
    """128 bytes of low nibbles, 64 of high bits, an int8 scale per 16 weights, an fp16 scale."""

    block_size, block_bytes = 256, 210
    fields: ClassVar[tuple[Field, ...]] = (Field(16, shared_by=8), Field(16), Field(128), Field(64))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        half, quarter = group_index // 4, group_index % 4
        low = [
            word >> quarter // 2 * 4 for word in block.read_words(64 * half + quarter % 2 * 32, 8)
        ]
        scales = block.read_u16(192 + 2 * group_index)
        return [
            [block.read_u16(208)],
            [scales],
            pack_plane(low, 4),
            block.read_plane(128, group_index, 2),
        ]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (group_scales,), *planes = packed
        scales = [
            unpack_low_f16(block_scale) * f32(extract_signed_byte(group_scales, i))
            for i in range(2)
        ]
        return make_symmetric_group(unpack_planes(*planes), sum(map(len, planes)), scales)


class Q3_K(Q6_K):
    """32 bytes of high bits, 64 of low bits, a 6-bit scale per 16 weights, an fp16 block scale.

    Scale s is biased by 32. Its low bits are nibble s // 8 of byte s % 8, and its high bits are
    bit pair s // 4 of byte 8 + s % 4. The device stores the scales as int8, as for Q6_K.
    """

    block_bytes = 110
    fields = (Field(16, shared_by=8), Field(16), Field(64), Field(32))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        low = block.read_u16(96 + group_index % 4 * 2) >> group_index // 4 * 4 & 0x0F0F
        high = block.read_u16(104 + group_index % 2 * 2) >> group_index // 2 * 2 & 0x0303
        scales = (low | high << 4) + 0x6060 ^ 0x8080
        return [
            [block.read_u16(108)],
            [scales],
            block.read_plane(32, group_index, 2),
            block.read_plane(0, group_index, 1),
        ]
