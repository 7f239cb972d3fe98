"""Selects the grids of prefill attention, which also extends the KV cache."""

from syclone.devices import Device, Tuning
from syclone.kernels.attention.kv_cache import PagedKVCache
from syclone.kernels.attention.output import AttentionOutput
from syclone.kernels.attention.prefill.flash_attention import compute_prefill_attention
from syclone.kernels.attention.prefill.kv_blocks import select_kv_pipeline
from syclone.kernels.attention.prefill.rope_and_cache import apply_rope_and_cache
from syclone.kernels.attention.qkv import QKVProjections
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.elementwise.fusion import get_row_group_size
from syclone.kernels.matmul.tile import SubgroupTile
from syclone.lang import Buffer, Launch, i32, u32

_MAX_ROPE_THREADS = 512


def get_query_tile_size(tuning: Tuning) -> int:
    """The maximum number of rows in a query tile: adjacent batch rows of one sequence."""
    tile_height = tuning.subgroup // SubgroupTile.from_tuning(tuning).lanes_per_row
    return tuning.prefill_attention.subgroups * tuning.prefill_attention.rows_per_lane * tile_height


def launch_prefill_attention(
    device: Device,
    out: AttentionOutput,
    query_scratch: Buffer[u32],
    cache: PagedKVCache,
    qkv: QKVProjections,
    batch: BatchBuffers,
    row_count: int,
    query_tiles: Buffer[i32],
) -> list[Launch]:
    """The RoPE and cache-write kernel, followed by the attention kernel.

    `query_tiles` has shape [tile, (first row, row count)]. `query_scratch` needs
    `row_count * query_head_count * head_words` words.
    """
    tuning, config = device.tuning, cache.config
    pipeline = select_kv_pipeline(device, config)
    rope_threads = min(
        _MAX_ROPE_THREADS,
        get_row_group_size(device, 2 * config.query_head_count * config.head_words),
    )
    thread_count = (
        get_query_tile_size(tuning)
        // tuning.prefill_attention.rows_per_lane
        * pipeline.tile.lanes_per_row
    )
    value_split_count = config.head_words // pipeline.value_words
    grid = value_split_count * config.query_head_count, query_tiles.size // 2
    return [
        apply_rope_and_cache.over(row_count, rope_threads)(query_scratch, cache, qkv, batch),
        compute_prefill_attention.over(grid, thread_count)(
            out,
            query_scratch,
            cache,
            batch,
            query_tiles,
            pipeline,
            tuning.prefill_attention.rows_per_lane,
        ),
    ]
