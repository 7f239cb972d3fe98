"""Builds a Phi-3 model from GGUF."""

from dataclasses import replace

from syclone.graph.parameters import KVCacheSpec
from syclone.models.decoder import DecoderBlock, DecoderModel
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers import Attention, FeedForward, read_attention_config
from syclone.models.rope import read_rope_config


def build_model(reader: GGUFModelReader) -> DecoderModel:
    hidden_size = reader.get_int("embedding_length")
    window = int(reader.get_float_or_zero("attention.sliding_window"))
    config = replace(read_attention_config(reader, hidden_size), sliding_window=window)
    rope = read_rope_config(reader, config.head_dim)
    blocks: list[DecoderBlock] = [
        (
            Attention.from_gguf(reader, f"blk.{i}", hidden_size, KVCacheSpec(config), rope),
            FeedForward.from_gguf(reader, f"blk.{i}", hidden_size),
        )
        for i in range(reader.get_layer_count())
    ]
    return DecoderModel.from_gguf(reader, hidden_size, blocks)
