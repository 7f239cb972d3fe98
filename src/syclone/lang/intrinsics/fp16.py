"""Arithmetic on f16x2 words, which pack two fp16 values."""

from typing import cast

from syclone.lang.frontend.dtypes import f32, u32
from syclone.lang.intrinsics.core import (
    intrinsic,
    is_native,
    pack_halves,
    pick_bytes,
    unpack_halves,
)
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import F32, U32, emit_value

_EXPONENT = 0x64
"""The high byte of fp16 1024, whose least significant mantissa bit has the value 1."""


@intrinsic(Opcode.FMA_F16X2, "fma_f16x2")
def fma_f16x2(a: u32, b: u32, c: u32) -> u32:
    """Return `a * b + c`, elementwise."""
    (a0, a1), (b0, b1), (c0, c1) = unpack_halves(a), unpack_halves(b), unpack_halves(c)
    return pack_halves(a0 * b0 + c0, a1 * b1 + c1)


def dot_f16_f32(words: list[u32], values: list[f32]) -> f32:
    """Return the dot product of the f16x2 `words` and twice as many f32 `values`."""
    if is_native("dot_f16"):
        return cast(f32, emit_value(Opcode.DOT_F16_F32, F32, *map(U32, words), *map(F32, values)))
    unpacked = [x for word in words for x in unpack_halves(word)]
    return sum((x * y for x, y in zip(unpacked, values, strict=True)), 0.0)


def convert_bytes_to_f16x2(word: u32, zero_point: int, scales: u32, offsets: u32 = 0) -> list[u32]:
    """Return `(byte - zero_point) * scale + offset` for four unsigned bytes, as two f16x2 words.

    `scales` and `offsets` are f16x2 words that hold the same value in both halves.
    """
    if not is_native("fma_f16x2"):
        scale, offset = unpack_halves(scales)[0], unpack_halves(offsets)[0]
        values = [(f32(word >> 8 * i & 0xFF) - zero_point) * scale + offset for i in range(4)]
        return [pack_halves(*values[:2]), pack_halves(*values[2:])]
    ones, bias = 0x3C003C00, (0x8000 | _EXPONENT << 8 | zero_point) * 0x10001
    pairs = [pick_bytes(word, _EXPONENT, (i, 4, i + 1, 4)) for i in (0, 2)]
    return [fma_f16x2(fma_f16x2(pair, ones, bias), scales, offsets) for pair in pairs]
