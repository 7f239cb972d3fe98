"""Matmul with quantized weights through a vendor BLAS library, one dequantized chunk at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from syclone.devices import Device, Gemm, GraphNode
from syclone.devices.device import INTEGER_WEIGHTS
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.parameters import Linear
from syclone.graph.quantized_weights import WeightShard
from syclone.graph.scratch import Scratch
from syclone.kernels.constants import QUANT_GROUP_SIZE
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.quant.activations import FloatActivations
from syclone.kernels.quant.dequantize import INTEGER_WEIGHT_BITS, IntegerWeights, launch_dequantize
from syclone.kernels.quant.repack import WeightLayout, WeightMatrix
from syclone.lang import Buffer, u16, u32
from syclone.utils.math import ceil_div, round_up

_CHUNK_ROW_MULTIPLE = 256
"""Chunks end at multiples of this many rows, which suits syclone's tiles and the libraries'."""


class _RowRange(NamedTuple):
    matrix: WeightMatrix
    first_row: int
    row_count: int


def get_blas_operand(
    memory: DeviceMemoryPlan, key: Scratch, linear: Linear, row_count: int
) -> FloatActivations:
    """Return scratch [row_count, linear.cols] in the BLAS library's layout and precision."""
    device = memory.device
    assert device.blas_library
    fp16, layout = device.blas_library.half, WeightLayout.from_tuning(device.tuning)
    width = layout.get_padded_width(linear.cols)
    data = memory.get_scratch(key, u32, row_count * width // (2 if fp16 else 1))
    # Integer weights that share a scale must stay contiguous.
    return FloatActivations(
        data, width, 1 if INTEGER_WEIGHTS in device.features else layout.lanes_per_row, fp16
    )


def build_blas_matmul(
    memory: DeviceMemoryPlan,
    out: RowBuffer,
    activations: Buffer[Any],
    linear: Linear,
    token_count: int,
) -> list[GraphNode]:
    """Return nodes that dequantize each chunk of `linear` and multiply `activations` by it.

    `activations` is [token_count, linear.cols], from `get_blas_operand`.
    """
    device, shards = memory.device, memory.get_weight_shards(linear)
    width = WeightLayout.from_tuning(device.tuning).get_padded_width(linear.cols)
    chunk_count = ceil_div(linear.rows * width, device.tuning.gemm.dequant_chunk_weights)
    max_rows = round_up(ceil_div(linear.rows, chunk_count), _CHUNK_ROW_MULTIPLE)
    chunk = get_blas_operand(memory, Scratch.DEQUANT_CHUNK, linear, min(max_rows, linear.rows))
    nodes: list[GraphNode] = []
    for start, ranges in _split_into_chunks(shards, max_rows):
        chunk_rows = sum(row_range.row_count for row_range in ranges)
        buffers = out.values.slice(start), activations, chunk.data
        gemm = Gemm(*buffers, token_count, chunk_rows, width, out.stride, chunk.is_fp16)
        matrices = [row_range.matrix for row_range in ranges]
        gemm, destination = _try_integer_gemm(device, gemm, matrices) or (gemm, chunk)
        offset = 0
        for row_range in ranges:
            nodes.append(launch_dequantize(device, destination, offset, *row_range))
            offset += row_range.row_count
        nodes.append(gemm)
    return nodes


def _try_integer_gemm(
    device: Device, gemm: Gemm, matrices: list[WeightMatrix]
) -> tuple[Gemm, FloatActivations | IntegerWeights] | None:
    """Return `gemm` with integer weights in the same buffer, if that is lossless and supported."""
    bit_widths = [INTEGER_WEIGHT_BITS.get(repr(matrix.format), 0) for matrix in matrices]
    if INTEGER_WEIGHTS not in device.features or not all(bit_widths):
        return None
    bits, group_count = max(bit_widths), gemm.n * gemm.k // QUANT_GROUP_SIZE
    scales = gemm.b.slice(group_count * bits).view(u16)
    gemm = replace(gemm, scales=scales, bits=bits)
    weights = IntegerWeights(gemm.b, scales, gemm.k, gemm.n, bits)
    return (
        (gemm, weights) if device.blas_library and device.blas_library.supports_gemm(gemm) else None
    )


def _split_into_chunks(
    shards: list[WeightShard], max_rows: int
) -> Iterator[tuple[int, list[_RowRange]]]:
    """Yield the first row and the row ranges of each chunk of at most `max_rows` rows."""
    ranges: list[_RowRange] = []
    start = chunk_rows = 0
    for _, matrix in shards:
        first_row = 0
        while first_row < matrix.row_count:
            available, remaining = max_rows - chunk_rows, matrix.row_count - first_row
            aligned = available - available % _CHUNK_ROW_MULTIPLE
            if row_count := (remaining if remaining <= available else aligned):
                ranges.append(_RowRange(matrix, first_row, row_count))
                first_row, chunk_rows = first_row + row_count, chunk_rows + row_count
            else:
                yield start, ranges
                ranges, start, chunk_rows = [], start + chunk_rows, 0
    yield start, ranges
