"""Converts Qwen 3.5 checkpoints to GGUF, with their multi-token prediction (MTP) layers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from syclone.formats.hf.gguf_builder import Array, GGUFBuilder
from syclone.formats.hf.rope import add_rope, get_rotary_dim, read_rope_parameters
from syclone.models.architectures import conversion
from syclone.models.architectures.base import HFConverter
from syclone.models.architectures.conversion import AttentionShape
from syclone.models.architectures.qwen.convert import add_experts
from syclone.models.architectures.qwen35.model import FULL_ATTENTION_PERIOD


def _convert_qwen35(builder: GGUFBuilder, add_ffn: Callable[[GGUFBuilder], None]) -> None:
    config, shape = builder.config, conversion.add_common_keys(builder)
    period = config.get_size("full_attention_interval", FULL_ATTENTION_PERIOD)
    is_recurrent = conversion.get_layer_pattern(config, "linear_attention", period)
    _add_ssm_keys(builder)
    for index, block in enumerate(conversion.iterate_blocks(builder)):
        block.add_norm("attn_norm", "input_layernorm")
        if is_recurrent[index]:
            _add_delta_net(block)
        else:
            _add_gated_attention(block, shape)
        add_ffn(block)

    # MTP layers follow the model's own layers, and do not affect its logits.
    layer_count, mtp_count = len(is_recurrent), 0
    while builder.has_tensor(f"mtp.layers.{mtp_count}.input_layernorm.weight"):
        block = builder.select_block(layer_count + mtp_count, f"mtp.layers.{mtp_count}.")
        block.add_norm("attn_norm", "input_layernorm")
        _add_gated_attention(block, shape)
        add_ffn(block)
        mtp_count += 1
    if mtp_count:
        _add_mtp_projection_and_norms(builder.select_block(layer_count, "mtp."))
        builder.keys["block_count"] += mtp_count
        builder.keys["nextn_predict_layers"] = mtp_count
    builder.keys["attention.recurrent_layers"] = is_recurrent + [False] * mtp_count
    builder.keys["full_attention_interval"] = period
    _add_mrope(builder, shape.head_dim)


def _add_ssm_keys(builder: GGUFBuilder) -> None:
    config = builder.config
    key_head_count = config.get_size("linear_num_key_heads")
    value_head_count = config.get_size("linear_num_value_heads")
    head_dim = config.get_size("linear_key_head_dim")
    config.require_values({"linear_value_head_dim": head_dim})
    if value_head_count % key_head_count:
        raise config.make_error("linear_num_value_heads")
    builder.keys.update({
        "ssm.conv_kernel": config.get_size("linear_conv_kernel_dim"),
        "ssm.state_size": head_dim,
        "ssm.group_count": key_head_count,
        "ssm.time_step_rank": value_head_count,
        "ssm.inner_size": value_head_count * head_dim,
    })  # fmt: skip


def _add_mrope(builder: GGUFBuilder, head_dim: int) -> None:
    rope = read_rope_parameters(builder.config)
    # The sections divide the rotary pairs among an image's axes. Text has one position for all.
    with_sections = rope.apply_defaults({"mrope_section": [11, 11, 10]})
    sections = with_sections.get_positive_floats("mrope_section", 3)
    for key in ("mrope_section", "mrope_interleaved"):
        rope.values.pop(key, None)
    add_rope(builder, rope, head_dim, "linear", "yarn", allow_partial=True)
    builder.keys["rope.dimension_sections"] = [int(min(n, head_dim)) for n in sections] + [0]
    builder.keys["rope.dimension_count"] = get_rotary_dim(rope, head_dim)


def _add_gated_attention(block: GGUFBuilder, shape: AttentionShape) -> None:
    """In `attn_q`, each head's query rows are followed by its gate rows."""
    hidden_size = block.hidden_size
    block.add_linear("attn_q", "self_attn.q_proj", 2 * shape.query_size, hidden_size)
    block.add_linear("attn_k", "self_attn.k_proj", shape.kv_size, hidden_size)
    block.add_linear("attn_v", "self_attn.v_proj", shape.kv_size, hidden_size)
    conversion.add_qk_norms(block, shape)
    block.add_linear("attn_output", "self_attn.o_proj", hidden_size, shape.query_size)


