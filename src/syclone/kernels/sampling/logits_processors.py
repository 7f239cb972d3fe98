"""Sampler inputs on the device, and the logits processors: biases, penalties and grammar masks."""

from dataclasses import dataclass
from typing import get_type_hints

import numpy as np

from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import F32_LOWEST, make_zeros
from syclone.kernels.constants import MAX_LOGIT_BIASES, VECTOR_WIDTH
from syclone.kernels.sampling.record import SamplingRecord
from syclone.lang import Buffer, barrier, bitcast, f32, group_size, i32, inline, local, thread_id
from syclone.utils.math import ceil_div

_FIELDS = SamplingRecord._fields
_FLOAT_FIELDS = tuple(
    name for name, hint in get_type_hints(SamplingRecord).items() if hint is float
)
SAMPLING_RECORD_DTYPE = np.dtype(
    [(name, "f4" if name in _FLOAT_FIELDS else "i4") for name in _FIELDS]
)
"""The device layout of a `SamplingRecord`."""
SAMPLE_DTYPE = np.dtype([("token", "i4"), ("logprob", "f4")])
LOGIT_BIAS_DTYPE = np.dtype([("token", "i4"), ("bias", "f4")])
BITMASK_OFFSET = 2 * MAX_LOGIT_BIASES
"""Word offset of the grammar bitmask in a logits-processor buffer. The bias table precedes it."""


def get_logits_processor_words(vocab_size: int) -> int:
    """Size in 32-bit words of one sequence's logits-processor buffer."""
    return BITMASK_OFFSET + ceil_div(vocab_size, 32)


@dataclass(frozen=True)
class SamplerInputs:
    """The sampling kernels' view of a batch's sampling parameters."""

    records: Buffer[i32]
    """One `SamplingRecord` per row of logits."""
    logits_processors: Buffer[i32] | None = None
    """One logits-processor buffer per sequence slot: a bias table, then a grammar bitmask."""

    def load_field(self, row: i32, name: str) -> f32:
        """Load the field `name` of the record for `row`."""
        words = self.records.view(f32 if name in _FLOAT_FIELDS else i32)
        return words[row * len(_FIELDS) + _FIELDS.index(name)]

    def load_integer(self, row: i32, name: str) -> i32:
        return i32(self.load_field(row, name))

    @inline
    def process_logits(
        self, logits: list[f32], row: i32, first_token: i32, vocab_size: int, batch: BatchBuffers
    ) -> list[f32]:
        """Apply biases, penalties and the grammar mask to a thread's `VECTOR_WIDTH` logits.

        `first_token` is the first token id of the work-group. All its threads must call this.
        """
        scores, token = logits, first_token + VECTOR_WIDTH * thread_id()
        processors = self.logits_processors
        if processors is not None:
            offset = self.load_integer(row, "sequence_slot") * get_logits_processor_words(
                vocab_size
            )
            scores = _add_biases(
                logits, first_token, processors, offset, self.load_integer(row, "bias_count")
            )
        scores = [
            max(x, F32_LOWEST) for x in self._apply_penalties(scores, row, first_token, batch)
        ]
        if processors is not None and self.load_integer(row, "masked") != 0 and token < vocab_size:
            bits = processors[offset + BITMASK_OFFSET + token // 32] >> token % 32
            scores = [x if bits >> i & 1 != 0 else F32_LOWEST for i, x in enumerate(scores)]
        return scores

    @inline
    def _apply_penalties(
        self, logits: list[f32], row: i32, first_token: i32, batch: BatchBuffers
    ) -> list[f32]:
        sequence_offset, position, repeat_start, frequency_start = [
            self.load_integer(row, name)
            for name in ("sequence_offset", "position", "repeat_start", "frequency_start")
        ]
        counts = local(i32, VECTOR_WIDTH * group_size())
        stop = sequence_offset + position + 1
        if repeat_start <= position:
            _count_tokens(counts, batch.tokens, sequence_offset + repeat_start, stop, first_token)
            repeat = self.load_field(row, "repeat_penalty")
            for i, count in enumerate(counts.load(VECTOR_WIDTH * thread_id(), VECTOR_WIDTH)):
                if count > 0:
                    logits[i] = logits[i] / repeat if logits[i] > 0 else logits[i] * repeat
        if frequency_start <= position:
            _count_tokens(
                counts, batch.tokens, sequence_offset + frequency_start, stop, first_token
            )
            frequency = self.load_field(row, "frequency_penalty")
            presence = self.load_field(row, "presence_penalty")
            for i, count in enumerate(counts.load(VECTOR_WIDTH * thread_id(), VECTOR_WIDTH)):
                if count > 0:
                    logits[i] = logits[i] - f32(count) * frequency - presence
        return logits


@inline
def _count_tokens(
    counts: Buffer[i32], tokens: Buffer[i32], start: i32, stop: i32, first_token: i32
) -> None:
    """Set `counts[i]` to the number of occurrences of `first_token + i` in `tokens[start:stop]`.

    No barrier is needed before a second call if each thread reads only its own `VECTOR_WIDTH`
    counts, because those are the ones that it resets.
    """
    counts.store(VECTOR_WIDTH * thread_id(), [0] * VECTOR_WIDTH)
    barrier()
    for token_index in range(start + thread_id(), stop, group_size()):
        index = tokens[token_index] - first_token
        if 0 <= index < VECTOR_WIDTH * group_size():
            counts.atomic_add(index, 1)
    barrier()


@inline
def _add_biases(
    logits: list[f32], first_token: i32, processors: Buffer[i32], offset: i32, bias_count: i32
) -> list[f32]:
    """Add the `bias_count` (token, bias) pairs at word `offset` of `processors` to `logits`."""
    biases = local(f32, VECTOR_WIDTH * group_size())
    if bias_count > 0:
        biases.store(VECTOR_WIDTH * thread_id(), make_zeros(VECTOR_WIDTH))
        barrier()
        for entry in range(thread_id(), bias_count, group_size()):
            index = processors[offset + 2 * entry] - first_token
            if 0 <= index < VECTOR_WIDTH * group_size():
                biases[index] = bitcast(processors[offset + 2 * entry + 1], f32)
        barrier()
        logits = [
            x + b
            for x, b in zip(
                logits, biases.load(VECTOR_WIDTH * thread_id(), VECTOR_WIDTH), strict=True
            )
        ]
    return logits
