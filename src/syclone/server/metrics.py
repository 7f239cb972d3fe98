"""Prometheus metrics."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from syclone.engine.core import EngineStats
from syclone.server.events import Usage

_LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
"""Seconds."""


class RequestMetrics:
    """The metrics of the HTTP front end."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "syclone", "registry": self.registry}
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "requests", "Inference requests; 499 if the client disconnected.", ["status"], **common
        )
        self.request_seconds = Histogram(
            "request_seconds", "End-to-end request latency.", buckets=_LATENCY_BUCKETS, **common
        )


class ModelMetrics:
    """The metrics of a worker. `get_stats` returns None while no model is loaded."""

    def __init__(self, get_stats: Callable[[], EngineStats | None]) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "syclone", "registry": self.registry}
        self._prompt_tokens = Counter(
            "prompt_tokens", "Prompt tokens of finished requests.", **common
        )
        self._cached_tokens = Counter(
            "cached_tokens", "Prompt tokens served from the prefix cache.", **common
        )
        self._completion_tokens = Counter(
            "completion_tokens", "Generated tokens of finished requests.", **common
        )
        self.first_token_seconds = Histogram(
            "first_token_seconds", "Time to first token.", buckets=_LATENCY_BUCKETS, **common
        )

        def add_gauge(name: str, description: str, get_value: Callable[[EngineStats], int]) -> None:
            Gauge(name, description, **common).set_function(
                lambda: get_value(stats) if (stats := get_stats()) else 0
            )

        add_gauge(
            "sequences_running",
            "Sequences that hold a batch slot.",
            lambda s: s.running_request_count,
        )
        add_gauge(
            "sequences_waiting",
            "Sequences waiting for a slot or KV pages.",
            lambda s: s.waiting_request_count,
        )
        add_gauge("cache_pages_used", "KV pages of running sequences.", lambda s: s.used_page_count)
        add_gauge("cache_pages", "Total KV cache pages.", lambda s: s.page_count)

    def record_usage(self, usage: Usage) -> None:
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._completion_tokens.inc(usage.completion_tokens)
