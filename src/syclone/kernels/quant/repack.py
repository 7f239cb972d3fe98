"""The device layout of weight matrices, and the kernel that repacks GGUF blocks into it.

A sub-group loads one *weight tile* at a time: `rows_per_tile` rows by `lanes_per_row` consecutive
quant groups, one group per lane. A matrix is a row-major grid of [row_tile_count, k_tile_count]
weight tiles, and a *row tile* is one row of that grid. Each field of the format is a separate array
in that order (structure of arrays), so every load is coalesced and aligned.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device, Tuning
from syclone.kernels.constants import QUANT_GROUP_SIZE
from syclone.kernels.quant.format import BlockReader, Field, PackedGroup, WeightFormat
from syclone.lang import Buffer, group_id, group_size, i32, inline, kernel, thread_id, u8, u16, u32
from syclone.utils.math import ceil_div, round_up

_FIELD_ALIGNMENT = 128
"""Alignment of each field's array in bytes: the longest cache line."""
_STAGING_BYTES = 16 << 20


@dataclass(frozen=True)
class WeightLayout:
    """The device-dependent parameters of the weight layout."""

    rows_per_tile: int
    lanes_per_row: int
    load_words: int
    """Maximum consecutive words per load of one lane."""
    activation_padding: int = 0
    """Words of padding between rows of the `Int8Activations` that multiply these weights."""

    @classmethod
    def from_tuning(cls, tuning: Tuning) -> "WeightLayout":
        rows_per_tile = tuning.subgroup // tuning.lanes_per_row
        return cls(
            rows_per_tile, tuning.lanes_per_row, tuning.load_words, tuning.activation_padding
        )

    def get_padded_width(self, column_count: int) -> int:
        """Return `column_count` rounded up to whole weight tiles. The padding is zero."""
        return round_up(column_count, QUANT_GROUP_SIZE * self.lanes_per_row)


class WeightView(ABC):
    """The weight operand of a matmul, [row_count, column_count]: a matrix, or experts in one."""

    can_load_early = True
    """Whether `load_tile` may be called before `wait_for_previous`."""

    # Subclasses define these as dataclass fields or as properties.
    if TYPE_CHECKING:

        @property
        def format(self) -> WeightFormat: ...
        @property
        def row_count(self) -> int: ...
        @property
        def column_count(self) -> int: ...
        @property
        def layout(self) -> WeightLayout: ...

    @property
    def row_tile_count(self) -> int:
        return ceil_div(self.row_count, self.layout.rows_per_tile)

    @property
    def k_tile_count(self) -> int:
        """Weight tiles per row tile."""
        return ceil_div(self.column_count, QUANT_GROUP_SIZE * self.layout.lanes_per_row)

    @property
    def nbytes(self) -> int:
        return get_repacked_bytes(self.format, self.row_count, self.column_count, self.layout)

    @abstractmethod
    def load_tile(self, weight_tile: i32, lane: i32) -> PackedGroup:
        """Load the quant group of `lane`. `weight_tile` is `row_tile * k_tile_count + k_tile`."""


type WeightParts = Sequence[tuple[int, WeightView]]
"""Matrices with the same input and concatenated outputs, as `(output_offset, matrix)`."""


