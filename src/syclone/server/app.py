"""Assembles the application: protocol routes, health, metrics, the chat page and middleware."""

import base64
import hashlib
import re
from collections.abc import Callable
from importlib.resources import files

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from syclone.errors import Error
from syclone.server.auth import AccessPolicy, AuthMiddleware
from syclone.server.errors import APIError
from syclone.server.protocols.json_body import create_json_response
from syclone.server.protocols.nitro import create_nitro_router
from syclone.server.protocols.openai.encoders import OpenAIEncoder
from syclone.server.protocols.openai.routes import create_openai_router
from syclone.server.streaming import RequestQueue
from syclone.server.workers.protocol import ModelWorker

_PATHS_MISSING_V1 = ("/chat/completions", "/completions", "/embeddings", "/models")


def create_app(
    worker: ModelWorker,
    access: AccessPolicy,
    max_waiting: int,
    request_shutdown: Callable[[], None],
) -> FastAPI:
    """Beyond `max_waiting` queued sequences, requests get 429."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    queue = RequestQueue(worker, max_waiting)
    app.include_router(create_openai_router(queue))
    app.include_router(create_nitro_router(queue, request_shutdown))
    app.include_router(_create_status_router(queue))
    html, headers = _load_chat_page()
    app.get("/")(lambda: HTMLResponse(html, headers=headers))
    for exception_type in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(exception_type, _handle_exception)
    app.add_middleware(
        AuthMiddleware, access=access, create_error_response=OpenAIEncoder.create_error_response
    )
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        path = request.scope["path"]
        hint = "; OpenAI's routes are under /v1" if path in _PATHS_MISSING_V1 else ""
        error = APIError(error.status_code, f"{error.detail}: {path}{hint}")
    elif isinstance(error, ClientDisconnect):
        error = APIError(400, "the body is incomplete")
    return OpenAIEncoder.create_error_response(APIError.from_exception(error))


def _create_status_router(queue: RequestQueue) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def check_health() -> Response:
        await queue.worker.check_health()
        return create_json_response({"status": "ok"})

    @router.get("/metrics")
    async def get_metrics() -> Response:
        registries = queue.metrics.registry, queue.worker.metrics_registry
        return Response(b"".join(map(generate_latest, registries)), media_type=CONTENT_TYPE_LATEST)

    return router


def _load_chat_page() -> tuple[str, dict[str, str]]:
    """Return the HTML, and a CSP header that allows only its own inline script and style."""
    html = files("syclone.server").joinpath("static", "index.html").read_text(encoding="utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return html, {"Content-Security-Policy": "; ".join(policy)}
