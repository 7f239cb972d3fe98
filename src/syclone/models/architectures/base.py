"""The records with which a model family declares its architectures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from syclone.formats.hf.gguf_builder import GGUFBuilder
from syclone.models.decoder import DecoderModel
from syclone.models.gguf_reader import GGUFModelReader


@dataclass(frozen=True)
class HFConverter:
    """Maps one `transformers` model type to the keys, tensors and layouts of published GGUFs."""

    convert_model: Callable[[GGUFBuilder], None]
    """Adds the GGUF keys and tensors to the builder."""
    defaults: dict[str, object] = field(default_factory=dict)
    """The `transformers` defaults of keys that config.json may omit."""
    required_values: dict[str, object] = field(default_factory=dict)
    """Config keys that affect the logits, each with the only value that GGUF can express."""
    norm_offset: float = 0.0
    """Added to the checkpoint's norm weights: 1 for models that scale by `1 + weight`."""


@dataclass(frozen=True)
class Architecture:
    """A GGUF architecture: how to build its model, and which checkpoints convert to it."""

    name: str
    """The value of `general.architecture`."""
    build_model: Callable[[GGUFModelReader], DecoderModel]
    converters: Mapping[str, HFConverter]
    """By the `model_type` in config.json."""


def map_multimodal_types(model_type: str, converter: HFConverter) -> dict[str, HFConverter]:
    """Map both `model_type`, which has an image encoder, and its text-only form to `converter`."""
    return {model_type: converter, f"{model_type}_text": converter}
