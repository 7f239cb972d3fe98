"""Compare a device's MMA instruction with NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device
from syclone.errors import DeviceError
from syclone.kernels.common import make_zeros
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.matmul.tile import SubgroupTile
from syclone.lang import Buffer, Launch, barrier, f32, group_size, kernel, local, thread_id, u32
from syclone.probe.check import Check

_ROWS_PER_LANE = 2
"""Rows of `a` per lane."""
_SIZE = 64
"""The k and n dimensions."""


def build_mma_checks(device: Device) -> list[Check]:
    intrinsic = device.tuning.mma_intrinsic
    if intrinsic is None or intrinsic not in device.target.native:
        return []
    tile, rng = SubgroupTile.from_tuning(device.tuning), np.random.default_rng(0)
    # Sums of small integers are exact in any order.
    a = rng.integers(-8, 9, (_ROWS_PER_LANE * device.tuning.subgroup // tile.lanes_per_row, _SIZE))
    b = rng.integers(-8, 9, (_SIZE, _SIZE))
    launch, out = build_tile_matmul(device, tile, a, b)

    def verify_matmul() -> None:
        if not np.array_equal(device.download(out), (a @ b.T).ravel()):
            raise DeviceError(f"its {intrinsic} instruction gave wrong results")

    return [Check(intrinsic, device, [launch], verify_matmul)]


def build_tile_matmul(
    device: Device, tile: SubgroupTile, a: NDArray[Any], b: NDArray[Any]
) -> tuple[Launch, Buffer[f32]]:
    """Return a launch of one sub-group that computes `a @ b.T` in fp16, and its output."""
    (rows, inner), columns = a.shape, len(b)
    out = device.alloc(f32, rows * columns)
    a_words, b_words = (device.put(u32, x.astype(np.float16)) for x in (a, b))
    launch = tile_matmul.over(1, device.tuning.subgroup)
    return launch(out, a_words, b_words, tile, rows, inner // 2, columns), out


@kernel
def tile_matmul(
    out: Buffer[f32],
    a: Buffer[u32],
    b: Buffer[u32],
    tile: SubgroupTile,
    rows: int,
    words: int,
    columns: int,
) -> None:
    stride = tile.get_b_stride(words)
    lane_rows = [tile.get_row(r) for r in range(rows // tile.rows_per_subgroup)]
    b_tile = local(u32, columns * stride)
    for index in range(thread_id(), columns * words, group_size()):
        b_tile[index // words * stride + index % words] = b[index]
    barrier()
    offsets = [
        tile.get_column(n) // 2 for n in range(0, 2 * words // tile.lanes_per_row, VECTOR_WIDTH)
    ]
    a_fragments = [
        [x for offset in offsets for x in a.load(row * words + offset, VECTOR_WIDTH // 2)]
        for row in lane_rows
    ]
    accumulators = tile.multiply_accumulate(
        [make_zeros(columns // tile.lanes_per_row)] * len(lane_rows), a_fragments, b_tile, stride
    )
    for row, values in zip(lane_rows, accumulators, strict=True):
        for n in range(0, len(values), VECTOR_WIDTH):
            out.store(row * columns + tile.get_column(n), values[n : n + VECTOR_WIDTH])
