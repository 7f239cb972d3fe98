"""The per-row arguments of the sampling kernels.

This module imports neither NumPy nor the kernel language, because the CLI loads it at startup.
"""

from typing import NamedTuple


class SamplingRecord(NamedTuple):
    """How to sample one row of logits. On the device, each field is one i32 or f32, in order."""

    sequence_offset: int
    """Offset of the sequence in the token buffer."""
    position: int
    """Position of the sequence's last token, or -1 in a padding row."""
    top_k: int
    repeat_start: int
    """First position that `repeat_penalty` counts. It is off if this exceeds `position`."""
    frequency_start: int
    """The same for `frequency_penalty` and `presence_penalty`."""
    seed: int
    stream: int
    """With `seed`, the 64-bit key of the Gumbel noise."""
    sequence_slot: int
    """Index of the sequence's logits-processor buffer."""
    bias_count: int
    masked: int
    """Nonzero if the grammar bitmask applies."""
    top_logprobs: int
    """Number of top logprobs to report."""
    temperature: float
    top_p: float
    min_p: float
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
