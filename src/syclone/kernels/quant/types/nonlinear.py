"""Non-uniform 4-bit types: each nibble indexes a table of 16 levels."""

from syclone.kernels.quant.format import (
    BlockReader,
    Field,
    IntegerFormat,
    PackedGroup,
    UnpackedGroup,
    make_symmetric_group,
    unpack_low_f16,
)
from syclone.lang import bitcast, f32, i32, inline, u32, unpack_halves
from syclone.lang.intrinsics.lookup import lookup_nibbles, pack_indices

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = tuple(sign * x for sign in (1, -1) for x in (0, 1, 2, 3, 4, 6, 8, 12))
"""The E2M1 values, doubled so that they are integers."""


def _pack_level_indices(*segments: list[u32]) -> list[u32]:
    """Pack a group's indices for `lookup`. In each segment, all low nibbles precede the high."""
    words = [word >> shift for segment in segments for shift in (0, 4) for word in segment]
    return [pack_indices(*words[i : i + 2]) for i in range(0, 8, 2)]


def _look_up_levels(
    indices: list[u32], levels: tuple[int, ...], scales: list[f32]
) -> UnpackedGroup:
    bits = max(map(abs, levels)).bit_length() + 1
    table = tuple(level + (1 << bits - 1) for level in levels)
    return make_symmetric_group(
        [quants for word in indices for quants in lookup_nibbles(table, word)], bits, scales
    )


class IQ4_NL(IntegerFormat):
    """An fp16 scale, then 16 bytes: weights 0 to 15 in the low nibbles, the rest in the high."""

    block_bytes = 18
    fields = (Field(16), Field(128))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [[block.read_u16(0)], _pack_level_indices(block.read_words(2, 4))]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        return _look_up_levels(packed[1], _IQ4_LEVELS, [unpack_low_f16(packed[0][0])])


class IQ4_XS(IntegerFormat):
    """An fp16 block scale, a 6-bit scale for each of 8 groups, then their nibbles as in IQ4_NL.

    The scales are biased by 32. Their top 2 bits fill two bytes, and their low nibbles four more.
    """

    block_size, block_bytes = 256, 136
    fields = (Field(16, shared_by=8), Field(8), Field(128))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        scale = (
            block.read_u32(4) >> 4 * group_index & 15
            | (block.read_u16(2) >> 2 * group_index & 3) << 4
        )
        return [
            [block.read_u16(0)],
            [scale],
            _pack_level_indices(block.read_words(8 + 16 * group_index, 4)),
        ]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (block_scale,), (scale,), indices = packed
        return _look_up_levels(
            indices, _IQ4_LEVELS, [unpack_low_f16(block_scale) * (f32(scale) - 32)]
        )


class MXFP4(IntegerFormat):
    """An E8M0 scale, 2^(exponent - 127), then E2M1 values in the nibble order of IQ4_NL."""

    block_bytes = 17
    fields = (Field(8), Field(128))

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [[block.read_u8(0)], _pack_level_indices(block.read_words(1, 4))]

    @inline
    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (exponent,), indices = packed
        # For exponents 0 and 1, half the scale is subnormal in fp32.
        half_scale = exponent - 1 << 23 if exponent > 1 else exponent + 1 << 21
        return _look_up_levels(indices, _FP4_LEVELS, [bitcast(half_scale, f32)])


class NVFP4(IntegerFormat):
    """Four scales, then for each of them 8 bytes of E2M1 values, low nibbles first.

    A scale is an unsigned E4M3 byte, with exponent bias 7. 0x7F is treated as 0.
    """

    block_size, block_bytes = 64, 36
    fields = (Field(16), Field(128))

    @inline
    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        scales = [block.read_u8(2 * group_index + i) for i in range(2)]
        first, second = [0 if scale == 0x7F else scale & 0x7F for scale in scales]
        segments = [block.read_words(4 + 16 * group_index + 8 * i, 2) for i in range(2)]
        return [[first | second << 8], _pack_level_indices(*segments)]

    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        (scales,), indices = packed
        # Reinterpreted as fp16, whose exponent bias is 15, a scale is 256 times too small.
        f16_scales = unpack_halves((scales << 7 | scales << 15) & 0x3F803F80)
        return _look_up_levels(indices, _FP4_LEVELS, [scale * 128 for scale in f16_scales])
