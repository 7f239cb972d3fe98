"""The interface of a GGUF tensor type, and the bit manipulation that its implementations share.

Kernels process weights in *quant groups*: 32 consecutive weights of a row, held by one lane. A
GGUF *block* contains one or more quant groups. On the device, each group is a list of *fields*
(scales, low bits, high bits). A *bit plane* holds 1, 2 or 4 bits of each of a group's weights.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from syclone.kernels.common import dot_vectors, pack_f16x2
from syclone.kernels.constants import QUANT_GROUP_SIZE
from syclone.lang import (
    Buffer,
    f32,
    i32,
    inline,
    is_cpu_target,
    pack_halves,
    u8,
    u16,
    u32,
    unpack_halves,
)
from syclone.lang.intrinsics.fp16 import convert_bytes_to_f16x2

_CPU_ACCUMULATORS = 4
"""Independent dependency chains in a dot product. A CPU has no other threads to hide latency."""

type PackedGroup = list[list[u32]]
"""One quant group as the device stores it: [field][word]."""


@dataclass(frozen=True)
class Field:
    """One component of the device format. A matrix stores each field in a separate array."""

    bits: int
    """Size of one entry: 8, 16 or a multiple of 32."""
    shared_by: int = 1
    """Consecutive quant groups that share one entry, such as the scale of a super-block."""

    @property
    def word_count(self) -> int:
        return max(1, self.bits // 32)


@dataclass(frozen=True)
class BlockReader:
    """Reads the GGUF block of `size` bytes at byte `start` of `data`. Offsets are in bytes.

    Loads are as wide as the alignment that `size` guarantees.
    """

    data: Buffer[u32]
    start: i32
    size: int

    def read_u8(self, offset: i32) -> u32:
        return self.data.view(u8)[self.start + offset]

    def read_u16(self, offset: i32) -> u32:
        if self.size % 2:
            return self.read_u8(offset) | self.read_u8(offset + 1) << 8
        return self.data.view(u16)[(self.start + offset) // 2]

    def read_u32(self, offset: i32) -> u32:
        if self.size % 4:
            return self.read_u16(offset) | self.read_u16(offset + 2) << 16
        return self.data[(self.start + offset) // 4]

    def read_words(self, offset: i32, count: int) -> list[u32]:
        return [self.read_u32(offset + 4 * i) for i in range(count)]

    def read_plane(self, offset: int, group_index: i32, bits: int) -> list[u32]:
        """Return a group's bit plane from the K-quant layout at `offset`.

        There, each 32 bytes hold `bits` bits per weight of `8 // bits` groups, lowest bits first.
        """
        groups_per_byte = 8 // bits
        words = self.read_words(offset + group_index // groups_per_byte * 32, 8)
        return pack_plane([word >> group_index % groups_per_byte * bits for word in words], bits)


@dataclass(frozen=True)
class UnpackedGroup:
    """A quant group as `weight = scale * q + offset`, where `q` is unsigned and has `bits` bits.

    `scales` and `offsets` have one entry for the group, or one for each 16 weights.
    """

    words: list[u32]
    """The 32 values of `q`, one per byte."""
    bits: int
    scales: list[f32]
    offsets: list[f32]
    zero_point: int | None = None
    """The `q` that represents 0, if it is constant. Then `offset = -scale * zero_point`."""

    @property
    def word_slices(self) -> list[slice]:
        """For each scale, the slice of `words` that it applies to."""
        size = len(self.words) // len(self.scales)
        return [slice(i, i + size) for i in range(0, len(self.words), size)]


class WeightFormat(ABC):
    """A GGUF tensor type. Each subclass has the name that GGUF gives the type."""

    block_size: ClassVar[int] = QUANT_GROUP_SIZE
    """Weights per GGUF block."""
    block_bytes: ClassVar[int]
    """Bytes per GGUF block."""
    fields: ClassVar[tuple[Field, ...]]
    """The device format of a quant group. Repacking into it is lossless."""

    def __repr__(self) -> str:
        return type(self).__name__

    @property
    def codebook_bytes(self) -> int:
        """The size of the codebook, without building it."""
        return 0

    def build_codebook(self) -> NDArray[np.uint8]:
        """Return the dequantization table, which each matrix stores at the start of its buffer."""
        return np.zeros(0, np.uint8)

    def bind_codebook(self, data: Buffer[u32]) -> Self:
        """Return an instance that reads its codebook from `data`, the buffer of a matrix."""
        return self

    @abstractmethod
    def repack_group(self, block: BlockReader, group_index: i32) -> PackedGroup:
        """Convert quant group `group_index` of a GGUF block to the device format."""

    @abstractmethod
    def dequantize_f32(self, packed: PackedGroup) -> list[f32]:
        """Return the group's 32 weights."""

    def dequantize_f16x2(self, packed: PackedGroup) -> list[u32]:
        """Return the group's 32 weights as 16 words of packed fp16."""
        return pack_f16x2(self.dequantize_f32(packed))

    def compute_dot(self, packed: PackedGroup, activations: list[f32]) -> f32:
        """Return the dot product of the group's weights with 32 `activations`."""
        weights = self.dequantize_f32(packed)
        chains = _CPU_ACCUMULATORS if is_cpu_target() else 1
        return sum(dot_vectors(weights[i::chains], activations[i::chains]) for i in range(chains))


