"""Unquantized types: F32, F16 and BF16."""

from syclone.kernels.common import unpack_f16x2
from syclone.kernels.quant.format import BlockReader, Field, PackedGroup, WeightFormat
from syclone.lang import bitcast, f32, i32
from syclone.lang.intrinsics.fp16 import dot_f16_f32


class F32(WeightFormat):
    block_bytes = 128
    fields = (Field(1024),)

    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        return [block.read_words(0, self.fields[0].word_count)]

    def dequantize_f32(self, packed: PackedGroup) -> list[f32]:
        return [bitcast(word, f32) for word in packed[0]]


class F16(F32):
    block_bytes = 64
    fields = (Field(512),)

    def dequantize_f32(self, packed: PackedGroup) -> list[f32]:
        return unpack_f16x2(packed[0])

    def compute_dot(self, packed: PackedGroup, activations: list[f32]) -> f32:
        return dot_f16_f32(packed[0], activations)


class BF16(F32):
    block_bytes, fields = F16.block_bytes, F16.fields

    def dequantize_f32(self, packed: PackedGroup) -> list[f32]:
        return [
            bitcast(bits, f32) for word in packed[0] for bits in (word << 16, word & 0xFFFF0000)
        ]
