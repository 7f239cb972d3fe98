"""Serializes events and errors in OpenAI's formats, as JSON bodies or server-sent events."""

import base64
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import override

import numpy as np
from fastapi import Response
from numpy.typing import NDArray

from syclone.api.generation import Token
from syclone.server.errors import APIError
from syclone.server.events import (
    ChoiceDelta,
    ChoiceResult,
    EmbeddingResult,
    Event,
    GenerationResult,
    StreamDelta,
    StreamEnd,
    StreamStart,
    TokenBytes,
    Usage,
)
from syclone.server.protocols.json_body import JsonObject
from syclone.server.workers.protocol import ModelInfo

_DONE_EVENT = "data: [DONE]\n\n"
_MIN_LOGPROB = -9999.0
"""OpenAI's logprob for a token of negligible probability. JSON has no infinity."""
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_EMPTY_TOKEN = Token(0, "", 0)

# Escaping non-ASCII also removes characters that some clients treat as line terminators.
_dump_json = json.JSONEncoder(separators=(",", ":")).encode


class OpenAIEncoder:
    """The error handling of `ResponseEncoder`, which all routes share."""

    stream_content_type = "text/event-stream; charset=utf-8"

    @staticmethod
    def create_error_response(error: APIError) -> Response:
        return Response(_encode_error(error), error.status, error.headers, "application/json")

    @staticmethod
    def encode_stream_error(error: APIError) -> str:
        return f"data: {_encode_error(error)}\n\n"


class CompletionEncoder(OpenAIEncoder, ABC):
    """Encodes the events of one `GenerationRequest`."""

    _ID_PREFIX: str
    _RESULT_OBJECT: str
    _CHUNK_OBJECT: str
    _TEXT_PAYLOAD: str
    """The serialized payload of a chunk that has only text, with `%s` for the JSON string."""

    def __init__(self, include_logprobs: bool, include_usage: bool) -> None:
        self._include_logprobs, self._include_usage = include_logprobs, include_usage
        self._created_at = int(time.time())
        # What surrounds the choice of each chunk is serialized once for the whole stream.
        self._chunk_prefix = ""
        self._chunk_suffix = '],"usage":null}\n\n' if include_usage else "]}\n\n"

    def encode_event(self, event: Event) -> str:
        if isinstance(event, StreamDelta):
            return "".join(map(self._encode_choice_delta, event.choices))
        if isinstance(event, StreamStart):
            return self._encode_stream_start(event)
        if isinstance(event, StreamEnd):
            return self._encode_stream_end(event)
        assert isinstance(event, GenerationResult)
        return self._encode_result(event)

    def _encode_result(self, result: GenerationResult) -> str:
        choices = []
        for index, choice in enumerate(result.choices):
            payload, logprobs = self._format_result(choice), None
            if choice.tokens:
                logprobs = self._format_logprobs(index, choice.tokens, choice.token_bytes)
            choices.append(_format_choice(index, payload, logprobs, choice.reply.finish_reason))
        header = self._create_header(self._RESULT_OBJECT, result.model_name)
        return _dump_json(header | {"choices": choices, "usage": _format_usage(result.usage)})

    def _encode_stream_start(self, start: StreamStart) -> str:
        header = self._create_header(self._CHUNK_OBJECT, start.model_name)
        self._chunk_prefix = f'data: {_dump_json(header)[:-1]},"choices":['
        return "".join(
            self._encode_chunk(index, payload)
            for index, echo in enumerate(start.echoes)
            if (payload := self._format_first_delta(echo))
        )

    def _encode_choice_delta(self, delta: ChoiceDelta) -> str:
        """Emit a chunk for each token that has output, and one for the finish reason."""
        index, chunks = delta.index, []
        for token in delta.tokens:
            if self._include_logprobs:
                logprobs = self._format_logprobs(index, [token], delta.token_bytes)
                chunks.append(self._encode_chunk(index, self._format_delta(token), logprobs))
            elif token.reasoning or token.tool_calls:
                chunks.append(self._encode_chunk(index, self._format_delta(token)))
            elif token.text:  # The fast path serializes only the text.
                payload = self._TEXT_PAYLOAD % _dump_json(token.text)
                choice = f'{{"index":{index},{payload},"logprobs":null,"finish_reason":null}}'
                chunks.append(self._chunk_prefix + choice + self._chunk_suffix)
        if reason := delta.finish_reason:
            chunks.append(self._encode_chunk(index, self._format_delta(_EMPTY_TOKEN), None, reason))
        return "".join(chunks)

    def _encode_stream_end(self, end: StreamEnd) -> str:
        if not self._include_usage:
            return _DONE_EVENT
        usage = _dump_json(_format_usage(end.usage))
        return f'{self._chunk_prefix}],"usage":{usage}}}\n\n{_DONE_EVENT}'

    def _encode_chunk(
        self,
        index: int,
        payload: JsonObject,
        logprobs: JsonObject | None = None,
        finish_reason: str | None = None,
    ) -> str:
        choice = _dump_json(_format_choice(index, payload, logprobs, finish_reason))
        return self._chunk_prefix + choice + self._chunk_suffix

    def _create_header(self, object_type: str, model_name: str) -> JsonObject:
        id = f"{self._ID_PREFIX}-{secrets.token_hex(12)}"
        return {"id": id, "object": object_type, "created": self._created_at, "model": model_name}

    @abstractmethod
    def _format_first_delta(self, echo: str) -> JsonObject | None:
        """Return the payload that opens a choice in a stream, if there is one."""

    @abstractmethod
    def _format_delta(self, token: Token) -> JsonObject: ...

    @abstractmethod
    def _format_result(self, choice: ChoiceResult) -> JsonObject: ...

    @abstractmethod
    def _format_logprobs(
        self, index: int, tokens: list[Token], token_bytes: TokenBytes
    ) -> JsonObject:
        """Return the `logprobs` object for the next `tokens` of choice `index`."""


