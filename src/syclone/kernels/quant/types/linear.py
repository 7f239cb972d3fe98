"""The legacy types: uniform quantization with an fp16 scale per block of 32 weights."""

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
from syclone.lang import i32, u32, unpack_halves


def _make_affine_group(words: list[u32], bits: int, scale_and_minimum: u32) -> UnpackedGroup:
    scale, minimum = unpack_halves(scale_and_minimum)
    return UnpackedGroup(words, bits, [scale], [minimum])


class Q8_0(IntegerFormat):
    """An fp16 scale, then 32 int8 values."""

    block_bytes = 34
    fields = (Field(16), Field(256))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [
            [block.read_u16(0)],
            [word ^ broadcast_byte(128) for word in block.read_words(2, 8)],
        ]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        return make_symmetric_group(packed[1], 8, [unpack_low_f16(packed[0][0])])


class Q4_0(IntegerFormat):
    """An fp16 scale, then 16 bytes: weights 0 to 15 in the low nibbles, the rest in the high."""

    block_bytes = 18
    fields = (Field(16), Field(128))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [[block.read_u16(0)], block.read_words(2, 4)]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        return make_symmetric_group(unpack_planes(packed[1]), 4, [unpack_low_f16(packed[0][0])])


class Q4_1(IntegerFormat):
    """Like Q4_0, with an fp16 minimum after the scale."""

    block_bytes = 20
    fields = (Field(32), Field(128))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [[block.read_u32(0)], block.read_words(4, 4)]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        return _make_affine_group(unpack_planes(packed[1]), 4, packed[0][0])


class Q5_0(IntegerFormat):
    """Like Q4_0, with a 32-bit mask of fifth bits before the nibbles."""

    block_bytes = 22
    fields = (Field(16), Field(128), Field(32))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [[block.read_u16(0)], block.read_words(6, 4), pack_bitmask(block.read_u32(2))]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        return make_symmetric_group(unpack_planes(*packed[1:]), 5, [unpack_low_f16(packed[0][0])])


class Q5_1(IntegerFormat):
    """Like Q4_1, with a 32-bit mask of fifth bits before the nibbles."""

    block_bytes = 24
    fields = (Field(32), Field(128), Field(32))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [[block.read_u32(0)], block.read_words(8, 4), pack_bitmask(block.read_u32(4))]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        return _make_affine_group(unpack_planes(*packed[1:]), 5, packed[0][0])
