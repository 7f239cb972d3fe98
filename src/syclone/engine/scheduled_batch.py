"""The interface between the scheduler and the executor.

Sequences are identified by slot and tokens by position; the executor maps both to device offsets.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from syclone.engine.sampling_params import Sampling


class PageTable(IntEnum):
    """The per-sequence tables, each with one entry per page of tokens."""

    FULL_ATTENTION = 0
    SLIDING_WINDOW = 1
    RECURRENT_STATE = 2


class PageTableUpdate(NamedTuple):
    """Sets consecutive entries of one sequence's page table, starting at index `start`."""

    table: PageTable
    slot: int
    start: int
    entries: list[int]


class SlotAssignment(NamedTuple):
    """The initial contents of a sequence slot, for a new or resumed request."""

    slot: int
    tokens: Sequence[int]
    logit_bias: Mapping[int, float]


class ScheduledChunk(NamedTuple):
    """`token_count` consecutive tokens of one sequence, from position `start`."""

    slot: int
    start: int
    token_count: int
    sampling: Sampling | None = None
    """How to sample the token after the chunk, or None to sample nothing."""
    seed: int = 0
    needs_hidden_states: bool = False
    """Whether the final hidden state of every token must be computed."""
    may_continue: bool = False
    """Whether the sequence's length limit allows a decode step after this sample."""


class ScheduledBatch(NamedTuple):
    """One forward pass. The assignments and updates are applied first, in list order."""

    chunks: list[ScheduledChunk]
    slot_assignments: list[SlotAssignment]
    page_table_updates: list[PageTableUpdate]


class Sample(NamedTuple):
    """A sampled token."""

    token: int
    logprob: float
    top_logprobs: Sequence[tuple[int, float]] = ()
    """The most likely (token, logprob) pairs."""


type PendingSamples = Callable[[], list[Sample]]
"""Blocks until a batch's samples reach the host. Returns one per chunk that has `sampling`."""
type MaskProvider = Callable[[], Mapping[int, NDArray[np.int32]]]
"""Returns bitmasks of the allowed tokens, keyed by the index of the sample in its batch."""
