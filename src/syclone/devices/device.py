"""`Device`: an immutable facade over a backend's runtime, program loader and BLAS libraries."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from syclone.devices.blas.policy import BlasPolicy, resolve_matmul_name
from syclone.devices.compilers.program_cache import ProgramLoader, translate_within_limits
from syclone.devices.gemm import BlasLibrary, Gemm
from syclone.devices.info import DeviceInfo
from syclone.devices.runtime import Call, GemmNode, KernelNode, Runtime
from syclone.devices.tuning.config import BLAS_MIN_TOKENS, Tuning, update_tuning
from syclone.errors import DeviceError
from syclone.lang import Buffer, Launch, Target
from syclone.lang.ir import Function

INTEGER_WEIGHTS = "integer weights"
"""The feature of passing quantized weights to a BLAS library as integers with scales."""
_MIN_ALLOCATION_BYTES = 16

GraphNode = Launch | Gemm

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Device:
    """One in-order queue on a device. An allocation is freed with its last buffer.

    Variants from `dataclasses.replace`, `with_*` and `disable_features` share the queue and memory.
    """

    info: DeviceInfo
    target: Target
    default_tuning: Tuning
    """The backend's parameters for this device, without those that `syclone tune` stored."""
    tuning: Tuning
    runtime: Runtime
    program_loader: ProgramLoader
    blas: BlasPolicy = field(default_factory=BlasPolicy)
    features: tuple[str, ...] = ()
    """Fast paths that are neither an intrinsic nor a library, such as `INTEGER_WEIGHTS`."""

    @property
    def fast_paths(self) -> list[str]:
        """Everything that has a portable fallback: native intrinsics, libraries and features."""
        libraries = [library.name for library in self.blas.libraries]
        return [*self.target.native, *libraries, *self.features]

    @property
    def blas_library(self) -> BlasLibrary | None:
        """The BLAS library that is tried first."""
        return next(iter(self.blas.rank_libraries()), None)

    @property
    def matmul_name(self) -> str:
        return self.blas_library.name if self.blas_library else "builtin"

    def find_blas_library(self, gemm: Gemm) -> BlasLibrary | None:
        return self.blas.find_library(gemm)

    def with_tuning(self, tuning: Tuning) -> Self:
        return replace(self, tuning=tuning)

    def with_blas_libraries(self, *libraries: BlasLibrary) -> Self:
        return replace(self, blas=replace(self.blas, libraries=libraries))

    def with_matmul(self, name: str | None) -> Self:
        """Return a variant that tries the BLAS library `name` first. `builtin` tries none."""
        device, name = self, resolve_matmul_name(name or self.blas.preferred)
        if self.blas.libraries and name != resolve_matmul_name(self.blas.preferred):
            device = replace(self, blas=replace(self.blas, preferred=name))
        if name not in ("auto", "builtin") and self.tuning.gemm.blas_min_tokens > BLAS_MIN_TOKENS:
            # With the tuned threshold, the requested library would never be called.
            tuning = update_tuning(self.tuning, gemm={"blas_min_tokens": BLAS_MIN_TOKENS})
            device = device.with_tuning(tuning)
        actual = device.matmul_name
        if name not in ("auto", actual):
            _log.warning("%s has no %s; using matmul=%s", self.info.id, name, actual)
        return device

    def disable_features(self, names: Collection[str]) -> Self:
        """Return a variant without the `fast_paths` in `names`."""
        native = tuple(name for name in self.target.native if name not in names)
        tuning = self.tuning
        if tuning.mma_intrinsic in names:
            tuning = replace(tuning, mma_intrinsic=None)
        return replace(
            self,
            target=replace(self.target, native=native),
            tuning=tuning,
            features=tuple(name for name in self.features if name not in names),
        ).with_blas_libraries(*(x for x in self.blas.libraries if x.name not in names))

    def alloc[T](self, dtype: type[T], size: int) -> Buffer[T]:
        """Allocate a zero-filled buffer of `size` elements."""
        buffer: Buffer[T] = Buffer(dtype, None, size)
        if buffer.nbytes > self.info.max_allocation:
            raise DeviceError(
                f"{self.info.id} allows {self.info.max_allocation:,} bytes in one allocation, "
                f"and {buffer.nbytes:,} are needed"
            )
        buffer.memory = self.runtime.allocate_memory(max(buffer.nbytes, _MIN_ALLOCATION_BYTES))
        return buffer

    def put[T](self, dtype: type[T], array: NDArray[Any]) -> Buffer[T]:
        """Allocate a buffer, and upload the bytes of `array` to it."""
        buffer = self.alloc(dtype, array.nbytes // Buffer(dtype, None).dtype.size)
        self.upload_async(buffer, array)
        return buffer

    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> None:
        """Enqueue a copy of the current contents of `array` to the start of `buffer`."""
        if array.nbytes > buffer.nbytes:
            raise ValueError(f"{array.nbytes} bytes do not fit a buffer of {buffer.nbytes}")
        if launches := self.runtime.upload_async(buffer, np.ascontiguousarray(array)):
            self.run(*launches)

    def download(self, buffer: Buffer[Any]) -> NDArray[Any]:
        return self.runtime.download_async(buffer)()

    def download_async(self, buffer: Buffer[Any]) -> Callable[[], NDArray[Any]]:
        """Enqueue a copy to the host. The result waits for only that copy, and returns it."""
        return self.runtime.download_async(buffer)

    def wait_until_idle(self) -> None:
        """Wait for all enqueued work."""
        self.runtime.wait_until_idle()

    def get_free_bytes(self) -> int | None:
        """Return the free bytes that the driver reports, or None if it has no such query."""
        return self.runtime.get_free_bytes()

    def record(self, steps: Sequence[GraphNode]) -> Call:
        """Compile and bind `steps` once. Each call of the result enqueues them without waiting."""
        subgroup = self.tuning.subgroup
        lowered = [self.blas.lower_gemm(x, subgroup) if isinstance(x, Gemm) else x for x in steps]
        programs = iter(self._load_programs(lowered))
        nodes = [KernelNode(x, next(programs)) if isinstance(x, Launch) else x for x in lowered]
        return self.runtime.record_graph(nodes, self.fast_paths)

    def run(self, *steps: GraphNode) -> None:
        """Enqueue `steps` once."""
        self.record(steps)()

    def compile_kernels(self, steps: Sequence[GraphNode]) -> None:
        """Compile the kernels of `steps` in one batch, which is faster than one per `record`."""
        self._load_programs(steps)

    def translate_launch(self, launch: Launch) -> Function:
        """Return the IR of `launch`. Raises `DeviceError` if it exceeds the device's limits."""
        return translate_within_limits(launch, self.target, self.info)

    def _load_programs(self, steps: Sequence[GraphNode | GemmNode]) -> list[Any]:
        launches = [step for step in steps if isinstance(step, Launch)]
        return self.program_loader.load_programs(launches, self.target, self.info)
