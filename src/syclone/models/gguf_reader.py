"""Validated access to an architecture's GGUF keys and tensors."""

import math
from dataclasses import replace
from typing import NoReturn

import numpy as np

from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile, Tensor
from syclone.graph.parameters import Linear, RmsNorm, Vector
from syclone.kernels.constants import QUANT_GROUP_SIZE, VECTOR_WIDTH
from syclone.kernels.quant.types import WEIGHT_FORMATS

_IGNORED_KEYS = (
    "vocab_size",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "pooling_type",
    "attention.layer_norm_epsilon",  # All norms are RMS norms, whose epsilon has its own key.
)
"""Keys that do not affect the output."""
MAX_LAYER_COUNT = 1024
MAX_COLUMN_COUNT = 1 << 20
_FLOAT_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def make_layer_pattern(layer_count: int, period: int) -> list[bool]:
    """Return one flag per layer, false only for the last layer of each `period`."""
    return [(i + 1) % period != 0 for i in range(layer_count)]


class GGUFModelReader:
    """Reads keys and tensors, and tracks them so that `reject_unread` can name any others.

    Keys are given without their `<architecture>.` prefix.
    """

    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."
        self._used_keys = {self._prefix + key for key in _IGNORED_KEYS}
        self._used_tensors: set[str] = set()
        self._defaults: dict[str, float] = {}

    def raise_error(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.file.path}: {reason}")

    def get_int(self, key: str, default: int | None = None) -> int:
        """Return a positive integer. `default` replaces both a missing key and a stored 0."""
        name = self._use_key(key)
        value = self.file.get_value(name, int, default) or default or self.file.get_value(name, int)
        if not 0 < value < 2**31:
            self.raise_error(f"{name} is {value}, but must be a positive 32-bit integer")
        return value

    def get_float(self, key: str, default: float | None = None) -> float:
        """Return a positive, finite float. `default` replaces both a missing key and a stored 0."""
        name, default = self._use_key(key), self._defaults.get(key, default)
        value = (
            self.file.get_value(name, float, default) or default or self.file.get_value(name, float)
        )
        if not 0 < value < math.inf:
            self.raise_error(f"{name} is {value}, but must be a positive, finite number")
        return value

    def set_default(self, key: str, value: float) -> None:
        """Override the default that a shared layer passes to `get_float` for `key`."""
        self._defaults[key] = value

    def get_string(self, key: str, default: str) -> str:
        return self.file.get_value(self._use_key(key), str, default)

    def get_float_or_zero(self, key: str) -> float:
        """Return a positive float, or 0 if `key` is missing or 0, which disables its feature."""
        return self.get_float(key) if self.file.get_value(self._use_key(key), float, 0) else 0

    def get_layer_ints(self, key: str, layer_count: int) -> list[int]:
        """Return a positive integer per layer. `key` holds an array, or one value for all."""
        if (values := self._get_layer_array(key, layer_count)) is None:
            return [self.get_int(key)] * layer_count
        if not all(0 < value < 2**31 for value in values):
            self.raise_error(f"{self._use_key(key)} must hold positive 32-bit integers")
        return values

    def get_layer_pattern(
        self, key: str, layer_count: int, default_period: int, period_key: str = ""
    ) -> list[bool]:
        """Return a flag per layer: the array at `key`, or else `make_layer_pattern`'s.

        The period is the integer at `period_key` (by default `key`), or else `default_period`.
        """
        flags, period = self._get_layer_array(key, layer_count), default_period
        if flags is None or period_key:
            period = self.get_int(period_key or key, default_period)
        return list(map(bool, flags)) if flags else make_layer_pattern(layer_count, period)

    def get_layer_count(self) -> int:
        """Return the block count without the multi-token prediction layers, which are ignored."""
        block_count = self.get_int("block_count")
        layer_count = block_count - int(self.get_float_or_zero("nextn_predict_layers"))
        if layer_count < 1 or block_count > MAX_LAYER_COUNT:
            self.raise_error(
                f"the layer count {layer_count} is not between 1 and {MAX_LAYER_COUNT}"
            )
        self.ignore_tensor_prefixes(*(f"blk.{i}." for i in range(layer_count, block_count)))
        return layer_count

    def ignore_tensor_prefixes(self, *prefixes: str) -> None:
        """Mark the tensors with these name prefixes as read. They must not affect the output."""
        self._used_tensors.update(name for name in self.file.tensors if name.startswith(prefixes))

    def ignore_keys(self, *keys: str) -> None:
        """Mark `keys` as read. They must not affect the output."""
        self._used_keys.update(self._prefix + key for key in keys)

    def ignore_key_prefixes(self, *prefixes: str) -> None:
        """Apply `ignore_keys` to every key with one of these prefixes."""
        names = tuple(self._prefix + prefix for prefix in prefixes)
        self._used_keys.update(key for key in self.file.metadata if key.startswith(names))

    def require_value(self, key: str, value: float) -> None:
        """Reject the file unless `key` is missing or equals `value`, the only supported one."""
        name = self._use_key(key)
        if name in self.file.metadata and not np.all(self.file.metadata[name] == value):
            self.raise_error(f"{name} = {self.file.metadata[name]} is not supported")

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors

    def read_vector(self, name: str, *shape: int) -> Vector:
        """Read the float tensor with this full `name` and `shape` as fp32."""
        tensor = self._use_tensor(name, shape)
        if tensor.type not in _FLOAT_DTYPES:
            self.raise_error(
                f"the tensor {name} has type {tensor.type}, but must be F32, F16 or BF16"
            )
        values = tensor.data.view(_FLOAT_DTYPES[tensor.type])
        if tensor.type == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return Vector(values.astype(np.float32))

    def read_rms_norm(self, name: str, size: int) -> RmsNorm:
        """Read the RMS norm whose `size` weights are in the tensor `<name>.weight`."""
        epsilon = self.get_float("attention.layer_norm_rms_epsilon")
        return RmsNorm(self.read_vector(f"{name}.weight", size), epsilon)

    def read_linear(
        self,
        column_count: int,
        *parts: tuple[str, int | None],
        paired: bool = False,
        experts: tuple[int, int] | None = None,
    ) -> Linear:
        """Read matrices that share an input of `column_count` features, with their biases.

        Each of `parts` is a name without ".weight" and a row count (None for any). With `paired`,
        two tensors of the same type, or the halves of one, are interleaved into one matrix.
        `experts` is `(expert_count, top_k)` for stacked expert tensors.
        """
        expert_count, top_k = experts or (1, 1)
        expert_axis = (expert_count,) if experts else ()
        tensors = tuple(
            self._use_tensor(f"{name}.weight", (*expert_axis, row_count, column_count))
            for name, row_count in parts
        )
        alignment = QUANT_GROUP_SIZE if experts else VECTOR_WIDTH
        for tensor in tensors:
            if tensor.type not in WEIGHT_FORMATS:
                self.raise_error(
                    f"the tensor {tensor.name} has type {tensor.type}, which is not supported"
                )
            if column_count % alignment or column_count > MAX_COLUMN_COUNT:
                self.raise_error(
                    f"the tensor {tensor.name} has {column_count} columns, "
                    f"not a multiple of {alignment} up to {MAX_COLUMN_COUNT:,}"
                )
        interleaved = paired and len({tensor.type for tensor in tensors}) == 1
        if not any(self.has_tensor(f"{name}.bias") for name, _ in parts):
            return Linear(tensors, None, interleaved, expert_count, top_k)
        biases = [
            self.read_vector(f"{name}.bias", *tensor.shape[:-1]).values.reshape(expert_count, -1)
            if self.has_tensor(f"{name}.bias")
            else np.zeros((expert_count, tensor.shape[-2]), np.float32)
            for (name, _), tensor in zip(parts, tensors, strict=True)
        ]
        bias = np.hstack(biases).reshape(expert_count, 1 + interleaved, -1).swapaxes(1, 2)
        return Linear(tensors, Vector(bias.ravel()), interleaved, expert_count, top_k)

    def reject_unread(self) -> None:
        """Raise `ModelError` for the first architecture key or tensor that was not read."""
        for key in self.file.metadata:
            if key.startswith(self._prefix) and key not in self._used_keys:
                self.raise_error(f"the key {key} is not supported")
        for name in self.file.tensors:
            if name not in self._used_tensors:
                self.raise_error(f"the tensor {name} is not supported")

    def _get_layer_array(self, key: str, layer_count: int) -> list[int] | None:
        """Return the first `layer_count` integers at `key`, or None if it holds no array."""
        name = self._use_key(key)
        values = self.file.metadata.get(name)
        if not isinstance(values, np.ndarray):
            return None
        if len(values) < layer_count or values.dtype.kind not in "biu":
            self.raise_error(f"{name} must hold an integer for each of {layer_count} layers")
        return [int(value) for value in values[:layer_count]]

    def _use_key(self, key: str) -> str:
        """Mark `key` as read, and return its full name."""
        self._used_keys.add(self._prefix + key)
        return self._prefix + key

    def _use_tensor(self, name: str, shape: tuple[int | None, ...]) -> Tensor:
        """Mark a tensor as read, and check it against `shape`, where None matches any size."""
        if not self.has_tensor(name):
            self.raise_error(f"the tensor {name} is missing")
        tensor = self.file.tensors[name]
        if shape[0] == 1 and tensor.shape == shape[1:]:  # Quantization drops a leading axis of 1.
            tensor = replace(tensor, shape=(1, *tensor.shape))
        expected = tuple(
            size or actual for size, actual in zip(shape, tensor.shape * 3, strict=False)
        )
        if tensor.shape != expected or not tensor.data.size:
            self.raise_error(
                f"the tensor {name} has shape {tensor.shape}, where {expected} is expected"
            )
        self._used_tensors.add(name)
        return tensor
