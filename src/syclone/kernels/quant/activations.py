"""The activation operand of a matmul, as int8, fp16 or fp32, and the kernel that converts to it."""

import itertools
from dataclasses import dataclass
from typing import Any

from syclone.kernels.common import (
    add_vectors,
    dot_vectors,
    group_max,
    group_sum,
    pack_f16x2,
    quantize_int8x4,
    scale_vector,
)
from syclone.kernels.constants import QUANT_GROUP_SIZE, VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import ResidualAddPrologue
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.quant.format import (
    IntegerFormat,
    PackedGroup,
    UnpackedGroup,
    WeightFormat,
    broadcast_byte,
)
from syclone.kernels.quant.repack import WeightView
from syclone.lang import (
    Buffer,
    dot_bytes,
    dot_bytes_batched,
    f32,
    get_byte_zero_point,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    rolled,
    shuffle_xor,
    subgroup_max,
    subgroup_sum,
    thread_id,
    u32,
)
from syclone.lang.intrinsics.core import has_batched_dot
from syclone.utils.math import ceil_div

_VECTORS_PER_GROUP = QUANT_GROUP_SIZE // VECTOR_WIDTH
_F16_TARGET_ABSMAX = 2.0**14
"""Each fp16 row is scaled so that this is its largest magnitude."""
_MAX_PREFETCH_VECTORS = 4
"""A thread with at most this many vectors of a row loads them all before it uses any."""

type DotTerms = tuple[list[f32], list[f32]]
"""A value as an unevaluated dot product, so that accumulating it needs only FMAs."""


