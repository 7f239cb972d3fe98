"""The causal attention kernels against NumPy, over a KV cache whose pages are shuffled."""

from dataclasses import replace

import numpy as np
import pytest
from support.buffers import GuardedMatrix
from support.numpy_reference import (
    compute_causal_attention,
    compute_relative_error,
    compute_rms_norm,
    compute_rope,
)

from syclone.devices import Device
from syclone.devices.tuning.config import update_tuning
from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.attention.decode.launch import (
    get_split_kv_scratch_size,
    launch_decode_attention,
)
from syclone.kernels.attention.kv_cache import PagedKVCache
from syclone.kernels.attention.output import AttentionOutput
from syclone.kernels.attention.prefill.launch import get_query_tile_size, launch_prefill_attention
from syclone.kernels.attention.qkv import QKVProjections
from syclone.kernels.attention.rope import RotaryEmbedding, compute_cos_sin_table
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.constants import PAGE_SIZE
from syclone.kernels.elementwise.rms_norm import RmsNormParameters
from syclone.lang import f32, i32, u32

SEQUENCE_STRIDE = 1056
ROPE_SCALE = 1.1
NORM_EPSILON = 0.1


class AttentionHarness:
    """Two sequences of random QKV projections, which the test appends to one KV cache.

    A span is `(sequence, start position, stop position)`. Each batch ends with a padding row.
    """

    def __init__(self, device: Device, rng, config: AttentionConfig, rotary_dim, all_options=False):
        """`all_options` enables NeoX-style RoPE, per-head norms, sinks and a quantized cache."""
        self.device, self.config, self.all_options = device, config, all_options
        self.sinks = rng.uniform(0.5, 2, config.query_head_count)
        self.norm_weight = rng.uniform(0.5, 2, config.head_dim)
        head_count = config.query_head_count + 2 * config.kv_head_count
        self.qkv = rng.standard_normal((2, SEQUENCE_STRIDE, head_count, config.head_dim))
        self.frequencies = (1000.0 ** (-np.arange(0, rotary_dim, 2) / rotary_dim)).astype("f4")
        page_count = 2 * SEQUENCE_STRIDE // PAGE_SIZE
        self.page_table = device.put(i32, rng.permutation(page_count).astype(np.int32))
        nans = np.full(
            page_count * PagedKVCache.get_page_words(config, all_options) * 2, np.nan, np.float16
        )
        self.cache = PagedKVCache(device.put(u32, nans), config, all_options)

    def fill_cache(self, spans):
        """Run only the kernels of prefill that write the cache."""
        *cache_launches, _ = self._build_prefill(spans)[1]
        self.device.run(*cache_launches)

    def check_prefill(self, spans):
        out, launches = self._build_prefill(spans)
        self.device.run(*launches)
        self._assert_matches_reference(out, spans)

    def check_decode(self, spans, split_kv):
        device = self.device
        out, output, arguments = self._upload_batch(spans)
        scratch = device.alloc(f32, get_split_kv_scratch_size(device, self.config))
        device.run(*launch_decode_attention(device, output, scratch, *arguments, split_kv))
        assert not out.download_values()[-1].any()
        self._assert_matches_reference(out, spans)

    def _build_prefill(self, spans) -> tuple[GuardedMatrix, list]:
        device, config = self.device, self.config
        out, output, arguments = self._upload_batch(spans)
        tile_size, first_row, tiles = get_query_tile_size(device.tuning), 0, []
        for size in (stop - start for _, start, stop in spans):
            tiles += [(first_row + i, min(tile_size, size - i)) for i in range(0, size, tile_size)]
            first_row += size
        query_tiles = device.put(i32, np.array([*tiles, (0, 0)], np.int32))
        scratch = device.alloc(u32, (first_row + 1) * config.query_head_count * config.head_words)
        return out, launch_prefill_attention(device, output, scratch, *arguments, query_tiles)

    def _upload_batch(self, spans) -> tuple[GuardedMatrix, AttentionOutput, tuple]:
        """The output matrix, its `AttentionOutput`, and the arguments that both launchers take."""
        device, config = self.device, self.config
        tokens = [(s, position) for s, start, stop in spans for position in range(start, stop)]
        row_count = len(tokens) + 1
        rows = [(sequence * SEQUENCE_STRIDE, position) for sequence, position in tokens]
        batch_rows = device.put(i32, np.array([*rows, (0, -1)], np.int32))
        batch = BatchBuffers(device.alloc(i32, 1), self.page_table, batch_rows)
        values = np.array([self.qkv[token] for token in [*tokens, (0, 0)]])
        projected = GuardedMatrix(device, values.reshape(row_count, -1))
        out = GuardedMatrix.create_unwritten(
            device, row_count, config.query_head_count * config.head_dim
        )

        cos_sin_table = GuardedMatrix.create_unwritten(
            device, row_count, 2 * config.head_words
        ).rows
        frequencies, rotary_dim = device.put(f32, self.frequencies), 2 * len(self.frequencies)
        launch = compute_cos_sin_table.over(row_count, device.tuning.subgroup)
        device.run(launch(cos_sin_table, frequencies, rotary_dim, ROPE_SCALE, batch))
        rope = RotaryEmbedding(
            cos_sin_table, config.head_dim, rotary_dim, neox_style=self.all_options
        )

        qkv, sinks = QKVProjections.from_packed_qkv(projected.rows, config, rope), None
        if self.all_options:
            norm = RmsNormParameters(device.put(f32, self.norm_weight.astype("f4")), NORM_EPSILON)
            names = "queries", "keys", "values"
            qkv = replace(qkv, **{name: replace(getattr(qkv, name), norm=norm) for name in names})
            sinks = device.put(f32, self.sinks.astype("f4"))
        return out, AttentionOutput(out.rows, sinks), (self.cache, qkv, batch, row_count)

    def _assert_matches_reference(self, out: GuardedMatrix, spans):
        expected = np.concatenate([self._compute_reference(*span) for span in spans])
        for actual_row, expected_row in zip(out.download_values(), expected, strict=False):
            assert compute_relative_error(actual_row, expected_row) < (
                2e-2 if self.all_options else 2e-3
            )

    def _compute_reference(self, sequence, start, stop) -> np.ndarray:
        config = self.config
        qkv, pair_count, sinks = self.qkv[sequence, :stop], len(self.frequencies), None
        order = np.arange(config.head_dim)
        if self.all_options:
            qkv, sinks = compute_rms_norm(qkv, self.norm_weight, NORM_EPSILON), self.sinks
            order[: 2 * pair_count] = order[: 2 * pair_count].reshape(2, pair_count).T.ravel()
        q, k, v = np.split(qkv, [config.query_head_count, -config.kv_head_count], axis=1)
        positions = np.arange(stop)
        q, k = (
            compute_rope(x[..., order], positions, self.frequencies, ROPE_SCALE) for x in (q, k)
        )
        return compute_causal_attention(
            q[start:], k, v, config.scale, config.sliding_window, config.softcap, sinks
        )


