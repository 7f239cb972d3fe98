"""Qwen 3.5, dense and MoE: Gated DeltaNet in most layers, and gated attention in the others."""

from functools import partial

from syclone.models.architectures.base import Architecture, map_multimodal_types
from syclone.models.architectures.qwen35.convert import QWEN35, QWEN35_MOE
from syclone.models.architectures.qwen35.model import build_model

ARCHITECTURES = (
    Architecture("qwen35", build_model, map_multimodal_types("qwen3_5", QWEN35)),
    Architecture(
        "qwen35moe",
        partial(build_model, is_moe=True),
        map_multimodal_types("qwen3_5_moe", QWEN35_MOE),
    ),
)
