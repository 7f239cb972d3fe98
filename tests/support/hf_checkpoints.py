"""Tiny Hugging Face checkpoints of each architecture, with `transformers` as their reference.

Load them with `ctx_size=CONTEXT_LENGTH`: the context length selects Phi-3's LongRoPE factors.
"""

import copy
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from tokenizers import normalizers

from support.tiny_models import CHAT_TEMPLATE
from syclone.loader.convert import convert_model

CONTEXT_LENGTH = 256
SLIDING_WINDOW = 24
VOCAB_SIZE = 301
_EXPERT_COUNT = 8
TOKEN_IDS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 100).tolist()

_ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"
_SLIDING, _FULL = "sliding_attention", "full_attention"
_BASE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_LENGTH,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, _ORIGINAL_CONTEXT_KEY: 64}
_MOE = {"num_experts": _EXPERT_COUNT, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": SLIDING_WINDOW}
_GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": SLIDING_WINDOW,
    "layer_types": [_SLIDING, _FULL],
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 2000.0},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e5},
    },
}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _FULL] * 3,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_GEMMA4_LARGE = _GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_GPT_OSS = {
    "head_dim": 32,
    "intermediate_size": 64,
    "num_local_experts": _EXPERT_COUNT,
    "num_experts_per_tok": 3,
    "sliding_window": SLIDING_WINDOW,
    "rope_theta": 150000,
    "rope_scaling": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
}
_QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e5,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_SIGLIP = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 256}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 128, "patch_size": 2}


def _make_text_config(model_type, *partial_configs, **overrides):
    merged = {key: value for part in partial_configs for key, value in part.items()}
    return {"model_type": model_type} | _BASE | merged | overrides


def _make_multimodal_config(model_type, vision_config, *partial_configs, **overrides):
    text_config = _make_text_config(f"{model_type}_text", *partial_configs, **overrides)
    return {"model_type": model_type, "text_config": text_config, "vision_config": vision_config}


def _make_longrope_config(pair_count, original_context_length):
    factors = {
        "short_factor": np.linspace(1, 2, pair_count),
        "long_factor": np.linspace(1.2, 9, pair_count),
    }
    scaling = {"type": "longrope"} | {key: value.tolist() for key, value in factors.items()}
    return {
        "rope_scaling": scaling,
        _ORIGINAL_CONTEXT_KEY: original_context_length,
        "max_position_embeddings": 1024,
    }


