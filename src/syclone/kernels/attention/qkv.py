"""Loads the new tokens' queries, keys and values, with per-head RMSNorm and RoPE fused in."""

from dataclasses import dataclass

from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.attention.rope import RotaryEmbedding, load_head_vector
from syclone.kernels.common import LOG2_E, dot_vectors, scale_vector
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.elementwise.rms_norm import RmsNormParameters
from syclone.lang import f32, i32, inline, lane_id, subgroup_size, subgroup_sum


@dataclass(frozen=True)
class ProjectionLayout:
    """The location of the query, key or value heads in a row, in elements, and their RMSNorm."""

    offset: int
    head_stride: int
    norm: RmsNormParameters | None = None


@dataclass(frozen=True)
class QKVProjections:
    """The output of the QKV projection for a batch's new tokens.

    `lanes_per_head` adjacent lanes load one head together, so all lanes must call the load methods.
    `keys` and `values` are None in a layer that shares the KV cache of an earlier layer.
    """

    rows: RowBuffer
    config: AttentionConfig
    rope: RotaryEmbedding
    queries: ProjectionLayout
    keys: ProjectionLayout | None
    values: ProjectionLayout | None

    @classmethod
    def from_packed_qkv(
        cls, rows: RowBuffer, config: AttentionConfig, rope: RotaryEmbedding
    ) -> "QKVProjections":
        """For rows that hold all query heads, all key heads, then all value heads."""
        first_heads = 0, config.query_head_count, config.query_head_count + config.kv_head_count
        layouts = [
            ProjectionLayout(head * config.head_dim, config.head_dim) for head in first_heads
        ]
        return cls(rows, config, rope, *layouts)

    @property
    def lanes_per_head(self) -> int:
        return self.config.get_lanes_per_head(subgroup_size())

    @property
    def lane_words(self) -> list[i32]:
        """The offset of each of this lane's vectors in a head, in pairs of elements."""
        lanes = self.lanes_per_head
        return [i + 4 * (lane_id() % lanes) for i in range(0, self.config.head_words, 4 * lanes)]

    def load_query(self, row: i32, head: i32) -> list[list[f32]]:
        """This lane's vectors of a query, scaled so that scores are exponents of 2."""
        vectors = self._load_head(self.queries, row, head, apply_rope=True)
        return [scale_vector(vector, self.config.scale * LOG2_E) for vector in vectors]

    def load_kv(self, row: i32, kv_head: i32) -> list[list[list[f32]]]:
        """This lane's part of a key and its value, as [vector, kv_index, VECTOR_WIDTH]."""
        assert self.keys
        assert self.values
        key = self._load_head(self.keys, row, kv_head, apply_rope=True)
        value = self._load_head(self.values, row, kv_head, apply_rope=False)
        return [list(kv_vectors) for kv_vectors in zip(key, value, strict=True)]

    @inline
    def _load_head(
        self, layout: ProjectionLayout, row: i32, head: i32, apply_rope: bool
    ) -> list[list[f32]]:
        start, head_dim = layout.offset + head * layout.head_stride, self.config.head_dim
        norm = layout.norm
        load_vector = (
            self.rope.load_pairs
            if apply_rope
            else lambda loader, word: load_head_vector(loader, head_dim, word)
        )
        vectors = [
            load_vector(lambda index, count: self.rows.load_values(row, start + index, count), word)
            for word in self.lane_words
        ]
        if norm:
            weights = [load_vector(norm.weight.load, word) for word in self.lane_words]
            square_sum = subgroup_sum(
                sum([dot_vectors(v, v) for v in vectors]), self.lanes_per_head
            )
            inverse_rms = norm.compute_inverse_rms(square_sum, head_dim)
            vectors = [
                [x * inverse_rms * w for x, w in zip(vector, weight, strict=True)]
                for vector, weight in zip(vectors, weights, strict=True)
            ]
        if apply_rope:
            vectors = [
                self.rope.rotate_pairs(row, word, vector)
                for word, vector in zip(self.lane_words, vectors, strict=True)
            ]
        return vectors
