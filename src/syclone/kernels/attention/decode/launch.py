"""Selects the kernel and the grid of decode attention, which also extends the KV cache.

A work-group computes some query heads of one KV head, over the whole context or one KV split.
"""

from syclone.devices import Device
from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.attention.decode.mma import (
    MAX_HEADS_PER_GROUP,
    MmaTiling,
    compute_decode_attention_mma,
)
from syclone.kernels.attention.decode.simt import compute_decode_attention_simt
from syclone.kernels.attention.kv_cache import PagedKVCache
from syclone.kernels.attention.output import AttentionOutput
from syclone.kernels.attention.qkv import QKVProjections
from syclone.kernels.attention.split_kv import PartialResults, merge_split_kv
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import get_row_group_size
from syclone.lang import Buffer, Launch, f32
from syclone.utils.math import ceil_div

_MAX_SPLITS = 66
_SPLITS_PER_TEAM = 11
"""If a thread would merge more KV splits than this, several teams of threads divide them."""


def get_split_kv_scratch_size(device: Device, config: AttentionConfig) -> int:
    """The size of the `scratch` buffer of `launch_decode_attention`, in floats."""
    return (
        2
        * device.info.compute_unit_count
        * config.gqa_ratio
        * PartialResults.get_record_size(config)
    )


def launch_decode_attention(
    device: Device,
    out: AttentionOutput,
    scratch: Buffer[f32],
    cache: PagedKVCache,
    qkv: QKVProjections,
    batch: BatchBuffers,
    row_count: int,
    split_kv: bool,
    cache_written_in_graph: bool = False,
) -> list[Launch]:
    """The attention kernel, followed by the split-KV reduction if there are several splits.

    Set `split_kv` if a context exceeds the tuning's `max_unsplit_context`. Set
    `cache_written_in_graph` if an earlier kernel of the same graph caches the preceding tokens; the
    cache is then not prefetched before `wait_for_previous`.
    """
    config, tuning, unit_count = cache.config, device.tuning, device.info.compute_unit_count
    split_kv = (
        split_kv and not 0 < config.sliding_window <= tuning.decode_attention.max_unsplit_context
    )

    # Heads share a work-group only if the grid still fills all compute units.
    candidates = [1] + [
        n
        for n in range(2, config.gqa_ratio + 1)
        if config.gqa_ratio % n == 0
        and (split_kv or row_count * config.query_head_count // n >= unit_count)
    ]
    tiling = MmaTiling.from_device(device, config)
    heads_per_group = max(n for n in candidates if n <= MAX_HEADS_PER_GROUP)
    if not tiling or heads_per_group < tuning.decode_attention.mma_min_heads:
        tiling = None
        heads_per_group = max(n for n in candidates if n <= _get_max_simt_heads(device, config))

    head_group_count, split_count = config.query_head_count // heads_per_group, 1
    if split_kv:
        split_count = max(1, min(_MAX_SPLITS, 2 * unit_count // (head_group_count * row_count)))
    grid = split_count, head_group_count, row_count
    thread_count = tuning.decode_attention.threads
    resident_groups = tuning.decode_attention.resident_groups
    if split_count * head_group_count * row_count <= unit_count:  # One work-group per compute unit.
        if heads_per_group == 1:
            thread_count *= resident_groups
        resident_groups = 1

    partials = PartialResults(scratch, config)
    arguments = partials if split_count > 1 else out, cache, qkv, batch, heads_per_group
    if tiling:
        attention = compute_decode_attention_mma.over(grid, tiling.thread_count, resident_groups)(
            *arguments, tiling, cache_written_in_graph
        )
    else:
        attention = compute_decode_attention_simt.over(grid, thread_count, resident_groups)(
            *arguments, tuning.decode_attention.load_depth, cache_written_in_graph
        )
    if split_count == 1:
        return [attention]
    return [attention, _launch_merge(device, out, partials, split_count, row_count)]


def _launch_merge(
    device: Device, out: AttentionOutput, partials: PartialResults, split_count: int, row_count: int
) -> Launch:
    config = partials.config
    team_size = get_row_group_size(device, VECTOR_WIDTH * config.head_dim)
    max_teams = min(device.tuning.threads // team_size, ceil_div(split_count, _SPLITS_PER_TEAM))
    team_count = max(n for n in range(1, max_teams + 1) if split_count % n == 0)
    launch = merge_split_kv.over((1, config.query_head_count, row_count), team_count * team_size)
    return launch(out, partials, split_count, team_count)


def _get_max_simt_heads(device: Device, config: AttentionConfig) -> int:
    """The most heads per work-group for which the SIMT kernel has registers and local memory."""
    tuning = device.tuning
    accumulators_per_head = 2 * config.head_words // config.get_lanes_per_head(tuning.subgroup)
    records_per_head = tuning.decode_attention.threads // tuning.subgroup + 2
    bytes_per_head = 4 * PartialResults.get_record_size(config) * records_per_head
    register_limit = tuning.decode_attention.max_accumulators // accumulators_per_head
    return max(1, min(register_limit, device.info.local_memory // bytes_per_head))