@dataclass(frozen=True)
class Int8Activations:
    """Rows of `width` int8 values with a scale per quant group, for `IntegerFormat` weights.

    Like ggml's Q8_1. A quant group occupies `GROUP_WORDS` words: 32 int8 values, then as fp32 the
    scale and the sums of all values, of the first 16 and of the last 16.
    """

    data: Buffer[u32]
    width: int
    stride: int
    """Words between rows."""
    GROUP_WORDS = 12

    @classmethod
    def get_row_words(cls, width: int) -> int:
        return width // QUANT_GROUP_SIZE * cls.GROUP_WORDS

    @inline
    def store_vector(self, row: i32, column: i32, values: list[f32]) -> None:
        """Quantize and store `VECTOR_WIDTH` values at `column`.

        Every lane must call this, and consecutive lanes must hold consecutive vectors.
        """
        absmax = max(subgroup_max(max([abs(x) for x in values]), _VECTORS_PER_GROUP), 1e-30)
        inverse_scale, scale = 127.0 / absmax, absmax * (1 / 127)
        words = quantize_int8x4(values, inverse_scale)
        half_sum = scale * f32(
            subgroup_sum(dot_bytes([broadcast_byte(1)] * 2, words, 1), _VECTORS_PER_GROUP // 2)
        )
        other_half_sum = shuffle_xor(half_sum, _VECTORS_PER_GROUP // 2)
        if column < self.width:
            group_offset = row * self.stride + column // QUANT_GROUP_SIZE * self.GROUP_WORDS
            self.data.store(group_offset + column % QUANT_GROUP_SIZE // 4, words)
            if column % QUANT_GROUP_SIZE == 0:
                self.data.view(f32).store(
                    group_offset + 8, [scale, half_sum + other_half_sum, half_sum, other_half_sum]
                )

    @inline
    def accumulate_dot(
        self,
        format: WeightFormat,
        packed: PackedGroup,
        row: i32,
        quant_group: i32,
        accumulator: f32,
    ) -> f32:
        """Add the dot product of the `packed` weights and `quant_group` of `row`."""
        weights = self.unpack_weights(format, packed)
        if has_batched_dot():
            # Fewer instructions, for CPUs: they barely saturate memory bandwidth.
            return dot_vectors(
                *self.compute_dot_terms([weights], [row], quant_group)[0], accumulator
            )
        words, scale, sums = self._load_group(row, quant_group, len(weights.scales))
        dots = [
            f32(dot_bytes(weights.words[s], words[s], weights.bits)) for s in weights.word_slices
        ]
        accumulator += scale * dot_vectors(weights.scales, dots)
        offsets = _compute_centered_offsets(weights)
        return dot_vectors(offsets, sums, accumulator)

    def unpack_weights(self, format: WeightFormat, packed: PackedGroup) -> UnpackedGroup:
        """Return the weights in the form that `compute_dot_terms` expects."""
        assert isinstance(format, IntegerFormat)
        return format.unpack_group(packed)

    def compute_dot_terms(
        self, weights: list[Any], rows: list[i32], quant_group: i32
    ) -> list[DotTerms]:
        """Multiply `quant_group` of each of `rows` by each of the unpacked `weights`.

        Returns [len(rows), len(weights)] dot products, flattened.
        """
        bits, zero_point, slices = weights[0].bits, weights[0].zero_point, weights[0].word_slices
        groups = [self._load_group(row, quant_group, len(slices)) for row in rows]
        integer_dots = [
            dot_bytes_batched(
                [w.words[s] for w in weights], [words[s] for words, _, _ in groups], bits
            )
            for s in slices
        ]
        terms: list[DotTerms] = []
        for i, ((_, scale, sums), w) in enumerate(itertools.product(groups, weights)):
            dots = [f32(slice_dots[i]) for slice_dots in integer_dots]
            if zero_point is None:
                terms.append(
                    ([dot_vectors(w.scales, dots), *_compute_centered_offsets(w)], [scale, *sums])
                )
            elif correction := get_byte_zero_point(bits) - zero_point:
                terms.append(
                    (
                        w.scales,
                        add_vectors(scale_vector(dots, scale), scale_vector(sums, correction)),
                    )
                )
            else:
                terms.append((w.scales, scale_vector(dots, scale)))
        return terms

    @inline
    def _load_group(
        self, row: i32, quant_group: i32, sum_count: int
    ) -> tuple[list[u32], f32, list[f32]]:
        """Return the int8 words, the scale, and the sums of `sum_count` (1 or 2) equal parts."""
        group_offset = row * self.stride + quant_group * self.GROUP_WORDS
        words = self.data.load(group_offset, 8)
        scale, *sums = self.data.view(f32).load(group_offset + 8, 2 * sum_count)
        return words, scale, sums[-sum_count:]


def _compute_centered_offsets(weights: UnpackedGroup) -> list[f32]:
    """Return `weights.offsets`, corrected for the constant that `dot_bytes` subtracts from `q`."""
    if center := get_byte_zero_point(weights.bits):
        pairs = zip(weights.offsets, weights.scales, strict=True)
        return [offset + center * scale for offset, scale in pairs]
    return weights.offsets


@dataclass(frozen=True)
class FloatActivations:
    """Rows of `width` fp32 or fp16 values.

    A row is stored as [k_tile][vector][lane][VECTOR_WIDTH]: the quant groups of a weight tile's
    `lanes_per_row` lanes are interleaved by vector, so the lanes' accesses are coalesced. Both
    operands of a matmul have this permutation of K, so it does not affect the result.
    """

    data: Buffer[Any]
    width: int
    lanes_per_row: int
    is_fp16: bool

    @inline
    def store_vector(self, row: i32, column: i32, values: list[f32]) -> None:
        if column < self.width:
            self.store_in_group(
                row, column // QUANT_GROUP_SIZE, column % QUANT_GROUP_SIZE // VECTOR_WIDTH, values
            )

    def store_in_group(self, row: i32, quant_group: i32, vector: i32, values: list[f32]) -> None:
        """Store `values` as the vector with index `vector` in `quant_group` of `row`."""
        index = self._get_index(row, quant_group, vector)
        if self.is_fp16:
            self.data.view(u32).store(index // 2, pack_f16x2(values))
        else:
            self.data.view(f32).store(index, values)

    def accumulate_dot(
        self,
        format: WeightFormat,
        packed: PackedGroup,
        row: i32,
        quant_group: i32,
        accumulator: f32,
    ) -> f32:
        return accumulator + format.compute_dot(packed, self._load_group(row, quant_group))

    def unpack_weights(self, format: WeightFormat, packed: PackedGroup) -> list[f32]:
        return format.dequantize_f32(packed)

    def compute_dot_terms(
        self, weights: list[Any], rows: list[i32], quant_group: i32
    ) -> list[DotTerms]:
        groups = [self._load_group(row, quant_group) for row in rows]
        return [(w, values) for values in groups for w in weights]

    def _load_group(self, row: i32, quant_group: i32) -> list[f32]:
        assert not self.is_fp16
        vectors = [
            self.data.view(f32).load(self._get_index(row, quant_group, vector), VECTOR_WIDTH)
            for vector in range(_VECTORS_PER_GROUP)
        ]
        return [x for vector in vectors for x in vector]

    def _get_index(self, row: i32, quant_group: i32, vector: i32) -> i32:
        """Return the index of a vector's first element, in elements."""
        k_tile, lane = quant_group // self.lanes_per_row, quant_group % self.lanes_per_row
        return (
            row * self.width
            + ((k_tile * _VECTORS_PER_GROUP + vector) * self.lanes_per_row + lane) * VECTOR_WIDTH
        )


type Activations = Int8Activations | FloatActivations


@dataclass(frozen=True)
class PreparedActivations:
    """The output of `prepare_activations`."""

    activations: Activations
    row_scales: Buffer[f32]
    """Per row, the scale to apply to the matmul's output: RMSNorm and fp16 range scaling."""


@inline
def convert_row(
    activations: Activations, input: MatmulInput, row: i32, output_row: i32
) -> tuple[f32, f32]:
    """Store `row` of `input` as `output_row` of `activations`. Every thread must call this.

    Returns the divisor that brought the row into fp16 range (1 for other types), and this thread's
    partial sum of squares.
    """
    stride, is_fp16 = (
        VECTOR_WIDTH * group_size(),
        isinstance(activations, FloatActivations) and activations.is_fp16,
    )
    vector_count = ceil_div(activations.width, stride)
    prefetch_count = vector_count if vector_count <= _MAX_PREFETCH_VECTORS else 1
    fits_in_registers = prefetch_count == vector_count
    square_sum, absmax = f32(0), f32(1e-30)
    if is_fp16 and not fits_in_registers:
        for column in range(VECTOR_WIDTH * thread_id(), activations.width, stride):
            absmax = max([absmax, *[abs(x) for x in input.load_with_square_sum(row, column)[0]]])
        (absmax,) = group_max(absmax)
        input = skip_residual_update(input)
    for start in [0] if fits_in_registers else rolled(0, activations.width, stride):
        first_column = start + VECTOR_WIDTH * thread_id()
        loaded = [
            input.load_with_square_sum(row, first_column + i * stride)
            for i in range(prefetch_count)
        ]
        if is_fp16 and fits_in_registers:
            (absmax,) = group_max(max([absmax, *[abs(x) for vector, _ in loaded for x in vector]]))
        range_scale = _F16_TARGET_ABSMAX / absmax if is_fp16 else 1.0
        for i, (values, partial_sum) in enumerate(loaded):
            activations.store_vector(
                output_row, first_column + i * stride, scale_vector(values, range_scale)
            )
            square_sum += partial_sum
    return absmax * (1 / _F16_TARGET_ABSMAX) if is_fp16 else 1.0, square_sum


@kernel
def prepare_activations(
    activations: Activations, row_scales: Buffer[f32], input: MatmulInput
) -> None:
    """Convert `input` to the fields of a `PreparedActivations`, one work-group per row."""
    row = group_id()
    row_scale, square_sum = convert_row(activations, input, row, row)
    if input.norm:
        row_scale *= input.compute_inverse_rms(group_sum(square_sum)[0])
    if thread_id() == 0:
        row_scales[row] = row_scale


def skip_residual_update(input: MatmulInput) -> MatmulInput:
    """Return `input` for a second read, when the first has already stored its residual update."""
    return (
        MatmulInput(input.prologue.residual, input.norm)
        if isinstance(input.prologue, ResidualAddPrologue)
        else input
    )


def get_activation_row_words(matrix: WeightView) -> int:
    """Return the words per row of the activations that `create_activations` lays out."""
    width = matrix.layout.get_padded_width(matrix.column_count)
    if uses_int8_activations(matrix.format):
        return Int8Activations.get_row_words(width) + matrix.layout.activation_padding
    return width


def uses_int8_activations(format: WeightFormat) -> bool:
    return isinstance(format, IntegerFormat)


def create_activations(matrix: WeightView, data: Buffer[u32]) -> Activations:
    """View `data` as the int8 or fp32 activations that GEMV and SIMD GEMM multiply `matrix` by."""
    width = matrix.layout.get_padded_width(matrix.column_count)
    if uses_int8_activations(matrix.format):
        return Int8Activations(data, width, get_activation_row_words(matrix))
    return FloatActivations(data, width, matrix.layout.lanes_per_row, False)