HF_CONFIGS = {
    "llama": _make_text_config("llama"),
    "llama-biases": _make_text_config(
        "llama", attention_bias=True, mlp_bias=True, rms_norm_eps=0.05
    ),
    "llama3": _make_text_config(
        "llama",
        rope_theta=5e5,
        rope_scaling=_LLAMA3 | {_ORIGINAL_CONTEXT_KEY: 64},
        tie_word_embeddings=True,
    ),
    "llama-linear": _make_text_config("llama", rope_scaling={"type": "linear", "factor": 2.0}),
    "llama-yarn": _make_text_config("llama", rope_parameters=_YARN | {"attention_factor": 0.9}),
    "mistral": _make_text_config("mistral", rope_theta=1e6, sliding_window=None),
    "qwen2": _make_text_config("qwen2", rope_theta=1e6, tie_word_embeddings=True),
    "qwen3": _make_text_config("qwen3", head_dim=32, rope_theta=1e6),
    "qwen3-yarn": _make_text_config("qwen3", head_dim=64, rope_theta=1e6, rope_scaling=_YARN),
    "qwen3moe": _make_text_config("qwen3_moe", _MOE, head_dim=32, norm_topk_prob=True),
    "phi3": _make_text_config(
        "phi3",
        hidden_size=192,
        num_attention_heads=2,
        sliding_window=SLIDING_WINDOW,
        **{_ORIGINAL_CONTEXT_KEY: 256},
    ),
    "phi3-short": _make_text_config(
        "phi3", _make_longrope_config(16, CONTEXT_LENGTH), sliding_window=262144
    ),
    "phi3-long": _make_text_config(
        "phi3", _make_longrope_config(12, 64), partial_rotary_factor=0.75, tie_word_embeddings=True
    ),
    "gemma2": _make_text_config(
        "gemma2", _GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=5.0
    ),
    "gemma3": _make_text_config(
        "gemma3_text",
        _GEMMA,
        sliding_window_pattern=2,
        rope_local_base_freq=2000.0,
        final_logit_softcapping=5.0,
    ),
    "gemma3-images": _make_multimodal_config(
        "gemma3",
        _SIGLIP,
        _GEMMA,
        num_hidden_layers=6,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma4-e2b": _make_text_config("gemma4_text", _GEMMA4_SMALL, use_double_wide_mlp=True),
    "gemma4-e4b": _make_multimodal_config("gemma4", None, _GEMMA4_SMALL),
    "gemma4-dense": _make_multimodal_config(
        "gemma4_unified", None, _GEMMA4_LARGE, moe_intermediate_size=None
    ),
    "gemma4-moe": _make_text_config(
        "gemma4_text", _GEMMA4_LARGE, _MOE, enable_moe_block=True, top_k_experts=3
    ),
    "gpt-oss": _make_text_config("gpt_oss", _GPT_OSS),
    "gpt-oss-mxfp4": _make_text_config(
        "gpt_oss", _GPT_OSS, quantization_config={"quant_method": "mxfp4"}
    ),
    "qwen35": _make_multimodal_config("qwen3_5", _QWEN_VISION, _QWEN35, mtp_num_hidden_layers=1),
    "qwen35moe": _make_text_config(
        "qwen3_5_moe_text",
        _QWEN35,
        _MOE,
        intermediate_size=None,
        shared_expert_intermediate_size=160,
    ),
}
"""The config.json of each tiny checkpoint, with the key names that published checkpoints use."""


@dataclass(frozen=True)
class TinyCheckpoint:
    """One set of random weights as a GGUF file, a checkpoint and a `transformers` model."""

    path: Path
    """The GGUF file. Its matrices are F32 (or MXFP4), and exactly representable in fp16."""
    checkpoint: Path
    """The checkpoint directory."""
    model: object

    def compute_logits(self, token_ids, context_length=CONTEXT_LENGTH):
        """Return the fp32 logits of `transformers`, [token, vocab_size]."""
        import torch

        # `transformers` selects Phi-3's factors by sequence length, and engines by context length.
        is_phi3 = self.model.config.model_type == "phi3"
        padded_ids = (
            [*token_ids, *[0] * (context_length - len(token_ids))] if is_phi3 else list(token_ids)
        )
        with torch.no_grad():
            return self.model(torch.tensor([padded_ids])).logits[0, : len(token_ids)].numpy()


def build_tiny_checkpoint(name, directory, **config_overrides):
    """Write and convert the checkpoint of `HF_CONFIGS[name] | config_overrides` in `directory`."""
    config = HF_CONFIGS[name] | config_overrides
    model = create_hf_model(config)
    checkpoint = Path(directory, name, "tiny")
    _write_checkpoint(model, config, checkpoint, np.random.default_rng(zlib.crc32(name.encode())))
    path = Path(directory, f"{name}.gguf")
    convert_model(checkpoint, path, "f32")
    return TinyCheckpoint(path, checkpoint, model)


def create_hf_model(config):
    """Return the `transformers` model for the config.json `config`, with its initial weights."""
    transformers = pytest.importorskip("transformers")
    config_arguments = copy.deepcopy(config)
    config_arguments.pop("quantization_config", None)
    is_multimodal = "text_config" in config
    model_class = (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )
    hf_config = transformers.AutoConfig.for_model(**config_arguments)
    return model_class.from_config(hf_config, attn_implementation="eager").eval()


def _write_checkpoint(model, config, directory, rng):
    """Give `model` random weights, and save them in BF16 in the layout of published files."""
    import torch

    text_config = model.config.get_text_config()
    mxfp4_tensors = {}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        values = _make_random_tensor(rng, name, tuple(tensor.shape), text_config)
        if "quantization_config" in config and name.endswith("_proj") and "experts" in name:
            values, mxfp4_tensors[name] = _make_random_mxfp4(rng, values)
        rounded = (np.round(values * 2**14) / 2**14).astype(ml_dtypes.bfloat16)
        tensor.copy_(torch.from_numpy(rounded.astype(np.float32)))
    model.save_pretrained(directory)
    (directory / "config.json").rename(directory / "config.saved.json")
    (directory / "config.json").write_text(json.dumps(config), encoding="utf-8")

    weights_path = directory / "model.safetensors"
    weights = {
        name: weight.astype(ml_dtypes.bfloat16) for name, weight in load_file(weights_path).items()
    }
    for name, (blocks, scales) in mxfp4_tensors.items():
        del weights[name]
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(weights | _make_unused_tensors(weights, config.get("text_config", {})), weights_path)
    _write_tokenizer(directory, add_space_prefix=not text_config.model_type.startswith("gemma"))


def _make_random_tensor(rng, name, shape, config):
    """Return values for tensor `name` that keep activations near 1 and that affect the logits."""
    model_type, hidden_size = config.model_type, config.hidden_size
    is_moe = any(getattr(config, key, None) for key in ("num_experts", "num_local_experts"))
    if name.endswith("layer_scalar"):
        return rng.choice([0.5, 1.6], shape) + rng.uniform(0, 0.2)
    if name.endswith(("norm.weight", "_1.weight", "_2.weight", "scale")) and len(shape) == 1:
        values = rng.uniform(0.5, 1.5, shape)
        values[: _EXPERT_COUNT * (is_moe and shape == (hidden_size,))] = values[0]
        if model_type.startswith("gemma4"):
            # Gemma 4 scales its router's input down, but does not scale attention scores.
            values *= hidden_size**0.5 if name.endswith("router.scale") else 1
            return values * (shape[0] ** -0.5 if "q_norm" in name else 1)
        return values - (model_type.startswith(("gemma", "qwen3_5")) and "linear_attn" not in name)
    if name.endswith(("A_log", "sinks")):
        return rng.permutation(np.linspace(*(-4, 0.5) if "A_log" in name else (0, 4), shape[0]))

    is_transposed = model_type == "gpt_oss" and len(shape) == 3
    values = rng.normal(
        0, 0.3 if name.endswith("bias") else shape[-1 - is_transposed] ** -0.5, shape
    )
    if "embed_tokens.weight" in name and not config.tie_word_embeddings:
        values *= hidden_size**0.5
    if is_transposed:  # Activations must exceed the SwiGLU clamp of 7.
        values *= 4 if "gate_up" in name else 0.1
    return _separate_router_scores(rng, name, values, is_transposed) if is_moe else values


def _separate_router_scores(rng, name, values, is_transposed):
    """Prevent near ties in routing, where rounding would select another expert.

    That would change the logits by a large amount. The first `_EXPERT_COUNT` embedding elements
    rank the experts with wide margins. Routers read mostly those, and no layer adds to them.
    """
    if "embed_tokens.weight" in name:
        levels = np.tile(np.linspace(-2, 2, _EXPERT_COUNT), (len(values), 1))
        values[:, :_EXPERT_COUNT] = rng.permuted(levels, axis=1) * values.std()
    elif name.endswith(("mlp.gate.weight", "router.weight", "router.proj.weight")):
        values *= 0.03
        values[:, :_EXPERT_COUNT] = rng.permutation(np.eye(_EXPERT_COUNT)) * 1.5
    elif name.endswith("router.bias"):
        # No token is routed to expert 5.
        values = rng.uniform(-0.05, 0.05, _EXPERT_COUNT) - 20 * np.eye(_EXPERT_COUNT)[5]
    elif any(part in name for part in ("o_proj", "out_proj", "down_proj")):
        is_output_axis_last = is_transposed or name.endswith("bias")
        np.moveaxis(values, -1 if is_output_axis_last else -2, 0)[:_EXPERT_COUNT] = 0
    return values


def _make_random_mxfp4(rng, values):
    """Draw MXFP4 blocks with the magnitude and the zero rows of `values`, [expert, column, row].

    Returns the dequantized values, and the pair (blocks, scales).
    """
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expert_count, column_count, row_count = values.shape
    blocks = rng.integers(0, 256, (expert_count, row_count, column_count // 32, 16), np.uint8)
    blocks[~values.any(axis=1)] = 0
    exponent = 127 + int(np.log2(values.std() / 3))
    scales = rng.integers(exponent - 1, exponent + 1, blocks.shape[:-1], np.uint8)
    dequantized = convert_moe_packed_tensors(
        *map(torch.from_numpy, (blocks, scales)), dtype=torch.float32
    )
    return dequantized.numpy(), (blocks, scales)


def _make_unused_tensors(weights, config):
    """Return the tensors that published checkpoints and GGUF files hold but no logit depends on."""
    prefix, layer_count = "model.language_model.layers", config.get("num_hidden_layers")
    unused = {}
    for i in range(config.get("num_kv_shared_layers", 0)):
        for part in ("k_proj", "v_proj", "k_norm"):
            source = weights[f"{prefix}.{1 - i % 2}.self_attn.{part}.weight"]
            unused[f"{prefix}.{layer_count - 1 - i}.self_attn.{part}.weight"] = source
    if config.get("mtp_num_hidden_layers"):
        last_layer_prefix, hidden_size = f"{prefix}.{layer_count - 1}.", config["hidden_size"]
        unused |= {
            name.replace(last_layer_prefix, "mtp.layers.0."): weight
            for name, weight in weights.items()
            if last_layer_prefix in name
        }
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            unused[f"mtp.{name}.weight"] = np.ones(hidden_size, ml_dtypes.bfloat16)
        unused["mtp.fc.weight"] = np.ones((hidden_size, 2 * hidden_size), ml_dtypes.bfloat16)
    return unused


def _write_tokenizer(directory, add_space_prefix):
    special_tokens, letters = ["<unk>", "<s>", "</s>"], "abcdefghijklmnopqrstuvwxyz"
    tokens = [*special_tokens, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters]
    merges = [("▁", letter) for letter in letters[: VOCAB_SIZE - len(tokens)]]
    vocabulary = {
        token: index for index, token in enumerate(tokens + ["".join(pair) for pair in merges])
    }
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(special_tokens)
    prefix = [normalizers.Prepend("▁")] if add_space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    if not add_space_prefix:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {"unk_token": "<unk>", "add_bos_token": True, "chat_template": CHAT_TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config), encoding="utf-8")
