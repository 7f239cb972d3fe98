"""The engine loop: schedule a batch, enqueue it, and process the results of the previous one.

One batch is always enqueued ahead of the one whose samples the host is reading. This works because
a sampled token stays on the device, where the next batch reads it. Grammar-constrained requests
keep this overlap: their masks are computed during the forward pass, and only sampling waits.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from syclone.engine.executor.pipeline import PipelineExecutor
from syclone.engine.request import Request
from syclone.engine.scheduled_batch import PendingSamples
from syclone.engine.scheduler import PrefillRows, Scheduler, SchedulerOutput
from syclone.errors import DeviceError, Error


class EngineStats(NamedTuple):
    """Numbers of requests and of KV cache pages."""

    running_request_count: int
    waiting_request_count: int
    used_page_count: int
    page_count: int


class _InFlightBatch(NamedTuple):
    """An enqueued batch whose results have not been processed."""

    sampled_requests: list[Request]
    wait_for_samples: PendingSamples
    hidden_states: list[tuple[PrefillRows, Callable[[], NDArray[np.float32]]]]


class EngineCore:
    """Drives a scheduler and an executor. Thread-safe: any thread may submit and step."""

    def __init__(self, executor: PipelineExecutor) -> None:
        self.scheduler = Scheduler(executor.config, executor.cache_config, executor.window_size)
        self.failure: str | None = None
        """The device error after which all requests are rejected, if one has occurred."""
        self._executor: PipelineExecutor | None = executor
        self._lock = threading.Lock()
        self._new_requests: deque[Request] = deque()
        """Lets `submit_request` return while a step holds the lock."""
        self._in_flight: deque[_InFlightBatch] = deque()

    @property
    def is_healthy(self) -> bool:
        """Whether requests are accepted. Never blocks."""
        return self.failure is None and self._executor is not None

    def close(self) -> None:
        """Drop all references to device memory."""
        with self._lock:
            self._executor = None
            self._in_flight.clear()

    def submit_request(self, request: Request) -> None:
        """Queue `request` for the next step. Never blocks."""
        self._get_healthy_executor()
        if len(request.tokens) < request.max_length:
            self._new_requests.append(request)
        else:
            request.finish_reason = "length"

    def run_step(self) -> bool:
        """Advance all requests by one batch. Return False if none could run."""
        with self._lock_executor() as executor:
            return self._run_step(executor)

    def run_until_ready(self, request: Request) -> None:
        """Run steps until `request` has a sample to read or has ended."""
        while not request.is_ready:
            with self._lock_executor() as executor:
                if not request.is_ready:  # Another thread may have stepped in the meantime.
                    self._run_step(executor)

    def warm_up(self) -> None:
        with self._lock_executor() as executor:
            executor.warm_up()

    def get_stats(self) -> EngineStats:
        """Return a snapshot. Never blocks."""
        self._get_executor()
        running, waiting = self.scheduler.count_requests(self._new_requests.copy())
        pool = self.scheduler.cache_manager.page_pool
        return EngineStats(running, waiting, pool.size - pool.free_count, pool.size)

    def _get_executor(self) -> PipelineExecutor:
        if (executor := self._executor) is None:
            raise Error("the model is closed")
        return executor

    def _get_healthy_executor(self) -> PipelineExecutor:
        executor = self._get_executor()
        if self.failure:
            raise DeviceError(self.failure)
        return executor

    @contextmanager
    def _lock_executor(self) -> Iterator[PipelineExecutor]:
        """Hold the lock and pass new requests to the scheduler. A `DeviceError` aborts them all."""
        with self._lock:
            executor = self._get_healthy_executor()
            while self._new_requests:
                self.scheduler.add_request(self._new_requests.popleft())
            try:
                yield executor
            except DeviceError as error:
                self.failure = f"a device has failed, and the model must be loaded again: {error}"
                self._in_flight.clear()
                self.scheduler.abort_all_requests(DeviceError(self.failure))
                raise DeviceError(self.failure) from error

    def _run_step(self, executor: PipelineExecutor) -> bool:
        try:
            scheduled = self.scheduler.schedule_batch()
            if scheduled:
                self._enqueue_batch(executor, scheduled)
            is_busy = bool(self._in_flight)
            if is_busy and (len(self._in_flight) > 1 or not scheduled):
                self._process_oldest_batch()
        except BaseException:
            # After an interruption such as Ctrl-C, the cache may list pages that were not written.
            self._in_flight.clear()
            self.scheduler.reset_cache()
            raise
        return is_busy

    def _enqueue_batch(self, executor: PipelineExecutor, scheduled: SchedulerOutput) -> None:
        batch, sampled_requests, prefill_rows = scheduled
        is_constrained = any(request.constraint for request in sampled_requests)
        get_masks = partial(self._compute_masks, sampled_requests) if is_constrained else None
        wait_for_samples = executor.execute_batch(batch, get_masks)
        hidden_states = []
        for chunk in prefill_rows:
            if output := chunk.request.logits_output:
                # Logits are too large to stage in pinned memory, so they are read synchronously.
                offset = chunk.start - output.start
                executor.read_logits(chunk.rows[max(0, -offset) :], output.values[max(0, offset) :])
                self.scheduler.complete_prefill_chunk(chunk)
            else:
                hidden_states.append((chunk, executor.download_hidden_states_async(chunk.rows)))
        self._in_flight.append(_InFlightBatch(sampled_requests, wait_for_samples, hidden_states))

    def _compute_masks(self, sampled_requests: list[Request]) -> dict[int, NDArray[np.int32]]:
        """Return the grammar masks of a batch. They depend on the samples of all earlier ones."""
        while self._in_flight:
            self._process_oldest_batch()
        masks = {}
        for index, request in enumerate(sampled_requests):
            if request.constraint and request.finish_reason is None:
                try:
                    if (mask := request.constraint.compute_mask()) is not None:
                        masks[index] = mask
                except Error as error:
                    self.scheduler.abort_request(request, error)
        return masks

    def _process_oldest_batch(self) -> None:
        """Wait for the oldest batch in flight and deliver its results."""
        sampled_requests, wait_for_samples, hidden_states = self._in_flight.popleft()
        self.scheduler.process_samples(sampled_requests, wait_for_samples())
        for chunk, wait_for_hidden_states in hidden_states:
            assert chunk.request.on_hidden_states
            chunk.request.on_hidden_states(chunk.start, wait_for_hidden_states())
            self.scheduler.complete_prefill_chunk(chunk)
