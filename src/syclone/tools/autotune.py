"""Autotuning: search, one parameter at a time, for a model's fastest launch parameters."""

import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from syclone.api.model import load
from syclone.devices import Device, Tuning
from syclone.devices.tuning import store
from syclone.devices.tuning.config import get_parameter, replace_parameters
from syclone.devices.tuning.gpu_table import clamp_to_limits
from syclone.errors import DeviceError, InputError, KernelError
from syclone.tools.bench import BenchmarkCase, measure_throughput

_DECODE = BenchmarkCase(n_prompt=0, n_gen=32, n_depth=0)
_LONG_DECODE = BenchmarkCase(n_prompt=0, n_gen=32, n_depth=1024)
_PREFILL = BenchmarkCase(n_prompt=512, n_gen=0, n_depth=0)
_MIN_SPEEDUP = 1.02
"""A candidate's median must exceed the incumbent's fastest run by this factor, to reject noise."""
_LOGITS_TOLERANCE = 0.1
"""Relative error. Another summation order quantizes activations differently, by a few percent."""
_VALIDATION_TOKENS = 72


class _SearchRange(NamedTuple):
    case: BenchmarkCase
    """The benchmark that the parameter affects."""
    minimum: int
    maximum: int


PARAMETERS = {
    "load_words": _SearchRange(_DECODE, 1, 4),
    "product_threads": _SearchRange(_DECODE, 64, 1024),
    "product_groups": _SearchRange(_DECODE, 1, 16),
    "product_depth": _SearchRange(_DECODE, 1, 8),
    "decode_threads": _SearchRange(_LONG_DECODE, 64, 1024),
    "decode_depth": _SearchRange(_LONG_DECODE, 1, 8),
    "prefill_subgroups": _SearchRange(_PREFILL, 1, 32),
    "prefill_keys": _SearchRange(_PREFILL, 32, 128),
    "slab_weights": _SearchRange(_PREFILL, 1 << 20, 128 << 20),
}
"""By parameter name. `devices.tuning.config` maps the names to fields of `Tuning`."""


@dataclass(frozen=True)
class Trial:
    """The measurement of one value of a parameter."""

    parameter: str
    value: int
    case: BenchmarkCase
    speed: float | None
    """Tokens per second, or None if the trial failed."""
    outcome: str
    """`default`, `faster`, `no gain`, or the error message of a failed trial."""


def tune_parameters(
    model: str | os.PathLike[str], device: Device, names: Sequence[str], repetitions: int
) -> Iterator[Trial]:
    """Double or halve each parameter in `names` (all if empty) while the speed improves.

    Yields each trial, and saves the best values once the iterator is exhausted.
    """
    if unknown := set(names) - set(PARAMETERS):
        raise InputError(f"unknown parameter '{min(unknown)}': use {', '.join(PARAMETERS)}")
    names, default = names or list(PARAMETERS), device.default_tuning
    initial = replace_parameters(
        device.tuning, {name: get_parameter(default, name) for name in names}
    )
    search = _CoordinateSearch(model, device, repetitions, initial)
    for name in names:
        yield from search.optimize_parameter(name)
    store.save_overrides(device.info, default, _get_overrides(search.best, default))


def load_saved_overrides(device: Device) -> dict[str, int]:
    """Return the saved parameters of `device` that differ from its row of the GPU table."""
    default = device.default_tuning
    return _get_overrides(store.load_tuning(device.info, default), default)


def _get_overrides(tuning: Tuning, default: Tuning) -> dict[str, int]:
    values = {name: get_parameter(tuning, name) for name in PARAMETERS}
    return {name: value for name, value in values.items() if value != get_parameter(default, name)}


@dataclass
class _CoordinateSearch:
    model: str | os.PathLike[str]
    device: Device
    repetitions: int
    best: Tuning
    expected_logits: NDArray[np.float32] | None = None
    """The logits of the first run, against which all others are validated."""

    def optimize_parameter(self, name: str) -> Iterator[Trial]:
        case, initial = PARAMETERS[name].case, self.best
        factors = [factor for factor in (2, 0.5) if self._scale_parameter(name, factor)]
        if not factors:
            return
        best_speeds = self._benchmark_tuning(initial, case)
        yield Trial(
            name, get_parameter(initial, name), case, statistics.median(best_speeds), "default"
        )
        for factor in factors:
            while candidate := self._scale_parameter(name, factor):
                value = get_parameter(candidate, name)
                try:
                    speeds = self._benchmark_tuning(candidate, case)
                except (DeviceError, KernelError) as error:
                    yield Trial(name, value, case, None, " ".join(str(error).split()))
                    break
                speed = statistics.median(speeds)
                if speed <= _MIN_SPEEDUP * max(best_speeds):
                    yield Trial(name, value, case, speed, "no gain")
                    break
                yield Trial(name, value, case, speed, "faster")
                self.best, best_speeds = candidate, speeds
            if self.best != initial:
                return

    def _scale_parameter(self, name: str, factor: float) -> Tuning | None:
        """Return `best` with `name` scaled by `factor`, or None if that is invalid or unused."""
        value = int(get_parameter(self.best, name) * factor)
        is_unused = name == "slab_weights" and not self.device.blas_library
        if is_unused or not PARAMETERS[name].minimum <= value <= PARAMETERS[name].maximum:
            return None
        candidate = replace_parameters(self.best, {name: value})
        is_supported = get_parameter(clamp_to_limits(candidate, self.device.info), name) == value
        return candidate if is_supported else None

    def _benchmark_tuning(self, tuning: Tuning, case: BenchmarkCase) -> list[float]:
        """Return the tokens per second of each repetition.

        Raises `DeviceError` if the logits of prefill, small batches or decode are wrong.
        """
        device = self.device.with_tuning(tuning)
        ctx_size = max(case.context_length + 1, _VALIDATION_TOKENS)
        with load(self.model, device=device, ctx_size=ctx_size, sequences=1) as model:
            rng = np.random.default_rng(0)
            ids = rng.integers(model.vocab_size, size=_VALIDATION_TOKENS).tolist()
            logits = np.concatenate(
                [model.logits(ids, first=len(ids) - 4, batch_size=n) for n in (len(ids), 4, 1)]
            )
            if self.expected_logits is None:
                self.expected_logits = logits
            expected = self.expected_logits
            relative_error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
            if not relative_error < _LOGITS_TOLERANCE:
                raise DeviceError(f"its logits are off by {relative_error:.0%}")
            return measure_throughput(model, case, self.repetitions)
