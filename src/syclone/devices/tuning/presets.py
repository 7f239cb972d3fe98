"""The default `Tuning` of each GPU family and of CPUs."""

from dataclasses import replace

from syclone.devices.tuning.config import (
    BLAS_MIN_TOKENS,
    DecodeAttentionTuning,
    GemmTuning,
    GemvTuning,
    MmaGemmShape,
    PrefillAttentionTuning,
    SimdGemmShape,
    Tuning,
    update_tuning,
)

NVIDIA = Tuning(
    subgroup=32,
    lanes_per_row=4,
    load_words=4,
    threads=1024,
    batch_alignment=64,
    mma_intrinsic="mma",
    gemv=GemvTuning(
        threads=512, resident_groups=2, groups_per_compute_unit=2, load_depth=4, max_tokens=4
    ),
    gemm=GemmTuning(
        blas_min_tokens=BLAS_MIN_TOKENS,
        dequant_chunk_weights=64 << 20,
        mma_shapes=(
            MmaGemmShape(8, 4, 2, 4, 4),
            MmaGemmShape(32, 8, 2, 4, 2, tail_tokens=(16,)),
            MmaGemmShape(64, 8, 2, 3, tail_tokens=(24,)),
        ),
    ),
    decode_attention=DecodeAttentionTuning(
        threads=256, load_depth=4, max_unsplit_context=512, mma_min_heads=3
    ),
    prefill_attention=PrefillAttentionTuning(subgroups=4, rows_per_lane=2, block_keys=64),
)
# Without async copies, activations are staged in registers, so fewer work-groups fit.
TURING = update_tuning(
    NVIDIA,
    gemm={
        "mma_shapes": tuple(
            replace(x, resident_groups=(x.resident_groups + 1) // 2) for x in NVIDIA.gemm.mma_shapes
        )
    },
)
HOPPER = update_tuning(
    NVIDIA,
    max_batch_tokens=2048,
    gemm={
        "blas_min_tokens": 1 << 30,
        "min_tokens": 3,
        "mma_shapes": (
            MmaGemmShape(8, 8, 2, 4, 2, max_quant_words=16),
            MmaGemmShape(16, 8, 2, 4, 2, max_quant_words=16, tail_tokens=(8,)),
            MmaGemmShape(32, 8, 2, 4, 2, use_wgmma=True, max_quant_words=16, tail_tokens=(8, 16)),
            MmaGemmShape(32, 4, 2, 4, 2, use_wgmma=True, tail_tokens=(8, 16)),
            MmaGemmShape(
                64, 8, 2, 4, 2, use_wgmma=True, max_quant_words=12, tail_tokens=(16, 32, 48)
            ),
            MmaGemmShape(
                128, 16, 2, 4, use_wgmma=True, max_quant_words=9, tail_tokens=(32, 64, 96)
            ),
            MmaGemmShape(
                128, 12, 2, 4, use_wgmma=True, max_quant_words=16, tail_tokens=(32, 64, 96)
            ),
            MmaGemmShape(
                256, 8, 2, 3, use_wgmma=True, max_quant_words=16, tail_tokens=(64, 128, 192)
            ),
        ),
    },
    prefill_attention={"subgroups": 8, "block_keys": 128},
    decode_attention={"resident_groups": 2},
)

INTEL_GPU = Tuning(
    subgroup=16,
    lanes_per_row=4,
    load_words=4,
    threads=256,
    batch_alignment=64,
    mma_intrinsic=None,
    gemv=GemvTuning(
        threads=256, resident_groups=1, groups_per_compute_unit=1, load_depth=2, max_tokens=4
    ),
    gemm=GemmTuning(blas_min_tokens=17, dequant_chunk_weights=64 << 20),
    decode_attention=DecodeAttentionTuning(threads=128, load_depth=4, max_unsplit_context=256),
    prefill_attention=PrefillAttentionTuning(subgroups=8, rows_per_lane=1, block_keys=32),
)
"""Safe on every Intel GPU, as all have sub-groups of 16."""

# Vector engines of Xe-LP and Xe-HPG are SIMD8. Sub-groups of 16 would halve a lane's registers.
XE_LP = update_tuning(
    INTEL_GPU,
    subgroup=8,
    decode_attention={"load_depth": 2, "max_accumulators": 16},
    gemv={"groups_per_compute_unit": 2},
    prefill_attention={"subgroups": 16},
)
# DPAS reads one row from each lane, so the weights use that layout too.
XE_HPG = update_tuning(
    XE_LP,
    lanes_per_row=1,
    mma_intrinsic="dpas",
    tile_registers=128,
    prefill_attention={"subgroups": 8},
    decode_attention={"load_depth": 4, "max_accumulators": 32},
    gemm={"mma_shapes": (MmaGemmShape(8, 16, 1, 4), MmaGemmShape(16, 16, 1, 4))},
)
XE2 = update_tuning(
    XE_HPG,
    subgroup=16,
    gemv={"threads": 512},
    decode_attention={"threads": 256},
    prefill_attention={"subgroups": 4},
)

AMD_32 = update_tuning(
    INTEL_GPU,
    subgroup=32,
    gemv={"threads": 512, "groups_per_compute_unit": 2, "load_depth": 4},
    decode_attention={"threads": 256},
    prefill_attention={"subgroups": 4},
)
"""Safe on every AMD GPU with wavefronts of 32, as `AMD_64` is on the others."""
AMD_64 = update_tuning(AMD_32, subgroup=64)
CDNA = update_tuning(
    AMD_64,
    mma_intrinsic="mfma",
    prefill_attention={"block_keys": 64},
    gemm={"mma_shapes": (MmaGemmShape(32, 4, 1, 3, tail_tokens=(16,)),)},
)
RDNA3 = update_tuning(
    AMD_32,
    lanes_per_row=2,
    mma_intrinsic="wmma11",
    tile_registers=128,
    gemm={"mma_shapes": (MmaGemmShape(16, 8, 1, 3), MmaGemmShape(32, 8, 1, 3, tail_tokens=(16,)))},
)
RDNA4 = update_tuning(RDNA3, mma_intrinsic="wmma12")


def create_cpu_tuning(lane_count: int) -> Tuning:
    """For any CPU target: a work-group is one SIMD vector, with one matrix row per lane."""
    return Tuning(
        subgroup=lane_count,
        lanes_per_row=1,
        load_words=1,
        threads=lane_count,
        batch_alignment=4,
        mma_intrinsic=None,
        tile_registers=1 << 16,
        gemv=GemvTuning(
            threads=lane_count,
            resident_groups=1,
            groups_per_compute_unit=4,
            load_depth=1,
            max_tokens=4,
        ),
        gemm=GemmTuning(blas_min_tokens=9, dequant_chunk_weights=4 << 20),
        decode_attention=DecodeAttentionTuning(
            threads=lane_count, load_depth=4, max_unsplit_context=512
        ),
        prefill_attention=PrefillAttentionTuning(subgroups=1, rows_per_lane=1, block_keys=32),
    )


def create_llvm_tuning(lane_count: int) -> Tuning:
    """For the `cpu` backend, where barriers are free."""
    return update_tuning(
        create_cpu_tuning(lane_count),
        activation_padding=16,
        fp32_tiles=True,
        prefill_attention={"rows_per_lane": 2},
        decode_attention={"max_accumulators": 64},
        gemv={"prefetch": False, "load_depth": 2, "fuse_prologue": False},
        gemm={"min_tokens": 2, "simd_shape": SimdGemmShape(4, 2, 128)},
    )
