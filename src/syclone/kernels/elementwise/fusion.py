"""Prologues and epilogues: elementwise operations fused into a kernel's loads and stores.

A `Prologue` computes rows of activations while a kernel loads them, and an `Epilogue` transforms
results while a kernel stores them. They compose, which is how biases, gates and residual adds fuse
into neighboring kernels. `row` is a batch row, and `index` is a column.
"""

from dataclasses import dataclass, replace
from typing import Protocol

from syclone.devices import Device
from syclone.kernels.common import add_vectors, apply_softcap, scale_vector
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.lang import Buffer, f32, group_id, group_size, i32, kernel, thread_id
from syclone.utils.math import ceil_div, next_power_of_two


class Prologue(Protocol):
    @property
    def width(self) -> int: ...

    def load_values(self, row: i32, index: i32) -> list[f32]:
        """`VECTOR_WIDTH` values from `index` on, which must be a multiple of `VECTOR_WIDTH`."""


class Epilogue(Protocol):
    @property
    def min_store_width(self) -> int:
        """The number of adjacent results that `store_values` needs in one call."""

    def store_values(self, row: i32, index: i32, values: list[f32]) -> None:
        """Store `min_store_width` to `VECTOR_WIDTH` results at a multiple of `len(values)`."""


@dataclass(frozen=True)
class RowBuffer:
    """A row-major fp32 matrix, usable as a `Prologue` and as an `Epilogue`.

    Loads return `values[row, :width] * scale[row] + bias`, soft-capped at `softcap`. With a
    `split_count` above 1, each value is the sum of that many partial sums, which are
    `stride // split_count` elements apart. Stores write the values unchanged.
    """

    values: Buffer[f32]
    width: int
    stride: int
    scale: Buffer[f32] | None = None
    bias: Buffer[f32] | None = None
    softcap: float = 0.0
    split_count: int = 1
    min_store_width = 1

    @property
    def is_raw(self) -> bool:
        """Whether loads return the stored values unchanged."""
        return not (self.scale or self.bias or self.softcap or self.split_count > 1)

    def slice_columns(self, start: int, width: int) -> "RowBuffer":
        """A host-side view of `width` columns from `start`, a multiple of `VECTOR_WIDTH`."""
        bias = self.bias and self.bias.slice(start)
        return replace(self, values=self.values.slice(start), width=width, bias=bias)

    def load_values(self, row: i32, index: i32, count: int = VECTOR_WIDTH) -> list[f32]:
        offsets = range(0, self.stride, self.stride // self.split_count)
        values = add_vectors(
            *[self.values.load(row * self.stride + index + i, count) for i in offsets]
        )
        if self.scale is not None:
            values = scale_vector(values, self.scale[row])
        if self.bias is not None:
            values = add_vectors(values, self.bias.load(index, count))
        return [apply_softcap(x, self.softcap) for x in values]

    def store_values(self, row: i32, index: i32, values: list[f32]) -> None:
        self.values.store(row * self.stride + index, values)


@dataclass(frozen=True)
class GatherPrologue:
    """Loads row `row_indices[row]` of `prologue`."""

    prologue: Prologue
    row_indices: Buffer[i32]

    @property
    def width(self) -> int:
        return self.prologue.width

    def load_values(self, row: i32, index: i32) -> list[f32]:
        return self.prologue.load_values(self.row_indices[row], index)


@dataclass(frozen=True)
class ResidualAddPrologue:
    """Loads `residual + update` and stores it in `residual`, so load each value only once."""

    residual: RowBuffer
    update: Prologue

    @property
    def width(self) -> int:
        return self.residual.width

    def load_values(self, row: i32, index: i32) -> list[f32]:
        values = add_vectors(
            self.residual.load_values(row, index), self.update.load_values(row, index)
        )
        self.residual.store_values(row, index, values)
        return values


@dataclass(frozen=True)
class ResidualAddEpilogue:
    """Adds the results to `residual`, then multiplies the sum by `scale[0]`."""

    residual: RowBuffer
    scale: Buffer[f32] | None = None
    min_store_width = 1

    def store_values(self, row: i32, index: i32, values: list[f32]) -> None:
        if len(values) == 1 and not self.scale:
            return self.residual.values.accumulate(row * self.residual.stride + index, values[0])
        values = add_vectors(self.residual.load_values(row, index, len(values)), values)
        self.residual.store_values(
            row, index, scale_vector(values, self.scale[0]) if self.scale else values
        )


@dataclass(frozen=True)
class BiasEpilogue:
    """Adds a per-column `bias`, and passes the results to `epilogue`."""

    epilogue: Epilogue
    bias: Buffer[f32]

    @property
    def min_store_width(self) -> int:
        return self.epilogue.min_store_width

    def store_values(self, row: i32, index: i32, values: list[f32]) -> None:
        self.epilogue.store_values(
            row, index, add_vectors(values, self.bias.load(index, len(values)))
        )


@kernel
def materialize_rows(out: Epilogue | None, prologue: Prologue) -> None:
    """Load every value of `prologue`, and store it in `out` if given. One vector per thread.

    The grid is (column blocks, rows).
    """
    index = VECTOR_WIDTH * (group_id(0) * group_size() + thread_id())
    if index < prologue.width:
        values = prologue.load_values(group_id(1), index)
        if out:
            out.store_values(group_id(1), index, values)


def get_row_group_size(device: Device, width: int) -> int:
    """The size of a work-group that processes one row of `width` elements."""
    thread_count = next_power_of_two(ceil_div(width, VECTOR_WIDTH))
    return max(device.tuning.subgroup, min(device.tuning.threads, thread_count))
