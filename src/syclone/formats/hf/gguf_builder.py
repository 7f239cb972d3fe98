"""Collects a GGUF file's keys and tensors from a checkpoint, validating each tensor's shape."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from syclone.errors import ModelError
from syclone.formats.gguf.contents import PendingTensor
from syclone.formats.hf.config import HFConfig
from syclone.formats.hf.weights import StoredTensor

type Array = NDArray[Any]
type Transform = Callable[[Array], Array]
_FLOAT_TYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class LazyTensor:
    """Values that are not read until the GGUF file is written."""

    type: str
    shape: tuple[int, ...]
    read: Callable[[], Array]

    def rearrange_values(self, transform: Transform, *shape: int) -> "LazyTensor":
        """Permute or slice the values, keeping their type. `shape` defaults to the current one."""
        return LazyTensor(self.type, shape or self.shape, lambda: transform(self.read()))

    def map_values(self, transform: Transform) -> "LazyTensor":
        """Apply `transform` to the values in fp32."""
        return LazyTensor("F32", self.shape, lambda: transform(self.read().astype(np.float32)))


@dataclass(frozen=True)
class GGUFBuilder:
    """Maps checkpoint tensors to GGUF tensors.

    In every method, `name` is a GGUF name relative to `gguf_prefix`, and `source` is a checkpoint
    name relative to `hf_prefix`.
    """

    config: HFConfig
    unused_tensors: dict[str, StoredTensor]
    """The checkpoint tensors that have not been mapped yet."""
    norm_offset: float = 0.0
    """Added to the weights of each norm."""
    keys: dict[str, Any] = field(default_factory=dict)
    """GGUF metadata, without the `<architecture>.` prefix."""
    tensors: list[PendingTensor] = field(default_factory=list)
    gguf_prefix: str = ""
    hf_prefix: str = ""

    @property
    def hidden_size(self) -> int:
        return self.config.get_size("hidden_size")

    def select_block(self, index: int, hf_prefix: str | None = None) -> Self:
        """Return a view for block `index`, which shares this builder's keys and tensors."""
        hf_prefix = f"model.layers.{index}." if hf_prefix is None else hf_prefix
        return replace(self, gguf_prefix=f"blk.{index}.", hf_prefix=hf_prefix)

    def has_tensor(self, source: str) -> bool:
        return self.hf_prefix + source in self.unused_tensors

    def pop_tensor(
        self, source: str, *shape: int, types: tuple[str, ...] = _FLOAT_TYPES
    ) -> LazyTensor:
        """Remove a tensor from `unused_tensors`. It must have `shape` and one of `types`."""
        tensor = self.unused_tensors.pop(self.hf_prefix + source, None)
        if tensor is None:
            directory = self.config.path.parent
            raise ModelError(f"{directory}: the tensor {self.hf_prefix}{source} is missing")
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.path}: the tensor {tensor.name} has the shape {tensor.shape}, "
                f"but config.json implies {shape}"
            )
        if tensor.type not in types:
            raise ModelError(
                f"{tensor.path}: the type {tensor.type} of {tensor.name} is not supported"
            )
        return LazyTensor(tensor.type, shape, tensor.read_array)

    def add_tensor(self, name: str, tensor: LazyTensor) -> None:
        def read_bytes() -> NDArray[np.uint8]:
            return np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8)

        name = self.gguf_prefix + name
        self.tensors.append(PendingTensor(name, tensor.type, tensor.shape, read_bytes))

    def add_constant(self, name: str, values: Array) -> None:
        self.add_tensor(name, LazyTensor("F32", values.shape, lambda: values.astype(np.float32)))

    def copy_tensor(self, name: str, source: str, *shape: int) -> None:
        self.add_tensor(name, self.pop_tensor(source, *shape))

    def add_norm(self, name: str, source: str, size: int | None = None) -> None:
        """Add a norm of `size` weights, by default `hidden_size`. Both names omit ".weight"."""
        weight = self.pop_tensor(f"{source}.weight", size or self.hidden_size)
        self.add_tensor(f"{name}.weight", weight.map_values(lambda w: w + self.norm_offset))

    def add_linear(
        self,
        name: str,
        source: str,
        row_count: int,
        column_count: int,
        bias: bool = False,
        permute: Transform = lambda values: values,
    ) -> None:
        """Add a matrix and optionally its bias, applying `permute` to both. Names omit suffixes."""
        weight = self.pop_tensor(f"{source}.weight", row_count, column_count)
        self.add_tensor(f"{name}.weight", weight.rearrange_values(permute))
        if bias:
            vector = self.pop_tensor(f"{source}.bias", row_count)
            self.add_tensor(f"{name}.bias", vector.rearrange_values(permute))
