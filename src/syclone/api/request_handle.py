"""The base of the objects through which a caller waits for an engine request."""

from syclone.engine.core import EngineCore
from syclone.engine.request import Request


class RequestHandle:
    """Submits a request, and cancels it when closed or garbage-collected."""

    def __init__(self, request: Request, engine: EngineCore) -> None:
        self._request, self._engine = request, engine
        self.prompt_tokens = len(request.tokens)
        engine.submit_request(request)

    @property
    def is_ready(self) -> bool:
        """Whether output or the end of the request is available without another engine step."""
        return self._request.is_ready

    def close(self) -> None:
        self._request.abort_requested = True

    def __del__(self) -> None:
        self.close()
