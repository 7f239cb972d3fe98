"""The microkernels behind `SubgroupTile`: two for SIMT code, and one per MMA instruction.

Each takes a lane's `accumulators` and `a_fragment`, both flattened row-major, and returns the new
accumulators. A microkernel may permute K, provided that it does so for both operands.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from syclone.kernels.common import add_vectors, make_zeros, scale_vector
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.lang import (
    Buffer,
    barrier,
    dot2,
    f32,
    group_size,
    i32,
    inline,
    is_cpu_target,
    lane_id,
    local,
    mma,
    private,
    rolled,
    shuffle,
    subgroup_size,
    u16,
    u32,
    unpack_halves,
)
from syclone.lang.intrinsics.mma import AMD_MMA_SIZE, dpas, mfma, wmma11, wmma12

_VECTOR_WORDS = VECTOR_WIDTH // 2
"""Words per vector of fp16."""
_DPAS_K_WORDS = 8
"""The K dimension of one `dpas` instruction, in words."""
_CPU_ACCUMULATORS = 8
"""Independent accumulators that keep a CPU's FMA units busy."""


@dataclass(frozen=True)
class FragmentShape:
    """A lane has `row_count` rows, each with `a_words` words of A and `column_count` of C."""

    lanes_per_row: int
    row_count: int
    a_words: int
    column_count: int
    b_stride: int
    """Words between rows of the B tile."""
    contiguous_columns: int
    """Consecutive matrix columns (rows of B) that belong to one lane."""

    def get_b_offset(self, lane_in_row: i32, index: i32) -> i32:
        """Return the word offset of the B row for accumulator `index` of lane `lane_in_row`."""
        column = get_matrix_column(self.lanes_per_row, self.contiguous_columns, lane_in_row, index)
        return column * self.b_stride


class Microkernel(NamedTuple):
    multiply_accumulate: Callable[[Any, Any, Buffer[u32], FragmentShape], Any]
    column_multiple: int
    """Accumulators per row that a lane gets at once. `column_count` must be a multiple of this."""


def get_contiguous_columns(column_count: int) -> int:
    """Return how many of a lane's columns are consecutive: all, unless they form whole vectors."""
    return column_count if column_count % VECTOR_WIDTH else VECTOR_WIDTH


def get_matrix_column(
    lanes_per_row: int, contiguous_columns: int, lane_in_row: i32, index: i32
) -> i32:
    """Return the matrix column of element `index` of lane `lane_in_row`."""
    return lane_in_row * contiguous_columns + (
        index // VECTOR_WIDTH * VECTOR_WIDTH * lanes_per_row + index % VECTOR_WIDTH
        if contiguous_columns == VECTOR_WIDTH
        else index
    )


def make_indexable(values: list[Any]) -> Any:
    """Return `values` in a form that the counter of `_make_range` can index."""
    return private(values) if is_cpu_target() else values


def _make_range(stop: int, step: int = 1) -> Iterable[int]:
    """Return a range that is unrolled on GPUs and rolled on CPUs.

    A GPU needs unrolling to keep fragments in registers. A CPU has too few registers anyway, so
    unrolling would only add compile time.
    """
    return rolled(0, stop, step) if is_cpu_target() and stop > step else range(0, stop, step)


def _shuffle_in_row(word: u32, lane_in_row: i32, lanes_per_row: int) -> u32:
    """Return `word` from lane `lane_in_row` of this lane's row."""
    if lanes_per_row == 1:
        return word
    return shuffle(word, lane_id() - lane_id() % lanes_per_row + lane_in_row)


@inline
def _multiply_simt_f16(
    accumulators: Any, a_fragment: Any, b_tile: Buffer[u32], shape: FragmentShape
) -> Any:
    """Multiply with `dot2`. The lanes of a row broadcast their A vectors one after another."""
    lanes_per_row, a_words, column_count = shape.lanes_per_row, shape.a_words, shape.column_count
    for source_lane in rolled(lanes_per_row) if lanes_per_row > 1 else [0]:
        for k in _make_range(a_words, _VECTOR_WORDS):
            a_vectors = [
                [
                    _shuffle_in_row(a_fragment[r * a_words + k + i], source_lane, lanes_per_row)
                    for i in range(_VECTOR_WORDS)
                ]
                for r in range(shape.row_count)
            ]
            k_offset = k * lanes_per_row + source_lane * _VECTOR_WORDS
            for n in _make_range(column_count):
                b_vector = b_tile.load(
                    shape.get_b_offset(lane_id() % lanes_per_row, n) + k_offset, _VECTOR_WORDS
                )
                for r, a_vector in enumerate(a_vectors):
                    c = accumulators[r * column_count + n]
                    for a, b in zip(a_vector, b_vector, strict=True):
                        c = dot2(a, b, c)
                    accumulators[r * column_count + n] = c
    return accumulators


