"""Lookup of 4-bit indices in a compile-time table of 16 bytes, without memory accesses."""

from typing import cast

from syclone.lang.frontend.dtypes import u32
from syclone.lang.intrinsics.core import is_native
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import U32, emit_value

_ONES = 0x01010101
_LOW_NIBBLES = 15 * _ONES


def pack_indices(first: u32, second: u32) -> u32:
    """Pack the low nibbles of eight bytes in the order that `lookup_nibbles` expects."""
    if is_native("permute_bytes"):
        return sum(((first, second)[i // 4] >> 8 * (i % 4) & 15) << 4 * i for i in range(8))
    return first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4


def lookup_nibbles(table: tuple[int, ...], indices: u32) -> tuple[u32, u32]:
    """Return the two words passed to `pack_indices`, with each byte i replaced by `table[i]`."""
    assert len(table) == 16, "table must have 16 entries"
    if is_native("permute_bytes"):
        return _lookup_with_permutes(table, indices)
    if is_native("lookup"):
        nibbles = (U32(word & _LOW_NIBBLES) for word in (indices, indices >> 4))
        first, second = (
            cast(u32, emit_value(Opcode.LOOKUP, U32, word, table=table)) for word in nibbles
        )
        return first, second
    return _lookup_with_masks(table, indices), _lookup_with_masks(table, indices >> 4)


def _lookup_with_masks(table: tuple[int, ...], indices: u32) -> u32:
    """Select by one index bit at a time, in four bytes at once."""
    words = [entry * _ONES for entry in table]
    for bit in range(4):
        mask = (indices >> bit & _ONES) * 0xFF
        words = [a ^ (a ^ b) & mask for a, b in zip(words[::2], words[1::2], strict=True)]
    return words[0]


def _lookup_with_permutes(table: tuple[int, ...], indices: u32) -> tuple[u32, u32]:
    """Three index bits select within each half of the table, and the fourth between the halves."""
    a, b, c, d = (int.from_bytes(table[i : i + 4], "little") for i in range(0, 16, 4))
    entry_selector, half_selector = indices & 0x77777777, indices >> 1 & 0x44444444 | 0x32103210
    first, second = (
        _permute_bytes(
            _permute_bytes(a, b, entry_selector >> i),
            _permute_bytes(c, d, entry_selector >> i),
            half_selector >> i,
        )
        for i in (0, 16)
    )
    return first, second


def _permute_bytes(low: u32, high: u32, selector: u32) -> u32:
    """Like `pick_bytes`, with the indices in the four low nibbles of the run-time `selector`."""
    return cast(u32, emit_value(Opcode.PERMUTE_BYTES, U32, U32(low), U32(high), U32(selector)))
