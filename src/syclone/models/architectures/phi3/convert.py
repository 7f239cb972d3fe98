"""Converts Phi-3 checkpoints to GGUF. Fused tensors stay fused."""

from syclone.formats.hf.gguf_builder import GGUFBuilder
from syclone.formats.hf.rope import (
    ORIGINAL_CONTEXT_KEY,
    add_rope,
    get_rotary_dim,
    read_rope_parameters,
)
from syclone.models.architectures import conversion
from syclone.models.architectures.base import HFConverter


def _convert_phi3(builder: GGUFBuilder) -> None:
    config, shape = builder.config, conversion.add_common_keys(builder)
    hidden_size, intermediate_size = builder.hidden_size, config.get_size("intermediate_size")
    config.require_values({"head_dim": hidden_size // shape.head_count})
    qkv_size = hidden_size + 2 * shape.kv_size
    for block in conversion.iterate_blocks(builder):
        block.add_norm("attn_norm", "input_layernorm")
        block.add_linear("attn_qkv", "self_attn.qkv_proj", qkv_size, hidden_size)
        block.add_linear("attn_output", "self_attn.o_proj", hidden_size, hidden_size)
        block.add_norm("ffn_norm", "post_attention_layernorm")
        block.add_linear("ffn_up", "mlp.gate_up_proj", 2 * intermediate_size, hidden_size)
        block.add_linear("ffn_down", "mlp.down_proj", hidden_size, intermediate_size)

    rope = read_rope_parameters(config)
    if rope.values["rope_type"] in ("su", "yarn"):  # this family's earlier names for LongRoPE
        rope.values["rope_type"] = "longrope"
    add_rope(builder, rope, shape.head_dim, "longrope", allow_partial=True)
    builder.keys["rope.dimension_count"] = get_rotary_dim(rope, shape.head_dim)
    builder.keys["rope.scaling.original_context_length"] = rope.get_size(ORIGINAL_CONTEXT_KEY)
    builder.keys["attention.sliding_window"] = config.get_size_or_zero("sliding_window")


PHI3 = HFConverter(
    _convert_phi3,
    {"max_position_embeddings": 4096, ORIGINAL_CONTEXT_KEY: 4096, "rms_norm_eps": 1e-5},
    {"hidden_act": "silu"},
)
