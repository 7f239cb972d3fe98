"""Phi-3, Phi-3.5 and Phi-4: fused QKV and gate-up tensors, and LongRoPE."""

from syclone.models.architectures.base import Architecture
from syclone.models.architectures.phi3.convert import PHI3
from syclone.models.architectures.phi3.model import build_model

ARCHITECTURES = (Architecture("phi3", build_model, {"phi3": PHI3}),)
