"""Streaming generation: incremental detokenization, stop strings and output parsing."""

import codecs
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from syclone.api.request_handle import RequestHandle
from syclone.chat.output_parser import OutputParser, ToolCall
from syclone.chat.stream_reader import StreamReader
from syclone.engine.core import EngineCore
from syclone.engine.request import Request
from syclone.errors import InputError
from syclone.tokenizer.tokenizer import Tokenizer, require_unicode

MAX_STOP_COUNT = 64
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True)
class Token:
    """A generated token, and the output that it completes."""

    id: int
    text: str
    """Text that may begin a UTF-8 character, stop string or delimiter moves to a later token."""
    logprob: float
    """Natural logarithm of the probability, before penalties, filters and temperature."""
    top: Collection[tuple[int, float]] = ()
    """The `top_logprobs` most likely (id, logprob) pairs."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Reply:
    """A finished completion."""

    content: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def __str__(self) -> str:
        return self.content

    @property
    def message(self) -> dict[str, Any]:
        """The completion as an OpenAI assistant message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = [call.to_openai_dict() for call in self.tool_calls]
        return message


class Generation(RequestHandle, Iterator[Token]):
    """An iterator over the generated tokens, excluding the end-of-turn token."""

    def __init__(
        self,
        request: Request,
        engine: EngineCore,
        tokenizer: Tokenizer,
        visible_special_ids: Collection[int],
        stops: Collection[str],
        parser: OutputParser | None,
        min_tokens: int,
    ) -> None:
        """Special tokens decode to their names if in `visible_special_ids`, and else to nothing.

        `stops` are matched in the content that follows the first `min_tokens` tokens.
        """
        self._tokenizer, self._visible_special_ids = tokenizer, visible_special_ids
        self._stops, self._parser, self._min_tokens = stops, parser, min_tokens
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_scanner = StreamReader()
        self._deferred_token: Token | None = None
        """The latest token while text is buffered. It receives that text if it is the last one."""
        self._polled_tokens: deque[Token] = deque()
        self.completion_tokens = 0
        self.finish_reason: str | None = None
        """`stop`, `tool_calls`, `length` or `cancelled`; None while running."""
        super().__init__(request, engine)

    @property
    def cached_tokens(self) -> int:
        """Number of prompt tokens that were found in the prefix cache."""
        return self._request.prefix_hit_length

    def __next__(self) -> Token:
        while not self._polled_tokens:
            if self.finish_reason:
                raise StopIteration
            self._engine.run_until_ready(self._request)
            self._polled_tokens.extend(self.poll_tokens())
        if self.finish_reason == "cancelled":
            raise StopIteration
        return self._polled_tokens.popleft()

    def poll_tokens(self) -> list[Token]:
        """Return the available tokens. Never blocks, so something else must step the engine."""
        request, tokens = self._request, []
        # Read this first: another thread may append the last samples and then finish at any time.
        engine_reason = request.finish_reason
        while request.output_queue and not self.finish_reason:
            id, logprob, top_logprobs = request.output_queue.popleft()
            self.completion_tokens += 1
            data = self.get_token_bytes(id, id in self._visible_special_ids)
            text, reasoning, tool_calls = self._process_bytes(data, is_last=False)
            if self._deferred_token:
                tokens.append(self._deferred_token)
            token = Token(id, text, logprob, top_logprobs, reasoning, tool_calls)
            self._deferred_token = token if self._has_buffered_text() else None
            if not self._deferred_token:
                tokens.append(token)
        if request.error and engine_reason and not self.finish_reason:
            if tokens:
                return tokens
            self.finish_reason = "cancelled"
            raise request.error
        if engine_reason and not self.finish_reason:
            tokens += self._flush_output(engine_reason)
        return tokens

    def build_reply(self, tokens: Iterable[Token]) -> Reply:
        """Combine all `tokens` of this generation. Pass the generation itself to wait for them."""
        tokens, tool_calls = list(tokens), []
        all_deltas = (delta for token in tokens for delta in token.tool_calls)
        for _, group in groupby(all_deltas, lambda delta: delta.index):
            deltas = list(group)
            arguments = "".join(delta.arguments for delta in deltas)
            tool_calls.append(replace(deltas[0], arguments=arguments))
        assert self.finish_reason
        return Reply(
            "".join(token.text for token in tokens),
            self.finish_reason,
            self.prompt_tokens,
            self.completion_tokens,
            "".join(token.reasoning for token in tokens),
            tuple(tool_calls),
        )

    def get_token_bytes(self, id: int, special: bool = True) -> bytes:
        """Return the bytes of token `id`. Ids that only pad the embedding matrix have none."""
        return self._tokenizer.get_piece(id, special) if id < len(self._tokenizer) else b""

    def close(self) -> None:
        super().close()
        self.finish_reason = self.finish_reason or "cancelled"

    def _has_buffered_text(self) -> bool:
        buffered = self._utf8_decoder.getstate()[0] or self._stop_scanner.buffer
        return not self.finish_reason and bool(
            buffered or (self._parser and self._parser.has_pending_output)
        )

    def _process_bytes(self, data: bytes, is_last: bool) -> tuple[str, str, tuple[ToolCall, ...]]:
        """Decode and parse `data`. Return (content, reasoning, tool calls)."""
        content, parser = self._utf8_decoder.decode(data, is_last), self._parser
        reasoning = ""
        tool_calls: tuple[ToolCall, ...] = ()
        had_tool_calls = parser is not None and parser.has_tool_calls
        if parser:
            content, reasoning, tool_calls = parser.feed_text(content, is_last)
        is_complete = parser is not None and parser.is_complete
        if self._stops and self.completion_tokens > self._min_tokens:
            self._stop_scanner.buffer += content
            self._stop_scanner.at_eof = is_last or is_complete or bool(tool_calls)
            content, matched_stop = self._stop_scanner.split_at_delimiter(self._stops)
            if matched_stop:
                self._finish_early("tool_calls" if had_tool_calls else "stop")
                # A first call that begins in this text follows the stop string.
                return content, reasoning, tool_calls if had_tool_calls else ()
        if is_complete:
            self._finish_early("tool_calls")
        return content, reasoning, tool_calls

    def _finish_early(self, reason: str) -> None:
        self._request.abort_requested, self.finish_reason = True, self.finish_reason or reason

    def _flush_output(self, engine_reason: str) -> list[Token]:
        """Set `finish_reason`, and return the deferred token with all buffered text."""
        text, reasoning, tool_calls = self._process_bytes(b"", is_last=True)
        called_tool = engine_reason == "stop" and self._parser and self._parser.has_tool_calls
        self.finish_reason = self.finish_reason or ("tool_calls" if called_tool else engine_reason)
        if not (token := self._deferred_token):
            return []
        reasoning, tool_calls = token.reasoning + reasoning, token.tool_calls + tool_calls
        return [replace(token, text=token.text + text, reasoning=reasoning, tool_calls=tool_calls)]


def parse_stop_strings(stop: object) -> tuple[str, ...]:
    """Validate the `stop` argument, and return its non-empty strings."""
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOP_COUNT:
        raise InputError(f"stop must be a string, or a list of at most {MAX_STOP_COUNT} strings")
    for text in stops:
        require_unicode(text)
        if len(text) > MAX_STOP_LENGTH:
            raise InputError(f"a stop string may have at most {MAX_STOP_LENGTH} characters")
    return tuple(filter(None, stops))
