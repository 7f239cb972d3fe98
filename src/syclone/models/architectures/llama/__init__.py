"""Llama 1 to 3, and the models with the same architecture: Mistral, Solar, SmolLM."""

from syclone.models.architectures.base import Architecture
from syclone.models.architectures.llama.convert import LLAMA, MISTRAL
from syclone.models.architectures.llama.model import build_model

ARCHITECTURES = (Architecture("llama", build_model, {"llama": LLAMA, "mistral": MISTRAL}),)
