"""Builds a Llama model from GGUF."""

from syclone.models.layers import Attention, FeedForward, read_heads
from syclone.models.network import Block, Network
from syclone.models.parameters import Memory
from syclone.models.reader import Reader
from syclone.models.rotation import read_rotation


def build_model(reader: Reader) -> Network:
    for key in ("expert_count", "expert_used_count"):
        reader.require(key, 0)
    hidden_size = reader.count("embedding_length")
    config = read_heads(reader, hidden_size)
    rope = read_rotation(reader, config.size, halves=False)
    blocks: list[Block] = [
        (
            Attention.read(reader, f"blk.{i}", hidden_size, Memory(config), rope),
            FeedForward.read(reader, f"blk.{i}", hidden_size),
        )
        for i in range(reader.get_layer_count())
    ]
    return Network.read(reader, hidden_size, blocks)
