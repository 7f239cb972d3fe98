"""Register-level vector arithmetic, packing and work-group reductions that kernels share."""

import math
from collections.abc import Callable
from typing import Any

from syclone.lang import (
    barrier,
    bitcast,
    exp2,
    f32,
    inline,
    lane_id,
    local,
    pack_halves,
    pick_bytes,
    subgroup_count,
    subgroup_id,
    subgroup_size,
    u32,
    unpack_halves,
)
from syclone.lang.intrinsics.core import reduce_lanes

LOG2_E = math.log2(math.e)
F32_LOWEST = -3e38
"""A finite substitute for -inf, because -inf minus -inf is NaN."""
F16_MAX = 65504.0
_ROUNDING_MAGIC = 1.5 * 2**23
"""Adding this to an fp32 value leaves the nearest integer in the low mantissa bits."""


def make_zeros(count: int) -> list[f32]:
    return [f32(0)] * count


def pack_f16x2(values: list[f32]) -> list[u32]:
    """Convert `values` to fp16, two per word."""
    return [pack_halves(a, b) for a, b in zip(values[::2], values[1::2], strict=True)]


def quantize_int8x4(values: list[f32], inverse_scale: f32) -> list[u32]:
    """Round `values * inverse_scale` to the nearest int8, four per word. Does not saturate."""
    words = [bitcast(x * inverse_scale + _ROUNDING_MAGIC, u32) for x in values]
    for selector in (0, 4, 0, 0), (0, 1, 4, 5):
        words = [pick_bytes(a, b, selector) for a, b in zip(words[::2], words[1::2], strict=True)]
    return words


def unpack_f16x2(words: list[u32]) -> list[f32]:
    return [x for word in words for x in unpack_halves(word)]


def transpose_f16x2(rows: list[list[u32]]) -> list[list[u32]]:
    """Transpose an fp16 matrix with an even row count: [m][n / 2] words to [n][m / 2] words."""
    return [
        [pick_bytes(a, b, selector) for a, b in zip(words[::2], words[1::2], strict=True)]
        for words in zip(*rows, strict=True)
        for selector in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def dot_vectors(a: list[f32], b: list[f32], accumulator: f32 = 0.0) -> f32:
    return sum((x * y for x, y in zip(a, b, strict=True)), accumulator)


def add_vectors(first: list[f32], *others: list[f32]) -> list[f32]:
    return [sum(terms[1:], terms[0]) for terms in zip(first, *others, strict=True)]


def scale_vector(values: list[f32], scale: f32) -> list[f32]:
    return [x * scale for x in values]


def is_nan(x: f32) -> bool:
    """Test the bit pattern, because a shader compiler may assume that comparisons see no NaN."""
    return bitcast(x, u32) & 0x7FFFFFFF > 0x7F800000


def compute_sigmoid(x: f32, slope: float = 1.0) -> f32:
    return 1.0 / (1.0 + exp2(x * (-LOG2_E * slope)))


def apply_softcap(x: f32, softcap: float) -> f32:
    """Return `softcap * tanh(x / softcap)`, or `x` if `softcap` is 0."""
    return compute_sigmoid(x, 2 / softcap) * (2 * softcap) - softcap if softcap else x


@inline
def pack_f16x2_saturated(values: list[f32]) -> list[u32]:
    """Like `pack_f16x2`, but clamp to the fp16 range instead of overflowing to infinity."""
    return pack_f16x2([max(min(x, F16_MAX), -F16_MAX) for x in values])


@inline
def _reduce_group(values: list[Any], combine: Callable[[Any, Any], Any]) -> list[Any]:
    """All-reduce each of `values` over the work-group. Every thread must call this."""
    values = [reduce_lanes(x, combine, None, 1) for x in values]
    partial_count, lane_count = subgroup_count(), min(subgroup_count(), subgroup_size())
    if partial_count == 1:
        return values
    assert partial_count.bit_count() == 1, "subgroup_count() must be a power of two"
    for i, x in enumerate(values):
        partials = local(x.dtype, partial_count)
        if lane_id() == 0:
            partials[subgroup_id()] = x
        barrier()
        reduced = partials[lane_id() % lane_count]
        for start in range(lane_count, partial_count, lane_count):
            reduced = combine(reduced, partials[start + lane_id()])
        values[i] = reduce_lanes(reduced, combine, lane_count, 1)
    barrier()  # If the caller loops, its next iteration overwrites `partials`.
    return values


@inline
def group_sum(*values: Any) -> list[Any]:
    """The work-group counterpart of `subgroup_sum`, for each of `values`."""
    return _reduce_group(list(values), lambda a, b: a + b)


@inline
def group_max(*values: Any) -> list[Any]:
    """The work-group counterpart of `subgroup_max`, for each of `values`."""
    return _reduce_group(list(values), max)
