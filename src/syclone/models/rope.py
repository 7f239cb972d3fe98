"""Reads the frequencies of rotary position embedding (RoPE), with context-extension scaling."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.formats.hf.rope import compute_yarn_scale
from syclone.graph.parameters import RopeConfig, Vector
from syclone.models.gguf_reader import GGUFModelReader

_MAX_FREQUENCY = 1e6
"""Radians per token. Real models stay near or below 1."""


def read_rope_config(
    reader: GGUFModelReader,
    head_dim: int,
    neox_style: bool = True,
    truncate_yarn_range: bool = True,
) -> RopeConfig:
    """Read the `rope.*` keys and the frequency-factor tensors.

    `truncate_yarn_range` rounds the bounds of YaRN's ramp outward to integer pair indices.
    """
    rotary_dim = _read_rotary_dim(reader, "rope.dimension_count", head_dim)
    base = reader.get_float("rope.freq_base", 10000.0)
    frequencies = _compute_frequencies(base, rotary_dim)
    if reader.has_tensor("rope_freqs.weight"):
        frequencies /= _read_factors(reader, "rope_freqs", rotary_dim)

    scaling_type = reader.get_string("rope.scaling.type", "linear")
    factor = reader.get_float("rope.scaling.factor", reader.get_float("rope.scale_linear", 1.0))
    original_length = reader.get_int(
        "rope.scaling.original_context_length", reader.get_int("context_length")
    )
    scale = reader.get_float("rope.scaling.attn_factor", 1.0)
    if scaling_type == "linear":
        frequencies /= factor
    elif scaling_type == "yarn" and base > 1:
        reader.require_value("rope.scaling.yarn_ext_factor", 1)
        beta_fast = reader.get_float("rope.scaling.yarn_beta_fast", 32.0)
        beta_slow = reader.get_float("rope.scaling.yarn_beta_slow", 1.0)
        betas = beta_fast, beta_slow
        ramp = _compute_yarn_ramp(rotary_dim, base, original_length, betas, truncate_yarn_range)
        frequencies *= 1 - ramp + ramp / factor
        scale *= compute_yarn_scale(factor)
    elif scaling_type not in ("none", "longrope"):
        reader.raise_error(f"the rope scaling '{scaling_type}' is not supported")
    long_context = None
    if scaling_type == "longrope" or reader.has_tensor("rope_factors_long.weight"):
        long_frequencies = frequencies / _read_factors(reader, "rope_factors_long", rotary_dim)
        long_context = original_length, _validate_frequencies(reader, long_frequencies)
        frequencies /= _read_factors(reader, "rope_factors_short", rotary_dim)
    return RopeConfig(_validate_frequencies(reader, frequencies), scale, neox_style, long_context)


def read_sliding_window_rope_config(reader: GGUFModelReader, head_dim: int) -> RopeConfig:
    """Read the separate RoPE of sliding-window layers, which is never scaled."""
    rotary_dim = _read_rotary_dim(reader, "rope.dimension_count_swa", head_dim)
    frequencies = _compute_frequencies(reader.get_float("rope.freq_base_swa", 10000.0), rotary_dim)
    return RopeConfig(_validate_frequencies(reader, frequencies), neox_style=True)


def _compute_frequencies(base: float, rotary_dim: int) -> NDArray[Any]:
    return base ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


def _read_rotary_dim(reader: GGUFModelReader, key: str, head_dim: int) -> int:
    rotary_dim = reader.get_int(key, head_dim)
    if rotary_dim % 2 or rotary_dim > head_dim:
        reader.raise_error(
            f"{key} = {rotary_dim} must be even and at most the head size {head_dim}"
        )
    return rotary_dim


def _read_factors(reader: GGUFModelReader, name: str, rotary_dim: int) -> NDArray[Any]:
    factors = reader.read_vector(f"{name}.weight", rotary_dim // 2).values
    if not (factors > 0).all():
        reader.raise_error(f"all values of the tensor {name}.weight must be positive")
    return factors


def _validate_frequencies(reader: GGUFModelReader, frequencies: NDArray[Any]) -> Vector:
    if not frequencies.max() < _MAX_FREQUENCY:
        reader.raise_error(
            f"the rope keys and factors give a frequency of {frequencies.max():g} radians per "
            f"token; it must be below {_MAX_FREQUENCY:g}"
        )
    return Vector(frequencies.astype(np.float32))


def _compute_yarn_ramp(
    rotary_dim: int, base: float, original_length: int, betas: tuple[float, float], truncate: bool
) -> NDArray[Any]:
    """Return each pair's interpolation weight, [rotary_dim / 2].

    It is 0 for pairs that complete more than `betas[0]` rotations in `original_length` tokens, 1
    for those that complete fewer than `betas[1]`, and linear in between.
    """
    low, high = (
        rotary_dim * math.log(original_length / (2 * math.pi * beta), base) / 2 for beta in betas
    )
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(0, low), min(rotary_dim - 1, high)
    return np.clip((np.arange(rotary_dim // 2) - low) / max(high - low, 1e-3), 0, 1)
