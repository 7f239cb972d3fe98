"""Builds a gpt-oss model from GGUF."""

from dataclasses import replace

from syclone.graph.parameters import KVCacheSpec
from syclone.models.decoder import DecoderBlock, DecoderModel
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers import Attention, MoELayer, read_attention_config
from syclone.models.rope import read_rope_config

FULL_ATTENTION_PERIOD = 2
"""The default of `attention.sliding_window_pattern`."""


def build_model(reader: GGUFModelReader) -> DecoderModel:
    hidden_size, layer_count = reader.get_int("embedding_length"), reader.get_layer_count()
    full_config = read_attention_config(reader, hidden_size)
    rope = read_rope_config(reader, full_config.head_dim, truncate_yarn_range=False)
    sliding_config = replace(full_config, sliding_window=reader.get_int("attention.sliding_window"))
    pattern = reader.get_layer_pattern(
        "attention.sliding_window_pattern", layer_count, FULL_ATTENTION_PERIOD
    )
    blocks: list[DecoderBlock] = []
    for i, is_sliding in enumerate(pattern):
        prefix, kv_cache = f"blk.{i}", KVCacheSpec(sliding_config if is_sliding else full_config)
        attention = Attention.from_gguf(reader, prefix, hidden_size, kv_cache, rope)
        sinks = reader.read_vector(f"{prefix}.attn_sinks.weight", full_config.query_head_count)
        moe = MoELayer.from_gguf(reader, prefix, hidden_size, "post_attention_norm", "clamped")
        blocks.append((replace(attention, sinks=sinks), moe))
    return DecoderModel.from_gguf(reader, hidden_size, blocks)
