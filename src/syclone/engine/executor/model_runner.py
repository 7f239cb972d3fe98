"""Run a range of decoder blocks on one device, by replaying one recorded graph per bucket."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device, GraphNode
from syclone.engine.config import SchedulerConfig
from syclone.engine.executor.batch_builder import BatchBuilder, BatchInputs
from syclone.engine.executor.buckets import LOGITS_BATCH_SIZE, BatchBucket, BucketPolicy
from syclone.engine.executor.buffers import RunnerBuffers
from syclone.engine.executor.forward_graph import build_forward_graph
from syclone.engine.executor.sampler import Sampler
from syclone.engine.scheduled_batch import MaskProvider, PendingSamples, Sample, ScheduledBatch
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.parameters import RmsNorm
from syclone.models.decoder import DecoderModel


class ModelRunner:
    """One pipeline stage. The first stage embeds the tokens, and the last one samples.

    Construction only sizes the `memory_plan`, which must be allocated before a batch is executed.
    """

    def __init__(
        self, device: Device, decoder: DecoderModel, config: SchedulerConfig, blocks: range
    ) -> None:
        self.device, self.decoder, self.config, self.blocks = device, decoder, config, blocks
        self.memory_plan = DeviceMemoryPlan(device, config.get_cache_config(decoder))
        self._has_lm_head = blocks.stop == len(decoder.blocks)
        self._buckets = BucketPolicy(device.tuning, config, decoder.is_recurrent)
        max_outputs = self._buckets.pad_row_count(config.max_sequences)
        self._buffers = RunnerBuffers(self.memory_plan, decoder, config, max_outputs)
        self._batch_builder = BatchBuilder(
            self._buckets, self._buffers.sequence_stride, self._has_lm_head
        )
        self._sampler = Sampler(device, self._buffers)
        self._graphs: dict[BatchBucket, Callable[[], None]] = {}
        for bucket in self._buckets.list_worst_case_buckets():
            self._build_graph(self._adapt_bucket(bucket))

    @property
    def required_bytes(self) -> int:
        """Total size of the weights, cache and scratch buffers."""
        return sum(self.memory_plan.get_required_bytes().values())

    @property
    def matmul_name(self) -> str:
        """The BLAS library that the largest batches use, or `builtin`."""
        token_count = self._buckets.pad_row_count(self.config.max_batch_tokens)
        uses_library = token_count >= self.device.tuning.gemm.blas_min_tokens
        return self.device.matmul_name if uses_library else "builtin"

    def warm_up(self) -> None:
        """Record the graphs of the common buckets. The other buckets then need no new kernel."""
        self._record_graphs(map(self._adapt_bucket, self._buckets.list_warm_up_buckets()))

    def execute_batch(
        self, batch: ScheduledBatch, get_masks: MaskProvider | None = None
    ) -> PendingSamples:
        """Enqueue `batch`. `get_masks` is called once the forward pass has been enqueued."""
        self._apply_updates(batch)
        inputs = self._batch_builder.build_inputs(batch.chunks)
        if inputs.bucket not in self._graphs:
            # One compilation for this step and the next is faster than two.
            self._record_graphs([inputs.bucket, *self._predict_decode_bucket(batch)])
        self._replay_graph(inputs)
        if not inputs.sampling_records:
            return self._enqueue_fence(inputs.bucket)
        if get_masks and (masks := get_masks()):
            self._sampler.resample_masked(inputs.bucket, inputs.sampling_records, masks)
        return self._sampler.download_samples_async(inputs.sampling_records)

    def write_tokens(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        self.device.upload_async(
            self._buffers.get_tokens(slot, position), np.asarray(tokens, np.int32)
        )

    def read_residual(self, row_count: int) -> NDArray[np.float32]:
        """Download the last batch's residual stream, for the next stage."""
        return self.device.download(self._buffers.get_residual(range(row_count)))

    def write_residual(self, row_count: int, values: NDArray[np.float32]) -> None:
        self.device.upload_async(self._buffers.get_residual(range(row_count)), values)

    def download_hidden_states_async(self, rows: range) -> Callable[[], NDArray[np.float32]]:
        """Enqueue the download of `rows` of the last batch.

        The returned function waits for it and applies the final norm, giving an array of shape
        (len(rows), hidden_size).
        """
        wait_for_residual = self.device.download_async(self._buffers.get_residual(rows))
        hidden_size, norm = self.decoder.hidden_size, self.decoder.final_norm
        return lambda: _apply_rms_norm(
            wait_for_residual().reshape(len(rows), -1)[:, :hidden_size], norm
        )

    def read_logits(self, rows: range, out: NDArray[np.float32]) -> None:
        """Compute the logits of `rows` of the last batch into `out[: len(rows)]`."""
        for start in range(0, len(rows), LOGITS_BATCH_SIZE):
            indices = list(rows[start : start + LOGITS_BATCH_SIZE])
            bucket = self._buckets.select_logits_bucket(len(indices))
            self._replay_graph(BatchInputs(bucket, logit_indices=indices))
            logits = self.device.download(self._buffers.get_logits(len(indices)))
            out[start : start + len(indices)] = logits.reshape(len(indices), -1)[:, : out.shape[1]]

    def _apply_updates(self, batch: ScheduledBatch) -> None:
        for slot, tokens, logit_bias in batch.slot_assignments:
            self.write_tokens(slot, 0, tokens)
            if logit_bias and self._has_lm_head:
                self._sampler.write_logit_bias(slot, logit_bias)
        for table, slot, start, entries in batch.page_table_updates:
            destination = self._buffers.get_page_table(table, slot, start)
            self.device.upload_async(destination, np.array(entries, np.int32))

    def _replay_graph(self, inputs: BatchInputs) -> None:
        bucket = inputs.bucket
        if bucket not in self._graphs:
            self._record_graphs([bucket])
        self.device.upload_async(self._buffers.get_metadata(bucket), inputs.pack_metadata())
        self._graphs[bucket]()

    def _enqueue_fence(self, bucket: BatchBucket) -> PendingSamples:
        """Return a function that waits for the batch just enqueued, which has no samples.

        Without the wait, all chunks of a long prompt would be enqueued at once, and neither a
        cancellation nor another request could take effect before the last one.
        """
        wait_for_download = self.device.download_async(
            self._buffers.get_metadata(bucket).slice(0, 1)
        )

        def wait_for_batch() -> list[Sample]:
            wait_for_download()
            return []

        return wait_for_batch

    def _predict_decode_bucket(self, batch: ScheduledBatch) -> list[BatchBucket]:
        """Return the bucket of the decode step that may follow `batch`, or [] if none can."""
        ends = [chunk.start + chunk.token_count for chunk in batch.chunks if chunk.may_continue]
        if not ends:
            return []
        count = len(ends)
        bucket = self._buckets.select_bucket(count, output_count=count, max_position=max(ends))
        return [self._adapt_bucket(bucket)]

    def _record_graphs(self, buckets: Iterable[BatchBucket]) -> None:
        """Record the graphs of those `buckets` that have none, compiling their kernels together."""
        graphs = {bucket: self._build_graph(bucket) for bucket in {*buckets} - self._graphs.keys()}
        self.device.compile_kernels([node for nodes in graphs.values() for node in nodes])
        self._graphs |= {bucket: self.device.record(nodes) for bucket, nodes in graphs.items()}

    def _build_graph(self, bucket: BatchBucket) -> list[GraphNode]:
        return build_forward_graph(self.decoder, self.blocks, bucket, self._buffers, self._sampler)

    def _adapt_bucket(self, bucket: BatchBucket) -> BatchBucket:
        """Remove the outputs from `bucket` unless this is the last stage."""
        if self._has_lm_head:
            return bucket
        return bucket._replace(output_count=0, selects_output_rows=False)


def _apply_rms_norm(values: NDArray[np.float32], norm: RmsNorm) -> NDArray[np.float32]:
    """RMSNorm on the host, over the rows of a (row_count, hidden_size) array."""
    sum_of_squares = np.einsum("ij,ij->i", values, values)[:, None]
    normalized = values / np.sqrt(sum_of_squares / values.shape[1] + norm.epsilon)
    return np.asarray(normalized * norm.weight.values, np.float32)
