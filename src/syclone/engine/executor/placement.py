"""Choose the context length and assign blocks to devices, before anything is allocated.

The preferred device gets the LM head and the last blocks. Each further device gets the blocks
before those, and the final one also gets the embedding, which is large but takes almost no time.
"""

import bisect
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

from syclone.devices import Device, open_device
from syclone.devices.discovery.selection import open_best_devices, resolve_device_name
from syclone.devices.memory_budget import get_available_bytes
from syclone.devices.tuning import DEFAULT_BATCH_TOKENS
from syclone.engine.config import MAX_AUTO_SEQUENCES, LoadConfig, SchedulerConfig
from syclone.engine.executor.model_runner import ModelRunner
from syclone.errors import DeviceError, InputError
from syclone.kernels.constants import PAGE_SIZE
from syclone.models.decoder import DecoderModel
from syclone.utils.math import ceil_div

_DEFAULT_CONTEXT_LENGTHS = (8192, 4096, 2048)
"""Tried in order if `ctx_size` is unset, before another device is added."""
_FALLBACK_CONTEXT_LENGTHS = (1024, 512)
"""Tried when there is no device left to add."""
_MIN_AUTO_SEQUENCES = 4
_MAX_AUTO_CACHE_TOKENS_GPU = 1 << 17
_MAX_AUTO_CACHE_TOKENS_CPU = 1 << 14
"""A CPU serves few users, and shares its memory with other processes."""
_WEIGHT_BYTES_PER_ACTIVATION = 64
"""An activation of the widest layer needs about 8 bytes, and scratch may be 1/8 of the weights."""
_SPARE_MEMORY_DIVISOR = 4
"""Automatic `sequences`, then `cache_size`, may each use 1/4 of the remaining memory."""

_log = logging.getLogger(__name__)


class OutOfMemoryError(DeviceError):
    """The blocks that are assigned to a device do not fit its memory."""


def assign_layers(decoder: DecoderModel, options: LoadConfig) -> list[ModelRunner]:
    """Return unallocated runners that fit their devices, in block order.

    Raises `DeviceError` if no combination of devices and context length fits.
    """
    is_auto = (
        not isinstance(options.device, Device) and resolve_device_name(options.device) == "auto"
    )
    cause = ""
    for devices, context_length in _iterate_candidates(decoder, options, is_auto):
        config = resolve_scheduler_config(decoder, options, devices, context_length)
        try:
            runners = _split_blocks(
                decoder, config, devices, options.gpu_layers, use_all_devices=not is_auto
            )
        except OutOfMemoryError as error:
            cause = f"with a context of {context_length} tokens, {error}"
            continue
        preferred_length = min(decoder.max_default_context_length, _DEFAULT_CONTEXT_LENGTHS[0])
        if not options.ctx_size and context_length < preferred_length:
            _log.warning("the context is reduced to %d tokens to fit in memory", context_length)
        if is_auto and options.gpu_layers is None and len(devices) > 1:
            split = ", ".join(f"{len(r.blocks)} on {r.device.info.id}" for r in reversed(runners))
            _log.warning("the model does not fit %s; its layers are %s", devices[0].info.id, split)
        return _grow_auto_limits(runners, options)
    raise DeviceError(f"{cause}; try {', or '.join(_list_remedies(options, is_auto))}")


def resolve_scheduler_config(
    decoder: DecoderModel, options: LoadConfig, devices: list[Device], context_length: int
) -> SchedulerConfig:
    """Resolve the sizes in `options`. Those that are "auto" get their minimum."""
    cache_tokens = options.cache_size if isinstance(options.cache_size, int) else 0
    page_count = ceil_div(max(context_length, cache_tokens), PAGE_SIZE)
    batch_size = options.batch_size or _get_default_batch_size(decoder, devices)
    return SchedulerConfig(
        context_length=context_length,
        page_count=page_count,
        max_sequences=_MIN_AUTO_SEQUENCES if options.sequences == "auto" else options.sequences,
        max_batch_tokens=min(batch_size, page_count * PAGE_SIZE),
        cache_type=options.cache_type,
    )


def format_memory_usage(runner: ModelRunner) -> str:
    sizes = runner.memory_plan.get_required_bytes()
    return ", ".join(f"{_format_mib(size)} of {category}" for category, size in sizes.items())


