"""Emulated GPUs: the SYCL CPU device with the tuning and limits of a row of the GPU table."""

import math
from dataclasses import dataclass, replace

from syclone.devices.compilers.program_cache import ProgramCache
from syclone.devices.tuning.gpu_table import ARCHITECTURES, clamp_to_limits

MIN_OPTIMIZED_THREADS = 1 << 18


def _select_distinct_rows():
    """Return, for each distinct tuning, the row with the tightest limits."""
    rows = {}
    for row in sorted(ARCHITECTURES, key=lambda row: (row.local_memory, row.max_threads)):
        rows.setdefault(row.tuning, row)
    return {row.name: row for row in rows.values()}


GPU_TABLE_ROWS = _select_distinct_rows()


@dataclass(frozen=True)
class _SizeDependentLoader:
    """Small launches take less time to run unoptimized than to compile with the optimizer."""

    optimized: ProgramCache
    unoptimized: ProgramCache

    def load_programs(self, launches, target, info):
        is_large = [math.prod(x.groups) * x.threads > MIN_OPTIMIZED_THREADS for x in launches]
        programs = {}
        for key, cache in (False, self.unoptimized), (True, self.optimized):
            batch = [x for x, large in zip(launches, is_large, strict=True) if large == key]
            programs[key] = iter(cache.load_programs(batch, target, info))
        return [next(programs[key]) for key in is_large]


def create_emulated_device(info, row, optimize_all=False):
    """Emulate `row` on the SYCL CPU device `info`. `optimize_all` also optimizes small launches."""
    from syclone.devices.backends.sycl.runtime import create_device
    from syclone.devices.compilers.opencl import OpenClCompiler

    info = replace(
        info, compute_unit_count=5, local_memory=row.local_memory, max_threads=row.max_threads
    )
    device = create_device(info, clamp_to_limits(row.tuning, info))
    if optimize_all:
        return device
    compiler = OpenClCompiler(device.runtime.queue, "-cl-opt-disable")
    unoptimized = ProgramCache(compiler, compiler.load_kernel)
    return replace(device, program_loader=_SizeDependentLoader(device.program_loader, unoptimized))