@dataclass(frozen=True)
class WeightMatrix(WeightView):
    """A repacked matrix. `data` holds the format's codebook, if any, then the field arrays."""

    format: WeightFormat
    row_count: int
    column_count: int
    layout: WeightLayout
    data: Buffer[u32]

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", self.format.bind_codebook(self.data))

    @classmethod
    def allocate_on_device(
        cls, device: Device, format: WeightFormat, row_count: int, column_count: int
    ) -> "WeightMatrix":
        layout = WeightLayout.from_tuning(device.tuning)
        nbytes = get_repacked_bytes(format, row_count, column_count, layout)
        return cls(format, row_count, column_count, layout, device.alloc(u32, nbytes // 4))

    def locate_group(self, row: i32, quant_group: i32) -> tuple[i32, i32]:
        """Return the weight tile and the lane that hold `quant_group` of `row`."""
        rows_per_tile, lanes_per_row = self.layout.rows_per_tile, self.layout.lanes_per_row
        weight_tile = row // rows_per_tile * self.k_tile_count + quant_group // lanes_per_row
        return weight_tile, row % rows_per_tile * lanes_per_row + quant_group % lanes_per_row

    def load_tile(self, weight_tile: i32, lane: i32) -> PackedGroup:
        return [
            [word for index, count in accesses for word in array.stream(index, count)]
            for array, accesses in self._locate_fields(weight_tile, lane)
        ]

    @inline
    def store_group(self, row: i32, quant_group: i32, packed: PackedGroup) -> None:
        locations = self._locate_fields(*self.locate_group(row, quant_group))
        for field, words, (array, accesses) in zip(
            self.format.fields, packed, locations, strict=True
        ):
            if field.shared_by == 1 or quant_group % field.shared_by == 0:
                for i, (index, count) in enumerate(accesses):
                    array.store(index, words[i * count : (i + 1) * count])

    @cached_property
    def _field_offsets(self) -> list[int]:
        return _compute_field_offsets(self.format, self.row_count, self.column_count, self.layout)

    def _locate_fields(
        self, weight_tile: i32, lane: i32
    ) -> list[tuple[Buffer[u32], list[tuple[i32, int]]]]:
        """Return, per field, a typed view of `data` and the lane's accesses as `(index, count)`.

        A field's array is [tile][access][slot][word]. A slot is a lane, or a row if the field is
        shared by several quant groups.
        """
        layout, locations = self.layout, []
        for field, offset in zip(self.format.fields, self._field_offsets, strict=False):
            tile, slot, slot_count = weight_tile, lane, layout.rows_per_tile * layout.lanes_per_row
            if field.shared_by > 1:
                tile = weight_tile // (field.shared_by // layout.lanes_per_row)
                slot, slot_count = lane // layout.lanes_per_row, layout.rows_per_tile
            array = self.data.view({8: u8, 16: u16}.get(field.bits, u32))
            word_count = field.word_count
            access_words = min(layout.load_words, word_count & -word_count)
            start = (
                tile * (word_count * slot_count) + slot * access_words + offset // array.dtype.size
            )
            indices = [start + i * slot_count for i in range(0, word_count, access_words)]
            locations.append((array, [(index, access_words) for index in indices]))
        return locations


def _compute_field_offsets(
    format: WeightFormat, row_count: int, column_count: int, layout: WeightLayout
) -> list[int]:
    """Return the byte offset of each field's array, followed by the size of the whole matrix."""
    quant_groups = (
        round_up(row_count, layout.rows_per_tile)
        * layout.get_padded_width(column_count)
        // QUANT_GROUP_SIZE
    )

    def get_array_bytes(field: Field) -> int:
        return round_up(quant_groups // field.shared_by * field.bits // 8, _FIELD_ALIGNMENT)

    first_offset = round_up(format.codebook_bytes, _FIELD_ALIGNMENT)
    return list(accumulate(map(get_array_bytes, format.fields), initial=first_offset))


def get_repacked_bytes(
    format: WeightFormat, row_count: int, column_count: int, layout: WeightLayout
) -> int:
    """Return the size of a repacked matrix on the device, with its padding and codebook."""
    return _compute_field_offsets(format, row_count, column_count, layout)[-1]


@kernel
def repack_weights(
    matrix: WeightMatrix, blocks: Buffer[u32], row_count: i32, first_row: i32, row_step: i32
) -> None:
    """Repack `row_count` rows of GGUF `blocks`, one quant group per thread.

    Source row r becomes row `first_row + r * row_step` of `matrix`.
    """
    format, groups_per_row = matrix.format, ceil_div(matrix.column_count, QUANT_GROUP_SIZE)
    index = group_id() * group_size() + thread_id()
    if index < row_count * groups_per_row:
        groups_per_block, block_bytes = format.block_size // QUANT_GROUP_SIZE, format.block_bytes
        block = BlockReader(blocks, index // groups_per_block * block_bytes, block_bytes)
        packed = format.repack_group(block, index % groups_per_block)
        matrix.store_group(
            first_row + index // groups_per_row * row_step, index % groups_per_row, packed
        )


class WeightUploader:
    """Uploads and repacks GGUF rows through one staging buffer of a fixed size."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._staging = device.alloc(u32, min(_STAGING_BYTES, device.info.max_allocation) // 4)

    def compile_kernels(self, matrices: Iterable[WeightMatrix]) -> None:
        """Compile the repacking kernels of all `matrices` at once, which is faster than singly."""
        launch = repack_weights.over(1, self._device.tuning.threads)
        self._device.compile_kernels(
            [launch(matrix, self._staging, 0, 0, 0) for matrix in matrices]
        )

    def upload_rows(
        self, rows: NDArray[Any], matrix: WeightMatrix, first_row: int = 0, row_step: int = 1
    ) -> None:
        """Store `rows[r]`, a row of GGUF bytes, as row `first_row + r * row_step` of `matrix`."""
        device, threads, format = self._device, self._device.tuning.threads, matrix.format
        if format.codebook_bytes:
            device.upload_async(matrix.data, format.build_codebook())
        row_bytes = ceil_div(matrix.column_count, format.block_size) * format.block_bytes
        chunk_rows = self._staging.nbytes // row_bytes
        for start in range(0, len(rows), chunk_rows):
            chunk = rows[start : start + chunk_rows]
            # Only rows of an unquantized type can end inside a quant group.
            if padding := row_bytes - chunk.shape[1]:
                chunk = np.pad(chunk, ((0, 0), (0, padding)))
            device.upload_async(self._staging, chunk)
            grid = ceil_div(len(chunk) * ceil_div(matrix.column_count, QUANT_GROUP_SIZE), threads)
            launch = repack_weights.over(grid, threads)
            device.run(
                launch(matrix, self._staging, len(chunk), first_row + start * row_step, row_step)
            )