class IntegerFormat(WeightFormat):
    """A type whose weights are scaled small integers, so matmuls can use int8 dot products."""

    @abstractmethod
    def unpack_group(self, packed: PackedGroup) -> UnpackedGroup:
        """Expand the group's quantized values to one per byte, and decode its scales."""

    @inline
    def dequantize_f32(self, packed: PackedGroup) -> list[f32]:
        group = self.unpack_group(packed)
        weights_per_scale = QUANT_GROUP_SIZE // len(group.scales)
        quants = [f32(word >> 8 * i & 0xFF) for word in group.words for i in range(4)]
        return [
            group.scales[i // weights_per_scale] * q + group.offsets[i // weights_per_scale]
            for i, q in enumerate(quants)
        ]

    def dequantize_f16x2(self, packed: PackedGroup) -> list[u32]:
        group = self.unpack_group(packed)
        midpoint, words_per_scale = 1 << group.bits - 1, len(group.words) // len(group.scales)
        scales = [pack_halves(scale, scale) for scale in group.scales]
        centered_offsets = [
            offset + midpoint * scale
            for offset, scale in zip(group.offsets, group.scales, strict=True)
        ]
        offsets = [pack_halves(offset, offset) for offset in centered_offsets]
        converted = [
            convert_bytes_to_f16x2(
                word, midpoint, scales[i // words_per_scale], offsets[i // words_per_scale]
            )
            for i, word in enumerate(group.words)
        ]
        return [word for word_pair in converted for word in word_pair]


def unpack_low_f16(word: u32) -> f32:
    return unpack_halves(word)[0]


def make_symmetric_group(words: list[u32], bits: int, scales: list[f32]) -> UnpackedGroup:
    """Return a group whose zero point is `2 ** (bits - 1)`."""
    zero_point = 1 << bits - 1
    offsets = [scale * -float(zero_point) for scale in scales]
    return UnpackedGroup(words, bits, scales, offsets, zero_point)


def broadcast_byte(value: int) -> int:
    """Return the word whose four bytes are all `value`."""
    return value * 0x01010101


def pack_plane(words: list[u32], bits: int) -> list[u32]:
    """Pack the low `bits` (1, 2 or 4) bits of 32 bytes into a bit plane of `bits` words.

    Each of the 8 input `words` can be recovered with one shift and one mask.
    """
    masked = [word & broadcast_byte((1 << bits) - 1) for word in words]
    return [sum(word << bits * i for i, word in enumerate(masked[j::bits])) for j in range(bits)]


def pack_bitmask(bitmask: u32) -> list[u32]:
    """Return the 1-bit plane for a `bitmask` whose bit i belongs to weight i."""
    # The multiplication spreads 4 bits over 4 bytes.
    return pack_plane([(bitmask >> 4 * i & 15) * 0x00204081 for i in range(8)], 1)


def unpack_planes(*planes: list[u32]) -> list[u32]:
    """Combine bit planes, least significant first, into 32 bytes (8 words)."""
    words, bit_offset = [u32(0)] * 8, 0
    for plane in planes:
        bits = len(plane)
        for i in range(8):
            word, shift = plane[i % bits], bits * (i // bits) - bit_offset
            shifted = word >> shift if shift >= 0 else word << -shift
            words[i] |= shifted & broadcast_byte((1 << bits) - 1 << bit_offset)
        bit_offset += bits
    return words
