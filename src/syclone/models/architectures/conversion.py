"""Conversion steps that most architectures share."""

import logging
from collections.abc import Iterator
from typing import NamedTuple, Self

from syclone.formats.hf.config import HFConfig
from syclone.formats.hf.gguf_builder import GGUFBuilder, Transform
from syclone.models.gguf_reader import make_layer_pattern

_MAX_LAYER_COUNT = 4096
_log = logging.getLogger(__name__)


class AttentionShape(NamedTuple):
    head_count: int
    kv_head_count: int
    head_dim: int

    @classmethod
    def from_config(cls, config: HFConfig) -> Self:
        head_count = config.get_size("num_attention_heads")
        kv_head_count = config.get_size("num_key_value_heads", head_count)
        head_dim = config.get_size("head_dim", config.get_size("hidden_size") // head_count)
        if head_count % kv_head_count or head_dim % 2:
            raise config.make_error("head_dim" if head_dim % 2 else "num_key_value_heads")
        return cls(head_count, kv_head_count, head_dim)

    @property
    def query_size(self) -> int:
        """Output features of the Q projection."""
        return self.head_count * self.head_dim

    @property
    def kv_size(self) -> int:
        """Output features of the K projection, and of the V projection."""
        return self.kv_head_count * self.head_dim


def get_layer_count(config: HFConfig) -> int:
    layer_count = config.get_size("num_hidden_layers")
    if layer_count > _MAX_LAYER_COUNT:
        raise config.make_error("num_hidden_layers")
    return layer_count


def get_layer_pattern(config: HFConfig, layer_type: str, period: int) -> list[bool]:
    """Return, per layer, whether it is of `layer_type`. All others must use full attention.

    If the config has no `layer_types`, every `period`th layer uses full attention.
    """
    layer_count = get_layer_count(config)
    if not config.has_key("layer_types"):
        return make_layer_pattern(layer_count, period)
    types = config.get_value("layer_types", list)
    if len(types) != layer_count or any(t not in (layer_type, "full_attention") for t in types):
        raise config.make_error("layer_types")
    return [actual == layer_type for actual in types]


def add_common_keys(builder: GGUFBuilder) -> AttentionShape:
    """Add the keys that every architecture has, and return the attention shape."""
    config, keys = builder.config, builder.keys
    shape = AttentionShape.from_config(config)
    keys.update({
        "block_count": get_layer_count(config),
        "context_length": config.get_size("max_position_embeddings"),
        "embedding_length": builder.hidden_size,
        "attention.head_count": shape.head_count,
        "attention.head_count_kv": shape.kv_head_count,
        "attention.layer_norm_rms_epsilon": config.get_positive_float("rms_norm_eps"),
    })  # fmt: skip
    if config.has_key("intermediate_size"):
        keys["feed_forward_length"] = config.get_size("intermediate_size")
    if config.has_key("head_dim"):
        keys["attention.key_length"] = keys["attention.value_length"] = shape.head_dim
    return shape


def add_expert_keys(builder: GGUFBuilder, top_k_key: str, size_key: str) -> tuple[int, int]:
    """Add the MoE keys, and return the expert count and each expert's intermediate size.

    `top_k_key` and `size_key` are the config keys of the experts per token and of that size.
    """
    config, keys = builder.config, builder.keys
    count_key = "num_local_experts" if config.has_key("num_local_experts") else "num_experts"
    expert_count, top_k = config.get_size(count_key), config.get_size(top_k_key)
    if top_k > expert_count:
        raise config.make_error(top_k_key)
    keys["expert_count"], keys["expert_used_count"] = expert_count, top_k
    keys["expert_feed_forward_length"] = intermediate_size = config.get_size(size_key)
    return expert_count, intermediate_size


def add_sliding_window(builder: GGUFBuilder, gguf_period: int, period: int | None = None) -> None:
    """Add the window size, and the layer pattern unless it has the default period, `gguf_period`.

    `period` applies to a config without `layer_types`, and defaults to `gguf_period`.
    """
    builder.keys["attention.sliding_window"] = builder.config.get_size("sliding_window")
    is_sliding = get_layer_pattern(builder.config, "sliding_attention", period or gguf_period)
    if is_sliding != make_layer_pattern(len(is_sliding), gguf_period):
        builder.keys["attention.sliding_window_pattern"] = is_sliding


def limit_context_to_window(builder: GGUFBuilder) -> None:
    """Clamp `context_length` to a sliding window that the GGUF architecture cannot express."""
    window = builder.config.get_size("sliding_window", builder.keys["context_length"])
    if window < builder.keys["context_length"]:
        _log.warning(
            "GGUF has no sliding_window for this architecture, so context_length is limited to "
            "the window's %d tokens, within which the logits are the same.",
            window,
        )
        builder.keys["context_length"] = window


def iterate_blocks(builder: GGUFBuilder) -> Iterator[GGUFBuilder]:
    """Add the token embedding, yield a builder per block, then add the output norm and LM head.

    The file's tensors are thus in execution order.
    """
    vocab_size = builder.config.get_size("vocab_size")
    builder.add_linear("token_embd", "model.embed_tokens", vocab_size, builder.hidden_size)
    yield from map(builder.select_block, range(get_layer_count(builder.config)))
    builder.add_norm("output_norm", "model.norm")
    if builder.has_tensor("lm_head.weight") or not builder.config.get_flag("tie_word_embeddings"):
        builder.add_linear("output", "lm_head", vocab_size, builder.hidden_size)


def add_attention(
    block: GGUFBuilder,
    shape: AttentionShape,
    biases: str = "",
    qk_norm: bool = False,
    permute_qk: Transform = lambda values: values,
) -> None:
    """Add an attention layer. `biases` lists the projections that have one, such as "qkvo"."""
    hidden_size, query_size, kv_size = block.hidden_size, shape.query_size, shape.kv_size
    block.add_norm("attn_norm", "input_layernorm")
    block.add_linear(
        "attn_q", "self_attn.q_proj", query_size, hidden_size, "q" in biases, permute_qk
    )
    block.add_linear("attn_k", "self_attn.k_proj", kv_size, hidden_size, "k" in biases, permute_qk)
    block.add_linear("attn_v", "self_attn.v_proj", kv_size, hidden_size, "v" in biases)
    if qk_norm:
        add_qk_norms(block, shape)
    block.add_linear("attn_output", "self_attn.o_proj", hidden_size, query_size, "o" in biases)


def add_qk_norms(block: GGUFBuilder, shape: AttentionShape) -> None:
    block.add_norm("attn_q_norm", "self_attn.q_norm", shape.head_dim)
    block.add_norm("attn_k_norm", "self_attn.k_norm", shape.head_dim)


def add_feed_forward(
    block: GGUFBuilder,
    intermediate_size: int,
    bias: bool = False,
    source: str = "mlp",
    suffix: str = "",
) -> None:
    """Add the gated FFN of the checkpoint module `source`. `suffix` ends its GGUF names."""
    sizes = intermediate_size, block.hidden_size
    block.add_linear(f"ffn_gate{suffix}", f"{source}.gate_proj", *sizes, bias)
    block.add_linear(f"ffn_up{suffix}", f"{source}.up_proj", *sizes, bias)
    block.add_linear(f"ffn_down{suffix}", f"{source}.down_proj", *sizes[::-1], bias)
