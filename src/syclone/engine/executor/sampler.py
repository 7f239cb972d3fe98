"""The host side of on-device sampling."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device, GraphNode
from syclone.engine.executor.batch_builder import get_metadata_layout
from syclone.engine.executor.buckets import BatchBucket
from syclone.engine.executor.buffers import SAMPLE_WORDS, RunnerBuffers
from syclone.engine.scheduled_batch import PendingSamples, Sample
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.constants import MAX_TOP_LOGPROBS
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.sampling.logits_processors import (
    BITMASK_OFFSET,
    LOGIT_BIAS_DTYPE,
    SAMPLE_DTYPE,
    SAMPLING_RECORD_DTYPE,
    SamplerInputs,
)
from syclone.kernels.sampling.record import SamplingRecord
from syclone.kernels.sampling.sampler import launch_sampler
from syclone.lang import Buffer, i32


class Sampler:
    """Builds the sampling launches of each graph, uploads their inputs and reads the samples."""

    def __init__(self, device: Device, buffers: RunnerBuffers) -> None:
        self._device, self._buffers = device, buffers
        self._nodes: dict[BatchBucket, list[GraphNode]] = {}
        self._resampling_graphs: dict[BatchBucket, Callable[[], None]] = {}

    def build_nodes(
        self, bucket: BatchBucket, logits: RowBuffer, batch: BatchBuffers
    ) -> list[GraphNode]:
        """Return the launches that sample from `logits`, and keep them for `resample_masked`."""
        buffers, row_count = self._buffers, bucket.output_count
        launches = launch_sampler(
            self._device,
            buffers.get_samples(),
            buffers.get_sampler_workspace(row_count),
            logits,
            SamplerInputs(self._get_records_buffer(bucket), buffers.get_logits_processors()),
            batch,
            row_count,
            buffers.get_top_logprobs(),
        )
        self._nodes[bucket] = [*launches]
        return self._nodes[bucket]

    def write_logit_bias(self, slot: int, logit_bias: Mapping[int, float]) -> None:
        entries = np.array(list(logit_bias.items()), LOGIT_BIAS_DTYPE)
        self._device.upload_async(self._buffers.get_logits_processors(slot), entries)

    def resample_masked(
        self,
        bucket: BatchBucket,
        records: Sequence[SamplingRecord],
        masks: Mapping[int, NDArray[np.int32]],
    ) -> None:
        """Sample the last batch again with grammar `masks`, which are keyed by output row.

        This replays the same sampling kernels, so grammars need no forward graph of their own.
        """
        masked_records = np.array(records, SAMPLING_RECORD_DTYPE)
        masked_records["masked"][list(masks)] = 1
        for row, mask in masks.items():
            processor = self._buffers.get_logits_processors(records[row].sequence_slot)
            self._device.upload_async(processor.slice(BITMASK_OFFSET), mask)
        self._device.upload_async(self._get_records_buffer(bucket), masked_records)
        if bucket not in self._resampling_graphs:
            self._resampling_graphs[bucket] = self._device.record(self._nodes[bucket])
        self._resampling_graphs[bucket]()

    def download_samples_async(self, records: Sequence[SamplingRecord]) -> PendingSamples:
        """Enqueue the download of the last batch's samples, one per record."""
        device, buffers, word_count = self._device, self._buffers, SAMPLE_WORDS * len(records)
        wait_for_results = device.download_async(buffers.get_samples().slice(0, word_count))
        if not any(record.top_logprobs for record in records):
            return lambda: [
                Sample(*pair) for pair in wait_for_results().view(SAMPLE_DTYPE).tolist()
            ]
        wait_for_top = device.download_async(
            buffers.get_top_logprobs().slice(0, MAX_TOP_LOGPROBS * word_count)
        )

        def wait_for_samples() -> list[Sample]:
            results = wait_for_results().view(SAMPLE_DTYPE).tolist()
            top_logprobs: NDArray[Any] = (
                wait_for_top().view(SAMPLE_DTYPE).reshape(-1, MAX_TOP_LOGPROBS)
            )
            return [
                Sample(token, logprob, top_logprobs[row, : records[row].top_logprobs].tolist())
                for row, (token, logprob) in enumerate(results)
            ]

        return wait_for_samples

    def _get_records_buffer(self, bucket: BatchBucket) -> Buffer[i32]:
        section = get_metadata_layout(bucket).sampling_records
        return self._buffers.get_metadata_section(bucket, section)
