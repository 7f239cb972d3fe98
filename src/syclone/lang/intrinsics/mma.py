"""The MMA instructions of Intel and AMD GPUs: `c + a @ b` with fp16 operands and fp32 accumulators.

Every lane must call them. Each portable definition uses the instruction's fragment layout, so a
device without the instruction can run and test the code around it.
"""

from collections.abc import Sequence
from typing import cast

from syclone.lang.frontend.control_flow import rolled
from syclone.lang.frontend.dtypes import f32, u32
from syclone.lang.frontend.tracer import inline
from syclone.lang.intrinsics.core import dot2, intrinsic, lane_id, shuffle, subgroup_size
from syclone.lang.ir.ops import Opcode

AMD_MMA_SIZE = 16
"""The M, N and K dimensions of AMD's instructions."""

Words2 = tuple[u32, u32]
Words4 = tuple[u32, u32, u32, u32]
Words8 = tuple[u32, u32, u32, u32, u32, u32, u32, u32]
Accumulators4 = tuple[f32, f32, f32, f32]
Accumulators8 = tuple[f32, f32, f32, f32, f32, f32, f32, f32]


@intrinsic(Opcode.DPAS, "dpas")
def dpas(a: Words8, b: Words8, c: Accumulators8) -> Accumulators8:
    """Intel XMX, for `a` of 8 x 16. Lane n holds column n of `b` and of `c`.

    Word m of `a` belongs to row m. With 8 lanes, each lane holds two columns of `a`. With 16 lanes,
    each holds one column, in the low half of the word.
    """
    assert subgroup_size() in (8, 16), "this MMA instruction requires a sub-group size of 8 or 16"
    accumulators = list(c)
    column = list(b)
    for k in rolled(8):
        if subgroup_size() == 8:
            pairs = [shuffle(word, k) for word in a]
        else:
            pairs = [shuffle(word, 2 * k) & 0xFFFF | shuffle(word, 2 * k + 1) << 16 for word in a]
        accumulators = [
            dot2(pair, column[0], total) for pair, total in zip(pairs, accumulators, strict=True)
        ]
        column = [*column[1:], column[0]]
    return cast(Accumulators8, accumulators)


@intrinsic(Opcode.MFMA, "mfma")
def mfma(a: Words2, b: Words2, c: Accumulators4) -> Accumulators4:
    """AMD CDNA, over 64 lanes.

    Lane 16p + i holds K segment p of row i of `a` and of column i of `b`, and rows 4p to 4p + 3 of
    column i of `c`.
    """
    assert subgroup_size() == 64, "this MMA instruction requires a sub-group size of 64"
    return cast(
        Accumulators4,
        _emulate_amd_mma(a, b, c, [lane_id() // AMD_MMA_SIZE * 4 + r for r in range(4)]),
    )


@intrinsic(Opcode.WMMA11, "wmma11")
def wmma11(a: Words8, b: Words8, c: Accumulators8) -> Accumulators8:
    """AMD RDNA 3, over 32 lanes.

    Lane 16p + i holds all of row i of `a` and of column i of `b`, and rows p, p + 2, ... of column
    i of `c`.
    """
    assert subgroup_size() == 32, "this MMA instruction requires a sub-group size of 32"
    return cast(
        Accumulators8,
        _emulate_amd_mma(a, b, c, [lane_id() // AMD_MMA_SIZE + 2 * r for r in range(8)]),
    )


@intrinsic(Opcode.WMMA12, "wmma12")
def wmma12(a: Words4, b: Words4, c: Accumulators8) -> Accumulators8:
    """AMD RDNA 4. Like `mfma`, but over 32 lanes, each holding rows 8p to 8p + 7 of `c`."""
    assert subgroup_size() == 32, "this MMA instruction requires a sub-group size of 32"
    return cast(
        Accumulators8,
        _emulate_amd_mma(a, b, c, [lane_id() // AMD_MMA_SIZE * 8 + r for r in range(8)]),
    )


@inline
def _emulate_amd_mma(
    a: Sequence[u32], b: Sequence[u32], c: Sequence[f32], rows: list[int]
) -> list[f32]:
    """Emulate a 16 x 16 x 16 MMA with shuffles. `rows` are the rows of this lane's accumulators."""
    accumulators, row, column = list(c), list(a), list(b)
    for k in rolled(AMD_MMA_SIZE // 2):
        first_lane = k // len(a) * AMD_MMA_SIZE
        b_pair = shuffle(column[0], first_lane + lane_id() % AMD_MMA_SIZE)
        pairs = [shuffle(row[0], first_lane + i) for i in rows]
        accumulators = [
            dot2(pair, b_pair, total) for pair, total in zip(pairs, accumulators, strict=True)
        ]
        row, column = [*row[1:], row[0]], [*column[1:], column[0]]
    return accumulators
