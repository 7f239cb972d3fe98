"""Ternary types: each weight is -1, 0 or 1 times an fp16 scale, stored as a trit (0, 1 or 2)."""

from math import prod

from syclone.kernels.quant.format import (
    BlockReader,
    Field,
    IntegerFormat,
    PackedGroup,
    UnpackedGroup,
    broadcast_byte,
    unpack_low_f16,
    unpack_planes,
)
from syclone.lang import i32, inline, u32
from syclone.utils.math import ceil_div

_EVEN_BYTES = 0x00FF00FF


def _make_ternary_group(trits: list[u32], block_scale: u32) -> UnpackedGroup:
    return UnpackedGroup(trits, 2, [unpack_low_f16(block_scale)], [-unpack_low_f16(block_scale)])


def _decode_trits(word: u32, count: int, multiplier: u32 = 1) -> list[u32]:
    """Return the first `count` base-3 digits of each byte of `word`, read as a fraction of 256.

    A `multiplier` of `3 ** n` skips the first n digits.
    """
    even, odd = ((word >> shift & _EVEN_BYTES) * multiplier for shift in (0, 8))
    trits = []
    for _ in range(count):
        even, odd = (even & _EVEN_BYTES) * 3, (odd & _EVEN_BYTES) * 3
        trits.append(even >> 8 & _EVEN_BYTES | odd & _EVEN_BYTES << 8)
    return trits


def _encode_trits(trits: list[u32]) -> u32:
    """The inverse of `_decode_trits`, for five `trits` per byte."""
    base3_values = sum(word * 3**i for i, word in enumerate(reversed(trits)))
    return sum(ceil_div((base3_values >> 8 * i & 0xFF) << 8, 3**5) << 8 * i for i in range(4))


class TQ2_0(IntegerFormat):
    """64 bytes of 2-bit values, then the scale."""

    block_size, block_bytes = 256, 66
    fields = (Field(16, shared_by=8), Field(64))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [[block.read_u16(64)], block.read_plane(0, group_index, 2)]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        return _make_ternary_group(unpack_planes(packed[1]), packed[0][0])


class TQ1_0(IntegerFormat):
    """Segments of 32, 16 and 4 bytes, then the scale. A byte is a fraction with 5, 5 or 4 trits.

    A segment's weights are the first trits of all its bytes, then the second trits, and so on.
    On the device, a group stores 20 trits as four such fractions, and 12 as 2-bit values.
    """

    block_size, block_bytes = 256, 54
    fields = (Field(16, shared_by=8), Field(32), Field(16), Field(8))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        trits = [self._read_four_trits(block, 32 * group_index + 4 * i) for i in range(8)]
        bit_pairs = trits[5] | trits[6] << 2 | trits[7] << 4
        trailing_trits = sum((bit_pairs >> 8 * i & 63) << 6 * i for i in range(4))
        return [
            [block.read_u16(52)],
            [_encode_trits(trits[:5])],
            [trailing_trits & 0xFFFF],
            [trailing_trits >> 16],
        ]

    @inline
    def _read_four_trits(self, block: BlockReader, weight_index: i32) -> u32:
        byte_offset, digit = weight_index % 32, weight_index // 32
        if weight_index >= 240:
            byte_offset, digit = i32(48), (weight_index - 240) // 4
        elif weight_index >= 160:
            byte_offset, digit = 32 + weight_index % 16, (weight_index - 160) // 16
        multiplier = prod([3 if digit > i else 1 for i in range(4)])
        return _decode_trits(block.read_u32(byte_offset), 1, u32(multiplier))[0]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (fractions,), (low,), (high,) = packed
        bit_pairs = sum((low | high << 16) << 2 * i & 63 << 8 * i for i in range(4))
        trailing_trits = [bit_pairs >> 2 * i & broadcast_byte(3) for i in range(3)]
        return _make_ternary_group(_decode_trits(fractions, 5) + trailing_trits, block_scale)
