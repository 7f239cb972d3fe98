"""Builds a Gemma 4 model from GGUF."""

from dataclasses import replace

import numpy as np

from syclone.graph.parameters import KVCacheSpec, RmsNorm, Vector
from syclone.models.architectures.gemma4.layers import (
    DenseMoEBlock,
    PerLayerEmbedding,
    PerLayerInputGate,
)
from syclone.models.decoder import DecoderBlock, DecoderModel
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers import Attention, FeedForward, read_attention_config
from syclone.models.rope import read_rope_config, read_sliding_window_rope_config

FULL_ATTENTION_PERIOD = 6
"""The default of `attention.sliding_window_pattern`."""


def build_model(reader: GGUFModelReader) -> DecoderModel:
    # A layer is a MoE layer if it has expert tensors, regardless of these keys.
    reader.ignore_keys("expert_count", "expert_used_count", "expert_feed_forward_length")
    hidden_size, layer_count = reader.get_int("embedding_length"), reader.get_layer_count()
    attention_layers = _read_attention_layers(reader, hidden_size, layer_count)
    intermediate_sizes = reader.get_layer_ints("feed_forward_length", layer_count)
    input_size = int(reader.get_float_or_zero("embedding_length_per_layer_input"))
    blocks: list[DecoderBlock] = []
    for i, attention in enumerate(attention_layers):
        prefix = f"blk.{i}"
        scale_name = f"{prefix}.layer_output_scale.weight"
        output_scale = reader.read_vector(scale_name, 1) if reader.has_tensor(scale_name) else None
        dense = FeedForward.from_gguf(
            reader, prefix, hidden_size, intermediate_sizes[i], "gelu", post_norm=True
        )
        # The block's last layer applies the output scale.
        dense = replace(dense, output_scale=None if input_size else output_scale)
        is_moe = reader.has_tensor(f"{prefix}.ffn_gate_inp.weight")
        ffn = DenseMoEBlock.from_gguf(reader, prefix, dense) if is_moe else dense
        block: DecoderBlock = attention, ffn
        if input_size:
            columns = range(i * input_size, (i + 1) * input_size)
            gate = PerLayerInputGate.from_gguf(reader, prefix, hidden_size, columns, output_scale)
            block += (gate,)
        blocks.append(block)
    model = DecoderModel.from_gguf(
        reader,
        hidden_size,
        blocks,
        embedding_scale=hidden_size**0.5,
        logit_softcap=reader.get_float_or_zero("final_logit_softcapping"),
        per_layer_input_size=layer_count * input_size,
    )
    if input_size:
        blocks[0] = (PerLayerEmbedding.from_gguf(reader, model, input_size), *blocks[0])
    return replace(model, blocks=tuple(blocks))


def _read_attention_layers(
    reader: GGUFModelReader, hidden_size: int, layer_count: int
) -> list[Attention]:
    """Read each block's attention.

    The last `attention.shared_kv_layers` layers have no KV cache of their own. Each reuses that of
    the last earlier layer of the same type, sliding or full.
    """
    pattern = reader.get_layer_pattern(
        "attention.sliding_window_pattern", layer_count, FULL_ATTENTION_PERIOD
    )
    window = reader.get_int("attention.sliding_window")
    kv_head_counts = reader.get_layer_ints("attention.head_count_kv", layer_count)
    full_rope = read_rope_config(reader, read_attention_config(reader, hidden_size, 1).head_dim)
    sliding_rope = read_sliding_window_rope_config(
        reader, read_attention_config(reader, hidden_size, 1, "_swa").head_dim
    )
    kv_layer_count = layer_count - int(reader.get_float_or_zero("attention.shared_kv_layers"))
    layers: list[Attention] = []
    kv_caches: dict[bool, KVCacheSpec] = {}
    for i, is_sliding in enumerate(pattern):
        config = read_attention_config(
            reader, hidden_size, kv_head_counts[i], "_swa" if is_sliding else ""
        )
        config = replace(config, scale=1.0, sliding_window=window * is_sliding)
        prefix, projections = f"blk.{i}", "q"
        if i < kv_layer_count:
            kv_caches[is_sliding] = KVCacheSpec(config)
            projections = "qkv" if reader.has_tensor(f"{prefix}.attn_v.weight") else "qk"
        elif is_sliding not in kv_caches or kv_caches[is_sliding].config != config:
            reader.raise_error(
                f"layer {i} shares a KV cache, but no earlier layer has the same shape"
            )
        else:
            reader.ignore_tensor_prefixes(f"{prefix}.attn_k", f"{prefix}.attn_v")
        attention = Attention.from_gguf(
            reader,
            prefix,
            hidden_size,
            kv_caches[is_sliding],
            sliding_rope if is_sliding else full_rope,
            projections=projections,
            qk_norm=True,
            post_norm=True,
        )
        value_norm = RmsNorm(Vector(np.ones(config.head_dim, np.float32)), attention.norm.epsilon)
        layers.append(replace(attention, value_norm=value_norm))
    return layers
