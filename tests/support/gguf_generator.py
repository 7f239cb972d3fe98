"""Generates GGUF files with the shapes and tensor types of published models, and random weights.

Needs only `numpy` and `gguf`.
"""

import functools
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import gguf
import numpy as np
from gguf import GGMLQuantizationType as GGMLType

from support.tiny_models import SCALE_OFFSETS, add_placeholder_tokens

type Dims = tuple[int, ...]
"""A tensor's shape, outermost dimension first."""


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a model, from which its tensors and metadata are derived."""

    architecture: str
    layer_count: int
    hidden_size: int
    head_count: int
    kv_head_count: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    tie_embeddings: bool = False
    expert_count: int = 0
    top_k: int = 0
    expert_intermediate_size: int = 0
    full_attention_interval: int = 1
    """The other layers have sliding-window attention, or in Qwen 3.5 are recurrent."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Additional GGUF keys, without the architecture prefix. They override the derived ones."""
    # Only Gemma 4 uses the remaining fields.
    full_attention_kv_head_count: int = 0
    first_kv_shared_layer: int | None = None
    per_layer_input_size: int = 0

    def is_full_attention(self, layer_index: int) -> bool:
        if self.architecture == "gemma4" and layer_index == self.layer_count - 1:
            return True
        return (layer_index + 1) % self.full_attention_interval == 0

    def with_layer_count(self, layer_count: int) -> Self:
        """Return a copy with `layer_count` layers and about the same fraction of KV-shared ones."""
        if self.first_kv_shared_layer is None:
            return replace(self, layer_count=layer_count)
        interval = self.full_attention_interval
        interval_count = self.first_kv_shared_layer * layer_count // self.layer_count // interval
        first_shared = min(layer_count, max(1, interval_count) * interval)
        return replace(self, layer_count=layer_count, first_kv_shared_layer=first_shared)


