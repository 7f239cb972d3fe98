"""Admits a request, sends its events to the client, and aborts it if the client disconnects."""

import asyncio
import math
import time
from contextlib import aclosing
from typing import Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from syclone.server.errors import APIError
from syclone.server.events import Event
from syclone.server.metrics import RequestMetrics
from syclone.server.requests import InferenceRequest
from syclone.server.workers.protocol import ModelWorker

KEEP_ALIVE_SECONDS = 10.0
"""A stream that has been silent for this long gets a comment, so that no read timeout expires."""
_KEEP_ALIVE_COMMENT = ": keep-alive\n\n"
_CLIENT_CLOSED_REQUEST = 499
_NO_BUFFERING_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class ResponseEncoder(Protocol):
    """Serializes the events and errors of one request in the format of one protocol."""

    stream_content_type: str

    def encode_event(self, event: Event) -> str:
        """Return the next part of a stream, which may be empty, or a result's whole JSON body."""

    def encode_stream_error(self, error: APIError) -> str:
        """Return the last part of a stream that fails after its headers have been sent."""

    def create_error_response(self, error: APIError) -> Response: ...


class RequestQueue:
    """Admission control: counts the sequences of unfinished requests, running or waiting."""

    def __init__(self, worker: ModelWorker, max_waiting: int) -> None:
        self.worker, self._max_waiting = worker, max_waiting
        self.metrics = RequestMetrics()
        self.sequence_count = 0

    def get_reservation(self, request: InferenceRequest) -> int:
        """Return how many sequences `request` counts as.

        The engine queues at most one batch of them at a time. A larger request counts as at most
        half of the queue, so that an idle server admits it and still has capacity for others.
        """
        return min(request.sequence_count, max(self.worker.max_sequences, self._max_waiting // 2))

    def can_admit(self, sequence_count: int) -> bool:
        return self.sequence_count + sequence_count <= self.worker.max_sequences + self._max_waiting


class EngineResponse(Response):
    """Runs `request` while it is being sent. `status_code` records the outcome for the metrics."""

    def __init__(
        self, queue: RequestQueue, request: InferenceRequest, encoder: ResponseEncoder
    ) -> None:
        super().__init__(status_code=_CLIENT_CLOSED_REQUEST)
        self._queue, self._request, self._encoder = queue, request, encoder
        self._sequence_count = queue.get_reservation(request)
        self._keep_alive_time = math.inf
        """When the next comment is due. Infinite unless the stream is open and idle."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue, start_time = self._queue, time.perf_counter()
        if not queue.can_admit(self._sequence_count):
            queue.metrics.requests.labels(429).inc()
            error = APIError(429, "the server's queue is full; try again soon", "queue_full")
            return await self._encoder.create_error_response(error)(scope, receive, send)
        queue.sequence_count += self._sequence_count
        sender = asyncio.create_task(self._send_events(scope, receive, send))
        # The body has been read, so the only message left to receive is the disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            while not (sender.done() or disconnect.done()):
                if (delay := self._keep_alive_time - time.monotonic()) <= 0:
                    await self._send_body(send, _KEEP_ALIVE_COMMENT)
                    continue
                await asyncio.wait(
                    [sender, disconnect],
                    timeout=min(delay, KEEP_ALIVE_SECONDS),
                    return_when=asyncio.FIRST_COMPLETED,
                )
        finally:
            sender.cancel()
            disconnect.cancel()
            queue.sequence_count -= self._sequence_count
            queue.metrics.requests.labels(self.status_code).inc()
            queue.metrics.request_seconds.observe(time.perf_counter() - start_time)

    async def _send_body(self, send: Send, text: str, more_body: bool = True) -> None:
        self._keep_alive_time = math.inf
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more_body})
        if more_body:
            self._keep_alive_time = time.monotonic() + KEEP_ALIVE_SECONDS

    async def _send_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        encoder, stream_started, result, trailer = self._encoder, False, "", ""
        try:
            async with aclosing(self._queue.worker.run_request(self._request)) as events:
                async for event in events:
                    if not self._request.stream:
                        # A result can be large, so it is not serialized on the event loop.
                        result = await asyncio.to_thread(encoder.encode_event, event)
                        continue
                    if not stream_started:
                        content_type = b"content-type", encoder.stream_content_type.encode()
                        headers = [content_type, *_NO_BUFFERING_HEADERS]
                        await send(
                            {"type": "http.response.start", "status": 200, "headers": headers}
                        )
                        stream_started = True
                        self._keep_alive_time = time.monotonic() + KEEP_ALIVE_SECONDS
                    if text := encoder.encode_event(event):
                        await self._send_body(send, text)
            response = Response(result, media_type="application/json")
        except Exception as exception:
            error = APIError.from_exception(exception)
            response = encoder.create_error_response(error)
            trailer = encoder.encode_stream_error(error)
        self.status_code = response.status_code
        if stream_started:
            await self._send_body(send, trailer, more_body=False)
        else:
            await response(scope, receive, send)
