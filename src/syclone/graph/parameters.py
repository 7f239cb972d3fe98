"""Device-independent descriptions of a model's parameters and caches.

They compare by identity, and `DeviceMemoryPlan` maps each one to its device buffers.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from syclone.formats.gguf.file import Tensor
from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.delta_net.operands import DeltaNetConfig


@dataclass(frozen=True, eq=False)
class Vector:
    """A small unquantized parameter, such as a bias or a norm's weight."""

    values: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear layer: one or more weight tensors [..., rows, cols] that multiply the same input.

    The tensors' outputs are concatenated or, if `interleaved`, alternate. A single interleaved
    tensor is treated as two halves. In a MoE layer each tensor and the bias stack `expert_count`
    matrices, of which a token uses `top_k`.
    """

    tensors: tuple[Tensor, ...]
    bias: Vector | None = None
    interleaved: bool = False
    expert_count: int = 1
    top_k: int = 1

    @classmethod
    def from_array(cls, weights: NDArray[Any], bias: NDArray[Any] | None = None) -> Self:
        """Wrap `weights` [rows, cols], or a stack [matrices, rows, cols], as an F32 tensor."""
        data = np.ascontiguousarray(weights, np.float32).reshape(-1).view(np.uint8)
        tensor = Tensor("array", "F32", weights.shape, data)
        return cls((tensor,), None if bias is None else Vector(bias))

    @property
    def rows(self) -> int:
        """Output features, of one expert."""
        return sum(tensor.shape[-2] for tensor in self.tensors)

    @property
    def cols(self) -> int:
        """Input features."""
        return self.tensors[0].shape[-1]


@dataclass(frozen=True, eq=False)
class RmsNorm:
    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """`weight` and `bias` are [channels], or [sequence length, channels] to vary by position."""

    weight: Vector
    bias: Vector
    epsilon: float | None
    """None applies `weight` and `bias` without normalizing."""
    channel_count: int
    """Channels that the statistics cover. The others are padding, which must be zero."""


@dataclass(frozen=True, eq=False)
class RopeConfig:
    """The parameters of rotary position embedding (RoPE)."""

    frequencies: Vector
    """Radians per token, for each rotated pair."""
    scale: float = 1.0
    """Multiplies the cosines and sines."""
    neox_style: bool = False
    """Whether dimension i pairs with i + rotary_dim / 2, rather than with its neighbor."""
    long_context: tuple[int, Vector] | None = None
    """A context length, and the frequencies to use when the context exceeds it (LongRoPE)."""


@dataclass(frozen=True, eq=False)
class KVCacheSpec:
    """The KV cache of one attention layer. Layers that hold the same instance share the cache."""

    config: AttentionConfig


@dataclass(frozen=True, eq=False)
class RecurrentStateSpec:
    """The per-sequence state of one recurrent layer."""

    config: DeltaNetConfig