def _get_default_batch_size(decoder: DecoderModel, devices: list[Device]) -> int:
    """The devices' tuned batch size, halved until scratch memory is small next to the weights."""
    weight_bytes = sum(tensor.data.size for linear in decoder.linears for tensor in linear.tensors)
    max_width = max(linear.rows * linear.top_k for linear in decoder.linears)
    size = min(device.tuning.max_batch_tokens for device in devices)
    while (
        size > DEFAULT_BATCH_TOKENS
        and size * max_width * _WEIGHT_BYTES_PER_ACTIVATION > weight_bytes
    ):
        size //= 2
    return size


def _list_remedies(options: LoadConfig, is_auto: bool) -> list[str]:
    is_applicable = {
        "a smaller model": True,
        "a shorter context": bool(options.ctx_size),
        "a smaller cache": isinstance(options.cache_size, int),
        "fewer GPU layers": bool(options.gpu_layers),
        "device auto": not is_auto,
    }
    return [remedy for remedy, applies in is_applicable.items() if applies]


def _iterate_candidates(
    decoder: DecoderModel, options: LoadConfig, is_auto: bool
) -> Iterator[tuple[list[Device], int]]:
    """Yield (devices, context length) pairs, most preferred first."""
    default_lengths = (
        min(decoder.max_default_context_length, length) for length in _DEFAULT_CONTEXT_LENGTHS
    )
    lengths = [options.ctx_size] if options.ctx_size else list(dict.fromkeys(default_lengths))
    device_lists = (
        _iterate_auto_devices(decoder, options)
        if is_auto
        else [_open_named_devices(decoder, options)]
    )
    for opened_devices in device_lists:
        devices = [device.with_matmul(options.matmul) for device in opened_devices]
        yield from ((devices, length) for length in lengths)
    if not options.ctx_size:
        yield from ((devices, n) for n in _FALLBACK_CONTEXT_LENGTHS if n < lengths[-1])


def _iterate_auto_devices(decoder: DecoderModel, options: LoadConfig) -> Iterator[list[Device]]:
    """Yield growing device lists. A device is opened only if the previous list did not fit."""
    if options.gpu_layers == 0:
        yield [open_device("cpu", options.threads)]
        return
    devices: list[Device] = []
    for device in open_best_devices(options.threads):
        if options.gpu_layers is not None and devices and not device.info.is_gpu:
            return
        devices = [*devices, device]
        yield _apply_gpu_layers(devices, decoder, options) if device.info.is_gpu else devices


def _open_named_devices(decoder: DecoderModel, options: LoadConfig) -> list[Device]:
    if isinstance(options.device, Device):
        return _apply_gpu_layers([options.device], decoder, options)
    names = [name.strip() for name in resolve_device_name(options.device).split(",")]
    if {"", "auto"} & set(names):
        raise InputError(f"device '{','.join(names)}' is not a list of backends and device ids")
    devices = [open_device(name, options.threads) for name in names]
    if len({device.info.id for device in devices}) < len(devices):
        raise InputError(f"device '{','.join(names)}' names a device twice")
    if len(devices) > len(decoder.blocks):
        raise InputError(f"cannot split {len(decoder.blocks)} layers over {len(devices)} devices")
    return _apply_gpu_layers(devices, decoder, options)


def _apply_gpu_layers(
    devices: list[Device], decoder: DecoderModel, options: LoadConfig
) -> list[Device]:
    """If `gpu_layers` is set, put `cpu` last, and include it only if blocks remain for it."""
    if options.gpu_layers is None:
        return devices
    gpus = [device for device in devices if device.info.id != "cpu"][: options.gpu_layers]
    if gpus and options.gpu_layers >= len(decoder.blocks):
        return gpus
    cpus = [device for device in devices if device.info.id == "cpu"]
    return gpus + (cpus or [open_device("cpu", options.threads)])


