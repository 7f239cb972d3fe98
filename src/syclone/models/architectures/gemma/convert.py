"""Converts Gemma 2 and Gemma 3 checkpoints to GGUF."""

from syclone.formats.hf.gguf_builder import GGUFBuilder
from syclone.formats.hf.rope import add_rope, add_sliding_rope, read_rope_parameters
from syclone.models.architectures import conversion
from syclone.models.architectures.base import HFConverter
from syclone.models.architectures.conversion import AttentionShape
from syclone.models.architectures.gemma.model import FULL_ATTENTION_PERIODS, GEMMA2_SOFTCAPS, is_27b


def add_normed_feed_forward(block: GGUFBuilder, intermediate_size: int) -> None:
    """Add the attention post-norm, and the FFN with its pre-norm and post-norm."""
    block.add_norm("post_attention_norm", "post_attention_layernorm")
    block.add_norm("ffn_norm", "pre_feedforward_layernorm")
    conversion.add_feed_forward(block, intermediate_size)
    block.add_norm("post_ffw_norm", "post_feedforward_layernorm")


def add_final_softcap(builder: GGUFBuilder) -> None:
    key = "final_logit_softcapping"
    if builder.config.has_key(key):
        builder.keys[key] = builder.config.get_positive_float(key)


def _add_blocks(builder: GGUFBuilder, version: int) -> AttentionShape:
    config, shape = builder.config, conversion.add_common_keys(builder)
    query_scalar = shape.head_dim
    if is_27b(version, conversion.get_layer_count(config)):
        query_scalar = builder.hidden_size // shape.head_count
    config.require_values({"query_pre_attn_scalar": query_scalar})
    for block in conversion.iterate_blocks(builder):
        conversion.add_attention(block, shape, qk_norm=version == 3)
        add_normed_feed_forward(block, config.get_size("intermediate_size"))
    return shape


def _convert_gemma2(builder: GGUFBuilder) -> None:
    builder.unused_tensors.pop("lm_head.weight", None)  # a copy of the token embedding
    shape = _add_blocks(builder, version=2)
    conversion.add_sliding_window(builder, FULL_ATTENTION_PERIODS[2])
    for key in GEMMA2_SOFTCAPS:
        builder.keys[key] = builder.config.get_positive_float(key)
    add_rope(builder, read_rope_parameters(builder.config), shape.head_dim, "linear")
    if builder.keys["rope.freq_base"] == 10000:
        del builder.keys["rope.freq_base"]


def _convert_gemma3(builder: GGUFBuilder) -> None:
    config, shape = builder.config, _add_blocks(builder, version=3)
    period = config.get_size("sliding_window_pattern", FULL_ATTENTION_PERIODS[3])
    conversion.add_sliding_window(builder, FULL_ATTENTION_PERIODS[3], period)
    add_final_softcap(builder)
    add_rope(builder, read_rope_parameters(config, "full_attention"), shape.head_dim, "linear")
    add_sliding_rope(builder)


DEFAULTS: dict[str, object] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
REQUIRED_VALUES: dict[str, object] = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
}
GEMMA2 = HFConverter(
    _convert_gemma2,
    DEFAULTS | GEMMA2_SOFTCAPS | {"vocab_size": 256000, "max_position_embeddings": 8192},
    REQUIRED_VALUES | {"use_bidirectional_attention": False, "tie_word_embeddings": True},
    norm_offset=1,
)
GEMMA3 = HFConverter(
    _convert_gemma3,
    DEFAULTS | {"vocab_size": 262208, "rope_theta": 1e6},
    REQUIRED_VALUES | {"use_bidirectional_attention": False, "attn_logit_softcapping": None},
    norm_offset=1,
)
