"""Protocol-neutral events from a `ModelWorker`. They are picklable, so Ray can forward them.

A streaming request yields `StreamStart`, any number of `StreamDelta`, then `StreamEnd`. Any other
request yields exactly one `GenerationResult` or `EmbeddingResult`. Choices are numbered by prompt,
then by choice within that prompt.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from syclone.api.generation import Reply, Token

type TokenBytes = dict[int, bytes]
"""The bytes of each sampled and top-k token, by id. Empty unless logprobs were requested."""


@dataclass(frozen=True)
class Usage:
    """Token counts of a request. Each prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True)
class StreamStart:
    """The request is valid and has been submitted to the engine."""

    model_name: str
    echoes: list[str]
    """For each choice, the text of its prompt if `echo` was requested, else an empty string."""


# The two per-token events are not frozen, because that makes construction several times slower.
@dataclass(slots=True)
class ChoiceDelta:
    index: int
    tokens: list[Token]
    token_bytes: TokenBytes
    finish_reason: str | None
    """Set in the last delta of the choice."""


@dataclass(slots=True)
class StreamDelta:
    """The output of all choices that have advanced since the previous event."""

    choices: list[ChoiceDelta]


@dataclass(frozen=True)
class StreamEnd:
    usage: Usage


@dataclass(frozen=True)
class ChoiceResult:
    echo: str
    """The text of the prompt if `echo` was requested, else an empty string."""
    reply: Reply
    tokens: list[Token]
    """Empty unless logprobs were requested."""
    token_bytes: TokenBytes


@dataclass(frozen=True)
class GenerationResult:
    model_name: str
    choices: list[ChoiceResult]
    usage: Usage


@dataclass(frozen=True)
class EmbeddingResult:
    model_name: str
    vectors: list[NDArray[np.float32]]
    """One L2-normalized vector of shape [hidden_size] for each prompt."""
    usage: Usage


type Event = StreamStart | StreamDelta | StreamEnd | GenerationResult | EmbeddingResult

FINAL_EVENTS = (StreamEnd, GenerationResult, EmbeddingResult)
"""The event types that complete a request."""