def _split_blocks(
    decoder: DecoderModel,
    config: SchedulerConfig,
    devices: list[Device],
    gpu_layers: int | None,
    *,
    use_all_devices: bool,
) -> list[ModelRunner]:
    """Give each device as many blocks as fit, starting from the last block.

    With `use_all_devices`, each device gets at least one. Raises `OutOfMemoryError`.
    """
    runners: list[ModelRunner] = []
    stop, reserved_host_bytes = len(decoder.blocks), 0
    cpu_block_count = 0 if gpu_layers is None or len(devices) == 1 else max(0, stop - gpu_layers)
    for later_device_count, device in zip(reversed(range(len(devices))), devices, strict=True):
        available_bytes = get_available_bytes(device, reserved_host_bytes)
        plan_runner = _make_runner_factory(device, decoder, config, stop)
        start = 0
        if later_device_count:
            min_start = max(1, later_device_count * use_all_devices)
            if cpu_block_count:
                later_gpu_blocks = (later_device_count - 1) * use_all_devices
                min_start = max(min_start, cpu_block_count + later_gpu_blocks)
            if cpu_block_count and later_device_count == 1:
                start = min_start  # The device before `cpu` takes the rest of `gpu_layers`.
            else:
                start = _find_first_block(plan_runner, available_bytes, min_start, stop)
            start = min(start, stop - use_all_devices)
            if decoder.last_split_index < min_start < stop:
                raise InputError(
                    f"the last {stop - decoder.last_split_index} layers share a cache, "
                    "so they must be on one device"
                )
            if decoder.last_split_index < start < stop:
                start = decoder.last_split_index if use_all_devices else stop
        if start < stop:
            runner = plan_runner(start)
            if shortfall := _describe_shortfall(runner, available_bytes):
                placed = [f"{r.device.info.id} holds {len(r.blocks)} layers" for r in runners]
                raise OutOfMemoryError(", ".join([*placed, shortfall]))
            runners.insert(0, runner)
            reserved_host_bytes += _get_host_bytes(runner)
            stop = start
    return runners


def _make_runner_factory(
    device: Device, decoder: DecoderModel, config: SchedulerConfig, stop: int
) -> Callable[[int], ModelRunner]:
    """Return a memoized function from `start` to the runner of blocks `range(start, stop)`."""
    return functools.cache(lambda start: ModelRunner(device, decoder, config, range(start, stop)))


def _find_first_block(
    plan_runner: Callable[[int], ModelRunner], available_bytes: int, min_start: int, stop: int
) -> int:
    """Return the lowest start >= `min_start` whose runner fits, or `stop` if none does."""
    return bisect.bisect_left(
        range(stop),
        True,
        min_start,
        key=lambda start: not _describe_shortfall(plan_runner(start), available_bytes),
    )


def _grow_auto_limits(runners: list[ModelRunner], options: LoadConfig) -> list[ModelRunner]:
    """Grow the "auto" sizes after placement, so that they never cost context or GPU layers."""
    if options.sequences == "auto":
        runners = _grow_limit(runners, "max_sequences", MAX_AUTO_SEQUENCES)
    if options.cache_size == "auto":
        config, is_gpu = runners[0].config, runners[-1].device.info.is_gpu
        max_tokens = _MAX_AUTO_CACHE_TOKENS_GPU if is_gpu else _MAX_AUTO_CACHE_TOKENS_CPU
        page_count = min(config.page_count * config.max_sequences, max_tokens // PAGE_SIZE)
        runners = _grow_limit(runners, "page_count", page_count)
    return runners


def _grow_limit(runners: list[ModelRunner], field_name: str, target: int) -> list[ModelRunner]:
    """Raise one `SchedulerConfig` field to `target`, halving `target` until the runners fit."""
    config, total_host_bytes = runners[0].config, sum(map(_get_host_bytes, runners))
    budgets = []
    for runner in runners:
        available_bytes = get_available_bytes(
            runner.device, total_host_bytes - _get_host_bytes(runner)
        )
        spare_bytes = available_bytes - runner.required_bytes
        budgets.append(runner.required_bytes + spare_bytes // _SPARE_MEMORY_DIVISOR)
    while target > getattr(config, field_name):
        larger_config = replace(config, **{field_name: target})  # type: ignore[arg-type]
        candidates = [ModelRunner(r.device, r.decoder, larger_config, r.blocks) for r in runners]
        if not any(map(_describe_shortfall, candidates, budgets)):
            return candidates
        target //= 2
    return runners


def _get_host_bytes(runner: ModelRunner) -> int:
    return runner.required_bytes if runner.device.info.has_unified_memory else 0


def _describe_shortfall(runner: ModelRunner, available_bytes: int) -> str | None:
    """Return why `runner` does not fit its device, or None if it fits."""
    memory_plan, device_id = runner.memory_plan, runner.device.info.id
    if (required_bytes := runner.required_bytes) > available_bytes:
        return (
            f"{device_id} needs {_format_mib(required_bytes)} for {len(runner.blocks)} layers "
            f"({format_memory_usage(runner)}), but {_format_mib(available_bytes)} is available"
        )
    if (largest_bytes := memory_plan.get_largest_buffer_bytes()) > memory_plan.max_buffer_bytes:
        return (
            f"{device_id} needs {_format_mib(largest_bytes)} in one allocation, "
            f"but the limit is {_format_mib(memory_plan.max_buffer_bytes)}"
        )
    return None


def _format_mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