_WINDOW_KEY = "attention.sliding_window"
_FINAL_SOFTCAP = {"final_logit_softcapping": 30.0}
_GEMMA2_KEYS = _FINAL_SOFTCAP | {_WINDOW_KEY: 4096, "attn_logit_softcapping": 50.0}
_GEMMA3_KEYS = {_WINDOW_KEY: 1024, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_GPT_OSS_KEYS = {_WINDOW_KEY: 128, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
_GPT_OSS_KEYS |= {"rope.scaling.original_context_length": 4096, "rope.freq_base": 150000.0}
_QWEN35_KEYS = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
_QWEN35_KEYS |= {"ssm.time_step_rank": 32, "ssm.inner_size": 4096, "full_attention_interval": 4}
_QWEN35_KEYS |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
MODEL_SHAPES = {
    "qwen2-1.5b": ModelShape("qwen2", 28, 1536, 12, 2, 128, 8960, 151936),
    "gemma2-2b": ModelShape(
        "gemma2", 26, 2304, 8, 4, 256, 9216, 256000, True, metadata=_GEMMA2_KEYS
    ),
    "phi3-3b": ModelShape("phi3", 32, 3072, 32, 32, 96, 8192, 32064),
    "llama2-7b": ModelShape("llama", 32, 4096, 32, 32, 128, 11008, 32000),
    "llama3-1b": ModelShape("llama", 16, 2048, 32, 8, 64, 8192, 128256, True),
    "llama3-8b": ModelShape("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "solar-10.7b": ModelShape("llama", 48, 4096, 32, 8, 128, 14336, 32000),
    "qwen3-30b-a3b": ModelShape("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, False, 128, 8, 768),
    "gemma3-4b": ModelShape(
        "gemma3", 34, 2560, 8, 4, 256, 10240, 262208, True, metadata=_GEMMA3_KEYS
    ),
    "gemma4-e4b": ModelShape(
        "gemma4", 42, 2560, 8, 2, 256, 10240, 262144, True, full_attention_interval=6,
        metadata=_FINAL_SOFTCAP | {_WINDOW_KEY: 512},
        full_attention_kv_head_count=2, first_kv_shared_layer=24, per_layer_input_size=256,
    ),
    "gemma4-26b-a4b": ModelShape(
        "gemma4", 30, 2816, 16, 8, 256, 2112, 262144, True, 128, 8, 704,
        full_attention_interval=6, full_attention_kv_head_count=2,
        metadata=_FINAL_SOFTCAP | {_WINDOW_KEY: 1024},
    ),
    "gpt-oss-20b": ModelShape(
        "gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, False, 32, 4, 2880, metadata=_GPT_OSS_KEYS
    ),
    "qwen35-9b": ModelShape(
        "qwen35", 32, 4096, 16, 4, 256, 12288, 248320, full_attention_interval=4,
        metadata=_QWEN35_KEYS,
    ),
    "qwen35-35b-a3b": ModelShape(
        "qwen35moe", 40, 2048, 16, 2, 256, 512, 248320, False, 256, 8, 512,
        full_attention_interval=4,
        metadata=_QWEN35_KEYS | {"expert_shared_feed_forward_length": 512},
    ),
}  # fmt: skip

QUANT_MIXES = ("Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4_MOE", "NINE")
NINE_MIX_TYPES = ("Q8_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL", "IQ3_S")
"""The matrices of the `NINE` mix cycle through these. The ninth type is the vectors' F32."""
_FALLBACK_TYPES = {"Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
"""Used if the row length is not a multiple of 256. Types that are not listed become IQ4_NL."""
_POOL_BLOCK_COUNT = 262147
"""Tensors are slices of a cyclic pool of this many random blocks. The number is prime and exceeds
the row count of every matrix, so no two rows are equal."""


def iterate_tensors(shape: ModelShape) -> Iterator[tuple[str, Dims]]:
    """Yield the name and dimensions of each tensor, in file order."""
    for name, dims in _get_global_tensors(shape).items():
        yield f"{name}.weight", dims
    for layer_index in range(shape.layer_count):
        tensors = _get_norm_tensors(shape)
        if shape.architecture.startswith("qwen35") and not shape.is_full_attention(layer_index):
            tensors |= _get_delta_net_tensors(shape)
        else:
            tensors |= _get_attention_tensors(shape, layer_index)
        tensors |= _get_feed_forward_tensors(shape)
        for name, dims in tensors.items():
            suffix = "" if "." in name or name == "ssm_a" else ".weight"
            yield f"blk.{layer_index}.{name}{suffix}", dims


def _get_global_tensors(shape: ModelShape) -> dict[str, Dims]:
    embedding_dims = shape.vocab_size, shape.hidden_size
    tensors: dict[str, Dims] = {"token_embd": embedding_dims, "output_norm": (shape.hidden_size,)}
    if not shape.tie_embeddings:
        tensors["output"] = embedding_dims
    if shape.architecture == "gemma4":
        tensors["rope_freqs"] = (shape.head_dim,)
    if shape.per_layer_input_size:
        total_input_size = shape.layer_count * shape.per_layer_input_size
        tensors["per_layer_token_embd"] = (shape.vocab_size, total_input_size)
        tensors["per_layer_model_proj"] = (total_input_size, shape.hidden_size)
        tensors["per_layer_proj_norm"] = (shape.per_layer_input_size,)
    return tensors


def _get_norm_tensors(shape: ModelShape) -> dict[str, Dims]:
    has_ffn_norm = not shape.architecture.startswith(("gpt-oss", "qwen35"))
    names = ["attn_norm", "ffn_norm" if has_ffn_norm else "post_attention_norm"]
    if shape.architecture.startswith("gemma"):
        names += ["post_attention_norm", "post_ffw_norm"]
    if shape.architecture == "gemma4" and shape.expert_count:
        names += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"]
    return dict.fromkeys(names, (shape.hidden_size,))


def _get_attention_tensors(shape: ModelShape, layer_index: int) -> dict[str, Dims]:
    has_large_heads = shape.architecture == "gemma4" and shape.is_full_attention(layer_index)
    kv_head_count, head_dim = shape.kv_head_count, shape.head_dim
    if has_large_heads:
        kv_head_count, head_dim = shape.full_attention_kv_head_count, 2 * shape.head_dim
    query_size, kv_size = shape.head_count * head_dim, kv_head_count * head_dim
    if shape.architecture == "phi3":
        row_counts = {"attn_qkv": query_size + 2 * kv_size}
    else:
        has_gate = shape.architecture.startswith("qwen35")
        row_counts = {"attn_q": 2 * query_size if has_gate else query_size, "attn_k": kv_size}
        if not (has_large_heads and shape.expert_count):
            row_counts["attn_v"] = kv_size
    tensors: dict[str, Dims] = {
        name: (row_count, shape.hidden_size) for name, row_count in row_counts.items()
    }
    tensors["attn_output"] = (shape.hidden_size, query_size)
    if shape.architecture in ("qwen2", "gpt-oss"):
        tensors |= {f"{name}.bias": (row_count,) for name, row_count in row_counts.items()}
    if shape.architecture == "gpt-oss":
        tensors |= {"attn_output.bias": (shape.hidden_size,), "attn_sinks": (shape.head_count,)}
    if shape.architecture.startswith(("qwen3", "gemma3", "gemma4")):
        tensors["attn_q_norm"] = tensors["attn_k_norm"] = (head_dim,)
    return tensors


def _get_delta_net_tensors(shape: ModelShape) -> dict[str, Dims]:
    state_size, inner_size = shape.metadata["ssm.state_size"], shape.metadata["ssm.inner_size"]
    head_count = inner_size // state_size
    channel_count = inner_size + 2 * state_size * shape.metadata["ssm.group_count"]
    return {
        "attn_qkv": (channel_count, shape.hidden_size),
        "attn_gate": (inner_size, shape.hidden_size),
        "ssm_alpha": (head_count, shape.hidden_size),
        "ssm_beta": (head_count, shape.hidden_size),
        "ssm_conv1d": (channel_count, shape.metadata["ssm.conv_kernel"]),
        "ssm_norm": (state_size,),
        "ssm_a": (head_count,),
        "ssm_dt.bias": (head_count,),
        "ssm_out": (shape.hidden_size, inner_size),
    }


def _get_feed_forward_tensors(shape: ModelShape) -> dict[str, Dims]:
    hidden_size, expert_count = shape.hidden_size, shape.expert_count

    def add_glu(suffix: str, size: int, *leading_dims: int, fused_name: str = "") -> None:
        """Add gate, up and down projections. A `fused_name` tensor replaces the first two."""
        row_counts = {fused_name: 2 * size} if fused_name else {"gate": size, "up": size}
        for name, row_count in row_counts.items():
            tensors[f"ffn_{name}{suffix}"] = (*leading_dims, row_count, hidden_size)
        tensors[f"ffn_down{suffix}"] = (*leading_dims, hidden_size, size)

    tensors: dict[str, Dims] = {}
    is_gemma4 = shape.architecture == "gemma4"
    if is_gemma4 or not expert_count:
        fused_name = "up" if shape.architecture == "phi3" else ""
        add_glu("", shape.intermediate_size, fused_name=fused_name)
    if expert_count:
        tensors["ffn_gate_inp"] = (expert_count, hidden_size)
        fused_name = "gate_up" if is_gemma4 else ""
        add_glu("_exps", shape.expert_intermediate_size, expert_count, fused_name=fused_name)
        if is_gemma4:
            tensors["ffn_down_exps.scale"] = (expert_count,)
    if shape.architecture == "gpt-oss":
        tensors |= {f"{name}.bias": dims[:-1] for name, dims in tensors.items()}
    if shape.architecture == "qwen35moe":
        add_glu("_shexp", shape.intermediate_size)
        tensors["ffn_gate_inp_shexp"] = (hidden_size,)
    if shape.per_layer_input_size:
        tensors["inp_gate"] = (shape.per_layer_input_size, hidden_size)
        tensors["proj"] = (hidden_size, shape.per_layer_input_size)
        tensors["post_norm"] = (hidden_size,)
    if is_gemma4:
        tensors["layer_output_scale"] = (1,)
    return tensors


def iterate_typed_tensors(shape: ModelShape, mix: str) -> Iterator[tuple[str, Dims, GGMLType]]:
    """Yield each tensor's name, dimensions and the type that it has in published `mix` files."""
    nine_mix_types = itertools.cycle(NINE_MIX_TYPES)
    for name, dims in iterate_tensors(shape):
        if len(dims) == 1 or any(part in name for part in ("gate_inp", "conv1d", ".bias")):
            yield name, dims, GGMLType.F32
            continue
        type_name = _select_matrix_type(shape, mix, name)
        if type_name == "NINE":
            type_name = next(nine_mix_types)
        if dims[-1] % gguf.GGML_QUANT_SIZES[GGMLType[type_name]][0]:
            type_name = _FALLBACK_TYPES.get(type_name, "IQ4_NL")
        yield name, dims, GGMLType[type_name]


def _select_matrix_type(shape: ModelShape, mix: str, name: str) -> str:
    if "per_layer_model_proj" in name:
        return "BF16"
    if "_exps" in name and (mix == "MXFP4_MOE" or shape.architecture == "gpt-oss"):
        return "MXFP4"
    if mix in ("Q8_0", "MXFP4_MOE"):
        return "Q8_0"
    if name.endswith("token_embd.weight") if shape.tie_embeddings else name == "output.weight":
        return "Q6_K"
    if shape.architecture == "phi3" and "attn_qkv" in name:
        return "Q5_K" if mix == "Q4_K_M" else mix.removesuffix("_M")
    if mix.endswith("_M") and any(part in name for part in ("attn_v", "attn_qkv", "ffn_down")):
        layer_index, eighth = int(name.split(".")[1]), shape.layer_count // 8
        if (
            layer_index < eighth
            or layer_index >= 7 * shape.layer_count // 8
            or (layer_index - eighth) % 3 == 2
        ):
            return "Q6_K"
    return mix.removesuffix("_M")


def _make_random_blocks(
    rng: np.random.Generator, tensor_type: GGMLType, block_count: int, scale: float
) -> np.ndarray:
    """Return `block_count` random blocks, one per row, whose scales have magnitude `scale`."""
    block_bytes = gguf.GGML_QUANT_SIZES[tensor_type][1]
    if tensor_type == GGMLType.BF16:
        return gguf.quantize(scale * rng.standard_normal((block_count, 1), np.float32), tensor_type)
    words = rng.integers(0, 2**64, -(-block_count * block_bytes // 8), dtype=np.uint64)
    blocks = words.view(np.uint8)[: block_count * block_bytes].reshape(block_count, block_bytes)
    if tensor_type == GGMLType.MXFP4:
        blocks[:, 0] = 127 + round(math.log2(scale))
        return blocks
    scales = np.array([-scale, scale], np.float16)[rng.integers(0, 2, block_count, dtype=np.uint8)]
    for offset in SCALE_OFFSETS[tensor_type.name]:
        blocks.view(np.float16)[:, offset // 2] = scales
    return blocks


def _make_block_pool(
    rng: np.random.Generator, tensor_type: GGMLType, column_count: int
) -> np.ndarray:
    """Return zero-mean blocks of variance 1 / `column_count`, which keeps activations finite."""
    sample = gguf.dequantize(_make_random_blocks(rng, tensor_type, 512, 1.0), tensor_type)
    scale = column_count**-0.5 / float(sample.std())
    return _make_random_blocks(rng, tensor_type, _POOL_BLOCK_COUNT, scale)


def _make_random_floats(
    rng: np.random.Generator, shape: ModelShape, name: str, dims: Dims
) -> np.ndarray:
    noise = rng.standard_normal(dims, dtype=np.float32)
    if name == "rope_freqs.weight":  # Only a quarter of the pairs are rotated.
        return np.where(np.arange(dims[0]) < dims[0] // 4, np.float32(1), np.float32(1e30))
    if name.endswith("ssm_a"):
        return -np.exp(noise - 2)
    if shape.architecture == "gemma4" and ("q_norm" in name or "gate_inp.scale" in name):
        # Gemma 4 does not scale attention scores, but scales its router's input down.
        return (1 + 0.1 * noise) * dims[0] ** (-0.5 if "q_norm" in name else 0.5)
    return 1 + 0.1 * noise if "norm" in name or "scale" in name else dims[-1] ** -0.5 * noise


def build_metadata(shape: ModelShape) -> dict[str, Any]:
    """Return the hyperparameters as GGUF keys, without the architecture prefix."""
    head_dim_keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    metadata: dict[str, Any] = dict.fromkeys(head_dim_keys, shape.head_dim)
    metadata |= {
        "context_length": 32768,
        "block_count": shape.layer_count,
        "embedding_length": shape.hidden_size,
        "feed_forward_length": shape.intermediate_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.head_count": shape.head_count,
        "attention.head_count_kv": shape.kv_head_count,
        "rope.freq_base": 1e6 if shape.architecture in ("gemma3", "gemma4") else 10000.0,
    }
    if shape.expert_count:
        metadata |= {"expert_count": shape.expert_count, "expert_used_count": shape.top_k}
        metadata["expert_feed_forward_length"] = shape.expert_intermediate_size
    if shape.architecture == "gemma4":
        sliding_pattern = [
            not shape.is_full_attention(layer_index) for layer_index in range(shape.layer_count)
        ]
        metadata |= dict.fromkeys(head_dim_keys, 2 * shape.head_dim)
        metadata |= {f"{key}_swa": shape.head_dim for key in head_dim_keys}
        metadata["attention.head_count_kv"] = [
            shape.kv_head_count if is_sliding else shape.full_attention_kv_head_count
            for is_sliding in sliding_pattern
        ]
        metadata["attention.sliding_window_pattern"] = sliding_pattern
        metadata["attention.shared_kv_layers"] = shape.layer_count - (
            shape.first_kv_shared_layer or shape.layer_count
        )
        metadata |= {
            "embedding_length_per_layer_input": shape.per_layer_input_size,
            "rope.freq_base_swa": 10000.0,
        }
    return metadata | shape.metadata


def _add_metadata(writer: gguf.GGUFWriter, shape: ModelShape, mix: str) -> None:
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix.replace('NINE', 'Q4_K_M')}"])
    for key, value in build_metadata(shape).items():
        value_type = gguf.GGUFValueType.get_type(value)
        if value_type == gguf.GGUFValueType.INT32:
            value_type = gguf.GGUFValueType.UINT32
        writer.add_key_value(f"{shape.architecture}.{key}", value, value_type)
    add_placeholder_tokens(writer, shape.vocab_size)


def write_random_model(
    shape: ModelShape | str,
    mix: str,
    path: str | os.PathLike[str],
    seed: int = 0,
    layer_count: int | None = None,
) -> None:
    """Write a model to `path`, with the tensor types of `mix`, one of `QUANT_MIXES`.

    `shape` may be a key of `MODEL_SHAPES`. `layer_count` overrides its number of layers.
    """
    shape = MODEL_SHAPES[shape] if isinstance(shape, str) else shape
    shape = shape.with_layer_count(layer_count) if layer_count else shape
    writer = gguf.GGUFWriter(path, shape.architecture)
    _add_metadata(writer, shape, mix)
    for name, dims, tensor_type in iterate_typed_tensors(shape, mix):
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
        byte_count = math.prod(dims) // block_size * block_bytes
        writer.add_tensor_info(name, dims, np.dtype(np.float32), byte_count, tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    rng = np.random.default_rng(seed)
    get_block_pool = functools.cache(functools.partial(_make_block_pool, rng))
    with open(path, "ab") as file:
        for name, dims, tensor_type in iterate_typed_tensors(shape, mix):
            file.write(bytes(-file.tell() % writer.data_alignment))
            if tensor_type == GGMLType.F32:
                file.write(_make_random_floats(rng, shape, name, dims))
                continue
            start = int(rng.integers(_POOL_BLOCK_COUNT))
            end = start + math.prod(dims) // gguf.GGML_QUANT_SIZES[tensor_type][0]
            pool = get_block_pool(tensor_type, dims[-1])
            for pool_offset in range(0, end, _POOL_BLOCK_COUNT):
                file.write(pool[max(0, start - pool_offset) : end - pool_offset])
        file.write(bytes(-file.tell() % writer.data_alignment))
