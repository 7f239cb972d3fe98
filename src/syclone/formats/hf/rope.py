"""Converts RoPE parameters from config.json to GGUF keys and tensors."""

import math

import numpy as np

from syclone.formats.hf.config import HFConfig
from syclone.formats.hf.gguf_builder import Array, GGUFBuilder

ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"
_PARTIAL_FACTOR_KEY = "partial_rotary_factor"
_KEYS_BY_ROPE_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"),
    "longrope": ("factor", "attention_factor", "long_factor", "short_factor"),
    "proportional": (),
}
_COMMON_KEYS = ("type", "rope_type", "rope_theta", _PARTIAL_FACTOR_KEY, ORIGINAL_CONTEXT_KEY)
_NO_ROTATION_DIVISOR = 1e30
"""The frequency divisor with which published files disable the rotation of a pair."""


def read_rope_parameters(config: HFConfig, layer_type: str | None = None) -> HFConfig:
    """Merge both notations: `rope_scaling` with `rope_theta`, and the newer `rope_parameters`.

    `layer_type` selects a section in models that have parameters per layer type.
    """
    rope, scaling = config.get_section("rope_parameters"), config.get_section("rope_scaling")
    if layer_type:
        rope = scaling.apply_defaults(rope.get_section(layer_type).values)
    elif scaling.values:
        rope = scaling
    rope = rope.apply_defaults({
        "rope_type": rope.get_value("type", str, "default"),
        "rope_theta": config.get_positive_float("rope_theta", 10000.0),
        _PARTIAL_FACTOR_KEY: config.get_positive_float(_PARTIAL_FACTOR_KEY, 1.0),
    })  # fmt: skip
    context_length = config.get_size("max_position_embeddings")
    original_length = rope.get_size(ORIGINAL_CONTEXT_KEY, context_length)
    rope.values[ORIGINAL_CONTEXT_KEY] = config.get_size(ORIGINAL_CONTEXT_KEY, original_length)
    return rope


def get_rotary_dim(rope: HFConfig, head_dim: int) -> int:
    """Return how many of a head's `head_dim` elements are rotated."""
    size = int(head_dim * rope.get_positive_float(_PARTIAL_FACTOR_KEY, 1.0))
    if size % 2 or not 0 < size <= head_dim:
        raise rope.make_error(_PARTIAL_FACTOR_KEY)
    return size


def add_rope(
    builder: GGUFBuilder,
    rope: HFConfig,
    head_dim: int,
    *scaling_types: str,
    allow_partial: bool = False,
    truncate: bool = True,
) -> None:
    """Add the RoPE keys and tensors, or reject parameters that the GGUF architecture lacks.

    The architecture supports `scaling_types`, and with `allow_partial` a partially rotated head.
    `truncate` is whether it rounds the bounds of YaRN's ramp to integers.
    """
    rope_type = rope.get_value("rope_type", str, "default")
    if rope_type not in ("default", *scaling_types):
        raise rope.make_error("rope_type")
    unknown_keys = rope.values.keys() - {*_COMMON_KEYS, *_KEYS_BY_ROPE_TYPE[rope_type]}
    rope.require_values(dict.fromkeys(unknown_keys))
    rope.require_values({} if allow_partial else {_PARTIAL_FACTOR_KEY: 1})
    pair_count = get_rotary_dim(rope, head_dim) // 2
    builder.keys["rope.freq_base"] = rope.get_positive_float("rope_theta")
    if rope_type in ("linear", "yarn"):
        builder.keys["rope.scaling.type"] = rope_type
        builder.keys["rope.scaling.factor"] = rope.get_positive_float("factor")
    if rope_type == "yarn":
        _add_yarn(builder, rope, truncate)
    elif rope_type == "longrope":
        _add_longrope(builder, rope, pair_count)
    elif rope_type == "llama3":
        builder.add_constant("rope_freqs.weight", _compute_llama3_divisors(rope, pair_count))
    elif rope_type == "proportional":
        is_rotated = np.arange(head_dim // 2) < pair_count
        builder.add_constant("rope_freqs.weight", np.where(is_rotated, 1, _NO_ROTATION_DIVISOR))


def add_sliding_rope(builder: GGUFBuilder) -> None:
    """Add the frequency base of Gemma's sliding-window layers, which must be unscaled."""
    config = builder.config
    rope = config.get_section("rope_parameters").get_section("sliding_attention")
    unscaled = {"rope_type": "default", "type": "default", _PARTIAL_FACTOR_KEY: 1}
    rope.require_values({key: unscaled.get(key) for key in rope.values.keys() - {"rope_theta"}})
    default_base = config.get_positive_float("rope_local_base_freq", 10000.0)
    builder.keys["rope.freq_base_swa"] = rope.get_positive_float("rope_theta", default_base)


def compute_yarn_scale(factor: float) -> float:
    """Return YaRN's default scale of the cosines and sines, for a context extended by `factor`."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _add_yarn(builder: GGUFBuilder, rope: HFConfig, truncate: bool) -> None:
    # llama.cpp supports no other values for these.
    supported: dict[str, object] = {"beta_fast": 32, "beta_slow": 1, "truncate": truncate}
    rope.apply_defaults({"truncate": True}).require_values(supported)
    factor = rope.get_positive_float("factor")
    if factor < 1:
        raise rope.make_error("factor")
    builder.keys["rope.scaling.original_context_length"] = rope.get_size(ORIGINAL_CONTEXT_KEY)
    for key in filter(rope.has_key, ("beta_fast", "beta_slow")):
        builder.keys[f"rope.scaling.yarn_{key}"] = rope.get_positive_float(key)
    default_scale = compute_yarn_scale(factor)
    if (scale := rope.get_positive_float("attention_factor", default_scale)) != default_scale:
        builder.keys["rope.scaling.attn_factor"] = scale / default_scale  # multiplies the default


def _add_longrope(builder: GGUFBuilder, rope: HFConfig, pair_count: int) -> None:
    original_length = rope.get_size(ORIGINAL_CONTEXT_KEY)
    context_length = builder.config.get_size("max_position_embeddings")
    factor = rope.get_positive_float("factor", context_length / original_length)
    default_scale = math.sqrt(1 + math.log(max(factor, 1), max(original_length, 2)))
    scale = rope.get_positive_float("attention_factor", default_scale)
    builder.keys["rope.scaling.attn_factor"] = scale
    for variant in ("long", "short"):
        divisors = np.array(rope.get_positive_floats(f"{variant}_factor", pair_count))
        builder.add_constant(f"rope_factors_{variant}.weight", divisors)


def _compute_llama3_divisors(rope: HFConfig, pair_count: int) -> Array:
    """Return `[pair_count]` divisors: `factor` at low frequencies, 1 at high, a blend between."""
    low, high = map(rope.get_positive_float, ("low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise rope.make_error("high_freq_factor")
    frequencies = rope.get_positive_float("rope_theta") ** (-np.arange(pair_count) / pair_count)
    cycles = rope.get_size(ORIGINAL_CONTEXT_KEY) * frequencies / math.tau
    blend = np.clip((cycles - low) / (high - low), 0, 1)
    return np.asarray(1 / (blend + (1 - blend) / rope.get_positive_float("factor")))
