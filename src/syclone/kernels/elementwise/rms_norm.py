"""RMSNorm, as a standalone kernel and fused into the input of a matmul."""

from dataclasses import dataclass

from syclone.devices import Device
from syclone.kernels.common import dot_vectors, group_sum, make_zeros, scale_vector
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import Epilogue, Prologue, get_row_group_size
from syclone.lang import (
    Buffer,
    Launch,
    f32,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    rsqrt,
    subgroup_size,
    subgroup_sum,
    thread_id,
)
from syclone.utils.math import ceil_div, next_power_of_two


@dataclass(frozen=True)
class RmsNormParameters:
    weight: Buffer[f32]
    """One factor per column."""
    epsilon: float

    def apply_weight(self, index: i32, values: list[f32]) -> list[f32]:
        weights = self.weight.load(index, len(values))
        return [x * weight for x, weight in zip(values, weights, strict=True)]

    def compute_inverse_rms(self, square_sum: f32, count: int) -> f32:
        return rsqrt(square_sum * (1 / count) + self.epsilon)


@dataclass(frozen=True)
class MatmulInput:
    """The activations of a matmul: a `Prologue` with an optional RMSNorm.

    Loads apply only the norm's weight. The inverse RMS is one scalar per row, so the kernel applies
    it after the matmul.
    """

    prologue: Prologue
    norm: RmsNormParameters | None = None

    @inline
    def load_with_square_sum(self, row: i32, index: i32) -> tuple[list[f32], f32]:
        """`VECTOR_WIDTH` values, zero past the row's end, and their unweighted sum of squares."""
        values, square_sum = make_zeros(VECTOR_WIDTH), f32(0)
        if index < self.prologue.width:
            values = self.prologue.load_values(row, index)
            if self.norm:
                square_sum, values = (
                    dot_vectors(values, values),
                    self.norm.apply_weight(index, values),
                )
        return values, square_sum

    @inline
    def prefetch_norm_weight(self) -> None:
        """Prefetch the norm's weight, which is in no cache when a kernel starts."""
        if self.norm:
            for index in range(
                VECTOR_WIDTH * thread_id(), self.prologue.width, VECTOR_WIDTH * group_size()
            ):
                self.norm.weight.prefetch(index)

    def compute_inverse_rms(self, square_sum: f32) -> f32:
        """`square_sum` covers a whole row."""
        assert self.norm
        return self.norm.compute_inverse_rms(square_sum, self.prologue.width)


def launch_rms_norm(
    device: Device,
    out: Epilogue,
    prologue: Prologue,
    norm: RmsNormParameters,
    segment_size: int,
    row_count: int,
) -> Launch:
    """Apply RMSNorm separately to each segment of `segment_size` elements of each row.

    A work-group takes one segment, or several if each fits a sub-group.
    """
    segment_count = prologue.width // segment_size
    segment_threads = next_power_of_two(segment_size // VECTOR_WIDTH)
    thread_count = get_row_group_size(device, VECTOR_WIDTH * segment_threads * segment_count)
    if segment_threads > device.tuning.subgroup:
        segment_threads = thread_count = get_row_group_size(device, segment_size)
    grid = ceil_div(segment_count * segment_threads, thread_count), row_count
    launch = apply_rms_norm.over(grid, thread_count)
    return launch(out, prologue, norm, segment_size, segment_threads)


@kernel
def apply_rms_norm(
    out: Epilogue,
    prologue: Prologue,
    norm: RmsNormParameters,
    segment_size: int,
    segment_threads: int,
) -> None:
    """The grid is (groups of segments, rows), with `segment_threads` threads per segment.

    A thread keeps its first vector in registers, and loads any further ones twice.
    """
    segment = group_id(0) * (group_size() // segment_threads) + thread_id() // segment_threads
    start, row, stride = segment * segment_size, group_id(1), VECTOR_WIDTH * segment_threads
    offset = (
        VECTOR_WIDTH * (thread_id() % segment_threads) if start < prologue.width else segment_size
    )
    square_sum = f32(0)
    first_vector = (
        prologue.load_values(row, start + offset)
        if offset < segment_size
        else make_zeros(VECTOR_WIDTH)
    )
    for index in range(offset + stride, segment_size, stride) if segment_size > stride else []:
        values = prologue.load_values(row, start + index)
        square_sum = dot_vectors(values, values, square_sum)
    square_sum = dot_vectors(first_vector, first_vector, square_sum)
    square_sum = (
        group_sum(square_sum)[0]
        if segment_threads > subgroup_size()
        else subgroup_sum(square_sum, segment_threads)
    )
    inverse_rms = norm.compute_inverse_rms(square_sum, segment_size)
    if offset < segment_size:
        out.store_values(
            row, start + offset, norm.apply_weight(offset, scale_vector(first_vector, inverse_rms))
        )
    for index in range(offset + stride, segment_size, stride) if segment_size > stride else []:
        out.store_values(
            row,
            start + index,
            norm.apply_weight(
                index, scale_vector(prologue.load_values(row, start + index), inverse_rms)
            ),
        )
