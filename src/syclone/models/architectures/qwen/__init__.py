"""Qwen 2 and 2.5, and Qwen 3, which adds QK norms and has a MoE variant."""

from functools import partial

from syclone.models.architectures.base import Architecture
from syclone.models.architectures.qwen.convert import QWEN2, QWEN3, QWEN3_MOE
from syclone.models.architectures.qwen.model import build_model

ARCHITECTURES = (
    Architecture("qwen2", build_model, {"qwen2": QWEN2}),
    Architecture("qwen3", partial(build_model, qk_norm=True), {"qwen3": QWEN3}),
    Architecture(
        "qwen3moe", partial(build_model, qk_norm=True, is_moe=True), {"qwen3_moe": QWEN3_MOE}
    ),
)
