"""The chunked form of the gated delta rule, which runs prefill as tile matmuls.

Within a chunk, let d[i] be the cumulative decay from its start to token i. The tokens' deltas are
then U = T (V - d K S.T), where the lower-triangular T solves for their effect on each other. The
outputs are d Q S.T + P U, where P holds the decayed dot products of queries with keys that are not
later. `prepare_chunks` computes these matrices for all chunks in parallel; `scan_chunks` then
propagates the state through them in order.
"""

from dataclasses import dataclass

from syclone.kernels.common import (
    add_vectors,
    make_zeros,
    pack_f16x2,
    pack_f16x2_saturated,
    scale_vector,
)
from syclone.kernels.constants import DELTA_CHUNK_SIZE, VECTOR_WIDTH
from syclone.kernels.delta_net.operands import DeltaNetConfig, DeltaNetInputs, RecurrentStateCache
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.matmul.tile import SubgroupTile
from syclone.lang import (
    Buffer,
    barrier,
    exp2,
    f32,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    local,
    rolled,
    subgroup_count,
    subgroup_id,
    thread_id,
    u32,
    unpack_halves,
)
from syclone.lang.intrinsics.async_copy import commit_copies, copy_async, wait_copies
from syclone.utils.math import ceil_div

_MATRIX_STRIDE = DELTA_CHUNK_SIZE + 1
"""The row stride of a square fp32 matrix in local memory. It avoids bank conflicts on both axes."""
_P_ROW, _T_ROW = DELTA_CHUNK_SIZE, 2 * DELTA_CHUNK_SIZE
"""Local memory stacks three such matrices: the decayed K K.T, then P, then T."""


