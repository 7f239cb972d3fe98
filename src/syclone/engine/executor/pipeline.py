"""Execute batches on a model whose blocks are on one device, or split over several."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from syclone.engine.executor.model_runner import ModelRunner
from syclone.engine.scheduled_batch import MaskProvider, PendingSamples, ScheduledBatch


class PipelineExecutor:
    """Runs the stages of a model in sequence. Activations pass between them through the host."""

    def __init__(self, runners: Sequence[ModelRunner]) -> None:
        """`runners` are in block order."""
        self.runners = runners
        self.config, self.cache_config = runners[0].config, runners[0].memory_plan.cache_config
        self.window_size = runners[0].decoder.sliding_window

    def warm_up(self) -> None:
        for runner in self.runners:
            runner.warm_up()

    def execute_batch(
        self, batch: ScheduledBatch, get_masks: MaskProvider | None = None
    ) -> PendingSamples:
        """Enqueue `batch`. With more than one stage, this also waits for its samples."""
        first_runner = self.runners[0]
        wait_for_samples = first_runner.execute_batch(batch, get_masks)
        if len(self.runners) == 1:
            return wait_for_samples
        row_count = sum(chunk.token_count for chunk in batch.chunks)
        for previous_runner, runner in pairwise(self.runners):
            runner.write_residual(row_count, previous_runner.read_residual(row_count))
            wait_for_samples = runner.execute_batch(batch, get_masks)
        # The last stage sampled the new tokens, but the first one has to embed them.
        samples = wait_for_samples()
        sampled_chunks = [chunk for chunk in batch.chunks if chunk.sampling]
        for chunk, sample in zip(sampled_chunks, samples, strict=True):
            first_runner.write_tokens(chunk.slot, chunk.start + chunk.token_count, [sample.token])
        return lambda: samples

    def download_hidden_states_async(self, rows: range) -> Callable[[], NDArray[np.float32]]:
        """Enqueue the download of the final hidden states of `rows` of the last batch."""
        return self.runners[-1].download_hidden_states_async(rows)

    def read_logits(self, rows: range, out: NDArray[np.float32]) -> None:
        """Compute the logits of `rows` of the last batch into `out[: len(rows)]`."""
        self.runners[-1].read_logits(rows, out)
