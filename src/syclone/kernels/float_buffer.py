"""Buffers and matrices whose elements are fp16 or fp32, as chosen at compile time."""

from dataclasses import dataclass

from syclone.kernels.common import pack_f16x2, unpack_f16x2
from syclone.lang import Buffer, bitcast, f32, i32, u32

VECTOR_WORDS = 4
"""The number of 32-bit words in the widest load."""


@dataclass(frozen=True)
class FloatBuffer:
    """A buffer of fp32 or packed fp16. Indices and counts are in elements, and word-aligned."""

    words: Buffer[u32]
    is_fp16: bool

    @property
    def elements_per_word(self) -> int:
        return 2 if self.is_fp16 else 1

    @property
    def vector_width(self) -> int:
        """The number of elements in the widest load."""
        return VECTOR_WORDS * self.elements_per_word

    def unpack_words(self, words: list[u32]) -> list[f32]:
        return unpack_f16x2(words) if self.is_fp16 else [bitcast(word, f32) for word in words]

    def pack_values(self, values: list[f32]) -> list[u32]:
        return pack_f16x2(values) if self.is_fp16 else [bitcast(x, u32) for x in values]

    def load_values(self, index: i32, count: int) -> list[f32]:
        return self.unpack_words(
            self.words.load(index // self.elements_per_word, count // self.elements_per_word)
        )

    def store_values(self, index: i32, values: list[f32]) -> None:
        self.words.store(index // self.elements_per_word, self.pack_values(values))


@dataclass(frozen=True)
class Tensor2D:
    """A host-side view of a contiguous row-major matrix. `width` is a multiple of 8 elements."""

    buffer: FloatBuffer
    row_count: int
    width: int

    def reshape_rows(self, row_count: int) -> "Tensor2D":
        return Tensor2D(self.buffer, row_count, self.row_count * self.width // row_count)

    @property
    def row_words(self) -> int:
        return self.width // self.buffer.elements_per_word


def get_optional_buffer(tensor: Tensor2D | None) -> FloatBuffer | None:
    return tensor.buffer if tensor else None
