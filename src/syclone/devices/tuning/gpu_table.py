"""The GPU table: for each architecture, its name patterns, limits and default tuning."""

import re
from dataclasses import dataclass

from syclone.devices.info import DeviceInfo
from syclone.devices.tuning import presets
from syclone.devices.tuning.config import MAX_LANES_PER_ROW, Tuning, update_tuning
from syclone.errors import DeviceError

_KB = 1024
_HEAD_BYTES = 4 * (512 + 4)
"""Local memory of decode attention per sub-group, at the largest head size."""


@dataclass(frozen=True)
class Architecture:
    name: str
    backend: str
    tuning: Tuning
    local_memory: int
    """This and the next two fields describe a typical part. A real device reports its own."""
    max_threads: int
    compute_unit_count: int
    targets: str = ""
    """A regular expression for the target names in the vendor's compiler."""
    ip_versions: str = ""
    """A regular expression for the "architecture.release" that Intel's runtime reports."""


def _create_intel_row(
    name: str, tuning: Tuning, compute_unit_count: int, targets: str, ip_versions: str
) -> Architecture:
    local_memory = 128 * _KB if tuning is presets.XE2 else 64 * _KB
    max_threads = 256 if name in ("xe-lp", "xe") else 1024
    return Architecture(
        name, "sycl", tuning, local_memory, max_threads, compute_unit_count, targets, ip_versions
    )


ARCHITECTURES = (
    _create_intel_row(
        "xe-lp", presets.XE_LP, 12, "tgllp|rkl|dg1|adl-[nps]|rpl-[ps]", r"12\.(\d|10)"
    ),
    _create_intel_row("alchemist", presets.XE_HPG, 64, "acm-g1[012]", r"12\.5[567]"),
    _create_intel_row("meteor-lake", presets.XE_LP, 16, "mtl-[hu]|arl-[su]", r"12\.7[01]"),
    _create_intel_row("arrow-lake-h", presets.XE_HPG, 16, "arl-h", r"12\.74"),
    _create_intel_row("ponte-vecchio", presets.XE2, 56, "pvc", r"12\.6[01]"),
    _create_intel_row("battlemage", presets.XE2, 20, "bmg-g[23]1", r"20\.[12]"),
    _create_intel_row("lunar-lake", presets.XE2, 8, "lnl-m", r"20\.4"),
    _create_intel_row("panther-lake", presets.XE2, 12, "ptl-[hu]|wcl", r"30\.[013]"),
    _create_intel_row("nova-lake", presets.XE2, 2, "nvl-[hpsu]", r"30\.[45]|35\.10"),
    _create_intel_row("crescent-island", presets.XE2, 32, "cri", r"35\.11"),
    _create_intel_row("xe", presets.INTEL_GPU, 8, "", ".*"),
    Architecture("turing", "cuda", presets.TURING, 64 * _KB, 1024, 40, "sm_75"),
    Architecture("ampere", "cuda", presets.NVIDIA, 163 * _KB, 1024, 108, "sm_8[07]"),
    Architecture("hopper", "cuda", presets.HOPPER, 227 * _KB, 1024, 132, "sm_90"),
    Architecture("blackwell", "cuda", presets.NVIDIA, 227 * _KB, 1024, 148, "sm_1[01]."),
    Architecture("geforce", "cuda", presets.NVIDIA, 99 * _KB, 1024, 82, r"sm_([89]\d|\d{3})"),
    Architecture("cdna", "hip", presets.CDNA, 64 * _KB, 1024, 104, "gfx(908|90a|94.|950)"),
    Architecture("rdna3", "hip", presets.RDNA3, 64 * _KB, 1024, 48, "gfx11[05]."),
    Architecture("rdna4", "hip", presets.RDNA4, 64 * _KB, 1024, 32, "gfx120."),
    Architecture("gcn", "hip", presets.AMD_64, 64 * _KB, 1024, 60, r"gfx[89]\w\w"),
    Architecture("rdna", "hip", presets.AMD_32, 64 * _KB, 1024, 40, r"gfx1\w{3}"),
)
"""The first match wins. The last rows of each vendor also match unknown parts."""


def find_architecture(target: str) -> Architecture | None:
    """Return the row for a target such as sm_80, gfx90a or acm-g10, or for a row name."""
    rows = (row for row in ARCHITECTURES if row.targets and re.fullmatch(row.targets, target))
    return next(rows, None) or next((row for row in ARCHITECTURES if row.name == target), None)


def find_intel_architecture(architecture: int, release: int) -> Architecture:
    """Return the row that names an Intel GPU. The GPU's tuning does not depend on it."""
    version = f"{architecture}.{release}"
    return next(row for row in ARCHITECTURES if re.fullmatch(row.ip_versions, version))


def select_intel_tuning(info: DeviceInfo) -> Tuning:
    """Select by the features that the runtime reports, so that a new GPU needs no table row.

    The smallest sub-group size is the native SIMD width, and the only size that DPAS supports.
    """
    simd_width = min(info.subgroups)
    if info.has_dpas and simd_width in (8, 16):
        return presets.XE_HPG if simd_width == 8 else presets.XE2
    if simd_width == 8:
        return presets.XE_LP
    if presets.INTEL_GPU.subgroup in info.subgroups:
        return presets.INTEL_GPU
    raise DeviceError(f"{info.name} has only sub-groups of {info.subgroups}")


def select_tuning(backend: str, info: DeviceInfo) -> Tuning:
    """Return the device's preset, or a safe one for its sub-group size, clamped to its limits."""
    if backend == "sycl":
        return clamp_to_limits(select_intel_tuning(info), info)
    fallback_rows = [row for row in ARCHITECTURES[::-1] if row.backend == backend]
    for row in filter(None, [find_architecture(info.architecture), *fallback_rows]):
        if row.tuning.subgroup in info.subgroups:
            return clamp_to_limits(row.tuning, info)
    raise DeviceError(f"{info.name} has only sub-groups of {info.subgroups}")


def clamp_to_limits(tuning: Tuning, info: DeviceInfo) -> Tuning:
    """Clamp the work-group sizes in `tuning` to the limits in `info`.

    Kernels whose local memory also depends on the model's shapes reduce their sizes themselves.
    """
    max_threads = 1 << info.max_threads.bit_length() - 1
    max_decode_subgroups = max(1, info.local_memory // _HEAD_BYTES - 2)
    max_decode_threads = tuning.subgroup << max_decode_subgroups.bit_length() - 1
    decode_threads = min(tuning.decode_attention.threads, max_threads, max_decode_threads)
    # At large head sizes, prefill attention spreads its rows over more lanes.
    lane_count = tuning.subgroup * MAX_LANES_PER_ROW // min(tuning.lanes_per_row, MAX_LANES_PER_ROW)
    prefill_subgroups = max(1, min(tuning.prefill_attention.subgroups, max_threads // lane_count))
    return update_tuning(
        tuning,
        threads=min(tuning.threads, max_threads),
        gemv={"threads": min(tuning.gemv.threads, max_threads)},
        decode_attention={"threads": decode_threads},
        prefill_attention={"subgroups": prefill_subgroups},
    )
