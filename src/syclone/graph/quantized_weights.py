"""Partitioning of a `Linear` into device matrices that keep the file's quantization type."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.graph.parameters import Linear
from syclone.kernels.quant.repack import (
    WeightLayout,
    WeightMatrix,
    WeightUploader,
    get_repacked_bytes,
)
from syclone.kernels.quant.types import WEIGHT_FORMATS
from syclone.lang import Buffer, u32

_SHARD_ROW_MULTIPLE = 128
"""A tensor that exceeds the allocation limit is split at multiples of this many rows."""

type WeightShard = tuple[int, WeightMatrix]
"""The index of a row of a `Linear`, and the matrix that holds consecutive rows from there."""


def plan_shards(linear: Linear, layout: WeightLayout, max_bytes: int) -> Iterator[WeightShard]:
    """Yield an unallocated shard per run of same-type tensors, or several if over `max_bytes`.

    A stack of experts is never split, and holds several tensors only if they are interleaved.
    """
    first_row = 0
    one_per_tensor = linear.expert_count > 1 and not linear.interleaved
    runs = groupby(linear.tensors, lambda tensor: (tensor.type, one_per_tensor and tensor.name))
    for (type_name, _), tensors in runs:
        format = WEIGHT_FORMATS[type_name]
        end_row = first_row + sum(tensor.shape[-2] for tensor in tensors)
        block_bytes = get_repacked_bytes(format, _SHARD_ROW_MULTIPLE, linear.cols, layout)
        max_rows = max(1, max_bytes // block_bytes) * _SHARD_ROW_MULTIPLE
        while first_row < end_row:
            row_count = min(end_row - first_row, max_rows if linear.expert_count == 1 else end_row)
            shape = row_count * linear.expert_count, linear.cols, layout
            data: Buffer[u32] = Buffer(u32, None, get_repacked_bytes(format, *shape) // 4)
            yield first_row, WeightMatrix(format, *shape, data)
            first_row += row_count


def upload_tensor(
    uploader: WeightUploader, linear: Linear, tensor_index: int, shards: list[WeightShard]
) -> None:
    """Upload `linear.tensors[tensor_index]` to its rows of the allocated `shards`."""
    tensor = linear.tensors[tensor_index]
    rows = tensor.data.reshape(linear.expert_count * tensor.shape[-2], -1)
    if linear.interleaved and len(linear.tensors) == 1:
        for i, half in enumerate(np.split(rows, 2 * linear.expert_count)):
            _upload_rows(uploader, half, shards, i // 2 * linear.rows + i % 2, 2)
    elif linear.interleaved:
        _upload_rows(uploader, rows, shards, tensor_index, 2)
    elif linear.expert_count > 1:
        uploader.upload_rows(rows, shards[tensor_index][1])
    else:
        start = sum(earlier.shape[0] for earlier in linear.tensors[:tensor_index])
        _upload_rows(uploader, rows, shards, start, 1)


def _upload_rows(
    uploader: WeightUploader, rows: NDArray[Any], shards: list[WeightShard], start: int, stride: int
) -> None:
    """Upload `rows[r]` as row `start + r * stride` of the linear layer."""
    for first_row, matrix in shards:
        bounds = first_row, first_row + matrix.row_count
        low, high = (max(0, -((start - bound) // stride)) for bound in bounds)
        uploader.upload_rows(rows[low:high], matrix, start + low * stride - first_row, stride)
