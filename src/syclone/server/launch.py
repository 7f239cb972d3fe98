"""Binds the socket, runs uvicorn and shuts down gracefully."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from typing import cast

import uvicorn

from syclone.errors import InputError
from syclone.server.app import create_app
from syclone.server.auth import AccessPolicy, is_loopback
from syclone.server.workers.protocol import ModelWorker
from syclone.server.write_timeout import WriteTimeoutProtocol

_GRACE_PERIOD_SECONDS = 3
"""How long running requests may continue after a shutdown is requested."""
_FLUSH_TIMEOUT_SECONDS = 1
"""How long clients then have to read the rest of their responses."""
_SWITCH_INTERVAL_SECONDS = 0.0005
"""The GIL switch interval. Python's default of 5 ms is longer than a whole decode step."""


class _Server(uvicorn.Server):
    worker: ModelWorker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        shutdown_task = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([shutdown_task], timeout=_GRACE_PERIOD_SECONDS)
        await self.worker.close()
        await asyncio.wait([shutdown_task], timeout=_FLUSH_TIMEOUT_SECONDS)
        for connection in list(self.server_state.connections):
            cast(WriteTimeoutProtocol, connection).abort_connection()
        await shutdown_task


def run_server(
    create_worker: Callable[[], ModelWorker],
    host: str,
    port: int,
    access: AccessPolicy,
    max_waiting: int,
) -> None:
    """Serve until a signal or a shutdown request. The port is bound before `create_worker` runs."""
    if not is_loopback(host) and not access.api_key:
        raise InputError(f"other machines could reach {host!r}, so --api-key is required")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    except TypeError as error:  # Raised for a name that IDNA cannot encode.
        raise InputError(f"cannot listen on {host}: invalid host name") from error

    def request_shutdown() -> None:
        server.should_exit = True

    with listener:
        # Connections inherit this. With Nagle's algorithm, a token can be delayed by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        worker = create_worker()
        config = uvicorn.Config(
            create_app(worker, access, max_waiting, request_shutdown),
            log_config=None,
            access_log=False,
            lifespan="off",
            http=WriteTimeoutProtocol,
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_GRACE_PERIOD_SECONDS + 5,
        )
        server = _Server(config)
        server.worker = worker
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        # After its shutdown, uvicorn raises the signal again, which would exit with 130.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: request_shutdown())
        url_host = f"[{host}]" if ":" in host else host
        print(
            f"listening on http://{url_host}:{listener.getsockname()[1]}",
            file=sys.stderr,
            flush=True,
        )
        server.run([listener])
