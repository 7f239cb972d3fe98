"""Builds a Gemma 2 or Gemma 3 model from GGUF."""

from dataclasses import replace

from syclone.graph.parameters import KVCacheSpec
from syclone.models.decoder import DecoderBlock, DecoderModel
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers import Attention, FeedForward, read_attention_config
from syclone.models.rope import read_rope_config, read_sliding_window_rope_config

FULL_ATTENTION_PERIODS = {2: 2, 3: 6}
"""The default of `attention.sliding_window_pattern`, by Gemma version."""
GEMMA2_SOFTCAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
"""Defaults. GGUF and config.json use the same key names."""


def is_27b(version: int, layer_count: int) -> bool:
    """Return whether the attention scale uses `hidden_size / head_count` instead of `head_dim`.

    Only the 27B models do. GGUF has no key for it, so engines identify them by layer count.
    """
    return layer_count == {2: 46, 3: 62}[version]


def build_model(reader: GGUFModelReader, version: int) -> DecoderModel:
    hidden_size, layer_count = reader.get_int("embedding_length"), reader.get_layer_count()
    if version == 3:
        _apply_gemma3_compatibility(reader)
    config = read_attention_config(reader, hidden_size)
    if is_27b(version, layer_count):
        scale = reader.get_float("attention.scale", (hidden_size / config.query_head_count) ** -0.5)
        config = replace(config, scale=scale)
    full_rope = sliding_rope = read_rope_config(reader, config.head_dim)
    if version == 2:
        attention_softcap, softcap = (reader.get_float(*item) for item in GEMMA2_SOFTCAPS.items())
        config = replace(config, softcap=attention_softcap)
        window = reader.get_int("attention.sliding_window", 4096)
    else:
        window = int(reader.get_float_or_zero("attention.sliding_window"))
        softcap = reader.get_float_or_zero("final_logit_softcapping")
        if window:
            sliding_rope = read_sliding_window_rope_config(reader, config.head_dim)
    pattern = reader.get_layer_pattern(
        "attention.sliding_window_pattern", layer_count, FULL_ATTENTION_PERIODS[version]
    )
    blocks: list[DecoderBlock] = []
    for i, is_sliding in enumerate(pattern):
        prefix = f"blk.{i}"
        kv_cache = KVCacheSpec(replace(config, sliding_window=window * is_sliding))
        rope = sliding_rope if is_sliding else full_rope
        attention = Attention.from_gguf(
            reader, prefix, hidden_size, kv_cache, rope, qk_norm=version == 3, post_norm=True
        )
        ffn = FeedForward.from_gguf(reader, prefix, hidden_size, None, "gelu", post_norm=True)
        blocks.append((attention, ffn))
    return DecoderModel.from_gguf(
        reader, hidden_size, blocks, embedding_scale=hidden_size**0.5, logit_softcap=softcap
    )


def _apply_gemma3_compatibility(reader: GGUFModelReader) -> None:
    """Accept files from other converters, which include the vision tower or rename or omit keys."""
    reader.ignore_key_prefixes("vision.", "mm.")
    reader.ignore_tensor_prefixes("v.", "mm.")
    reader.set_default("attention.layer_norm_rms_epsilon", 1e-6)
    reader.set_default("rope.freq_base", reader.get_float("rope.global.freq_base", 1e6))
    reader.set_default("rope.freq_base_swa", reader.get_float("rope.local.freq_base", 1e4))
    if any(map(reader.get_float_or_zero, ("mm.tokens_per_image", "vision.block_count"))):
        reader.set_default("rope.scaling.factor", 8.0)  # All multimodal models use this factor.
