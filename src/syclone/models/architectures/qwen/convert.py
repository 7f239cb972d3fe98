"""Converts Qwen 2, Qwen 2.5 and Qwen 3 checkpoints to GGUF."""

from functools import partial

import numpy as np

from syclone.errors import ModelError
from syclone.formats.hf.gguf_builder import GGUFBuilder, LazyTensor
from syclone.formats.hf.rope import add_rope, read_rope_parameters
from syclone.models.architectures import conversion
from syclone.models.architectures.base import HFConverter
from syclone.models.architectures.conversion import AttentionShape


def add_experts(block: GGUFBuilder, expert_count: int, intermediate_size: int) -> None:
    """Add the router and the experts, which a checkpoint stores either stacked or separately."""
    hidden_size = block.hidden_size
    up_shape, down_shape = (intermediate_size, hidden_size), (hidden_size, intermediate_size)
    block.add_linear("ffn_gate_inp", "mlp.gate", expert_count, hidden_size)
    if block.has_tensor("mlp.experts.gate_up_proj"):
        gate_up = block.pop_tensor(
            "mlp.experts.gate_up_proj", expert_count, 2 * intermediate_size, hidden_size
        )
        gate = gate_up.rearrange_values(lambda w: w[:, :intermediate_size], expert_count, *up_shape)
        up = gate_up.rearrange_values(lambda w: w[:, intermediate_size:], expert_count, *up_shape)
        block.add_tensor("ffn_gate_exps.weight", gate)
        block.add_tensor("ffn_up_exps.weight", up)
        block.copy_tensor(
            "ffn_down_exps.weight", "mlp.experts.down_proj", expert_count, *down_shape
        )
        return
    for projection, shape in {"gate": up_shape, "up": up_shape, "down": down_shape}.items():
        experts = [
            block.pop_tensor(f"mlp.experts.{i}.{projection}_proj.weight", *shape)
            for i in range(expert_count)
        ]
        if len({expert.type for expert in experts}) > 1:
            directory = block.config.path.parent
            raise ModelError(f"{directory}: the experts of {block.hf_prefix}mlp differ in type")
        block.add_tensor(f"ffn_{projection}_exps.weight", _stack_tensors(experts))


def _stack_tensors(tensors: list[LazyTensor]) -> LazyTensor:
    shape = len(tensors), *tensors[0].shape
    return LazyTensor(tensors[0].type, shape, lambda: np.stack([t.read() for t in tensors]))


def _add_keys(builder: GGUFBuilder) -> AttentionShape:
    shape = conversion.add_common_keys(builder)
    add_rope(builder, read_rope_parameters(builder.config), shape.head_dim, "linear", "yarn")
    if builder.config.get_flag("use_sliding_window"):
        conversion.limit_context_to_window(builder)
    return shape


def _convert_dense(builder: GGUFBuilder, biases: str = "", qk_norm: bool = False) -> None:
    shape = _add_keys(builder)
    for block in conversion.iterate_blocks(builder):
        conversion.add_attention(block, shape, biases, qk_norm)
        block.add_norm("ffn_norm", "post_attention_layernorm")
        conversion.add_feed_forward(block, builder.config.get_size("intermediate_size"))


def _convert_qwen2(builder: GGUFBuilder) -> None:
    head_dim = builder.hidden_size // builder.config.get_size("num_attention_heads")
    builder.config.require_values({"head_dim": head_dim})
    _convert_dense(builder, biases="qkv")


def _convert_qwen3_moe(builder: GGUFBuilder) -> None:
    shape = _add_keys(builder)
    sizes = conversion.add_expert_keys(builder, "num_experts_per_tok", "moe_intermediate_size")
    for block in conversion.iterate_blocks(builder):
        conversion.add_attention(block, shape, qk_norm=True)
        block.add_norm("ffn_norm", "post_attention_layernorm")
        add_experts(block, *sizes)


_DEFAULTS: dict[str, object] = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
_REQUIRED_VALUES: dict[str, object] = {"hidden_act": "silu", "attention_bias": False}
QWEN2 = HFConverter(_convert_qwen2, _DEFAULTS, {"hidden_act": "silu"})
QWEN3 = HFConverter(
    partial(_convert_dense, qk_norm=True), _DEFAULTS | {"head_dim": 128}, _REQUIRED_VALUES
)
QWEN3_MOE = HFConverter(
    _convert_qwen3_moe,
    _DEFAULTS | {"num_key_value_heads": 4, "intermediate_size": 6144, "norm_topk_prob": False},
    _REQUIRED_VALUES | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
)
