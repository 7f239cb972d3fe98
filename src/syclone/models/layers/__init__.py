"""The layers that architectures are built from."""

from syclone.models.layers.attention import Attention, read_attention_config
from syclone.models.layers.delta_net import DeltaNet
from syclone.models.layers.feed_forward import FeedForward
from syclone.models.layers.moe import Experts, MoELayer
from syclone.models.layers.resources import LayerResources

__all__ = [
    "Attention",
    "DeltaNet",
    "Experts",
    "FeedForward",
    "LayerResources",
    "MoELayer",
    "read_attention_config",
]
