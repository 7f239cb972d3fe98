"""Validates a checkpoint against its architecture, and lists the contents of its GGUF file."""

import re
from pathlib import Path
from typing import Any

from gguf import GGUFValue, GGUFValueType

from syclone.errors import ModelError
from syclone.formats.gguf.contents import GGUFContents
from syclone.formats.hf.config import HFConfig
from syclone.formats.hf.files import get_model_name
from syclone.formats.hf.gguf_builder import GGUFBuilder
from syclone.formats.hf.weights import StoredTensor, list_tensors
from syclone.loader.hf_sampling import convert_sampling_defaults
from syclone.loader.hf_tokenizer import convert_tokenizer
from syclone.models.architectures.base import HFConverter
from syclone.models.architectures.registry import get_converter
from syclone.tokenizer.vocabulary import is_phi3_name

_MULTIMODAL_PREFIX = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|embed_vision|multi_modal_projector"
    r"|audio_tower|embed_audio)\."
)
# Old checkpoints store the RoPE frequencies, which `transformers` recomputes too.
_RECOMPUTED_SUFFIX = ".rotary_emb.inv_freq"
# Phi-3 ships a copy of its `transformers` code.
_KNOWN_REMOTE_CODE = "modeling_phi3.Phi3ForCausalLM"
_INHERITED_KEYS = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
"""Top-level keys that override those in `text_config`."""


def read_checkpoint(
    directory: Path, tensors: dict[str, StoredTensor] | None = None
) -> GGUFContents:
    """Map the language model in `directory` to GGUF, without reading its weights yet.

    `tensors` replaces the directory's own, for a checkpoint whose weights are not downloaded.
    """
    root_config = HFConfig.from_file(directory / "config.json")
    architecture, converter = get_converter(root_config)
    config = _get_text_config(root_config, converter)
    text_tensors = _select_text_tensors(tensors or list_tensors(directory))
    builder = GGUFBuilder(config, text_tensors, converter.norm_offset)
    converter.convert_model(builder)
    if builder.unused_tensors:
        name = min(tensor.name for tensor in builder.unused_tensors.values())
        raise ModelError(f"{directory}: the tensor {name} is not supported")
    keys: dict[str, Any] = {
        **{f"{architecture}.{key}": value for key, value in builder.keys.items()},
        **convert_tokenizer(directory, config, architecture),
    }
    keys["general.name"] = _get_general_name(directory, architecture, keys)
    metadata = {key: _to_gguf_value(value) for key, value in keys.items() if value != []}
    metadata |= convert_sampling_defaults(directory)
    return GGUFContents(directory, architecture, metadata, builder.tensors)


def _get_text_config(root: HFConfig, converter: HFConverter) -> HFConfig:
    """Return the language model's validated config, which multimodal models nest in `root`."""
    quantization = root.get_section("quantization_config").values
    if quantization and quantization.get("quant_method") != "mxfp4":
        raise root.make_error("quantization_config")
    code = root.get_section("auto_map").get_value("AutoModelForCausalLM", str, _KNOWN_REMOTE_CODE)
    if not code.endswith(_KNOWN_REMOTE_CODE):
        raise root.make_error("auto_map")

    config = root.get_section("text_config") if root.has_key("text_config") else root
    config.values.update({key: root.values[key] for key in _INHERITED_KEYS if root.has_key(key)})
    config = config.apply_defaults(converter.defaults).apply_defaults({"rms_norm_eps": 1e-6})
    config.require_values(converter.required_values | {"is_causal": True})
    return config


def _get_general_name(directory: Path, architecture: str, keys: dict[str, Any]) -> str:
    """Return `general.name`, by which engines detect Phi-3's whitespace-stripping tokenizer."""
    name = get_model_name(directory)
    is_phi3 = architecture == "phi3" and keys["tokenizer.ggml.model"] == "llama"
    if is_phi3 and "<|endoftext|>" in keys["tokenizer.ggml.tokens"] and not is_phi3_name(name):
        return f"{name} (Phi-3)"
    return name


def _select_text_tensors(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the language model's tensors, named as in a text-only checkpoint."""
    selected: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        if _MULTIMODAL_PREFIX.match(name) or name.endswith(_RECOMPUTED_SUFFIX):
            continue
        existing = selected.setdefault(name.replace("language_model.", ""), tensor)
        if existing is not tensor:
            raise ModelError(f"{tensor.path}: the tensor {name} duplicates {existing.name}")
    return selected


def _to_gguf_value(value: Any) -> GGUFValue:
    """llama.cpp requires unsigned sizes and ids. Other types are inferred from the Python type."""
    value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
    return GGUFValue(value, value_type)
