"""Measure prefill and decode throughput through the public streaming API."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from syclone.api.model import Model
from syclone.kernels.constants import PAGE_SIZE
from syclone.models.decoder import DecoderModel
from syclone.utils.math import round_up

_WARM_UP_TOKENS = 20
"""Tokens read per user before a concurrent run is timed. By then every prefill has finished, and
the output queues have reached their steady-state length."""


@dataclass(frozen=True)
class BenchmarkCase:
    """Prefill of `n_prompt` tokens or decode of `n_gen` tokens, at context depth `n_depth`.

    The field names are keys of the JSON report, and follow llama-bench.
    """

    n_prompt: int
    n_gen: int
    n_depth: int
    users: int = 1
    """Number of concurrent sequences, each with its own context."""

    @property
    def name(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        name = f"{name} x{self.users}" if self.users > 1 else name
        return f"{name} @ d{self.n_depth}" if self.n_depth else name

    @property
    def context_length(self) -> int:
        """The `ctx_size` that this case needs."""
        new_tokens = max(self.n_prompt + self.n_gen, PAGE_SIZE * bool(self.n_depth))
        return self.prefix_length + new_tokens + 3 * _WARM_UP_TOKENS * (self.users > 1)

    @property
    def prefix_length(self) -> int:
        """The actual depth. A single user's comes from the prefix cache, in full pages."""
        return round_up(self.n_depth, PAGE_SIZE) if self.users == 1 else self.n_depth


def get_load_arguments(cases: list[BenchmarkCase]) -> dict[str, Any]:
    """Return the keyword arguments of `load` that fit all `cases`."""
    return {
        "ctx_size": max(case.context_length for case in cases),
        "sequences": max(case.users for case in cases),
        "cache_size": max(case.users * round_up(case.context_length, PAGE_SIZE) for case in cases),
    }


def measure_throughput(
    model: Model, case: BenchmarkCase, repetitions: int, **sampling: Any
) -> list[float]:
    """Return the tokens per second of each repetition, after one warm-up run.

    Every prompt is new; only the depth comes from the prefix cache. Every token is sampled from the
    previous one, with the default settings unless `sampling` overrides them, and reaches the host.
    """
    rng = np.random.default_rng()
    if case.users > 1:
        return [_measure_concurrent_decode(model, case, rng) for _ in range(repetitions + 1)][1:]
    prefix = rng.integers(model.vocab_size, size=case.prefix_length).tolist()
    speeds = []
    for _ in range(1 + repetitions):
        if prefix:
            # Cache the prefix again, because a long run evicts it from a sliding-window pool. The
            # suffix is needed because a recurrent state is checkpointed only before a prompt's end.
            suffix = rng.integers(model.vocab_size, size=PAGE_SIZE).tolist()
            list(model.generate(prefix + suffix, 1, reuse_prefix=True))
        prompt = prefix + rng.integers(model.vocab_size, size=case.n_prompt or 1).tolist()
        start = time.perf_counter()
        generation = model.generate(
            prompt, case.n_gen or 1, ignore_eos=True, reuse_prefix=bool(prefix), **sampling
        )
        generated_count = sum(1 for _ in generation)
        speeds.append((case.n_prompt or generated_count) / (time.perf_counter() - start))
    return speeds[1:]


def _measure_concurrent_decode(
    model: Model, case: BenchmarkCase, rng: np.random.Generator
) -> float:
    """Return the tokens per second of one run, summed over all users."""
    prompts = rng.integers(model.vocab_size, size=(case.users, max(1, case.n_depth))).tolist()
    generations = [model.generate(prompt, ignore_eos=True) for prompt in prompts]
    end_times = []
    for token_count in (_WARM_UP_TOKENS, case.n_gen):
        for generation in generations * token_count:
            next(generation)
        end_times.append(time.perf_counter())
    for generation in generations:
        generation.close()
    return case.users * case.n_gen / (end_times[1] - end_times[0])


def get_bytes_per_token(decoder: DecoderModel, case: BenchmarkCase) -> int:
    """Return the bytes that decode reads per token: weights at their file size, and the cache."""
    cache_bytes = decoder.count_cache_read_bytes(case.prefix_length + (case.n_gen + 1) // 2)
    return decoder.active_weight_bytes // case.users + cache_bytes


def summarize_speeds(speeds: list[float]) -> dict[str, float]:
    return {
        "avg_ts": statistics.mean(speeds),
        "stddev_ts": statistics.stdev(speeds) if len(speeds) > 1 else 0.0,
        "median_ts": statistics.median(speeds),
    }
