"""Builds a Qwen 3.5 model from GGUF."""

from syclone.graph.parameters import KVCacheSpec
from syclone.models.decoder import DecoderBlock, DecoderModel
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers import Attention, DeltaNet, FeedForward, MoELayer, read_attention_config
from syclone.models.rope import read_rope_config

FULL_ATTENTION_PERIOD = 4
"""The default of `full_attention_interval`."""
_FFN_NORM = "post_attention_norm"


def build_model(reader: GGUFModelReader, is_moe: bool = False) -> DecoderModel:
    # For text, all M-RoPE sections share one position.
    reader.ignore_keys("rope.dimension_sections")
    hidden_size, layer_count = reader.get_int("embedding_length"), reader.get_layer_count()
    config = read_attention_config(reader, hidden_size)
    rope = read_rope_config(reader, config.head_dim)
    is_recurrent = reader.get_layer_pattern(
        "attention.recurrent_layers", layer_count, FULL_ATTENTION_PERIOD, "full_attention_interval"
    )
    blocks: list[DecoderBlock] = [
        (
            DeltaNet.from_gguf(reader, prefix, hidden_size)
            if is_recurrent[i]
            else Attention.from_gguf(
                reader, prefix, hidden_size, KVCacheSpec(config), rope, qk_norm=True, gated=True
            ),
            MoELayer.from_gguf(reader, prefix, hidden_size, _FFN_NORM, has_shared_expert=True)
            if is_moe
            else FeedForward.from_gguf(reader, prefix, hidden_size, norm_name=_FFN_NORM),
        )
        for i, prefix in enumerate(f"blk.{i}" for i in range(layer_count))
    ]
    return DecoderModel.from_gguf(reader, hidden_size, blocks)
