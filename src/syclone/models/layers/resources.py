"""What a layer declares about its weights and caches."""

from dataclasses import dataclass

from syclone.graph.parameters import KVCacheSpec, Linear, RecurrentStateSpec, RopeConfig


@dataclass(frozen=True)
class LayerResources:
    """Determines cache sizes, the blocks at which a model can be split, and its FLOP count."""

    linears: tuple[Linear, ...]
    kv_cache: KVCacheSpec | None = None
    """The KV cache that the layer attends over. The first layer that declares it also writes it."""
    recurrent_state: RecurrentStateSpec | None = None
    rope: RopeConfig | None = None
