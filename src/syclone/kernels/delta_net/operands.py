"""The shape, the state cache and the inputs that all Gated DeltaNet kernels share.

With the state S as [value, key], each token computes `S = decay * S`, then
`S += beta * (v - S k) k.T`, and outputs `S q`.
"""

from dataclasses import dataclass

from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import LOG2_E, compute_sigmoid, dot_vectors, make_zeros, scale_vector
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.lang import (
    Buffer,
    exp2,
    f32,
    i32,
    inline,
    lane_id,
    log2,
    rsqrt,
    subgroup_size,
    subgroup_sum,
)


@dataclass(frozen=True)
class DeltaNetConfig:
    """Value head h uses query and key head `h % key_head_count`.

    A row of projections holds the queries, keys and values, which are the convolution's channels,
    then an output gate for each value element, then beta and alpha for each value head.
    """

    key_head_count: int
    value_head_count: int
    head_dim: int
    conv_kernel_size: int
    epsilon: float
    """Of the L2 normalization of queries and keys."""

    @property
    def conv_channel_count(self) -> int:
        return (2 * self.key_head_count + self.value_head_count) * self.head_dim

    @property
    def conv_state_offset(self) -> int:
        """A state holds S as [head, value, key], then the last inputs as [token, conv channel]."""
        return self.value_head_count * self.head_dim**2

    @property
    def state_size(self) -> int:
        """The size of one sequence's state, in floats."""
        return self.conv_state_offset + (self.conv_kernel_size - 1) * self.conv_channel_count

    def get_lanes_per_head(self, subgroup_size: int) -> int:
        """The number of adjacent lanes over which the vectors of a query or key are interleaved."""
        vector_count = self.head_dim // VECTOR_WIDTH
        return min(vector_count & -vector_count, subgroup_size)


@dataclass(frozen=True)
class RecurrentStateCache:
    """One layer's recurrent states.

    The page table of `batch` maps each page of tokens to the slot of the state after those tokens.
    """

    data: Buffer[f32]
    config: DeltaNetConfig
    batch: BatchBuffers
    chunks: Buffer[i32] | None
    """Shape [chunk, 4]: the three values of `load_chunk`, and 0. None in a decode batch, where each
    row is the single new token of its sequence."""

    @property
    def chunk_count(self) -> int:
        return self.chunks.size // 4 if self.chunks else 0

    @inline
    def load_chunk(self, index: i32) -> list[i32]:
        """`[first_row, row_count, sequence_rows]`. In a decode batch, each row is a chunk.

        `sequence_rows` is the number of batch rows of the whole sequence in its first chunk, and 0
        in its other chunks. `row_count` is 0 in padding.
        """
        if self.chunks:
            return self.chunks.load(4 * index, 4)[:3]
        row_count = min(1, self.batch.locate_row(index)[1] + 1)
        return [index, row_count, row_count]

    @inline
    def load_state(self, row: i32, index: i32, count: int) -> list[f32]:
        """`count` floats at `index` of the state before `row`. A sequence starts with zeros."""
        sequence_offset, position = self.batch.locate_row(row)
        values = make_zeros(count)
        if position > 0:
            values = self.data.load(
                self._get_state_offset(sequence_offset + position - 1) + index, count
            )
        return values

    def store_state(self, row: i32, index: i32, values: list[f32]) -> None:
        """Store `values` at `index` of the state after `row`."""
        self.data.store(self._get_state_offset(sum(self.batch.locate_row(row))) + index, values)

    def _get_state_offset(self, token_index: i32) -> i32:
        return self.batch.get_page(token_index) * self.config.state_size


@dataclass(frozen=True)
class DeltaNetInputs:
    """The per-row inputs of the recurrence. A `head` parameter is a value head."""

    config: DeltaNetConfig
    projected: RowBuffer
    convolved: RowBuffer
    """The queries, keys and values after the convolution."""
    decay_parameters: Buffer[f32]
    """Shape [value head, (A, dt_bias)]. The decay is `exp(A * softplus(alpha + dt_bias))`."""

    @property
    def lanes_per_head(self) -> int:
        return self.config.get_lanes_per_head(subgroup_size())

    @property
    def lane_offsets(self) -> list[i32]:
        """The offset of each of this lane's vectors in a query or key, in elements."""
        lanes = self.lanes_per_head
        return [
            i + VECTOR_WIDTH * (lane_id() % lanes)
            for i in range(0, self.config.head_dim, VECTOR_WIDTH * lanes)
        ]

    def load_key(self, row: i32, head: i32) -> list[list[f32]]:
        key_head_count = self.config.key_head_count
        return self._load_normalized(row, key_head_count + head % key_head_count, 1.0)

    def load_query(self, row: i32, head: i32) -> list[list[f32]]:
        config = self.config
        return self._load_normalized(row, head % config.key_head_count, config.head_dim**-0.5)

    def load_value(self, row: i32, head: i32, index: i32) -> f32:
        column = (2 * self.config.key_head_count + head) * self.config.head_dim + index
        return self.convolved.load_values(row, column, 1)[0]

    @inline
    def load_gates(self, row: i32, head: i32) -> tuple[f32, f32]:
        """`(beta, log2(decay))`."""
        config, head_count = self.config, self.config.value_head_count
        beta_column = config.conv_channel_count + head_count * config.head_dim + head
        beta, alpha = [
            self.projected.load_values(row, beta_column + i, 1)[0] for i in (0, head_count)
        ]
        rate, bias = self.decay_parameters.load(2 * head, 2)
        x = (alpha + bias) * LOG2_E
        # softplus(x) = max(x, 0) + log1p(t), in base 2. A series avoids rounding a small t away.
        t = exp2(-abs(x))
        log1p = t * (1.0 - t * 0.5) * LOG2_E if t < 2e-3 else log2(1.0 + t)
        return compute_sigmoid(beta), rate * (max(x, 0.0) + log1p)

    def _load_normalized(self, row: i32, qk_head: i32, scale: float) -> list[list[f32]]:
        """This lane's vectors of a head, L2-normalized and scaled. All lanes must call this."""
        config = self.config
        vectors = [
            self.convolved.load_values(row, qk_head * config.head_dim + i)
            for i in self.lane_offsets
        ]
        square_sum = subgroup_sum(sum(dot_vectors(v, v) for v in vectors), self.lanes_per_head)
        return [scale_vector(v, rsqrt(square_sum + config.epsilon) * scale) for v in vectors]
