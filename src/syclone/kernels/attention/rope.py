"""Rotary position embedding (RoPE)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from syclone.kernels.attention.config import HEAD_BLOCK_SIZE
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import make_zeros
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.lang import Buffer, cos, f32, group_id, group_size, i32, inline, kernel, sin, thread_id

type HeadLoader = Callable[[i32, int], list[f32]]
"""Called with `(index, count)`, loads `count` elements of one head from `index` on."""


@dataclass(frozen=True)
class RotaryEmbedding:
    """Rotates pairs of elements among the first `rotary_dim` of a head.

    A pair is two adjacent elements or, with `neox_style`, one from each half. Queries and keys are
    stored pair by pair in both cases, since their dot product does not depend on the order.
    """

    cos_sin_table: RowBuffer
    """Shape [batch row, pair of a padded head, (cos, sin)]."""
    head_dim: int
    rotary_dim: int
    neox_style: bool = False

    @inline
    def load_pairs(self, loader: HeadLoader, word: i32) -> list[f32]:
        """`VECTOR_WIDTH` elements in pair order, from pair `word` on. Padding is zero."""
        if not self.neox_style:
            return load_head_vector(loader, self.head_dim, word)
        rotary_half, pass_half = self.rotary_dim // 2, (self.head_dim - self.rotary_dim) // 2
        count, values = math.gcd(VECTOR_WIDTH // 2, rotary_half, pass_half), make_zeros(0)
        for i in range(0, VECTOR_WIDTH // 2, count):
            is_rotated = pass_half == 0 or word + i < rotary_half
            index, distance = (
                (word + i, rotary_half) if is_rotated else (word + i + rotary_half, pass_half)
            )
            in_bounds = self.head_dim % HEAD_BLOCK_SIZE == 0 or 2 * (word + i) < self.head_dim
            xs, ys = (
                [loader(index, count), loader(index + distance, count)]
                if in_bounds
                else [make_zeros(count)] * 2
            )
            values += [x for pair in zip(xs, ys, strict=True) for x in pair]
        return values

    def rotate_pairs(self, row: i32, word: i32, values: list[f32]) -> list[f32]:
        """Rotate the result of `load_pairs` for the position of batch row `row`."""
        cos_sin = self.cos_sin_table.load_values(row, 2 * word)
        terms = zip(values[::2], values[1::2], cos_sin[::2], cos_sin[1::2], strict=True)
        return [z for x, y, c, s in terms for z in (x * c - y * s, x * s + y * c)]


@inline
def load_head_vector(loader: HeadLoader, head_dim: int, word: i32) -> list[f32]:
    """`VECTOR_WIDTH` elements in stored order, from element `2 * word` on. Padding is zero."""
    count = math.gcd(VECTOR_WIDTH, head_dim)
    starts = [2 * word + i for i in range(0, VECTOR_WIDTH, count)]
    segments = [
        loader(i, count) if head_dim % HEAD_BLOCK_SIZE == 0 or i < head_dim else make_zeros(count)
        for i in starts
    ]
    return [x for segment in segments for x in segment]


@kernel
def compute_cos_sin_table(
    out: RowBuffer, frequencies: Buffer[f32], rotary_dim: int, scale: float, batch: BatchBuffers
) -> None:
    """Fill a `cos_sin_table`, which all layers with the same `frequencies` share.

    `frequencies` are in radians per position, and `scale` multiplies cos and sin. Pairs beyond
    `rotary_dim` get the identity. The grid is (rows,).
    """
    _, position = batch.locate_row(group_id())
    for pair in range(thread_id(), out.width // 2, group_size()):
        cos_sin = [f32(1), f32(0)]
        if 2 * pair < rotary_dim:
            angle = f32(position) * frequencies[pair]
            cos_sin = [cos(angle) * scale, sin(angle) * scale]
        out.store_values(group_id(), 2 * pair, cos_sin)
