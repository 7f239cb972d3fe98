"""The shape and options of an attention layer."""

from dataclasses import dataclass

from syclone.kernels.constants import VECTOR_WIDTH
from syclone.lang import i32, inline
from syclone.utils.math import round_up

HEAD_BLOCK_SIZE = 32
"""Heads are zero-padded to a multiple of this many elements: a tile edge, and a q8_0 block."""


@dataclass(frozen=True)
class AttentionConfig:
    """Query head h attends to KV head `h // gqa_ratio`. `scale` multiplies the scores."""

    query_head_count: int
    kv_head_count: int
    head_dim: int
    scale: float
    sliding_window: int = 0
    """The number of latest tokens that a query attends to, its own included. 0 is unlimited."""
    softcap: float = 0.0
    """The tanh soft cap of the scores. 0 disables it."""

    @property
    def head_words(self) -> int:
        """The size of one padded head, in 32-bit words of two fp16 elements."""
        return round_up(self.head_dim, HEAD_BLOCK_SIZE) // 2

    @property
    def gqa_ratio(self) -> int:
        """The number of query heads per KV head."""
        return self.query_head_count // self.kv_head_count

    @inline
    def get_window_start(self, position: i32) -> i32:
        """The first position that the query at `position` attends to."""
        return max(0, position + (1 - self.sliding_window)) if self.sliding_window else 0

    def get_lanes_per_head(self, subgroup_size: int) -> int:
        """The number of adjacent lanes over which a head's vectors are interleaved."""
        vector_count = 2 * self.head_words // VECTOR_WIDTH
        return min(vector_count & -vector_count, subgroup_size)
