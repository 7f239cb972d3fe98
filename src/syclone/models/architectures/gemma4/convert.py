"""Converts Gemma 4 checkpoints to GGUF."""

from dataclasses import replace

from syclone.formats.hf.config import HFConfig
from syclone.formats.hf.gguf_builder import GGUFBuilder
from syclone.formats.hf.rope import add_rope, add_sliding_rope, read_rope_parameters
from syclone.models.architectures import conversion
from syclone.models.architectures.base import HFConverter
from syclone.models.architectures.conversion import AttentionShape
from syclone.models.architectures.gemma import convert as gemma
from syclone.models.architectures.gemma4.model import FULL_ATTENTION_PERIOD


def _convert_gemma4(builder: GGUFBuilder) -> None:
    config, keys = builder.config, builder.keys
    sliding_shape = conversion.add_common_keys(builder)
    pattern = conversion.get_layer_pattern(config, "sliding_attention", FULL_ATTENTION_PERIOD)
    pattern[-1] = False  # The last layer always uses full attention.
    layer_count = len(pattern)
    full_shape = _get_full_attention_shape(config, pattern)
    shapes = [sliding_shape if is_sliding else full_shape for is_sliding in pattern]
    kv_layer_count = _get_kv_layer_count(config, pattern)
    intermediate_size = config.get_size("intermediate_size")
    is_double_wide = config.get_flag("use_double_wide_mlp")
    intermediate_sizes = [
        intermediate_size * (2 if i >= kv_layer_count and is_double_wide else 1)
        for i in range(layer_count)
    ]
    input_size = config.get_size_or_zero("hidden_size_per_layer_input")
    if input_size:
        _add_per_layer_embedding(builder, input_size, layer_count)
    for i, block in enumerate(conversion.iterate_blocks(builder)):
        has_v_projection = pattern[i] or not config.get_flag("attention_k_eq_v")
        _add_attention(block, shapes[i], i < kv_layer_count, has_v_projection)
        gemma.add_normed_feed_forward(block, intermediate_sizes[i])
        if config.get_flag("enable_moe_block"):
            _add_experts(block)
        if input_size:
            block.add_linear("inp_gate", "per_layer_input_gate", input_size, block.hidden_size)
            block.add_linear("proj", "per_layer_projection", block.hidden_size, input_size)
            block.add_norm("post_norm", "post_per_layer_input_norm")
        block.copy_tensor("layer_output_scale.weight", "layer_scalar", 1)

    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys[key], keys[f"{key}_swa"] = full_shape.head_dim, sliding_shape.head_dim
    if full_shape.kv_head_count != sliding_shape.kv_head_count:
        keys["attention.head_count_kv"] = [shape.kv_head_count for shape in shapes]
    if is_double_wide:
        keys["feed_forward_length"] = intermediate_sizes
    keys["attention.sliding_window"] = config.get_size("sliding_window")
    keys["attention.sliding_window_pattern"] = pattern
    keys["attention.shared_kv_layers"] = layer_count - kv_layer_count
    keys["embedding_length_per_layer_input"] = input_size
    gemma.add_final_softcap(builder)
    rope = read_rope_parameters(config, "full_attention")
    rope.require_values({"rope_type": "proportional"})
    add_rope(builder, rope, full_shape.head_dim, "proportional", allow_partial=True)
    add_sliding_rope(builder)


def _get_full_attention_shape(config: HFConfig, pattern: list[bool]) -> AttentionShape:
    """Read `global_head_dim` or the newer `per_layer_config`. `pattern` marks sliding layers."""
    overrides = {"head_dim": config.get_size("global_head_dim", 512)}
    if config.get_flag("attention_k_eq_v") and config.has_key("num_global_key_value_heads"):
        overrides["num_key_value_heads"] = config.get_size("num_global_key_value_heads")
    if "per_layer_config" in config.values:
        section = config.get_section("per_layer_config")
        layers = {int(i): section.get_section(i).values for i in section.values if i.isdecimal()}
        overrides = layers.get(len(pattern) - 1, {})
        if overrides.keys() - {"head_dim", "num_key_value_heads"} or any(
            layers.get(index, {}) != ({} if is_sliding else overrides)
            for index, is_sliding in enumerate(pattern)
        ):
            raise config.make_error("per_layer_config")
    return AttentionShape.from_config(HFConfig(config.path, config.values | overrides))


