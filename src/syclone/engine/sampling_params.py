"""User-facing sampling parameters."""

import hashlib
import math
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from syclone.errors import InputError
from syclone.kernels.constants import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS
from syclone.kernels.sampling.record import SamplingRecord
from syclone.utils.validation import check_number

_GREEDY_TEMPERATURE = 1e-4
"""Temperatures below this select greedy decoding."""
_MAX_MAGNITUDE = 1e6
"""Bound on the temperature, the penalties and the biases."""


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: biases, penalties, `top_k`, `top_p`, `min_p`, `temperature`."""

    temperature: float = 0.7
    """0 selects greedy decoding."""
    top_k: int = 40
    """0 keeps all tokens."""
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit once for each time that it has been generated."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that has been generated."""
    penalty_window: int = 64
    """Number of most recent tokens that `repeat_penalty` counts, including prompt tokens."""
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """Values added to the logits, by token id."""
    top_logprobs: int = 0
    """Number of most likely alternatives reported with each token."""
    prompt_length: int = 0
    """Position of the first generated token. `Model.generate` sets it; it is not an option."""

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, _MAX_MAGNITUDE)
        check_number("top_k", self.top_k, 0, integer=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repeat_penalty", self.repeat_penalty, 1 / _MAX_MAGNITUDE, _MAX_MAGNITUDE)
        check_number("frequency_penalty", self.frequency_penalty, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        check_number("presence_penalty", self.presence_penalty, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        check_number("penalty_window", self.penalty_window, 0, integer=True)
        if self.seed is not None:
            check_number("seed", self.seed, -math.inf, integer=True)
        check_number("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS, integer=True)
        if not isinstance(self.logit_bias, Mapping) or len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise InputError(f"logit_bias must map at most {MAX_LOGIT_BIASES} token ids to numbers")
        for token, bias in self.logit_bias.items():
            check_number("a token id in logit_bias", token, 0, integer=True)
            check_number("a value in logit_bias", bias, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)

    def suppress_tokens(self, tokens: Iterable[int]) -> Self:
        """Return a copy that never samples `tokens`."""
        return replace(
            self, logit_bias={**self.logit_bias, **dict.fromkeys(tokens, -_MAX_MAGNITUDE)}
        )

    def build_record(
        self, sequence_offset: int, position: int, seed: int, sequence_slot: int = 0
    ) -> SamplingRecord:
        """Build the kernel arguments that sample the token after `position`.

        The noise depends only on `seed` and `position`, not on how requests are batched.
        """
        window = self.penalty_window if self.repeat_penalty != 1 else 0
        counts_generated_tokens = self.frequency_penalty or self.presence_penalty
        greedy = self.temperature < _GREEDY_TEMPERATURE or self.top_k == 1
        noise_key = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
        noise_seed, noise_stream = struct.unpack("<2i", noise_key)
        return SamplingRecord(
            sequence_offset=sequence_offset,
            position=position,
            top_k=min(self.top_k, 2**30),
            repeat_start=max(0, position + 1 - window),
            frequency_start=self.prompt_length if counts_generated_tokens else position + 1,
            seed=noise_seed,
            stream=noise_stream,
            sequence_slot=sequence_slot,
            bias_count=len(self.logit_bias),
            masked=0,
            top_logprobs=self.top_logprobs,
            temperature=0 if greedy else self.temperature,
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
        )
