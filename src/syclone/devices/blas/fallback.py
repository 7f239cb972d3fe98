"""A simple kernel for a `Gemm` that no BLAS library supports."""

from typing import Any

from syclone.devices.gemm import Gemm
from syclone.lang import (
    Buffer,
    Launch,
    f32,
    group_id,
    i32,
    inline,
    kernel,
    lane_id,
    pack_halves,
    subgroup_size,
    subgroup_sum,
    u16,
    unpack_halves,
)
from syclone.utils.math import ceil_div

_TILE_SIZE = 4
"""A sub-group computes a square output tile, with its lanes along the k axis."""


def launch_fallback_gemm(gemm: Gemm, subgroup: int) -> Launch:
    assert gemm.scales is None, "integer weights require a library that supports them"
    a, b = (x.view(u16 if gemm.half else f32) for x in (gemm.a, gemm.b))
    out = gemm.out.view(u16 if gemm.half_out else f32)
    grid = ceil_div(gemm.n, _TILE_SIZE), ceil_div(gemm.m, _TILE_SIZE), gemm.batch
    return fallback_gemm.over(grid, subgroup)(out, a, b, gemm.m, gemm.n, gemm.k, gemm.stride)


@inline
def _load_element(matrix: Buffer[Any], index: i32) -> f32:
    return unpack_halves(matrix[index])[0] if matrix.dtype.size == 2 else f32(matrix[index])


@kernel
def fallback_gemm(
    out: Buffer[Any], a: Buffer[Any], b: Buffer[Any], m: i32, n: i32, k: i32, stride: i32
) -> None:
    # Out-of-range indices are clamped, so they recompute the last row or column.
    rows = [group_id(2) * m + min(_TILE_SIZE * group_id(1) + i, m - 1) for i in range(_TILE_SIZE)]
    columns = [min(_TILE_SIZE * group_id(0) + i, n - 1) for i in range(_TILE_SIZE)]
    accumulators = [[f32(0)] * _TILE_SIZE] * _TILE_SIZE
    for index in range(lane_id(), k, subgroup_size()):
        a_values = [_load_element(a, row * k + index) for row in rows]
        b_values = [_load_element(b, (group_id(2) * n + column) * k + index) for column in columns]
        accumulators = [
            [accumulators[i][j] + x * y for j, y in enumerate(b_values)]
            for i, x in enumerate(a_values)
        ]
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            total = subgroup_sum(accumulators[i][j])
            if lane_id() == 0:
                out[row * stride + column] = pack_halves(total, 0) if out.dtype.size == 2 else total