@inline
def _multiply_simt_f32(
    accumulators: Any, a_fragment: Any, b_tile: Buffer[u32], shape: FragmentShape
) -> Any:
    """Convert both operands to fp32 once, then use each loaded value for several accumulators."""
    assert group_size() == subgroup_size() and shape.lanes_per_row == 1
    k_size, rows, column_count = 2 * shape.a_words, range(shape.row_count), shape.column_count
    n_block = math.gcd(column_count, max(1, _CPU_ACCUMULATORS // shape.row_count))
    a_f32 = local(f32, shape.row_count * k_size * group_size())
    b_f32 = local(f32, column_count * k_size)
    for word in rolled(shape.row_count * shape.a_words):
        for i, x in enumerate(unpack_halves(a_fragment[word])):
            a_f32[(2 * word + i) * group_size() + lane_id()] = x
    for n in rolled(column_count):
        for k_start in range(0, k_size, group_size()):
            k = k_start + lane_id()
            if k_start + group_size() <= k_size or k < k_size:
                b_f32[n * k_size + k] = unpack_halves(b_tile.view(u16)[2 * n * shape.b_stride + k])[
                    0
                ]
    barrier()
    for n in rolled(0, column_count, n_block):
        c = [[accumulators[r * column_count + n + j] for r in rows] for j in range(n_block)]
        for k_start in rolled(0, k_size, _VECTOR_WORDS):
            for i in range(_VECTOR_WORDS):
                a = [a_f32[(r * k_size + k_start + i) * group_size() + lane_id()] for r in rows]
                b = [b_f32[(n + j) * k_size + k_start + i] for j in range(n_block)]
                c = [
                    add_vectors(column, scale_vector(a, x)) for column, x in zip(c, b, strict=True)
                ]
        for j, r in itertools.product(range(n_block), rows):
            accumulators[r * column_count + n + j] = c[j][r]
    barrier()
    return accumulators


@inline
def _multiply_mma(
    accumulators: Any, a_fragment: Any, b_tile: Buffer[u32], shape: FragmentShape
) -> Any:
    """Multiply with NVIDIA's `mma` (m16n8k16).

    One instruction gives a lane two columns. The rows of B are permuted so that those two are
    adjacent in the lane's vector.
    """
    a_words, column_count = shape.a_words, shape.column_count
    lane_row, lane_in_row = lane_id() // 4, lane_id() % 4
    b_base = (
        lane_row // 2 * shape.contiguous_columns + lane_row % 2
    ) * shape.b_stride + lane_in_row * _VECTOR_WORDS
    for k in _make_range(a_words, _VECTOR_WORDS):
        for n in _make_range(column_count, 2):
            b = b_tile.load(
                b_base + (shape.get_b_offset(0, n) + k * shape.lanes_per_row), _VECTOR_WORDS
            )
            for r in range(0, shape.row_count, 2):
                upper, lower = r * column_count + n, (r + 1) * column_count + n
                c = (
                    accumulators[upper],
                    accumulators[upper + 1],
                    accumulators[lower],
                    accumulators[lower + 1],
                )
                for i in (0, 2):
                    a_index = r * a_words + k + i
                    a = (
                        a_fragment[a_index],
                        a_fragment[a_index + a_words],
                        a_fragment[a_index + 1],
                        a_fragment[a_index + a_words + 1],
                    )
                    c = mma(a, (b[i], b[i + 1]), c)
                accumulators[upper], accumulators[upper + 1] = c[:2]
                accumulators[lower], accumulators[lower + 1] = c[2:]
    return accumulators


@inline
def _multiply_dpas(
    accumulators: Any, a_fragment: Any, b_tile: Buffer[u32], shape: FragmentShape
) -> Any:
    """Multiply with Intel's `dpas`.

    One instruction multiplies an A row from each lane by 8 B rows that all lanes share. So it is
    issued once for each lane of a row, and a lane keeps only the results for its own columns.
    """
    lanes_per_row, a_words, column_count = shape.lanes_per_row, shape.a_words, shape.column_count
    load_words = math.gcd(a_words * lanes_per_row // _DPAS_K_WORDS, _VECTOR_WORDS)
    lanes_per_word = subgroup_size() // _DPAS_K_WORDS
    for k in _make_range(a_words, _DPAS_K_WORDS * load_words // lanes_per_row):
        positions = [
            divmod(word, _VECTOR_WORDS * lanes_per_row)
            for word in range(_DPAS_K_WORDS * load_words)
        ]
        a_rows: Any = [
            [
                _shuffle_in_row(
                    a_fragment[r * a_words + k + block * _VECTOR_WORDS + i % _VECTOR_WORDS],
                    i // _VECTOR_WORDS,
                    lanes_per_row,
                )
                for block, i in positions
            ]
            for r in range(shape.row_count)
        ]
        k_offset = k * lanes_per_row + lane_id() // lanes_per_word * load_words
        for target_lane in _make_range(lanes_per_row):
            for n in _make_range(column_count, VECTOR_WIDTH):
                b_index = shape.get_b_offset(target_lane, n) + k_offset
                b_rows = [
                    b_tile.load(b_index + j * shape.b_stride, load_words)
                    for j in range(VECTOR_WIDTH)
                ]
                for r in range(shape.row_count):
                    c_index = r * column_count + n
                    c: Any = (
                        [accumulators[c_index + j] for j in range(VECTOR_WIDTH)]
                        if lanes_per_row == 1
                        else make_zeros(VECTOR_WIDTH)
                    )
                    for i in range(load_words):
                        b: Any = [row[i] >> lane_id() % lanes_per_word * 16 for row in b_rows]
                        c = dpas(b, a_rows[r][i::load_words], c)
                    for j in range(VECTOR_WIDTH):
                        if lanes_per_row == 1:
                            accumulators[c_index + j] = c[j]
                        else:
                            accumulators[c_index + j] += (
                                c[j] if lane_id() % lanes_per_row == target_lane else 0.0
                            )
    return accumulators


@inline
def _multiply_amd(
    instruction: Any,
    operand_words: int,
    accumulators: Any,
    a_fragment: Any,
    b_tile: Buffer[u32],
    shape: FragmentShape,
) -> Any:
    """Multiply with one of AMD's 16x16x16 instructions, which reads `operand_words` per lane.

    These expect the lanes of a row to be 16 apart, so A is shuffled into that layout and the
    results are shuffled back. Our B tile is the instruction's first operand.
    """
    lanes_per_row, a_words, column_count = shape.lanes_per_row, shape.a_words, shape.column_count
    assert subgroup_size() == lanes_per_row * AMD_MMA_SIZE, (
        "AMD's MMA requires 16 rows per sub-group"
    )
    lane_row, lane_in_row, c_size = (
        lane_id() % AMD_MMA_SIZE,
        lane_id() // AMD_MMA_SIZE,
        AMD_MMA_SIZE // lanes_per_row,
    )
    k_vectors = [lane_in_row]
    b_base = shape.get_b_offset(lane_row // c_size, 0) + lane_row % c_size * shape.b_stride
    if operand_words > _VECTOR_WORDS:
        k_vectors = [0, 1]
        b_base = shape.get_b_offset(lane_row % 2, 0) + lane_row // 2 * shape.b_stride
    result_lane = lane_id() % lanes_per_row * AMD_MMA_SIZE + lane_id() // lanes_per_row
    n_block = math.gcd(column_count, 2 * VECTOR_WIDTH)
    for r in range(shape.row_count):
        for n_start in _make_range(column_count, n_block):
            results = make_indexable(make_zeros(n_block))
            for k in _make_range(a_words, _VECTOR_WORDS):
                a_vector = [a_fragment[r * a_words + k + j] for j in range(_VECTOR_WORDS)]
                a = [
                    shuffle(word, lane_row * lanes_per_row + v)
                    for v in k_vectors
                    for word in a_vector
                ]
                for n in _make_range(n_block, c_size):
                    b_index = b_base + shape.get_b_offset(0, n_start + n) + k * lanes_per_row
                    b = [
                        word
                        for v in k_vectors
                        for word in b_tile.load(b_index + v * _VECTOR_WORDS, _VECTOR_WORDS)
                    ]
                    c = [results[n + j] for j in range(c_size)]
                    for j in range(0, len(b), operand_words):
                        c = instruction(b[j : j + operand_words], a[j : j + operand_words], c)
                    for j in range(c_size):
                        results[n + j] = c[j]
            for n in _make_range(n_block):
                accumulators[r * column_count + n_start + n] += shuffle(results[n], result_lane)
    return accumulators


MICROKERNELS: dict[str | None, Microkernel] = {
    None: Microkernel(_multiply_simt_f16, 1),
    "mma": Microkernel(_multiply_mma, 2),
    "dpas": Microkernel(_multiply_dpas, 8),
    "mfma": Microkernel(functools.partial(_multiply_amd, mfma, 2), 4),
    "wmma11": Microkernel(functools.partial(_multiply_amd, wmma11, 8), 8),
    "wmma12": Microkernel(functools.partial(_multiply_amd, wmma12, 4), 8),
}
"""Keyed by the name of the MMA intrinsic."""
F32_MICROKERNEL = Microkernel(_multiply_simt_f32, 4)
"""SIMT code in fp32. It requires a work-group of one sub-group."""