@dataclass(frozen=True)
class ChunkRecords:
    """The output of `prepare_chunks`: one record for each chunk and value head.

    A record holds fp16 B tiles: d K stacked on d Q, T, P, and the transpose of the keys decayed to
    the chunk's end. It ends with the decay over the whole chunk, in fp32.
    """

    data: Buffer[u32]
    config: DeltaNetConfig
    tile: SubgroupTile

    @property
    def head_stride(self) -> int:
        """The stride of rows of `head_dim` elements, in words."""
        return self.tile.get_b_stride(self.config.head_dim // 2)

    @property
    def chunk_stride(self) -> int:
        """The stride of rows of `DELTA_CHUNK_SIZE` elements, in words."""
        return self.tile.get_b_stride(DELTA_CHUNK_SIZE // 2)

    @property
    def field_offsets(self) -> list[int]:
        """The offsets of T, P, the transposed keys and the decay in a record, in words."""
        rows = (
            0,
            DELTA_CHUNK_SIZE,
            2 * DELTA_CHUNK_SIZE,
            2 * DELTA_CHUNK_SIZE + self.config.head_dim,
        )
        return [2 * DELTA_CHUNK_SIZE * self.head_stride + row * self.chunk_stride for row in rows]

    @property
    def record_words(self) -> int:
        return self.field_offsets[-1] + 4

    def get_record_offset(self, chunk: i32, head: i32) -> i32:
        return (chunk * self.config.value_head_count + head) * self.record_words


@kernel
def prepare_chunks(
    records: ChunkRecords, inputs: DeltaNetInputs, states: RecurrentStateCache, rows_per_lane: int
) -> None:
    """Write the record of one chunk and head. The grid is (value heads, chunks)."""
    head, head_dim = group_id(0), inputs.config.head_dim
    first_row, row_count, _ = states.load_chunk(group_id(1))
    record = records.get_record_offset(group_id(1), head)
    betas, log2_decays, log2_cumulative = (
        local(f32, DELTA_CHUNK_SIZE),
        local(f32, DELTA_CHUNK_SIZE),
        local(f32, DELTA_CHUNK_SIZE),
    )
    keys_and_queries = local(u32, 2 * DELTA_CHUNK_SIZE * records.head_stride)
    matrices = local(f32, 3 * DELTA_CHUNK_SIZE * _MATRIX_STRIDE)
    if row_count > 0:
        for i in range(thread_id(), DELTA_CHUNK_SIZE, group_size()):
            betas[i], log2_decays[i] = (
                inputs.load_gates(first_row + i, head) if i < row_count else make_zeros(2)
            )
        barrier()
        for i in range(thread_id(), DELTA_CHUNK_SIZE, group_size()):
            log2_cumulative[i] = sum(
                [log2_decays[j] if j <= i else 0.0 for j in range(DELTA_CHUNK_SIZE)]
            )
        barrier()

        # K and Q go to local memory, and d K and d Q to the record.
        for start in rolled(0, DELTA_CHUNK_SIZE, group_size() // inputs.lanes_per_head):
            i = start + thread_id() // inputs.lanes_per_head
            row = first_row + min(i, row_count - 1)
            for is_query, vectors in enumerate(
                [inputs.load_key(row, head), inputs.load_query(row, head)]
            ):
                if i < DELTA_CHUNK_SIZE:
                    for offset, vector in zip(inputs.lane_offsets, vectors, strict=True):
                        index = (
                            is_query * DELTA_CHUNK_SIZE + i
                        ) * records.head_stride + offset // 2
                        keys_and_queries.store(index, pack_f16x2(vector))
                        records.data.store(
                            record + index,
                            pack_f16x2(scale_vector(vector, exp2(log2_cumulative[i]))),
                        )
        barrier()
        _compute_decayed_scores(matrices, keys_and_queries, log2_cumulative, records, rows_per_lane)
        barrier()

        # Forward substitution, with one thread per column of T.
        for j in range(thread_id(), DELTA_CHUNK_SIZE, group_size()):
            for i in rolled(DELTA_CHUNK_SIZE):
                element = 1.0 if i == j else 0.0
                for m in range(i):
                    element -= (
                        matrices[i * _MATRIX_STRIDE + m]
                        * matrices[(_T_ROW + m) * _MATRIX_STRIDE + j]
                    )
                matrices[(_T_ROW + i) * _MATRIX_STRIDE + j] = element * betas[i]
        barrier()

        t_start, p_start, keys_start, decay_index = [record + x for x in records.field_offsets]
        for item in range(thread_id(), DELTA_CHUNK_SIZE * DELTA_CHUNK_SIZE // 2, group_size()):
            i, word = item // (DELTA_CHUNK_SIZE // 2), item % (DELTA_CHUNK_SIZE // 2)
            for start, matrix_row in (t_start, _T_ROW), (p_start, _P_ROW):
                elements = [
                    matrices[(matrix_row + i) * _MATRIX_STRIDE + 2 * word + n] for n in range(2)
                ]
                records.data[start + i * records.chunk_stride + word] = pack_f16x2(elements)[0]
        # Each item transposes a 2 x 2 block of the keys.
        for item in range(thread_id(), DELTA_CHUNK_SIZE * head_dim // 4, group_size()):
            word, pair = item // (DELTA_CHUNK_SIZE // 2), item % (DELTA_CHUNK_SIZE // 2)
            block = [
                scale_vector(
                    list(unpack_halves(keys_and_queries[i * records.head_stride + word])),
                    exp2(log2_cumulative[DELTA_CHUNK_SIZE - 1] - log2_cumulative[i]),
                )
                for i in (2 * pair, 2 * pair + 1)
            ]
            for n in range(2):
                index = keys_start + (2 * word + n) * records.chunk_stride + pair
                records.data[index] = pack_f16x2([block[0][n], block[1][n]])[0]
        if thread_id() == 0:
            records.data.view(f32)[decay_index] = exp2(log2_cumulative[DELTA_CHUNK_SIZE - 1])


@inline
def _compute_decayed_scores(
    matrices: Buffer[f32],
    keys_and_queries: Buffer[u32],
    log2_cumulative: Buffer[f32],
    records: ChunkRecords,
    rows_per_lane: int,
) -> None:
    """Store K K.T and Q K.T, decayed and causally masked, as the first two of `matrices`."""
    tile, stride = records.tile, records.head_stride
    rows_per_subgroup = rows_per_lane * tile.rows_per_subgroup
    vector_starts = range(0, records.config.head_dim // tile.lanes_per_row, VECTOR_WIDTH)
    for start in rolled(0, 2 * DELTA_CHUNK_SIZE, subgroup_count() * rows_per_subgroup):
        rows = [
            start + subgroup_id() * rows_per_subgroup + tile.get_row(r)
            for r in range(rows_per_lane)
        ]
        a_fragment = [
            [
                word
                for n in vector_starts
                for word in keys_and_queries.load(row * stride + tile.get_column(n) // 2, 4)
            ]
            for row in rows
        ]
        scores = tile.multiply_accumulate(
            [make_zeros(DELTA_CHUNK_SIZE // tile.lanes_per_row)] * rows_per_lane,
            a_fragment,
            keys_and_queries,
            stride,
        )
        for row, row_scores in zip(rows, scores, strict=True):
            for n, score in enumerate(row_scores):
                i, j = row % DELTA_CHUNK_SIZE, tile.get_column(n)
                decay = exp2(min(log2_cumulative[i] - log2_cumulative[j], 0.0))
                matrices[row * _MATRIX_STRIDE + j] = score * decay if j <= i else 0.0


@kernel
def scan_chunks(
    out: RowBuffer,
    records: ChunkRecords,
    inputs: DeltaNetInputs,
    states: RecurrentStateCache,
    rows_per_lane: int,
    stage_count: int,
) -> None:
    """Propagate the state through a sequence's chunks, and store the outputs.

    The grid is (blocks of the value dimension, value heads, chunks); the work-groups of a
    sequence's first chunk process all its chunks. The rows of S are A fragments, so the results
    are transposed: [value, token]. Local memory is a ring buffer of `stage_count` records, all but
    one of them in flight.
    """
    tile, head_dim, head = records.tile, inputs.config.head_dim, group_id(1)
    first_row, _, sequence_rows = states.load_chunk(group_id(2))
    first_value = (
        (group_id(0) * subgroup_count() + subgroup_id()) * rows_per_lane * tile.rows_per_subgroup
    )
    value_indices = [first_value + tile.get_row(r) for r in range(rows_per_lane)]
    vector_starts, tokens_per_lane = (
        range(0, head_dim // tile.lanes_per_row, VECTOR_WIDTH),
        DELTA_CHUNK_SIZE // tile.lanes_per_row,
    )
    state_offsets = [
        [(head * head_dim + value_index) * head_dim + tile.get_column(n) for n in vector_starts]
        for value_index in value_indices
    ]
    ring = local(u32, stage_count * records.record_words)
    chunk_count = ceil_div(sequence_rows, DELTA_CHUNK_SIZE)
    if sequence_rows > 0:
        state = [
            [x for offset in offsets for x in states.load_state(first_row, offset, VECTOR_WIDTH)]
            for offsets in state_offsets
        ]
        for chunk in range(stage_count - 1):
            _prefetch_record(ring, records, i32(chunk), chunk_count, stage_count)
        next_values = _load_values(
            inputs, tile, value_indices, first_row, first_row + sequence_rows - 1
        )
        for chunk in range(chunk_count):
            barrier()
            _prefetch_record(ring, records, chunk + (stage_count - 1), chunk_count, stage_count)
            rows = [
                first_row + chunk * DELTA_CHUNK_SIZE + tile.get_column(n)
                for n in range(tokens_per_lane)
            ]
            values = next_values
            next_values = _load_values(
                inputs,
                tile,
                value_indices,
                first_row + (chunk + 1) * DELTA_CHUNK_SIZE,
                first_row + sequence_rows - 1,
            )
            wait_copies(stage_count - 1)
            barrier()

            record = ring.shifted(chunk % stage_count * records.record_words)
            t_tile, p_tile, keys, decay_field = [record.shifted(x) for x in records.field_offsets]
            decay, stride = decay_field.view(f32)[0], records.chunk_stride
            state_fragment = [pack_f16x2_saturated(row) for row in state]
            # The first half of the columns is S (d K).T, and the second half S (d Q).T.
            readout = tile.multiply_accumulate(
                [make_zeros(2 * tokens_per_lane)] * rows_per_lane,
                state_fragment,
                record,
                records.head_stride,
            )
            errors = [
                pack_f16x2_saturated(add_vectors(value, scale_vector(row[:tokens_per_lane], -1.0)))
                for value, row in zip(values, readout, strict=True)
            ]
            deltas = tile.multiply_accumulate(
                [make_zeros(tokens_per_lane)] * rows_per_lane, errors, t_tile, stride
            )
            delta_fragment = [pack_f16x2_saturated(row) for row in deltas]
            outputs = tile.multiply_accumulate(
                [row[tokens_per_lane:] for row in readout], delta_fragment, p_tile, stride
            )
            state = tile.multiply_accumulate(
                [scale_vector(row, decay) for row in state], delta_fragment, keys, stride
            )
            for value_index, lane_outputs in zip(value_indices, outputs, strict=True):
                for row, output in zip(rows, lane_outputs, strict=True):
                    if row < first_row + sequence_rows:
                        out.store_values(row, head * head_dim + value_index, [output])
        for offsets, state_row in zip(state_offsets, state, strict=True):
            for i, offset in enumerate(offsets):
                states.store_state(
                    first_row + sequence_rows - 1,
                    offset,
                    state_row[i * VECTOR_WIDTH : (i + 1) * VECTOR_WIDTH],
                )


@inline
def _prefetch_record(
    ring: Buffer[u32], records: ChunkRecords, chunk: i32, chunk_count: i32, stage_count: int
) -> None:
    """Start to copy the record of the sequence's `chunk`, if it exists, to its stage of `ring`."""
    record = records.get_record_offset(group_id(2) + chunk, group_id(1))
    if chunk < chunk_count:
        for index in range(4 * thread_id(), records.record_words, 4 * group_size()):
            copy_async(
                ring,
                chunk % stage_count * records.record_words + index,
                records.data,
                record + index,
            )
    commit_copies()


@inline
def _load_values(
    inputs: DeltaNetInputs,
    tile: SubgroupTile,
    value_indices: list[i32],
    first_row: i32,
    last_row: i32,
) -> list[list[f32]]:
    """This lane's part of V.T for the chunk at `first_row`. Rows are clamped to `last_row`."""
    rows = [
        min(first_row + tile.get_column(n), last_row)
        for n in range(DELTA_CHUNK_SIZE // tile.lanes_per_row)
    ]
    return [[inputs.load_value(row, group_id(1), i) for row in rows] for i in value_indices]