class ChatCompletionEncoder(CompletionEncoder):
    _ID_PREFIX = "chatcmpl"
    _RESULT_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"
    _TEXT_PAYLOAD = '"delta":{"content":%s}'

    @override
    def _format_first_delta(self, echo: str) -> JsonObject:
        return {"delta": {"role": "assistant", "content": ""}}

    @override
    def _format_delta(self, token: Token) -> JsonObject:
        calls = [{"index": call.index, **call.to_openai_dict()} for call in token.tool_calls]
        fields = {"reasoning_content": token.reasoning, "content": token.text, "tool_calls": calls}
        return {"delta": {name: value for name, value in fields.items() if value}}

    @override
    def _format_result(self, choice: ChoiceResult) -> JsonObject:
        return {"message": choice.reply.message}

    @override
    def _format_logprobs(
        self, index: int, tokens: list[Token], token_bytes: TokenBytes
    ) -> JsonObject:
        def format_entry(id: int, logprob: float) -> JsonObject:
            data, logprob = token_bytes[id], max(logprob, _MIN_LOGPROB)
            return {"token": _decode_token(data), "logprob": logprob, "bytes": [*data]}

        return {
            "content": [
                format_entry(token.id, token.logprob)
                | {"top_logprobs": [format_entry(*candidate) for candidate in token.top]}
                for token in tokens
            ]
        }


class TextCompletionEncoder(CompletionEncoder):
    _ID_PREFIX = "cmpl"
    _RESULT_OBJECT = _CHUNK_OBJECT = "text_completion"
    _TEXT_PAYLOAD = '"text":%s'

    def __init__(self, include_logprobs: bool, include_usage: bool) -> None:
        super().__init__(include_logprobs, include_usage)
        self._text_lengths = defaultdict[int, int](int)
        """Characters generated so far, by choice index."""

    @override
    def _format_first_delta(self, echo: str) -> JsonObject | None:
        return {"text": echo} if echo else None

    @override
    def _format_delta(self, token: Token) -> JsonObject:
        return {"text": token.text}

    @override
    def _format_result(self, choice: ChoiceResult) -> JsonObject:
        return {"text": choice.echo + choice.reply.content}

    @override
    def _format_logprobs(
        self, index: int, tokens: list[Token], token_bytes: TokenBytes
    ) -> JsonObject:
        offsets = []
        for token in tokens:
            offsets.append(self._text_lengths[index])
            self._text_lengths[index] += len(token.text)
        return {
            "tokens": [_decode_token(token_bytes[token.id]) for token in tokens],
            "token_logprobs": [max(token.logprob, _MIN_LOGPROB) for token in tokens],
            "top_logprobs": [
                {
                    _decode_token(token_bytes[id]): max(logprob, _MIN_LOGPROB)
                    for id, logprob in [*token.top, (token.id, token.logprob)]
                }
                for token in tokens
            ],
            "text_offset": offsets,
        }


class EmbeddingEncoder(OpenAIEncoder):
    """Encodes the result of one `EmbeddingRequest`."""

    def __init__(self, use_base64: bool) -> None:
        self._use_base64 = use_base64

    def encode_event(self, event: Event) -> str:
        assert isinstance(event, EmbeddingResult)
        # Vectors are serialized one by one, so that other threads can take the GIL in between.
        data = ",".join(
            f'{{"object":"embedding","index":{index},"embedding":{self._encode_vector(vector)}}}'
            for index, vector in enumerate(event.vectors)
        )
        model, token_count = _dump_json(event.model_name), event.usage.prompt_tokens
        usage = _dump_json({"prompt_tokens": token_count, "total_tokens": token_count})
        return f'{{"object":"list","data":[{data}],"model":{model},"usage":{usage}}}'

    def _encode_vector(self, vector: NDArray[np.float32]) -> str:
        if self._use_base64:
            return f'"{base64.b64encode(vector.astype("<f4").tobytes()).decode()}"'
        return _dump_json(vector.tolist())


def format_model_info(info: ModelInfo) -> JsonObject:
    """Return an entry of `/v1/models`."""
    return {
        "id": info.name,
        "object": "model",
        "created": info.loaded_at,
        "owned_by": "syclone",
        "device": ", ".join(info.devices),
        "context_length": info.context_length,
        "n_parallel": info.max_sequences,
    }


def _format_choice(
    index: int, payload: JsonObject, logprobs: JsonObject | None, finish_reason: str | None
) -> JsonObject:
    return {"index": index, **payload, "logprobs": logprobs, "finish_reason": finish_reason}


def _format_usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _encode_error(error: APIError) -> str:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    details = {
        "message": error.message,
        "type": _ERROR_TYPES.get(error.status, default_type),
        "param": error.param,
        "code": error.code,
    }
    # Nitro clients read the top-level `message`.
    return json.dumps({"error": details, "message": error.message})


def _decode_token(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
