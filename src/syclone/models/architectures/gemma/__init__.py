"""Gemma 2 and 3: post-norms, logit softcapping, and a sliding window in most layers."""

from functools import partial

from syclone.models.architectures.base import Architecture, map_multimodal_types
from syclone.models.architectures.gemma.convert import GEMMA2, GEMMA3
from syclone.models.architectures.gemma.model import build_model

ARCHITECTURES = (
    Architecture("gemma2", partial(build_model, version=2), {"gemma2": GEMMA2}),
    Architecture("gemma3", partial(build_model, version=3), map_multimodal_types("gemma3", GEMMA3)),
)
