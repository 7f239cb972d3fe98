"""Print a completion: its content to standard output, and everything else to standard error."""

import re
import sys
import time
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from syclone.api.generation import Generation, Reply
    from syclone.api.model import Model

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def format_devices(model: "Model") -> list[str]:
    devices = (placement.device for placement in reversed(model.shares))
    return [f"{device.name} ({device.id})" for device in devices]


def print_generation(
    generation: "Generation", start_time: float, max_tokens: int | None
) -> tuple["Reply", list[str]]:
    """Stream `generation` to the terminal. Return the reply, and phrases for a summary line.

    `start_time` is the `time.perf_counter()` value from before the request was submitted.
    """
    tokens, timestamps, in_reasoning = [], [], False
    for token in generation:
        tokens.append(token)
        timestamps.append(time.perf_counter())
        if token.reasoning:
            _write_sanitized(sys.stderr, token.reasoning)
            in_reasoning = True
        if token.text:
            _write_sanitized(sys.stderr, "\n\n" * in_reasoning)
            _write_sanitized(sys.stdout, token.text)
            in_reasoning = False
    _write_sanitized(sys.stdout, "\n")
    summary, token_count = [], len(tokens)
    if token_count:
        prefill_seconds = timestamps[0] - start_time
        summary.append(f"{generation.prompt_tokens} prompt tokens in {prefill_seconds:.2f} s")
    if token_count > 1:
        decode_speed = (token_count - 1) / (timestamps[-1] - timestamps[0])
        summary.append(f"{token_count} tokens at {decode_speed:.1f}/s")
    if generation.finish_reason == "length" and token_count != max_tokens:
        context_length = generation.prompt_tokens + token_count - 1
        summary.append(f"stopped at the end of the context ({context_length} tokens)")
    return generation.build_reply(tokens), summary


def _write_sanitized(stream: TextIO, text: str) -> None:
    """Strip control characters on a terminal, so that a model cannot send escape sequences."""
    sanitized = _CONTROL_CHARACTERS.sub("", text) if stream.isatty() else text
    print(sanitized, end="", file=stream, flush=True)
