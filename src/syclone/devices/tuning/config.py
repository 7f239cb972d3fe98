"""Launch and layout parameters, grouped by kernel. They affect speed, never semantics."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

DEFAULT_BATCH_TOKENS = 512
"""Default tokens per step: few enough to keep the latency of concurrent decodes low."""
BLAS_MIN_TOKENS = 65
"""A BLAS library that the user requests is always used from this many tokens."""
MAX_LANES_PER_ROW = 4
"""Maximum lanes that share a tile row, which limits a tile's blocks to 32 columns."""


@dataclass(frozen=True)
class MmaGemmShape:
    """The work-group shape of the quantized GEMM on MMA units."""

    tokens: int
    subgroups: int
    rows_per_lane: int
    stages: int
    """Pipeline stages of the activations in local memory: at least 3."""
    resident_groups: int = 1
    """Work-groups that should fit on one compute unit."""
    use_wgmma: bool = False
    """Whether groups of four sub-groups use wgmma, if the target has it."""
    max_quant_words: int = 64
    """Size in words of the largest quant group that fits in its registers."""
    tail_tokens: tuple[int, ...] = ()
    """Smaller token counts, ascending, that it also has code for: tails of experts' token lists."""


@dataclass(frozen=True)
class SimdGemmShape:
    """The work-group shape of the quantized GEMM without MMA units."""

    rows: int
    tokens: int
    """Each lane accumulates a register tile of `rows` by `tokens`."""
    group_tokens: int
    """Tokens that share one decoding of the weights: a multiple of `tokens`."""


@dataclass(frozen=True)
class GemvTuning:
    threads: int
    resident_groups: int
    """Work-groups that should fit on one compute unit."""
    groups_per_compute_unit: int
    """Determines the grid size."""
    load_depth: int
    """Quant groups that a lane loads before it uses the first."""
    max_tokens: int
    """Tokens that share one pass over the weights."""
    fuse_prologue: bool = True
    """Whether each work-group prepares its own input, which saves a launch."""
    prefetch: bool = True
    """Whether a lane loads its next quant groups as soon as it has used the current ones."""


@dataclass(frozen=True)
class GemmTuning:
    blas_min_tokens: int
    """From this many tokens, matmuls use the BLAS library."""
    dequant_chunk_weights: int
    """Maximum weights that are dequantized for the BLAS library at a time."""
    min_tokens: int = 5
    """From this many tokens, the quantized GEMM replaces the GEMV."""
    mma_shapes: tuple[MmaGemmShape, ...] = ()
    """By ascending token count. Empty disables the MMA GEMM."""
    simd_shape: SimdGemmShape | None = None
    """Enables the SIMD GEMM instead. Requires `lanes_per_row == 1`."""


@dataclass(frozen=True)
class DecodeAttentionTuning:
    threads: int
    load_depth: int
    """Key vectors that a lane loads before it uses the first."""
    max_unsplit_context: int
    """The longest context that one work-group covers without split-KV."""
    max_accumulators: int = 48
    """Per lane in the SIMT kernel. Limits the heads per work-group."""
    mma_min_heads: int = 5
    """From this many heads per work-group, the MMA kernel is used."""
    resident_groups: int = 1
    """Work-groups that should fit on one compute unit."""


@dataclass(frozen=True)
class PrefillAttentionTuning:
    subgroups: int
    """Sub-groups per work-group."""
    rows_per_lane: int
    """Query rows per lane."""
    block_keys: int
    """Keys in local memory at a time."""


@dataclass(frozen=True)
class Tuning:
    subgroup: int
    """Lanes per sub-group."""
    lanes_per_row: int
    """Lanes that share one matrix row. The rest of the sub-group handles adjacent rows."""
    load_words: int
    """Consecutive words of weights in one load of a lane."""
    threads: int
    """The work-group size of kernels that have no parameter group below."""
    batch_alignment: int
    """Batches are padded to a power of two or a multiple of this, so that they share graphs."""
    mma_intrinsic: str | None
    """The intrinsic that multiplies tiles, or None for FMA code."""
    gemv: GemvTuning
    gemm: GemmTuning
    decode_attention: DecodeAttentionTuning
    prefill_attention: PrefillAttentionTuning
    tile_registers: int = 256
    """Maximum words of a tile per lane. Longer rows are spread over more lanes."""
    max_batch_tokens: int = DEFAULT_BATCH_TOKENS
    """The largest prefill step that still improves throughput."""
    fp32_tiles: bool = False
    """Whether FMA code converts tiles to fp32 before multiplying. Requires `lanes_per_row == 1`."""
    activation_padding: int = 0
    """Words between rows of int8 activations, which prevent cache set conflicts."""


_PARAMETER_FIELDS = {
    "load_words": ("load_words",),
    "product_threads": ("gemv", "threads"),
    "product_groups": ("gemv", "groups_per_compute_unit"),
    "product_depth": ("gemv", "load_depth"),
    "decode_threads": ("decode_attention", "threads"),
    "decode_depth": ("decode_attention", "load_depth"),
    "prefill_subgroups": ("prefill_attention", "subgroups"),
    "prefill_keys": ("prefill_attention", "block_keys"),
    "slab_weights": ("gemm", "dequant_chunk_weights"),
}
"""The field path of each parameter name of `syclone tune`."""


def update_tuning(tuning: Tuning, **changes: Any) -> Tuning:
    """Like `dataclasses.replace`, but a dict value updates fields within that parameter group."""
    groups: dict[str, Any] = {
        name: replace(getattr(tuning, name), **fields)
        for name, fields in changes.items()
        if isinstance(fields, dict)
    }
    return replace(tuning, **changes | groups)


def get_parameter(tuning: Tuning, name: str) -> int:
    """Return the value of the `syclone tune` parameter `name`."""
    value: Any = functools.reduce(getattr, _PARAMETER_FIELDS[name], tuning)
    return int(value)


def replace_parameters(tuning: Tuning, values: Mapping[str, int]) -> Tuning:
    """Return `tuning` with new `values` for parameters of `syclone tune`."""
    for name, value in values.items():
        field, *nested = _PARAMETER_FIELDS[name]
        tuning = update_tuning(tuning, **{field: {nested[0]: value} if nested else value})
    return tuning
