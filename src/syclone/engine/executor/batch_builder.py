"""Pack scheduled chunks into batch metadata: the one i32 array that is uploaded for each step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from syclone.engine.executor.buckets import BatchBucket, BucketPolicy
from syclone.engine.scheduled_batch import ScheduledChunk
from syclone.kernels.attention.prefill.launch import get_query_tile_size
from syclone.kernels.constants import DELTA_CHUNK_SIZE
from syclone.kernels.sampling.logits_processors import SAMPLING_RECORD_DTYPE
from syclone.kernels.sampling.record import SamplingRecord
from syclone.utils.math import round_up

_SECTION_ALIGNMENT = 4
"""In words, as vector loads require."""


class MetadataLayout(NamedTuple):
    """The word range of each section of the batch metadata."""

    rows: slice
    """(sequence offset, position) per token. The position is -1 in padding rows."""
    query_tiles: slice
    """(first row, row count) per prefill query tile."""
    logit_indices: slice
    """The row of each output."""
    sampling_records: slice
    """One `SamplingRecord` per output."""
    recurrent_chunks: slice
    """(first row, row count, length of the scheduled chunk that starts here or 0, 0) per chunk."""
    output_rows: slice
    """The entry of `rows` for each output, if the bucket selects output rows."""

    @property
    def word_count(self) -> int:
        return int(self.output_rows.stop)


@functools.cache
def get_metadata_layout(bucket: BatchBucket) -> MetadataLayout:
    sizes = {
        "rows": 2 * bucket.token_count,
        "query_tiles": 2 * bucket.query_tile_count,
        "logit_indices": bucket.output_count,
        "sampling_records": SAMPLING_RECORD_DTYPE.itemsize // 4 * bucket.output_count,
        "recurrent_chunks": 4 * bucket.recurrent_chunk_count,
        "output_rows": 2 * bucket.output_count * bucket.selects_output_rows,
    }
    starts = accumulate((round_up(size, _SECTION_ALIGNMENT) for size in sizes.values()), initial=0)
    sections = zip(sizes.items(), starts, strict=False)
    return MetadataLayout(**{name: slice(start, start + size) for (name, size), start in sections})


class BatchInputs(NamedTuple):
    """A batch's bucket, and the unpadded contents of the sections of `MetadataLayout`."""

    bucket: BatchBucket
    rows: Sequence[int] = ()
    query_tiles: Sequence[int] = ()
    logit_indices: Sequence[int] = ()
    sampling_records: Sequence[SamplingRecord] = ()
    recurrent_chunks: Sequence[int] = ()

    def pack_metadata(self) -> NDArray[np.int32]:
        layout = get_metadata_layout(self.bucket)
        words = np.zeros(layout.word_count, np.int32)
        words[layout.rows][1::2] = words[layout.output_rows][1::2] = -1
        records = words[layout.sampling_records].view(SAMPLING_RECORD_DTYPE)
        records["position"] = -1
        records[: len(self.sampling_records)] = list(self.sampling_records)
        output_rows = []
        if self.bucket.selects_output_rows:
            output_rows = [self.rows[2 * row + i] for row in self.logit_indices for i in (0, 1)]
        for section, values in (
            (layout.rows, self.rows),
            (layout.query_tiles, self.query_tiles),
            (layout.logit_indices, self.logit_indices),
            (layout.recurrent_chunks, self.recurrent_chunks),
            (layout.output_rows, output_rows),
        ):
            if values:
                words[section.start : section.start + len(values)] = values
        return words


@dataclass(frozen=True)
class BatchBuilder:
    """Converts scheduled chunks to the inputs of one pipeline stage."""

    buckets: BucketPolicy
    sequence_stride: int
    """Distance between two sequence slots in the token buffer."""
    has_lm_head: bool
    """Whether the stage is the last one, which alone has outputs."""

    def build_inputs(self, chunks: Sequence[ScheduledChunk]) -> BatchInputs:
        rows: list[int] = []
        logit_indices, sampling_records = [], []
        row_count, max_position, needs_all_rows = 0, 0, not self.has_lm_head
        for slot, start, token_count, sampling, seed, needs_hidden_states, _ in chunks:
            sequence_offset, stop = slot * self.sequence_stride, start + token_count
            chunk_rows = [sequence_offset] * (2 * token_count)
            chunk_rows[1::2] = range(start, stop)
            rows += chunk_rows
            row_count += token_count
            max_position = max(max_position, start)
            needs_all_rows |= needs_hidden_states
            if sampling and self.has_lm_head:
                logit_indices.append(row_count - 1)
                sampling_records.append(
                    sampling.build_record(sequence_offset, stop - 1, seed, slot)
                )
        is_decode = row_count == len(chunks)
        query_tiles, recurrent_chunks = ([], []) if is_decode else self._split_into_tiles(chunks)
        bucket = self.buckets.select_bucket(
            row_count,
            output_count=len(logit_indices),
            query_tile_count=len(query_tiles) // 2,
            recurrent_chunk_count=len(recurrent_chunks) // 4,
            max_position=max_position,
        )
        if bucket.selects_output_rows and needs_all_rows:
            bucket = bucket._replace(selects_output_rows=False)
        return BatchInputs(
            bucket, rows, query_tiles, logit_indices, sampling_records, recurrent_chunks
        )

    def _split_into_tiles(self, chunks: Sequence[ScheduledChunk]) -> tuple[list[int], list[int]]:
        """Return the `query_tiles` and `recurrent_chunks` sections of a prefill batch."""
        query_tiles: list[int] = []
        recurrent_chunks: list[int] = []
        tile_size, first_row = get_query_tile_size(self.buckets.tuning), 0
        for chunk in chunks:
            count = chunk.token_count
            for i in range(0, count, tile_size):
                query_tiles += first_row + i, min(tile_size, count - i)
            if self.buckets.is_recurrent:
                for i in range(0, count, DELTA_CHUNK_SIZE):
                    recurrent_chunks += (
                        first_row + i,
                        min(DELTA_CHUNK_SIZE, count - i),
                        0 if i else count,
                        0,
                    )
            first_row += count
        return query_tiles, recurrent_chunks
