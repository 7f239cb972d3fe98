"""LayerNorm, fused with all elementwise work between two matmuls: bias, residual, activation."""

from dataclasses import dataclass

from syclone.devices import Device
from syclone.kernels.common import add_vectors, dot_vectors, group_sum
from syclone.kernels.elementwise.activation import apply_activation
from syclone.kernels.float_buffer import VECTOR_WORDS, FloatBuffer, Tensor2D, get_optional_buffer
from syclone.lang import (
    Launch,
    f32,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    lane_id,
    rsqrt,
    subgroup_count,
    subgroup_id,
    subgroup_size,
    subgroup_sum,
    thread_id,
    u32,
    wait_for_previous,
)
from syclone.utils.math import ceil_div, next_power_of_two

_MAX_VECTORS_PER_THREAD = 4
"""The number of vectors that one thread may keep in registers."""
_GROUP_SIZE = 128
"""The work-group size when each sub-group has a row of its own."""


@dataclass(frozen=True)
class LayerNormEpilogue:
    """`layer_norm(activation(x + bias + residual)) * gamma + beta`.

    `bias`, gamma and beta have the same number of rows, a power of two. Row r of `x` uses their row
    `r % bias.row_count`, so they can depend on the position in a fixed-length sequence.
    """

    bias: Tensor2D
    activation: str
    affine: tuple[FloatBuffer, FloatBuffer] | None = None
    """Gamma and beta."""
    epsilon: float | None = None
    """None disables the normalization."""
    normalized_width: int = 1
    """The width of a row without its padding, which must be zero after the activation."""


@dataclass(frozen=True)
class _Operands:
    """The kernels' view of a `LayerNormEpilogue` and its data. Offsets are in words."""

    data: FloatBuffer
    residual: FloatBuffer | None
    parameters: tuple[FloatBuffer, ...]
    """The bias, optionally followed by gamma and beta."""
    activation: str
    normalize: bool

    def load_parameters(self, offset: i32) -> list[list[u32]]:
        return [buffer.words.load(offset, VECTOR_WORDS) for buffer in self.parameters]

    def load_inputs(self, offset: i32) -> list[list[u32]]:
        return [
            buffer.words.load(offset, VECTOR_WORDS)
            for buffer in (self.data, self.residual)
            if buffer
        ]

    def add_and_activate(self, inputs: list[list[u32]], parameters: list[list[u32]]) -> list[f32]:
        values = self.data.unpack_words(parameters[0])
        for words in inputs:
            values = add_vectors(values, self.data.unpack_words(words))
        return [apply_activation(self.activation, x) for x in values]

    def apply_affine(self, values: list[f32], parameters: list[list[u32]]) -> list[u32]:
        """Returns packed words."""
        if len(parameters) > 1:
            gammas, betas = map(self.data.unpack_words, parameters[1:])
            values = [x * a + b for x, a, b in zip(values, gammas, betas, strict=True)]
        return self.data.pack_values(values)


