"""Tile matmuls, through the portable fallback of each MMA instruction."""

import numpy as np
import pytest

from syclone.kernels.matmul.tile import SubgroupTile
from syclone.probe.mma import build_tile_matmul


def check_tile_matmul(device, rng, tile, inner, columns):
    a = rng.integers(-9, 10, (2 * device.tuning.subgroup // tile.lanes_per_row, inner))
    b = rng.integers(-9, 10, (columns, inner))
    launch, out = build_tile_matmul(device, tile, a, b)
    device.run(launch)
    np.testing.assert_array_equal(device.download(out).reshape(-1, columns), a @ b.T)


def test_tile_matmul_for_each_gpu_tuning_and_row_width(table_row, rng):
    for tile in {SubgroupTile.from_tuning(table_row.tuning, words) for words in (0, 192, 384, 768)}:
        check_tile_matmul(table_row, rng, tile, 3 * tile.k_multiple, 3 * tile.block_width)
        check_tile_matmul(table_row, rng, tile, 64, 2 * tile.block_width)


@pytest.mark.parametrize("blocks", [1, 4])
def test_tile_matmul_on_each_device(device, rng, blocks):
    tile = SubgroupTile.from_tuning(device.tuning)
    check_tile_matmul(device, rng, tile, blocks * tile.block_width, 64)
