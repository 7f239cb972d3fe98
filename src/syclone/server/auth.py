"""Rejects cross-origin browser requests, and requests without the API key."""

import ipaddress
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from syclone.errors import InputError
from syclone.server.errors import APIError

_PUBLIC_PATHS = ("/", "/health", "/healthz")
NITRO_UNLOAD_PATH = "/inferences/llamacpp/unloadmodel"
"""The only route on which a GET has side effects."""


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class AccessPolicy:
    api_key: str | None = None
    origins: tuple[str, ...] = ()
    """The origins that are allowed in addition to the server's own; `*` allows all."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.strip()):
            raise InputError("the API key must be non-empty ASCII text")
        for origin in self.origins:
            if origin not in ("*", "null", "file://") and _parse_origin(origin) != origin:
                raise InputError(f"{origin!r} is not an origin such as https://example.com:8443")

    def authorize_request(self, method: str, path: str, headers: Headers) -> None:
        """Raise `APIError` with status 401 or 403 if the request is not allowed."""
        host = headers.get("host", "localhost")
        # DNS rebinding: a page whose host name resolves to this server would be same-origin.
        if not self.api_key and not is_loopback(_parse_host_name(host)):
            raise APIError(403, "without --api-key, the host must be localhost", "host_not_allowed")
        if (method, path) != ("GET", "/") and not self._is_origin_allowed(host, path, headers):
            message = "cross-origin requests are not allowed; see --allow-origin"
            raise APIError(403, message, "origin_not_allowed")
        if self.api_key and path not in _PUBLIC_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            key_matches = secrets.compare_digest(
                key.strip().encode(), self.api_key.strip().encode()
            )
            if scheme.lower() != "bearer" or not key_matches:
                raise APIError(401, "the API key is missing or wrong", "invalid_api_key")

    def _is_origin_allowed(self, host: str, path: str, headers: Headers) -> bool:
        # A navigation may hide its initiator, and a browser may prefetch a link.
        if path == NITRO_UNLOAD_PATH and headers.get("sec-fetch-mode") == "navigate":
            return False
        if "*" in self.origins:
            return True
        if "origin" in headers or "referer" in headers:
            origin = headers.get("origin") or _parse_origin(headers.get("referer", ""))
            own_origins = f"http://{host}", f"https://{host}"
            return origin in (*own_origins, *self.origins)
        # Image and script requests have no Origin, and their page can suppress Referer.
        return headers.get("sec-fetch-site", "none") in ("none", "same-origin")


class AuthMiddleware:
    """Pure ASGI middleware, so it adds no overhead to each chunk of a stream."""

    def __init__(
        self,
        app: ASGIApp,
        access: AccessPolicy,
        create_error_response: Callable[[APIError], ASGIApp],
    ) -> None:
        self._app, self._access = app, access
        self._create_error_response = create_error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._access.authorize_request(scope["method"], scope["path"], Headers(scope=scope))
            except APIError as error:
                app = self._create_error_response(error)
        await app(scope, receive, send)


def _parse_host_name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _parse_origin(url: str) -> str | None:
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    return f"{parts.scheme}://{parts.netloc}".lower() if parts.scheme and parts.netloc else None