def launch_layer_norm(
    device: Device, data: Tensor2D, epilogue: LayerNormEpilogue, residual: Tensor2D | None = None
) -> Launch:
    """Apply `epilogue` to each row of `data`, in place."""
    assert epilogue.bias.row_count.bit_count() == 1, "the bias's row count must be a power of two"
    tuning, vector_count = device.tuning, data.row_words // VECTOR_WORDS
    operands = _Operands(
        data.buffer,
        get_optional_buffer(residual),
        (epilogue.bias.buffer, *(epilogue.affine or ())),
        epilogue.activation,
        normalize=epilogue.epsilon is not None,
    )
    parameter_row_mask, inverse_width = epilogue.bias.row_count - 1, 1 / epilogue.normalized_width
    arguments = operands, data.row_words, parameter_row_mask, inverse_width, epilogue.epsilon or 0.0
    threads_per_row = max(
        tuning.subgroup, next_power_of_two(ceil_div(vector_count, _MAX_VECTORS_PER_THREAD))
    )
    if tuning.threads == tuning.subgroup or threads_per_row > tuning.threads:
        return apply_layer_norm_two_pass.over(data.row_count, tuning.threads)(*arguments)
    row_per_group, thread_count = threads_per_row > tuning.subgroup, threads_per_row
    if not row_per_group:
        thread_count = max(threads_per_row, min(_GROUP_SIZE, tuning.threads))
    grid = ceil_div(data.row_count, thread_count // threads_per_row)
    launch = apply_layer_norm_in_registers.over(grid, thread_count)
    return launch(
        *arguments, data.row_count, ceil_div(vector_count, threads_per_row), row_per_group
    )


@inline
def _compute_scale_and_shift(
    row_sum: f32, square_sum: f32, inverse_width: f32, epsilon: f32
) -> tuple[f32, f32]:
    """`x * scale + shift` has mean 0 and variance 1 over the row."""
    mean = row_sum * inverse_width
    scale = rsqrt(max(square_sum * inverse_width - mean * mean, 0.0) + epsilon)
    return scale, -mean * scale


@kernel
def apply_layer_norm_in_registers(
    operands: _Operands,
    row_words: i32,
    parameter_row_mask: i32,
    inverse_width: f32,
    epsilon: f32,
    row_count: i32,
    vectors_per_thread: int,
    row_per_group: bool,
) -> None:
    """A row stays in the registers of one sub-group, or of the work-group if `row_per_group`."""
    row = group_id() if row_per_group else group_id() * subgroup_count() + subgroup_id()
    threads_per_row, thread = (
        (group_size(), thread_id()) if row_per_group else (subgroup_size(), lane_id())
    )
    offsets = [(i * threads_per_row + thread) * VECTOR_WORDS for i in range(vectors_per_thread)]
    # Out-of-range threads reload the last vector, so that no branch separates the loads.
    load_offsets = [min(offset, row_words - VECTOR_WORDS) for offset in offsets]
    parameters = [
        operands.load_parameters((row & parameter_row_mask) * row_words + offset)
        for offset in load_offsets
    ]
    wait_for_previous()
    inputs = [
        operands.load_inputs(min(row, row_count - 1) * row_words + offset)
        for offset in load_offsets
    ]
    vectors = [operands.add_and_activate(*pair) for pair in zip(inputs, parameters, strict=True)]
    if operands.normalize:
        row_sum, square_sum = f32(0), f32(0)
        for offset, vector in zip(offsets, vectors, strict=True):
            if offset < row_words:
                row_sum, square_sum = sum(vector, row_sum), dot_vectors(vector, vector, square_sum)
        row_sum, square_sum = (
            group_sum(row_sum, square_sum)
            if row_per_group
            else map(subgroup_sum, (row_sum, square_sum))
        )
        scale, shift = _compute_scale_and_shift(row_sum, square_sum, inverse_width, epsilon)
        vectors = [[x * scale + shift for x in vector] for vector in vectors]
    for offset, vector, vector_parameters in zip(offsets, vectors, parameters, strict=True):
        if offset < row_words and row < row_count:
            operands.data.words.store(
                row * row_words + offset, operands.apply_affine(vector, vector_parameters)
            )


@kernel
def apply_layer_norm_two_pass(
    operands: _Operands, row_words: i32, parameter_row_mask: i32, inverse_width: f32, epsilon: f32
) -> None:
    """A work-group loops over a row of any width, and a second time to normalize it."""
    data, start = operands.data, group_id() * row_words
    parameter_start = (group_id() & parameter_row_mask) * row_words
    row_sum, square_sum = f32(0), f32(0)
    for offset in range(thread_id() * VECTOR_WORDS, row_words, group_size() * VECTOR_WORDS):
        parameters = operands.load_parameters(parameter_start + offset)
        vector = operands.add_and_activate(operands.load_inputs(start + offset), parameters)
        row_sum, square_sum = sum(vector, row_sum), dot_vectors(vector, vector, square_sum)
        packed = (
            data.pack_values(vector)
            if operands.normalize
            else operands.apply_affine(vector, parameters)
        )
        data.words.store(start + offset, packed)
    if operands.normalize:
        row_sum, square_sum = group_sum(row_sum, square_sum)
        scale, shift = _compute_scale_and_shift(row_sum, square_sum, inverse_width, epsilon)
        for offset in range(thread_id() * VECTOR_WORDS, row_words, group_size() * VECTOR_WORDS):
            vector = [
                x * scale + shift
                for x in data.unpack_words(data.words.load(start + offset, VECTOR_WORDS))
            ]
            data.words.store(
                start + offset,
                operands.apply_affine(vector, operands.load_parameters(parameter_start + offset)),
            )
