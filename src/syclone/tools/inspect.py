"""Report a model's metadata, whether it is supported, and how much memory it needs.

This runs the steps of `load` that precede reading any weight. The field names of the dataclasses
are the keys of `syclone inspect --json`.
"""

import math
import os
from collections import Counter
from dataclasses import dataclass, field

from syclone.api.model import read_model
from syclone.devices import Device, open_device
from syclone.devices.discovery.selection import resolve_device_name
from syclone.engine.config import LoadConfig
from syclone.engine.executor.model_runner import ModelRunner
from syclone.engine.executor.placement import assign_layers, resolve_scheduler_config
from syclone.errors import DeviceError, ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.loader.metadata import UnconvertibleError, open_metadata
from syclone.models.decoder import DecoderModel

_REPORTED_CONTEXT_LENGTH = 4096
"""The context length that is assumed for a model that does not fit, if `ctx_size` is unset."""


@dataclass(frozen=True)
class TensorTypeStats:
    type: str
    tensors: int
    share: float
    """Fraction of the model's parameters."""


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory needed for a context of `context` tokens on `devices`."""

    devices: list[str]
    context: int
    bytes: dict[str, int]
    """Bytes of `weights`, `cache` and `scratch`."""
    shortage: str | None
    """Why the model does not fit, or None if it fits."""


@dataclass
class ModelReport:
    """Fields that the file does not define are None."""

    path: str
    name: str | None = None
    architecture: str | None = None
    layers: int | None = None
    context: int | None = None
    parameters: int | None = None
    file_bytes: int | None = None
    types: list[TensorTypeStats] = field(default_factory=list)
    supported: bool = False
    reason: str | None = None
    """Why the model is not supported."""
    memory: MemoryEstimate | None = None


def inspect_model(model: str | os.PathLike[str], options: LoadConfig) -> ModelReport:
    """Report what loading `model` with `options` would do. An unsupported model is not an error."""
    try:
        file = open_metadata(model)
    except UnconvertibleError as error:
        return ModelReport(os.fspath(model), reason=str(error))
    with file:
        report = _read_metadata(file)
        try:
            file.check_types()
            decoder, _ = read_model(file)
        except ModelError as error:
            report.reason = str(error).removeprefix(f"{file.path}: ")
            return report
        report.supported = True
        report.memory = _estimate_memory(decoder, options)
    return report


def _read_metadata(file: GGUFFile) -> ModelReport:
    """Collect what `file` states, ignoring values of the wrong type."""

    def get_value[T](key: str, expected_type: type[T]) -> T | None:
        value = file.metadata.get(key)
        return value if type(value) is expected_type else None

    tensor_counts, parameter_counts = Counter[str](), Counter[str]()
    for tensor in file.tensors.values():
        tensor_counts[tensor.type] += 1
        parameter_counts[tensor.type] += math.prod(tensor.shape)
    total = parameter_counts.total()
    architecture = get_value("general.architecture", str)
    return ModelReport(
        path=str(file.path),
        name=get_value("general.name", str),
        architecture=architecture,
        layers=get_value(f"{architecture}.block_count", int),
        context=get_value(f"{architecture}.context_length", int),
        parameters=total,
        file_bytes=file.size,
        types=[
            TensorTypeStats(name, tensor_counts[name], count / max(total, 1))
            for name, count in parameter_counts.most_common()
        ],
    )


def _estimate_memory(decoder: DecoderModel, options: LoadConfig) -> MemoryEstimate:
    try:
        runners, shortage = assign_layers(decoder, options), None
    except DeviceError as error:
        # Size the whole model for the first device. One that cannot be opened raises again here.
        device = options.device
        if not isinstance(device, Device):
            device, *_ = (
                open_device(name.strip()) for name in resolve_device_name(device).split(",")
            )
        context_length = options.ctx_size or min(decoder.context_length, _REPORTED_CONTEXT_LENGTH)
        config = resolve_scheduler_config(decoder, options, [device], context_length)
        runners = [ModelRunner(device, decoder, config, range(len(decoder.blocks)))]
        shortage = str(error)
    sizes = Counter[str]()
    for runner in runners:
        sizes.update(runner.memory_plan.get_required_bytes())
    device_ids = [runner.device.info.id for runner in reversed(runners)]
    return MemoryEstimate(device_ids, runners[0].config.context_length, dict(sizes), shortage)
