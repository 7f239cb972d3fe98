"""Causal self-attention, with the options that the supported architectures need."""

from dataclasses import dataclass
from typing import Self

from syclone.graph.builder import GraphBuilder
from syclone.graph.parameters import KVCacheSpec, Linear, RmsNorm, RopeConfig, Vector
from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.attention.qkv import ProjectionLayout, QKVProjections
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import Prologue
from syclone.kernels.elementwise.gating import GatePrologue, OddSegmentsPrologue
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers.resources import LayerResources

MAX_HEAD_DIM = 512


def read_attention_config(
    reader: GGUFModelReader,
    hidden_size: int,
    kv_head_count: int | None = None,
    key_suffix: str = "",
) -> AttentionConfig:
    """Read the head counts and the head size, whose GGUF keys end in `key_suffix`."""
    head_count = reader.get_int("attention.head_count")
    kv_head_count = kv_head_count or reader.get_int("attention.head_count_kv", head_count)
    head_dim = reader.get_int(
        f"attention.key_length{key_suffix}", max(1, hidden_size // head_count)
    )
    reader.require_value(f"attention.value_length{key_suffix}", head_dim)
    if head_count % kv_head_count:
        reader.raise_error(f"{head_count} query heads cannot share {kv_head_count} KV heads evenly")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        reader.raise_error(f"the head size {head_dim} must be even and at most {MAX_HEAD_DIM}")
    scale = reader.get_float("attention.scale", head_dim**-0.5)
    return AttentionConfig(head_count, kv_head_count, head_dim, scale)


@dataclass(frozen=True)
class Attention:
    """`qkv` projects to queries, keys and values.

    If it has no values, the keys serve as both. If it has no keys either, `kv_cache` is written by
    an earlier layer.
    """

    norm: RmsNorm
    qkv: Linear
    rope: RopeConfig
    kv_cache: KVCacheSpec
    output: Linear
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None
    value_norm: RmsNorm | None = None
    gated: bool = False
    """Whether each query head is followed by a sigmoid gate for that head's output."""
    sinks: Vector | None = None
    post_norm: RmsNorm | None = None

    @classmethod
    def from_gguf(
        cls,
        reader: GGUFModelReader,
        prefix: str,
        hidden_size: int,
        kv_cache: KVCacheSpec,
        rope: RopeConfig,
        *,
        projections: str = "qkv",
        qk_norm: bool = False,
        gated: bool = False,
        post_norm: bool = False,
    ) -> Self:
        """Read the tensors `{prefix}.attn_*`. `projections` is "qkv", "qk" or "q"."""
        config = kv_cache.config
        if gated and config.head_dim % VECTOR_WIDTH:
            reader.raise_error(
                f"the head size {config.head_dim} is not a multiple of {VECTOR_WIDTH}"
            )
        query_size = config.query_head_count * config.head_dim
        kv_size = config.kv_head_count * config.head_dim
        query_rows = 2 * query_size if gated else query_size
        tensors = [(f"{prefix}.attn_{x}", query_rows if x == "q" else kv_size) for x in projections]
        if "k" in projections and reader.has_tensor(f"{prefix}.attn_qkv.weight"):
            tensors = [(f"{prefix}.attn_qkv", query_rows + 2 * kv_size)]
        query_norm, key_norm = (
            reader.read_rms_norm(f"{prefix}.attn_{x}_norm", config.head_dim)
            if qk_norm and x in projections
            else None
            for x in "qk"
        )
        post_norm_name = f"{prefix}.post_attention_norm"
        return cls(
            reader.read_rms_norm(f"{prefix}.attn_norm", hidden_size),
            reader.read_linear(hidden_size, *tensors),
            rope,
            kv_cache,
            reader.read_linear(query_size, (f"{prefix}.attn_output", hidden_size)),
            query_norm,
            key_norm,
            gated=gated,
            post_norm=reader.read_rms_norm(post_norm_name, hidden_size) if post_norm else None,
        )

    def get_resources(self) -> LayerResources:
        return LayerResources((self.qkv, self.output), kv_cache=self.kv_cache, rope=self.rope)

    def build_graph(self, graph: GraphBuilder) -> None:
        config = self.kv_cache.config
        rope_table = graph.get_rope_table(self.rope, config)
        projected = graph.apply_linear(graph.read_residual(self.norm), self.qkv)
        query_stride = 2 * config.head_dim if self.gated else config.head_dim
        queries = ProjectionLayout(0, query_stride, graph.bind_rms_norm(self.query_norm))
        keys = values = None
        key_offset = config.query_head_count * query_stride
        if projected.width > key_offset:
            keys = ProjectionLayout(key_offset, config.head_dim, graph.bind_rms_norm(self.key_norm))
            value_offset = projected.width - config.kv_head_count * config.head_dim
            values = ProjectionLayout(
                value_offset, config.head_dim, graph.bind_rms_norm(self.value_norm)
            )
        qkv = QKVProjections(projected, config, rope_table, queries, keys, values)
        out: Prologue = graph.apply_causal_attention(qkv, self.kv_cache, self.sinks)
        if self.gated:
            out = GatePrologue(
                "sigmoid",
                OddSegmentsPrologue(projected.slice_columns(0, key_offset), config.head_dim),
                out,
            )
        graph.add_linear_to_residual(MatmulInput(out), self.output, self.post_norm)
