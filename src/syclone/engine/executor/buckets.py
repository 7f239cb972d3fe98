"""Batch buckets: the padded batch sizes that graphs are recorded for."""

from dataclasses import dataclass
from typing import NamedTuple

from syclone.devices import Tuning
from syclone.engine.config import SchedulerConfig
from syclone.kernels.attention.prefill.launch import get_query_tile_size
from syclone.kernels.constants import DELTA_CHUNK_SIZE
from syclone.utils.math import ceil_div, next_power_of_two, round_up

LOGITS_BATCH_SIZE = 32
"""Rows of logits that are computed and downloaded at a time."""


class BatchBucket(NamedTuple):
    """The key of a recorded graph. All counts include padding."""

    token_count: int
    """0 for a graph that only applies the LM head to the previous graph's hidden states."""
    query_tile_count: int = 0
    """0 for a decode batch, in which every sequence has one token."""
    recurrent_chunk_count: int = 0
    output_count: int = 0
    """Rows that need logits."""
    split_kv: bool = False
    """Whether decode attention is split over the context."""
    runs_sampler: bool = True
    selects_output_rows: bool = False
    """Whether only the output rows run through the model's cache-free layers."""


@dataclass(frozen=True)
class BucketPolicy:
    """Pads batches to a small set of buckets, so that few graphs are needed."""

    tuning: Tuning
    config: SchedulerConfig
    is_recurrent: bool

    def select_bucket(
        self,
        token_count: int,
        *,
        output_count: int,
        query_tile_count: int = 0,
        recurrent_chunk_count: int = 0,
        max_position: int = 0,
    ) -> BatchBucket:
        """Return the bucket for a batch whose chunks start at positions up to `max_position`."""
        is_prefill = query_tile_count > 0
        if is_prefill:
            tile_size = get_query_tile_size(self.tuning)
            query_tile_count = self._pad_tile_count(query_tile_count, tile_size, token_count)
        if recurrent_chunk_count:
            recurrent_chunk_count = self._pad_tile_count(
                recurrent_chunk_count, DELTA_CHUNK_SIZE, token_count
            )
        is_long_context = max_position >= self.tuning.decode_attention.max_unsplit_context
        return BatchBucket(
            self.pad_row_count(token_count),
            query_tile_count,
            recurrent_chunk_count,
            output_count and self.pad_row_count(output_count),
            split_kv=is_long_context and not is_prefill,
            selects_output_rows=is_prefill,
        )

    def list_warm_up_buckets(self) -> list[BatchBucket]:
        """Buckets for any single prompt or embedding, any decode batch, and full mixed batches."""
        config = self.config
        token_counts, sequence_counts = (
            {self.pad_row_count(count) for count in range(1, limit + 1)}
            for limit in (config.max_batch_tokens, config.max_sequences)
        )
        decode = [
            self.select_bucket(count, output_count=count, max_position=position)
            for count in sequence_counts
            for position in (0, config.context_length - 1)
        ]
        prefill = [
            self.select_bucket(
                count, output_count=1, query_tile_count=1, recurrent_chunk_count=self.is_recurrent
            )
            for count in sorted(token_counts - {1})
        ]
        mixed = [
            largest._replace(output_count=count)
            for largest in prefill[-1:]
            for count in (0, *sequence_counts)
        ]
        embedding = [b._replace(output_count=0, selects_output_rows=False) for b in prefill]
        return decode + mixed + prefill + embedding

    def list_worst_case_buckets(self) -> list[BatchBucket]:
        """Buckets that together need the maximum size of every buffer."""
        tuning = self.tuning
        token_count = self.pad_row_count(self.config.max_batch_tokens)
        output_count = self.pad_row_count(self.config.max_sequences)
        query_tile_count, recurrent_chunk_count = (
            self._pad_tile_count(ceil_div(token_count, size) + output_count, size, token_count)
            for size in (get_query_tile_size(tuning), DELTA_CHUNK_SIZE)
        )
        largest = BatchBucket(
            token_count, query_tile_count, recurrent_chunk_count * self.is_recurrent, output_count
        )
        logits_only = self.select_logits_bucket(LOGITS_BATCH_SIZE)
        # Each matmul path has its own scratch buffers, which peak just below the next path's
        # threshold.
        max_output_count = max(output_count, logits_only.output_count)
        peak_counts = {
            max(count for count in range(1, threshold) if self.pad_row_count(count) == count)
            for threshold in (2, tuning.gemm.min_tokens, tuning.gemm.blas_min_tokens)
            if threshold <= max(token_count, max_output_count)
        }
        decode = [
            BatchBucket(count, output_count=min(count, max_output_count), split_kv=True)
            for count in {output_count, *peak_counts}
        ]
        return [largest, largest._replace(selects_output_rows=True), logits_only, *decode]

    def select_logits_bucket(self, row_count: int) -> BatchBucket:
        """Return the bucket that applies the LM head to `row_count` rows of the previous batch."""
        return BatchBucket(0, output_count=self.pad_row_count(row_count), runs_sampler=False)

    def pad_row_count(self, row_count: int) -> int:
        step = self.tuning.batch_alignment
        if row_count <= step:
            return next_power_of_two(row_count)
        return round_up(row_count, max(step, next_power_of_two(row_count) // 16))

    def _pad_tile_count(self, tile_count: int, tile_size: int, token_count: int) -> int:
        """Pad the number of query tiles or recurrent chunks, of up to `tile_size` rows each."""
        single_sequence_count = ceil_div(self.pad_row_count(token_count), tile_size)
        if tile_count <= single_sequence_count:
            return single_sequence_count
        return single_sequence_count + next_power_of_two(tile_count - single_sequence_count)
