"""Disconnects a client that has stopped reading its response."""

import asyncio
from typing import cast

from uvicorn.protocols.http.auto import AutoHTTPProtocol

WRITE_TIMEOUT_SECONDS = 30.0


class WriteTimeoutProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Uvicorn's HTTP protocol, which aborts a connection whose full write buffer does not shrink.

    The application sees this as a disconnect, and so frees the request.
    """

    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._timed_transport = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_write_timer()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_timer()

    def resume_writing(self) -> None:
        self._cancel_write_timer()
        super().resume_writing()

    def abort_connection(self) -> None:
        """Close the connection, discarding buffered data."""
        self._timed_transport.abort()

    def _start_write_timer(self) -> None:
        buffer_size = self._timed_transport.get_write_buffer_size()
        self._write_timer = asyncio.get_running_loop().call_later(
            WRITE_TIMEOUT_SECONDS, self._check_write_progress, buffer_size
        )

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()

    def _check_write_progress(self, previous_buffer_size: int) -> None:
        if self._timed_transport.get_write_buffer_size() < previous_buffer_size:
            self._start_write_timer()
        else:
            self.abort_connection()
