"""A decoder-only language model: token embedding, blocks of layers, final norm and LM head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Protocol, Self

from syclone.graph.builder import GraphBuilder
from syclone.graph.parameters import KVCacheSpec, Linear, RecurrentStateSpec, RmsNorm
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers.resources import LayerResources


class DecoderLayer(Protocol):
    def get_resources(self) -> LayerResources:
        """Return the weights and the caches that `build_graph` uses."""

    def build_graph(self, graph: GraphBuilder) -> None:
        """Append the nodes that update the residual stream."""


DecoderBlock = tuple[DecoderLayer, ...]


@dataclass(frozen=True)
class DecoderModel:
    embedding: Linear
    blocks: tuple[DecoderBlock, ...]
    final_norm: RmsNorm
    lm_head: Linear
    context_length: int
    """The context length that the model was trained for."""
    embedding_scale: float = 1.0
    logit_softcap: float = 0.0
    """0 disables soft-capping of the logits."""
    per_layer_input_size: int = 0
    """Values that are carried along with each row of the residual stream."""

    @classmethod
    def from_gguf(
        cls,
        reader: GGUFModelReader,
        hidden_size: int,
        blocks: Sequence[DecoderBlock],
        *,
        embedding_scale: float = 1.0,
        logit_softcap: float = 0.0,
        per_layer_input_size: int = 0,
    ) -> Self:
        """Read the embedding, the final norm and the LM head, which may be tied to the first."""
        lm_head = embedding = reader.read_linear(hidden_size, ("token_embd", None))
        if reader.has_tensor("output.weight"):
            lm_head = reader.read_linear(hidden_size, ("output", embedding.rows))
        norm = reader.read_rms_norm("output_norm", hidden_size)
        context_length = reader.get_int("context_length")
        return cls(
            embedding,
            tuple(blocks),
            norm,
            lm_head,
            context_length,
            embedding_scale,
            logit_softcap,
            per_layer_input_size,
        )

    @cached_property
    def max_default_context_length(self) -> int:
        """The upper bound on a context length that the user did not choose.

        With LongRoPE it is the original context length, up to which `transformers` uses the short
        factors. A longer context selects the long factors for every sequence.
        """
        ropes = (resources.rope for resources in self._resources)
        limits = [rope.long_context[0] for rope in ropes if rope and rope.long_context]
        return min([self.context_length, *limits])

    @property
    def vocab_size(self) -> int:
        return self.lm_head.rows

    @property
    def hidden_size(self) -> int:
        return self.embedding.cols

    @cached_property
    def sliding_window(self) -> int:
        """The longest sliding window in tokens, or 0 if no layer has one."""
        return max((spec.config.sliding_window for spec in self._kv_caches), default=0)

    @cached_property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent_states)

    @cached_property
    def last_split_index(self) -> int:
        """The last block at which another device can start. Later blocks may share its KV cache."""
        owner_indices: dict[KVCacheSpec, int] = {}
        last_index = len(self.blocks)
        for index, block in enumerate(self.blocks):
            for layer in block:
                spec = layer.get_resources().kv_cache
                if spec and owner_indices.setdefault(spec, index) < index:
                    last_index = min(last_index, owner_indices[spec])
        return last_index

    @cached_property
    def cache_free_layers(self) -> list[DecoderLayer]:
        """The layers after the last cache write. Prefill skips them for rows without logits."""
        layers: list[DecoderLayer] = []
        written: set[KVCacheSpec | RecurrentStateSpec] = set()
        for layer in chain(*self.blocks):
            resources = layer.get_resources()
            caches = {spec for spec in (resources.kv_cache, resources.recurrent_state) if spec}
            layers = [*layers, layer] if caches <= written else []
            written |= caches
        return layers

    @cached_property
    def linears(self) -> list[Linear]:
        """The linear layers of the blocks, without the embedding and the LM head."""
        return [linear for resources in self._resources for linear in resources.linears]

    @property
    def active_weight_bytes(self) -> int:
        """The file size of the weight matrices that one token is multiplied by."""
        return sum(
            tensor.data.size * linear.top_k // linear.expert_count
            for linear in [*self.linears, self.lm_head]
            for tensor in linear.tensors
        )

    def count_prefill_flops(self, token_count: int, context_depth: int = 0) -> int:
        """Return the matmul and attention FLOPs of `token_count` tokens at `context_depth`."""
        flops, stop = 2 * self.lm_head.rows * self.lm_head.cols, context_depth + token_count + 1
        for layer in chain(*self.blocks):
            resources = layer.get_resources()
            lengths = range(stop - (1 if layer in self.cache_free_layers else token_count), stop)
            weight_count = sum(x.rows * x.cols * x.top_k for x in resources.linears)
            flops += 2 * len(lengths) * weight_count
            if resources.kv_cache:
                config = resources.kv_cache.config
                key_count = sum(min(length, config.sliding_window or length) for length in lengths)
                flops += 4 * config.query_head_count * config.head_dim * key_count
        return flops

    def count_cache_read_bytes(self, context_depth: int) -> int:
        """Return the bytes of fp16 KV cache and recurrent state that one decode step reads."""
        kv_bytes = sum(
            4
            * config.kv_head_count
            * config.head_dim
            * min(context_depth, config.sliding_window or context_depth)
            for config in (spec.config for spec in self._kv_caches)
        )
        return kv_bytes + sum(4 * spec.config.state_size for spec in self._recurrent_states)

    @property
    def _resources(self) -> list[LayerResources]:
        return [layer.get_resources() for layer in chain(*self.blocks)]

    @property
    def _kv_caches(self) -> list[KVCacheSpec]:
        """One entry per attention layer, so a shared cache is repeated."""
        return [resources.kv_cache for resources in self._resources if resources.kv_cache]

    @property
    def _recurrent_states(self) -> list[RecurrentStateSpec]:
        return [entry.recurrent_state for entry in self._resources if entry.recurrent_state]