def check_prefill_and_decode(harness: AttentionHarness):
    harness.check_decode([(0, 0, 1), (1, 0, 1)], split_kv=False)
    harness.check_prefill([(0, 1, 70), (1, 1, 4)])
    harness.check_decode([(1, 4, 5), (0, 70, 71)], split_kv=False)
    harness.fill_cache([(0, 71, 1000)])
    harness.check_prefill([(1, 5, 6), (0, 1000, 1022)])
    for position in (1022, 1023, 1024):
        harness.check_decode([(0, position, position + 1)], split_kv=position != 1023)
    harness.check_decode([(1, 6, 7)], split_kv=True)


@pytest.mark.parametrize(
    ("config", "rotary_dim", "all_options"),
    [
        (AttentionConfig(6, 2, 64, 0.125), 64, False),
        (AttentionConfig(2, 2, 74, 0.1, sliding_window=37), 40, False),
        (AttentionConfig(10, 2, 84, 0.05, sliding_window=601, softcap=2.0), 20, True),
    ],
    ids=["basic", "unaligned", "all_options"],
)
def test_prefill_and_decode_share_one_cache(device, rng, config, rotary_dim, all_options):
    check_prefill_and_decode(AttentionHarness(device, rng, config, rotary_dim, all_options))


def test_sixteen_large_query_heads_share_one_kv_head(real_device, rng):
    check_prefill_and_decode(
        AttentionHarness(real_device, rng, AttentionConfig(16, 1, 256, 1 / 16), 256)
    )


@pytest.mark.thorough("sycl:cpu", "vulkan")
def test_largest_head_dim_spans_several_kv_blocks(real_device, rng):
    harness = AttentionHarness(real_device, rng, AttentionConfig(2, 1, 512, 512**-0.5), 128)
    harness.check_prefill([(0, 0, 135)])
    harness.check_decode([(0, 135, 136)], split_kv=True)


@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
def test_each_head_dim_fits_each_gpu_tuning(table_row: Device, rng, head_dim):
    harness = AttentionHarness(
        table_row, rng, AttentionConfig(6, 1, head_dim, head_dim**-0.5), head_dim
    )
    harness.check_prefill([(0, 0, 35)])
    harness.check_decode([(0, 35, 36)], split_kv=head_dim != 128)
    if table_row.tuning.mma_intrinsic:  # That was the MMA kernel, so check the SIMT kernel too.
        tuning = update_tuning(table_row.tuning, decode_attention={"mma_min_heads": 7})
        harness.device = table_row.with_tuning(tuning)
        harness.check_decode([(0, 36, 37)], split_kv=head_dim > 128)
