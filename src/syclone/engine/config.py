"""Engine configuration: the options of `load`, and the sizes that they resolve to."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal

from syclone.devices import Device
from syclone.errors import InputError
from syclone.graph.memory_plan import KVCacheConfig
from syclone.kernels.constants import PAGE_SIZE
from syclone.models.decoder import DecoderModel
from syclone.utils.math import ceil_div
from syclone.utils.validation import check_number

MAX_CONTEXT_LENGTH = 1 << 22
MAX_BATCH_SIZE = 1 << 14
MAX_SEQUENCES = 256
MAX_THREADS = 1024
MAX_AUTO_SEQUENCES = 64
"""Upper bound of `sequences="auto"`."""
CACHE_TYPES = ("f16", "q8_0")
_MIN_STATE_COUNT = 8
"""Recurrent state slots. Those that no running sequence uses hold checkpoints."""


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    """The validated options of `syclone.load`, which documents them."""

    device: str | Device | None = None
    ctx_size: int | None = None
    batch_size: int | None = None
    sequences: int | Literal["auto"] = 8
    cache_size: int | Literal["auto"] | None = None
    cache_type: str = "f16"
    gpu_layers: int | None = None
    threads: int | None = None
    matmul: str | None = None

    def __post_init__(self) -> None:
        for name, special_values, minimum, maximum in (
            ("ctx_size", [None], 1, MAX_CONTEXT_LENGTH),
            ("batch_size", [None], 1, MAX_BATCH_SIZE),
            ("sequences", ["auto"], 1, MAX_SEQUENCES),
            ("cache_size", [None, "auto"], 1, MAX_CONTEXT_LENGTH),
            ("gpu_layers", [None], 0, math.inf),
            ("threads", [None], 1, MAX_THREADS),
        ):
            value = getattr(self, name)
            if value not in special_values:
                check_number(name, value, minimum, maximum, integer=True)
            if isinstance(value, numbers.Integral):  # NumPy integers do not subclass `int`.
                object.__setattr__(self, name, int(value))
        if self.cache_type not in CACHE_TYPES:
            choices = " or ".join(CACHE_TYPES)
            raise InputError(f"cache_type must be {choices}, not {self.cache_type!r}")


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The sizes that a model is loaded for."""

    context_length: int
    """Maximum number of tokens in one sequence."""
    page_count: int
    """KV cache pages, shared by all sequences."""
    max_sequences: int
    max_batch_tokens: int
    cache_type: str = "f16"

    def get_cache_config(self, decoder: DecoderModel) -> KVCacheConfig:
        """Size the KV cache and the recurrent state pool for `decoder`.

        Sliding-window layers get a separate pool only if that is smaller than the main one.
        """
        # One window per sequence, and one more that stays cached for a conversation's next turn.
        pages_per_window = ceil_div(decoder.sliding_window, PAGE_SIZE) + 2
        window_page_count = (self.max_sequences + 1) * pages_per_window
        window_page_count += ceil_div(self.max_batch_tokens, PAGE_SIZE)
        if not (
            0 < decoder.sliding_window < self.context_length and window_page_count < self.page_count
        ):
            window_page_count = 0
        state_count = max(_MIN_STATE_COUNT, self.max_sequences + 2) if decoder.is_recurrent else 0
        quantized = self.cache_type == "q8_0"
        return KVCacheConfig(
            self.context_length, self.page_count, window_page_count, state_count, quantized
        )
