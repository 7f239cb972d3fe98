"""A worker that hosts a model in this process."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

from syclone.server.errors import APIError, create_already_loaded_error, create_not_loaded_error
from syclone.server.events import Event
from syclone.server.metrics import ModelMetrics
from syclone.server.requests import InferenceRequest, LoadRequest
from syclone.server.workers.protocol import ModelInfo
from syclone.server.workers.request_files import read_grammar_file, require_gguf_file
from syclone.server.workers.served_model import ServedModel
from syclone.tokenizer.tokenizer import require_unicode


class LocalWorker:
    """A `ModelWorker`. `load_options` are keyword arguments of `syclone.load`.

    Without a `model`, it starts empty and waits for `load_model`.
    """

    def __init__(self, load_options: dict[str, Any], model: str | None = None) -> None:
        self._load_options = load_options
        self._metrics = ModelMetrics(
            lambda: self._served.model.get_stats() if self._served else None
        )
        self.metrics_registry = self._metrics.registry
        self._in_transition = False
        self._served: ServedModel | None = None
        if model is not None:
            self._served = ServedModel(model, load_options, self._metrics)

    @property
    def max_sequences(self) -> int:
        return self._served.info.max_sequences if self._served else 1

    def run_request(self, request: InferenceRequest) -> AsyncGenerator[Event, None]:
        if not self._served:
            raise create_not_loaded_error()
        return self._served.run_request(request)

    async def get_model_info(self) -> ModelInfo | None:
        return self._served.info if self._served else None

    async def check_health(self) -> None:
        if self._served:
            self._served.engine.check_health()

    async def load_model(self, request: LoadRequest) -> None:
        if self._served:
            raise create_already_loaded_error()
        with self._lock_transition():
            self._served = await asyncio.to_thread(self._create_served_model, request)

    async def unload_model(self, reason: str = "the model was unloaded") -> None:
        """Running requests fail with the message `reason`."""
        if not self._served:
            raise create_not_loaded_error()
        with self._lock_transition():
            served, self._served = self._served, None
            await served.engine.close(reason)

    async def close(self) -> None:
        if self._served:
            await self.unload_model("the server is shutting down")

    def _create_served_model(self, request: LoadRequest) -> ServedModel:
        require_gguf_file(request.model_path)
        if prefixes := request.role_prefixes:
            for prefix in astuple(prefixes):
                require_unicode(prefix)
        grammar = read_grammar_file(request.grammar_path) if request.grammar_path else None
        load_options = self._load_options | request.load_options
        return ServedModel(request.model_path, load_options, self._metrics, grammar, prefixes)

    @contextmanager
    def _lock_transition(self) -> Iterator[None]:
        """Reject a load or unload while another is in progress."""
        if self._in_transition:
            raise APIError(409, "a model is being loaded or unloaded", "model_busy")
        self._in_transition = True
        try:
            yield
        finally:
            self._in_transition = False
