"""The interface between the routes and whatever hosts the model."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from prometheus_client import CollectorRegistry

from syclone.server.events import Event
from syclone.server.requests import InferenceRequest, LoadRequest


@dataclass(frozen=True)
class ModelInfo:
    name: str
    loaded_at: int
    """Unix time in seconds."""
    devices: list[str]
    """Display names, with the primary device first."""
    context_length: int
    max_sequences: int


class ModelWorker(Protocol):
    metrics_registry: CollectorRegistry

    @property
    def max_sequences(self) -> int:
        """How many sequences can run concurrently."""

    def run_request(self, request: InferenceRequest) -> AsyncGenerator[Event, None]:
        """Yield the events of `request`; closing the generator aborts it.

        An invalid request raises before the first event.
        """

    async def get_model_info(self) -> ModelInfo | None:
        """Return None if no model is loaded."""

    async def check_health(self) -> None:
        """If the worker has failed, raise the error that requests would get."""

    async def load_model(self, request: LoadRequest) -> None: ...

    async def unload_model(self) -> None: ...

    async def close(self) -> None:
        """Abort the requests that are still running."""
