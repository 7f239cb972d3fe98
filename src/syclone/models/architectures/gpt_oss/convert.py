"""Converts gpt-oss checkpoints to GGUF. Experts that are published in MXFP4 stay in MXFP4."""

import numpy as np

from syclone.formats.hf.gguf_builder import Array, GGUFBuilder, LazyTensor
from syclone.formats.hf.rope import ORIGINAL_CONTEXT_KEY, add_rope, read_rope_parameters
from syclone.models.architectures import conversion
from syclone.models.architectures.base import HFConverter
from syclone.models.architectures.gpt_oss.model import FULL_ATTENTION_PERIOD

_MXFP4_BLOCK_SIZE = 32


def _convert_gpt_oss(builder: GGUFBuilder) -> None:
    config, shape = builder.config, conversion.add_common_keys(builder)
    expert_count, intermediate_size = conversion.add_expert_keys(
        builder, "num_experts_per_tok", "intermediate_size"
    )
    conversion.add_sliding_window(builder, FULL_ATTENTION_PERIOD)
    add_rope(builder, read_rope_parameters(config), shape.head_dim, "yarn", truncate=False)
    for block in conversion.iterate_blocks(builder):
        conversion.add_attention(block, shape, "qkvo")
        block.copy_tensor("attn_sinks.weight", "self_attn.sinks", shape.head_count)
        block.add_norm("post_attention_norm", "post_attention_layernorm")
        block.add_linear("ffn_gate_inp", "mlp.router", expert_count, block.hidden_size, bias=True)
        _add_experts(block, expert_count, intermediate_size)


def _add_experts(block: GGUFBuilder, expert_count: int, intermediate_size: int) -> None:
    """The checkpoint interleaves the gate and up rows; GGUF stores them as separate tensors."""
    hidden_size, fused_shape = block.hidden_size, (expert_count, 2 * intermediate_size)
    gate_up = {
        "weight": _pop_expert_weights(block, "mlp.experts.gate_up_proj", *fused_shape, hidden_size),
        "bias": block.pop_tensor("mlp.experts.gate_up_proj_bias", *fused_shape),
    }
    for suffix, tensor in gate_up.items():
        shape = expert_count, intermediate_size, *tensor.shape[2:]
        gate = tensor.rearrange_values(lambda rows: rows[:, ::2], *shape)
        up = tensor.rearrange_values(lambda rows: rows[:, 1::2], *shape)
        block.add_tensor(f"ffn_gate_exps.{suffix}", gate)
        block.add_tensor(f"ffn_up_exps.{suffix}", up)
    down = _pop_expert_weights(
        block, "mlp.experts.down_proj", expert_count, hidden_size, intermediate_size
    )
    block.add_tensor("ffn_down_exps.weight", down)
    block.copy_tensor("ffn_down_exps.bias", "mlp.experts.down_proj_bias", expert_count, hidden_size)


def _pop_expert_weights(
    block: GGUFBuilder, source: str, expert_count: int, row_count: int, column_count: int
) -> LazyTensor:
    """Return `[expert_count, row_count, column_count]` from MXFP4 blocks or transposed floats."""
    shape = expert_count, row_count, column_count
    if not block.has_tensor(f"{source}_blocks") or column_count % _MXFP4_BLOCK_SIZE:
        transposed = block.pop_tensor(source, expert_count, column_count, row_count)
        return transposed.rearrange_values(lambda values: values.swapaxes(1, 2), *shape)
    grid = expert_count, row_count, column_count // _MXFP4_BLOCK_SIZE
    quants = block.pop_tensor(f"{source}_blocks", *grid, _MXFP4_BLOCK_SIZE // 2, types=("U8",))
    scales = block.pop_tensor(f"{source}_scales", *grid, types=("U8",))
    return LazyTensor("MXFP4", shape, lambda: _repack_mxfp4(quants.read(), scales.read()))


def _repack_mxfp4(quants: Array, scales: Array) -> Array:
    """Byte i of `quants` holds values 2i and 2i + 1. In GGUF: the scale, then i and i + 16."""
    blocks = np.empty((*scales.shape, 1 + _MXFP4_BLOCK_SIZE // 2), np.uint8)
    first, second = np.split(quants, 2, axis=-1)
    blocks[..., 0] = scales
    blocks[..., 1::2] = first & 0x0F | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return blocks


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT_KEY: 4096}
GPT_OSS = HFConverter(
    _convert_gpt_oss,
    defaults={
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
    },
    required_values={
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7,
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
)
