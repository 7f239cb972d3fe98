"""Hopper's `wgmma`: asynchronous matmuls that a warpgroup (four sub-groups of 32) issues together.

There is no portable definition: where `is_native("wgmma")` is false, kernels use `mma`. As in
`mma`, lane 4g + t holds rows g and g + 8 of every 16, and columns 2t and 2t + 1 of every 8.
"""

from typing import Any

from syclone.lang.frontend.buffer import Buffer
from syclone.lang.frontend.dtypes import f32, i32, u32
from syclone.lang.intrinsics.core import lane_id
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import F32, U32, DType, coerce_value, emit_op
from syclone.utils.math import round_up

WGMMA_MAX_COLUMNS = 256
_PANEL_WORDS = 32
"""The B tile is stored in panels, each of which holds this many words of every row."""

Accumulators = list[list[f32]]
"""One lane's accumulators, by row."""


def count_b_tile_words(rows: int, words: int) -> int:
    """Return the size in words of a B tile of `rows` x `words`. It must be 1024-byte aligned."""
    return round_up(words, _PANEL_WORDS) * rows


def get_swizzled_offset(rows: int, row: i32, vector_index: i32) -> i32:
    """Return the word offset of a four-word vector of `row` in a B tile of `rows` rows."""
    return (vector_index // 8 * rows + row) * _PANEL_WORDS + 4 * (vector_index % 8 ^ row % 8)


def get_accumulator_column(index: int) -> i32:
    """Return the column of this lane's accumulator `index`."""
    return lane_id() % 4 * 2 + (index // 2 * 8 + index % 2)


def fence_async_proxy() -> None:
    """Make this thread's local memory writes visible to `wgmma`. A barrier must follow."""
    emit_op(Opcode.FENCE_ASYNC_PROXY, [], [])


def sync_named_barrier() -> None:
    """Synchronize the work-group. Sub-groups may call this from different program points."""
    emit_op(Opcode.NAMED_BARRIER, [], [])


def start_wgmma(
    accumulators: Accumulators,
    a_fragment: list[list[u32]],
    b_tile: Buffer[u32],
    transposed: bool = False,
) -> Accumulators:
    """Start `accumulators + a_fragment @ b_tile.T`, or `@ b_tile` if `transposed` is set.

    Only `wait_wgmma` may read the result.
    """
    (address,) = b_tile.emit_access(Opcode.LOCAL_ADDRESS, 0, 1)
    pairs = _pin_registers(_interleave_rows(accumulators), F32)
    words = _pin_registers(a_fragment, U32)
    emit_op(Opcode.FENCE_WGMMA, [], [])
    for k in range(0, len(a_fragment[0]), 2):
        # Descriptor, in 16-byte units: the start address, and from bit 16 the panel stride.
        k_major_offset = k // 8 * 32 * len(accumulators[0]) + k % 8
        offset = 64 * k + (64 * len(a_fragment[0]) << 16) if transposed else k_major_offset
        for r, registers in enumerate(pairs):
            a = [words[2 * r + i][k + j] for j in range(2) for i in range(2)]
            pairs[r] = emit_op(
                Opcode.WGMMA,
                [F32] * len(registers),
                [*registers, *a, (address >> 4) + offset],
                transposed=transposed,
            )
    emit_op(Opcode.COMMIT_WGMMA, [], [])
    return _deinterleave_rows(pairs)


def wait_wgmma(accumulators: Accumulators) -> Accumulators:
    """Wait for all started `wgmma` operations, and return the readable accumulators."""
    emit_op(Opcode.WAIT_WGMMA, [], [])
    return _deinterleave_rows(_pin_registers(_interleave_rows(accumulators), F32))


def _pin_registers(rows: list[Any], dtype: DType) -> list[Any]:
    """Pin the values in registers, so the compiler moves no computation across this point."""
    return [
        [emit_op(Opcode.PIN_REGISTER, [dtype], [coerce_value(x, dtype)])[0] for x in row]
        for row in rows
    ]


def _interleave_rows(rows: list[list[f32]]) -> list[Any]:
    """Interleave each pair of rows into the register order of the instruction."""
    return [
        [x for n in range(0, len(upper), 2) for x in upper[n : n + 2] + lower[n : n + 2]]
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
    ]


def _deinterleave_rows(pairs: list[Any]) -> list[list[f32]]:
    """The inverse of `_interleave_rows`."""
    return [
        [x for n in range(i, len(pair), 4) for x in pair[n : n + 2]]
        for pair in pairs
        for i in (0, 2)
    ]
