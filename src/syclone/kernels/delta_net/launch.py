"""Selects the kernels and grids of a Gated DeltaNet layer, for decode and for chunked prefill."""

import math

from syclone.devices import Device
from syclone.kernels.constants import DELTA_CHUNK_SIZE
from syclone.kernels.delta_net.causal_conv import apply_causal_conv
from syclone.kernels.delta_net.chunked import ChunkRecords, prepare_chunks, scan_chunks
from syclone.kernels.delta_net.operands import DeltaNetInputs, RecurrentStateCache
from syclone.kernels.delta_net.recurrent import apply_delta_rule_step
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.matmul.tile import SubgroupTile
from syclone.lang import Buffer, Launch, f32, u32
from syclone.utils.math import ceil_div

_MAX_THREADS = 128
_DECODE_ROWS_PER_LANE = 2
"""The number of rows of a state matrix that a lane holds in decode."""


def get_delta_net_scratch_words(device: Device, states: RecurrentStateCache) -> int:
    """The size of the `scratch` buffer of `launch_delta_net`, in words. Decode needs none."""
    records = ChunkRecords(
        Buffer(u32, None), states.config, SubgroupTile.from_tuning(device.tuning)
    )
    return states.chunk_count * states.config.value_head_count * records.record_words


def launch_delta_net(
    device: Device,
    out: RowBuffer,
    scratch: Buffer[u32],
    inputs: DeltaNetInputs,
    conv_weights: Buffer[f32],
    states: RecurrentStateCache,
    row_count: int,
) -> list[Launch]:
    """Convolve `inputs.projected` into `inputs.convolved`, then run the recurrence over it.

    `conv_weights` is [channel, conv_kernel_size], and `out` is [row, value head * head_dim].
    """
    config, thread_count = states.config, min(device.tuning.threads, _MAX_THREADS)
    chunk_count = states.chunk_count if states.chunks else row_count
    launch = apply_causal_conv.over(
        (ceil_div(config.conv_channel_count, thread_count), chunk_count), thread_count
    )
    convolution = launch(inputs.convolved, inputs.projected, conv_weights, states)
    if states.chunks:
        return [convolution, *_launch_chunked(device, out, scratch, inputs, states)]
    lanes_per_head = config.get_lanes_per_head(device.tuning.subgroup)
    threads_per_state = config.head_dim // _DECODE_ROWS_PER_LANE * lanes_per_head
    thread_count = math.gcd(thread_count, threads_per_state)
    grid = threads_per_state // thread_count, config.value_head_count, row_count
    step = apply_delta_rule_step.over(grid, thread_count)
    return [convolution, step(out, inputs, states, _DECODE_ROWS_PER_LANE)]


def _launch_chunked(
    device: Device,
    out: RowBuffer,
    scratch: Buffer[u32],
    inputs: DeltaNetInputs,
    states: RecurrentStateCache,
) -> list[Launch]:
    tuning, config = device.tuning, states.config
    records = ChunkRecords(scratch, config, SubgroupTile.from_tuning(tuning))
    rows_per_subgroup = (
        tuning.prefill_attention.rows_per_lane * tuning.subgroup // records.tile.lanes_per_row
    )
    prepare_subgroups = math.gcd(
        tuning.prefill_attention.subgroups, 2 * DELTA_CHUNK_SIZE // rows_per_subgroup
    )
    scan_subgroups = math.gcd(
        tuning.prefill_attention.subgroups, config.head_dim // rows_per_subgroup
    )
    grid = config.value_head_count, states.chunk_count
    value_block_count = config.head_dim // rows_per_subgroup // scan_subgroups
    prepare = prepare_chunks.over(grid, prepare_subgroups * tuning.subgroup)
    scan = scan_chunks.over((value_block_count, *grid), scan_subgroups * tuning.subgroup)
    has_async_copy = "async_copy" in device.target.native
    fits_two_stages = 2 * 4 * records.record_words <= device.info.local_memory
    stage_count = 2 if has_async_copy and fits_two_stages else 1
    return [
        prepare(records, inputs, states, tuning.prefill_attention.rows_per_lane),
        scan(out, records, inputs, states, tuning.prefill_attention.rows_per_lane, stage_count),
    ]