def _add_delta_net(block: GGUFBuilder) -> None:
    keys, hidden_size = block.keys, block.hidden_size
    key_head_count, value_head_count = keys["ssm.group_count"], keys["ssm.time_step_rank"]
    head_dim, kernel_size = keys["ssm.state_size"], keys["ssm.conv_kernel"]
    value_size, group_size = keys["ssm.inner_size"], value_head_count // key_head_count
    qkv_size = 2 * key_head_count * head_dim + value_size

    def permute_heads(rows: Array) -> Array:
        """Value head i uses key head i // group_size in HF, and i % key_head_count in GGUF."""
        return rows.reshape(key_head_count, group_size, -1).swapaxes(0, 1).reshape(rows.shape)

    def permute_qkv(rows: Array) -> Array:
        return np.concatenate([rows[:-value_size], permute_heads(rows[-value_size:])])

    for name, source, row_count, permute in (
        ("attn_qkv", "in_proj_qkv", qkv_size, permute_qkv),
        ("attn_gate", "in_proj_z", value_size, permute_heads),
        ("ssm_alpha", "in_proj_a", value_head_count, permute_heads),
        ("ssm_beta", "in_proj_b", value_head_count, permute_heads),
    ):
        block.add_linear(name, f"linear_attn.{source}", row_count, hidden_size, permute=permute)
    conv = block.pop_tensor("linear_attn.conv1d.weight", qkv_size, 1, kernel_size)
    block.add_tensor("ssm_conv1d.weight", conv.rearrange_values(permute_qkv, qkv_size, kernel_size))
    dt_bias = block.pop_tensor("linear_attn.dt_bias", value_head_count)
    block.add_tensor("ssm_dt.bias", dt_bias.rearrange_values(permute_heads))
    a_log = block.pop_tensor("linear_attn.A_log", value_head_count)
    block.add_tensor("ssm_a", a_log.map_values(lambda values: -np.exp(permute_heads(values))))
    # This is the only norm that is stored without `norm_offset`.
    block.copy_tensor("ssm_norm.weight", "linear_attn.norm.weight", head_dim)
    block.add_linear(
        "ssm_out",
        "linear_attn.out_proj",
        hidden_size,
        value_size,
        permute=lambda weight: permute_heads(weight.T).T,
    )


def _add_dense_ffn(block: GGUFBuilder) -> None:
    block.add_norm("post_attention_norm", "post_attention_layernorm")
    conversion.add_feed_forward(block, block.config.get_size("intermediate_size"))


def _add_moe_ffn(block: GGUFBuilder) -> None:
    block.add_norm("post_attention_norm", "post_attention_layernorm")
    sizes = conversion.add_expert_keys(block, "num_experts_per_tok", "moe_intermediate_size")
    add_experts(block, *sizes)
    shared_size = block.config.get_size("shared_expert_intermediate_size")
    block.keys["expert_shared_feed_forward_length"] = shared_size
    block.add_linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, block.hidden_size)
    conversion.add_feed_forward(block, shared_size, source="mlp.shared_expert", suffix="_shexp")


def _add_mtp_projection_and_norms(block: GGUFBuilder) -> None:
    block.add_linear("nextn.eh_proj", "fc", block.hidden_size, 2 * block.hidden_size)
    block.add_norm("nextn.enorm", "pre_fc_norm_embedding")
    block.add_norm("nextn.hnorm", "pre_fc_norm_hidden")
    block.add_norm("nextn.shared_head_norm", "norm")


_DEFAULTS: dict[str, object] = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_REQUIRED_VALUES: dict[str, object] = {"hidden_act": "silu", "attention_bias": False}
QWEN35 = HFConverter(
    partial(_convert_qwen35, add_ffn=_add_dense_ffn), _DEFAULTS, _REQUIRED_VALUES, norm_offset=1
)
QWEN35_MOE = HFConverter(
    partial(_convert_qwen35, add_ffn=_add_moe_ffn), _DEFAULTS, _REQUIRED_VALUES, norm_offset=1
)
