"""Gemma 4, text only.

Sliding and full attention layers differ in shape. The small models have per-layer embeddings and
share KV caches among their last layers; one large model has experts beside each dense FFN.
"""

from syclone.models.architectures.base import Architecture, map_multimodal_types
from syclone.models.architectures.gemma4.convert import GEMMA4, GEMMA4_UNIFIED
from syclone.models.architectures.gemma4.model import build_model

_CONVERTERS = {
    **map_multimodal_types("gemma4", GEMMA4),
    **map_multimodal_types("gemma4_unified", GEMMA4_UNIFIED),
}
ARCHITECTURES = (Architecture("gemma4", build_model, _CONVERTERS),)