def _get_kv_layer_count(config: HFConfig, pattern: list[bool]) -> int:
    """Return how many layers have their own KV cache. `pattern` marks sliding layers.

    llama.cpp gives the other layers the caches of the last two, which must be sliding, then full.
    """
    count = len(pattern) - config.get_size_or_zero("num_kv_shared_layers")
    if count < len(pattern) and (count < 2 or pattern[count - 2 : count] != [True, False]):
        raise config.make_error("num_kv_shared_layers")
    return count


def _add_attention(
    block: GGUFBuilder, shape: AttentionShape, has_kv_cache: bool, has_v_projection: bool
) -> None:
    """Published files keep the unused K and V projections of layers that share a KV cache."""
    hidden_size = block.hidden_size
    block.add_norm("attn_norm", "input_layernorm")
    block.add_linear("attn_q", "self_attn.q_proj", shape.query_size, hidden_size)
    block.add_norm("attn_q_norm", "self_attn.q_norm", shape.head_dim)
    if has_kv_cache or block.has_tensor("self_attn.k_proj.weight"):
        block.add_linear("attn_k", "self_attn.k_proj", shape.kv_size, hidden_size)
        block.add_norm("attn_k_norm", "self_attn.k_norm", shape.head_dim)
        if has_v_projection:
            block.add_linear("attn_v", "self_attn.v_proj", shape.kv_size, hidden_size)
    block.add_linear("attn_output", "self_attn.o_proj", hidden_size, shape.query_size)


def _add_experts(block: GGUFBuilder) -> None:
    hidden_size = block.hidden_size
    expert_count, intermediate_size = conversion.add_expert_keys(
        block, "top_k_experts", "moe_intermediate_size"
    )
    gate_up_shape = expert_count, 2 * intermediate_size, hidden_size
    down_shape = expert_count, hidden_size, intermediate_size
    block.add_norm("post_ffw_norm_1", "post_feedforward_layernorm_1")
    block.copy_tensor("ffn_gate_inp.scale", "router.scale", hidden_size)
    block.add_linear("ffn_gate_inp", "router.proj", expert_count, hidden_size)
    block.add_norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")
    block.copy_tensor("ffn_gate_up_exps.weight", "experts.gate_up_proj", *gate_up_shape)
    block.copy_tensor("ffn_down_exps.weight", "experts.down_proj", *down_shape)
    block.copy_tensor("ffn_down_exps.scale", "router.per_expert_scale", expert_count)
    block.add_norm("post_ffw_norm_2", "post_feedforward_layernorm_2")


def _add_per_layer_embedding(builder: GGUFBuilder, input_size: int, layer_count: int) -> None:
    vocab_size, total_size = builder.config.get_size("vocab_size"), input_size * layer_count
    builder.add_linear(
        "per_layer_token_embd", "model.embed_tokens_per_layer", vocab_size, total_size
    )
    builder.add_linear(
        "per_layer_model_proj", "model.per_layer_model_projection", total_size, builder.hidden_size
    )
    builder.add_norm("per_layer_proj_norm", "model.per_layer_projection_norm", input_size)


_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_DEFAULTS = gemma.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "rope_parameters": {"full_attention": _ROPE},
}
GEMMA4 = HFConverter(
    _convert_gemma4,
    _DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    gemma.REQUIRED_VALUES | {"use_bidirectional_attention": "vision"},
)
GEMMA4_UNIFIED = replace(
    GEMMA4, defaults=_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144}
)
