"""A worker that forwards requests to replicas on a Ray cluster.

The routes, authentication and serialization stay in this process.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import ray
from prometheus_client import CollectorRegistry, Counter
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException

from syclone.engine.config import MAX_AUTO_SEQUENCES
from syclone.errors import DeviceError, InputError
from syclone.server.errors import APIError, create_already_loaded_error
from syclone.server.events import FINAL_EVENTS, Event, StreamStart
from syclone.server.requests import InferenceRequest, LoadRequest
from syclone.server.workers.local import LocalWorker
from syclone.server.workers.protocol import ModelInfo

_MAX_ATTEMPTS = 3
_HEALTH_TIMEOUT_SECONDS = 5


class Replica:
    """The Ray Serve deployment: a `LocalWorker` in each actor."""

    def __init__(self, load_options: dict[str, Any], model: str) -> None:
        self._worker = LocalWorker(load_options, model)

    async def run_request(
        self, request: InferenceRequest
    ) -> AsyncGenerator[Event | APIError, None]:
        """An error is yielded as the last item, because Ray would wrap a raised one."""
        try:
            async with aclosing(self._worker.run_request(request)) as events:
                async for event in events:
                    yield event
        except Exception as error:
            yield APIError.from_exception(error)

    async def get_model_info(self) -> ModelInfo | None:
        return await self._worker.get_model_info()

    async def check_health(self) -> None:
        """Ray Serve replaces a replica for which this raises."""
        await self._worker.check_health()


async def run_with_failover(
    start_call: Callable[[], Any], replica_losses: Counter
) -> AsyncGenerator[Event, None]:
    """Yield the events of a call to `Replica.run_request`, which `start_call` makes.

    If the replica dies before any output has been forwarded, the call is retried on another one.
    `StreamStart` has no output, so this also covers the prefill.
    """
    has_started = False
    for _ in range(_MAX_ATTEMPTS):
        call = start_call()
        last_forwarded: Event | None = None
        try:
            async for event in call:
                if isinstance(event, APIError):
                    raise event
                if not isinstance(event, StreamStart):
                    last_forwarded = event
                elif has_started:
                    continue
                has_started = True
                yield event
            return
        except RayActorError:
            # Ray also reports a death between the final event and the end of the call.
            if isinstance(last_forwarded, FINAL_EVENTS):
                return
            replica_losses.inc()
            if last_forwarded:
                break
        except (RayError, RayServeException) as error:
            raise APIError(503, "no replica can accept the request", "unavailable") from error
        finally:
            call.cancel()
    raise APIError(503, "the replica for this request has died; retry the request", "replica_lost")


class RayWorker:
    """A `ModelWorker`. `replica_count` defaults to the number of GPUs in the cluster."""

    def __init__(
        self, address: str, replica_count: int | None, load_options: dict[str, Any], model: str
    ) -> None:
        try:
            ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
        cpu_only = load_options["device"] == "cpu"
        gpu_count = 0 if cpu_only else int(ray.cluster_resources().get("GPU", 0))
        if replica_count and 0 < gpu_count < replica_count:
            raise InputError(
                f"the cluster has {gpu_count} GPUs, too few for {replica_count} replicas"
            )
        replica_count = replica_count or gpu_count or 1
        sequences = load_options["sequences"]
        sequences_per_replica = MAX_AUTO_SEQUENCES if sequences == "auto" else sequences
        deployment = serve.deployment(Replica).options(
            num_replicas=replica_count,
            max_ongoing_requests=sequences_per_replica,
            ray_actor_options={"num_gpus": 1 if gpu_count else 0, "num_cpus": 0},
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        model = os.path.abspath(model) if os.path.exists(model) else model
        self._app_name = f"syclone-{secrets.token_hex(4)}"
        # Ray Serve's own HTTP proxy would bypass `AuthMiddleware`.
        serve.start(proxy_location="Disabled")
        application = deployment.bind(load_options, model)
        try:
            self._handle = serve.run(
                application, blocking=False, name=self._app_name, route_prefix=None
            )
        except RuntimeError as error:
            serve.delete(self._app_name)
            cause = str(error).strip().rpartition("\n")[2]
            raise DeviceError(f"the replicas did not start: {cause}") from error
        self._stream_handle = self._handle.options(stream=True)
        self.max_sequences = replica_count * sequences_per_replica
        self.metrics_registry = CollectorRegistry()
        self._replica_losses = Counter(
            "syclone_replica_losses", "Requests whose replica died.", registry=self.metrics_registry
        )

    def run_request(self, request: InferenceRequest) -> AsyncGenerator[Event, None]:
        start_call = partial(self._stream_handle.run_request.remote, request)
        return run_with_failover(start_call, self._replica_losses)

    async def get_model_info(self) -> ModelInfo | None:
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_SECONDS):
                info: ModelInfo | None = await self._handle.get_model_info.remote()
        except (TimeoutError, RayError, RayServeException) as error:
            raise APIError(503, "no replica is responding", "unavailable") from error
        return info

    async def check_health(self) -> None:
        await self.get_model_info()

    async def load_model(self, request: LoadRequest) -> None:
        raise create_already_loaded_error()

    async def unload_model(self) -> None:
        raise APIError(409, "replicas keep their model until the server stops", "model_fixed")

    async def close(self) -> None:
        await asyncio.to_thread(serve.delete, self._app_name)
