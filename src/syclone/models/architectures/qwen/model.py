"""Builds a Qwen 2 or Qwen 3 model from GGUF."""

from syclone.graph.parameters import KVCacheSpec
from syclone.models.decoder import DecoderBlock, DecoderModel
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers import Attention, FeedForward, MoELayer, read_attention_config
from syclone.models.rope import read_rope_config


def build_model(
    reader: GGUFModelReader, qk_norm: bool = False, is_moe: bool = False
) -> DecoderModel:
    # Early converters set it, but no Qwen model uses it.
    reader.ignore_keys("use_parallel_residual")
    hidden_size = reader.get_int("embedding_length")
    config = read_attention_config(reader, hidden_size)
    rope = read_rope_config(reader, config.head_dim)
    blocks: list[DecoderBlock] = [
        (
            Attention.from_gguf(
                reader, prefix, hidden_size, KVCacheSpec(config), rope, qk_norm=qk_norm
            ),
            MoELayer.from_gguf(reader, prefix, hidden_size, "ffn_norm")
            if is_moe
            else FeedForward.from_gguf(reader, prefix, hidden_size),
        )
        for prefix in (f"blk.{i}" for i in range(reader.get_layer_count()))
    ]
    return DecoderModel.from_gguf(reader, hidden_size, blocks)
