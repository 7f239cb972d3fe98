"""The state of a request, shared by the scheduler and the request's consumer."""

import secrets
import sys
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from syclone.engine.kv_cache.manager import SequenceAllocation
from syclone.engine.sampling_params import Sampling
from syclone.engine.scheduled_batch import Sample
from syclone.errors import Error

_MAX_QUEUED_OUTPUTS = 16
"""Backpressure: a request pauses when its `output_queue` holds this many samples."""


class Constraint(Protocol):
    """Restricts which tokens may be sampled. An `Error` from it aborts only its own request."""

    def compute_mask(self) -> NDArray[np.int32] | None:
        """Return a bitmask of the allowed next tokens, or None if all are allowed."""

    def accept_token(self, token: int) -> bool:
        """Advance by `token`. Return whether the output is complete."""


class LogitsOutput(NamedTuple):
    """The destination of a logits request."""

    start: int
    """Position of the first token whose logits are stored."""
    values: NDArray[np.float32]
    """Shape (prompt length - `start`, vocab_size)."""


@dataclass(eq=False, slots=True)
class RequestGroup:
    """Requests that share one turn in the scheduler, such as the choices of one HTTP request."""

    turn: int = 0
    """Set by the scheduler. Of groups with equally many running requests, the lowest goes first."""


_current_group: ContextVar[RequestGroup | None] = ContextVar("request_group", default=None)


@contextmanager
def group_requests() -> Iterator[None]:
    """Put the requests that this thread creates within the block into one `RequestGroup`.

    Their consumer must read them all concurrently: some may not start until others have finished.
    """
    token = _current_group.set(RequestGroup())
    try:
        yield
    finally:
        _current_group.reset(token)


@dataclass(eq=False)
class Request:
    """One sequence, from submission to completion.

    By default it generates tokens. With `on_hidden_states` or `logits_output` it is prefill-only:
    it produces one output row per prompt token and samples nothing.
    """

    tokens: "array[int]"
    """The prompt, followed by the samples that have reached the host."""
    max_length: int
    """Limit on `len(tokens)`. Only a request whose prompt is shorter than this is scheduled."""
    _: KW_ONLY
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: Collection[int] = ()
    reuse_prefix: bool = False
    constraint: Constraint | None = None
    max_chunk_size: int = sys.maxsize
    """Limit on this request's tokens in one batch."""
    on_hidden_states: Callable[[int, NDArray[np.float32]], None] | None = None
    """Called in order with each chunk's start position and its final hidden states, of shape
    (token_count, hidden_size). After a preemption, the calls restart from position 0."""
    logits_output: LogitsOutput | None = None
    group: RequestGroup = field(default_factory=lambda: _current_group.get() or RequestGroup())

    output_queue: deque[Sample] = field(default_factory=deque)
    finish_reason: str | None = None
    """`stop`, `length` or `cancelled`; None until the request finishes."""
    error: Error | None = None
    abort_requested: bool = False
    """Any thread may set this to cancel the request at the next step."""
    prefix_hit_length: int = 0
    """Prompt tokens that were found in the prefix cache at the first admission."""
    was_admitted: bool = False
    preempted_length: int = 0
    """Tokens that had been computed at its latest preemption."""

    allocation: SequenceAllocation | None = None
    """Its slot and cache pages, or None while it is waiting or preempted."""
    in_flight_count: int = 0
    """Samples that are enqueued on the device and have not reached the host. The last chunk of a
    prefill-only request counts as one, which keeps it from being scheduled again."""

    def __post_init__(self) -> None:
        self.seed = secrets.randbits(64) if self.sampling.seed is None else self.sampling.seed
        self.is_prefill_only = self.on_hidden_states is not None or self.logits_output is not None

    @property
    def length(self) -> int:
        """Number of tokens, including samples in flight."""
        return len(self.tokens) + self.in_flight_count

    @property
    def computed_length(self) -> int:
        """Number of tokens that are in its cache pages or have been scheduled."""
        return self.allocation.computed_length if self.allocation else 0

    @property
    def is_paused(self) -> bool:
        return len(self.output_queue) >= _MAX_QUEUED_OUTPUTS

    @property
    def is_ready(self) -> bool:
        """Whether the consumer can proceed: a sample is queued, or the request has ended."""
        return bool(self.output_queue or self.finish_reason or self.abort_requested)
