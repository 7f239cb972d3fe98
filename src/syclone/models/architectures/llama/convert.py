"""Converts Llama and Mistral checkpoints to GGUF."""

from syclone.formats.hf.gguf_builder import Array, GGUFBuilder
from syclone.formats.hf.rope import add_rope, read_rope_parameters
from syclone.models.architectures import conversion
from syclone.models.architectures.base import HFConverter


def _convert_llama(builder: GGUFBuilder) -> None:
    config, shape = builder.config, conversion.add_common_keys(builder)
    head_dim = shape.head_dim
    builder.keys["vocab_size"] = config.get_size("vocab_size")
    builder.keys["attention.key_length"] = builder.keys["attention.value_length"] = head_dim
    builder.keys["rope.dimension_count"] = head_dim

    def interleave_rope_pairs(rows: Array) -> Array:
        """`transformers` pairs a head's rows i and i + head_dim / 2; GGUF pairs 2i and 2i + 1."""
        return rows.reshape(len(rows) // head_dim, 2, head_dim // 2, -1).swapaxes(1, 2)

    for block in conversion.iterate_blocks(builder):
        biases = "qkvo" if config.get_flag("attention_bias") else ""
        conversion.add_attention(block, shape, biases, permute_qk=interleave_rope_pairs)
        block.add_norm("ffn_norm", "post_attention_layernorm")
        intermediate_size = config.get_size("intermediate_size")
        conversion.add_feed_forward(block, intermediate_size, config.get_flag("mlp_bias"))
    add_rope(builder, read_rope_parameters(config), head_dim, "linear", "yarn", "llama3")


def _convert_mistral(builder: GGUFBuilder) -> None:
    _convert_llama(builder)
    conversion.limit_context_to_window(builder)


_REQUIRED_VALUES: dict[str, object] = {"hidden_act": "silu", "rope_interleaved": False}
LLAMA = HFConverter(_convert_llama, {"max_position_embeddings": 2048}, _REQUIRED_VALUES)
MISTRAL = HFConverter(
    _convert_mistral,
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    _REQUIRED_VALUES,
)
