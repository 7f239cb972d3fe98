"""Continuous batching: admission, preemption and chunked prefill. No device is involved."""

import copy
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from syclone.devices.tuning import DEFAULT_BATCH_TOKENS
from syclone.engine.config import SchedulerConfig
from syclone.engine.fairness import iterate_admission_order, select_victim
from syclone.engine.kv_cache.manager import KVCacheManager
from syclone.engine.request import Request, RequestGroup
from syclone.engine.scheduled_batch import Sample, ScheduledBatch, ScheduledChunk, SlotAssignment
from syclone.errors import DeviceError, Error
from syclone.graph.memory_plan import KVCacheConfig

_OLDEST_FIRST_PERIOD = 8
"""One in this many contended batches is filled in arrival order, so that no group starves."""


class PrefillRows(NamedTuple):
    """The rows of a batch that hold a chunk of a prefill-only request."""

    request: Request
    start: int
    """Position of the chunk's first token."""
    rows: range


class SchedulerOutput(NamedTuple):
    """A batch for the executor, and the requests that its results belong to."""

    batch: ScheduledBatch
    sampled_requests: list[Request]
    """In the order of the batch's samples."""
    prefill_rows: list[PrefillRows]


class Scheduler:
    """Decides which tokens run in each step. Not thread-safe: `EngineCore` holds the lock."""

    def __init__(
        self, config: SchedulerConfig, cache_config: KVCacheConfig, window_size: int
    ) -> None:
        """`window_size` is the model's longest sliding window in tokens, or 0."""
        self._config, self._cache_config, self._window_size = config, cache_config, window_size
        self.requests: list[Request] = []
        """The queue, oldest first. It has at most `max_sequences` requests of each group."""
        self._backlogs: dict[RequestGroup, deque[Request]] = {}
        """The requests that have not entered the queue yet."""
        self._turns, self._contended_batches = itertools.count(1), itertools.count(1)
        self.reset_cache()

    def add_request(self, request: Request) -> None:
        request.group.turn = request.group.turn or next(self._turns)
        self._backlogs.setdefault(request.group, deque()).append(request)

    def count_requests(self, new_requests: Iterable[Request]) -> tuple[int, int]:
        """Return the numbers of running and waiting requests, once `new_requests` are added.

        Any thread may call this. As in the queue, a group counts as at most `max_sequences`.
        """
        requests = self.requests.copy()
        sizes = Counter(request.group for request in (*requests, *new_requests))
        sizes.update({group: len(backlog) for group, backlog in self._backlogs.copy().items()})
        total = sum(min(size, self._config.max_sequences) for size in sizes.values())
        running = sum(request.allocation is not None for request in requests)
        return running, total - running

    def finish_request(self, request: Request, reason: str) -> None:
        if request.finish_reason is None:
            request.finish_reason = reason
            self.requests.remove(request)
            self._free_request(request)
            request.group.turn = next(self._turns)

    def abort_all_requests(self, error: Error) -> None:
        self.requests += itertools.chain.from_iterable(self._backlogs.values())
        self._backlogs.clear()
        for request in self.requests.copy():
            self.abort_request(request, error)

    def abort_request(self, request: Request, error: Error) -> None:
        # Store a copy, because the traceback would keep the model's memory alive.
        request.error = copy.copy(error)
        self.finish_request(request, "cancelled")

    def reset_cache(self) -> None:
        """Discard all cache state. Requests are recomputed from their tokens on the host."""
        self.cache_manager = KVCacheManager(
            self._cache_config, self._config.max_sequences, self._window_size
        )
        self._slot_assignments: list[SlotAssignment] = []
        self.requests = [request for request in self.requests if not request.finish_reason]
        for request in self.requests:
            request.allocation, request.in_flight_count = None, 0

    def schedule_batch(self) -> SchedulerOutput | None:
        """Return the next batch, or None if no request can run.

        The batch counts as computed from here on: the caller must execute it or `reset_cache`.
        """
        for request in [request for request in self.requests if request.abort_requested]:
            self.finish_request(request, "cancelled")
        if self._backlogs:
            self._enqueue_backlogs()
        selected = self._assign_token_budget(self._allocate_runnable_requests())
        return self._build_batch(selected) if selected else None

    def process_samples(self, requests: Iterable[Request], samples: Iterable[Sample]) -> None:
        """Deliver the `samples` of a batch to its `sampled_requests`."""
        for request, sample in zip(requests, samples, strict=True):
            request.in_flight_count -= 1
            if request.finish_reason is None:
                try:
                    self._append_sample(request, sample)
                except Error as error:
                    self.abort_request(request, error)

    def complete_prefill_chunk(self, chunk: PrefillRows) -> None:
        """Note that the output of `chunk` was delivered. The last chunk finishes its request."""
        if chunk.start + len(chunk.rows) == len(chunk.request.tokens):
            self.finish_request(chunk.request, "length")

    def _enqueue_backlogs(self) -> None:
        """Move requests to the queue until their group could fill all slots."""
        sizes = Counter([request.group for request in self.requests])
        for group, backlog in list(self._backlogs.items()):
            while backlog and sizes[group] < self._config.max_sequences:
                if (request := backlog.popleft()).abort_requested:
                    request.finish_reason = "cancelled"
                else:
                    self.requests.append(request)
                    sizes[group] += 1
            if not backlog:
                del self._backlogs[group]

    def _allocate_runnable_requests(self) -> list[Request]:
        """Return the requests that have cache space for their next step."""
        runnable, waiting = [], []
        for request in self.requests:
            if request.is_paused or request.length >= request.max_length:
                continue
            if not request.allocation:
                # A preempted request can resume only when all of its tokens are on the host.
                if not request.in_flight_count:
                    waiting.append(request)
            elif self._allocate_or_preempt(request):
                runnable.append(request)
        if waiting:
            for request in iterate_admission_order(waiting, self.requests):
                if not self._allocate_or_preempt(request):
                    break  # Smaller requests would otherwise take the pages that it waits for.
                runnable.append(request)
        return [request for request in runnable if request.allocation]

    def _allocate_or_preempt(self, request: Request) -> bool:
        """Allocate a slot and KV pages for all tokens of `request`. Return False if none are free.

        A preempted request is recomputed when it is admitted again.
        """
        manager, length = self.cache_manager, request.length
        if not (
            request.allocation or manager.has_free_slot or select_victim(request, self.requests)
        ):
            return False  # Skip the prefix lookup, which would slow down every step.
        allocation = request.allocation or manager.acquire_prefix(
            request.tokens, request.reuse_prefix
        )
        while not manager.can_allocate(allocation, length):
            if not (victim := select_victim(request, self.requests)):
                if not request.allocation:
                    manager.free_allocation(allocation)
                return False
            victim.preempted_length = max(victim.preempted_length, victim.computed_length)
            self._free_request(victim)
        manager.allocate_pages(allocation, length)
        if not request.allocation:
            assert allocation.slot is not None
            request.allocation = allocation
            if not request.was_admitted:
                request.was_admitted, request.prefix_hit_length = True, allocation.computed_length
            self._slot_assignments.append(
                SlotAssignment(allocation.slot, request.tokens, request.sampling.logit_bias)
            )
        return True

    def _assign_token_budget(self, requests: list[Request]) -> list[tuple[Request, int]]:
        """Return (request, token count) pairs for one batch. Decodes take priority."""
        budget = self._config.max_batch_tokens
        decodes: list[Request] = []
        prefills: list[Request] = []
        for request in requests:
            (decodes if request.length - request.computed_length == 1 else prefills).append(request)
        if decodes:  # A large prefill chunk would delay their next tokens.
            budget = min(budget, DEFAULT_BATCH_TOKENS)
        if len(decodes) < budget:
            requests = decodes + self._sort_by_priority(prefills, budget - len(decodes))
        else:
            requests = self._sort_by_priority(decodes + prefills, budget)
        selected = []
        for request in requests:
            assert request.allocation
            limit = min(budget, request.length - request.computed_length, request.max_chunk_size)
            if token_count := request.allocation.limit_chunk_size(limit):
                selected.append((request, token_count))
                budget -= token_count
        return selected

    def _sort_by_priority(self, requests: list[Request], budget: int) -> list[Request]:
        """If `requests` exceed `budget`, put the groups with the fewest tokens left first."""
        if len(requests) < 2 or sum(r.length - r.computed_length for r in requests) <= budget:
            return requests
        if next(self._contended_batches) % _OLDEST_FIRST_PERIOD == 0:
            return requests
        token_counts = dict.fromkeys((request.group for request in requests), 0)
        if len(token_counts) == 1:
            return requests
        for request in self.requests:
            if request.group in token_counts:
                token_counts[request.group] += request.length - request.computed_length
        for group in token_counts:
            token_counts[group] += sum(len(r.tokens) for r in self._backlogs.get(group, ()))
        return sorted(requests, key=lambda request: token_counts[request.group])

    def _build_batch(self, selected: list[tuple[Request, int]]) -> SchedulerOutput:
        chunks, sampled_requests, prefill_rows = [], [], []
        manager, row = self.cache_manager, 0
        for request, token_count in selected:
            allocation = request.allocation
            assert allocation and allocation.slot is not None
            slot, start = allocation.slot, allocation.computed_length
            is_last_chunk = start + token_count == request.length
            if request.is_prefill_only:
                chunk = ScheduledChunk(slot, start, token_count, needs_hidden_states=True)
                prefill_rows.append(PrefillRows(request, start, range(row, row + token_count)))
            elif is_last_chunk:
                may_continue = request.length + 1 < request.max_length
                chunk = ScheduledChunk(
                    slot,
                    start,
                    token_count,
                    request.sampling,
                    request.seed,
                    may_continue=may_continue,
                )
                sampled_requests.append(request)
            else:
                chunk = ScheduledChunk(slot, start, token_count)
            chunks.append(chunk)
            manager.prepare_chunk(allocation, request.tokens, token_count)
            request.in_flight_count += is_last_chunk
            row += token_count
        for request, _ in selected:
            assert request.allocation
            manager.commit_pages(request.allocation, request.tokens)
        assignments, self._slot_assignments = self._slot_assignments, []
        batch = ScheduledBatch(chunks, assignments, manager.pop_updates())
        return SchedulerOutput(batch, sampled_requests, prefill_rows)

    def _append_sample(self, request: Request, sample: Sample) -> None:
        if math.isnan(sample.logprob):
            raise DeviceError("the logits are NaN: the weights are corrupt or the device is faulty")
        request.tokens.append(sample.token)
        if sample.token in request.stop_ids:
            self.finish_request(request, "stop")
            return
        constraint = request.constraint
        is_complete = constraint is not None and constraint.accept_token(sample.token)
        request.output_queue.append(sample)
        if is_complete or len(request.tokens) >= request.max_length:
            self.finish_request(request, "stop" if is_complete else "length")

    def _free_request(self, request: Request) -> None:
        """Free the slot and pages of `request`. It keeps its tokens."""
        if request.allocation:
            self.cache_manager.free_allocation(request.allocation)
        request.allocation = None
