"""The layers of an attention body. Constant linear operations are folded into the weights.

Activations have one row per square: [64 * batch_size, channels].
"""

from dataclasses import replace

import numpy as np

from syclone.chess.network.policy_map import build_position_map
from syclone.chess.network.scratch import Lc0Scratch
from syclone.formats.lc0 import layers
from syclone.formats.lc0.layers import INPUT_PLANE_COUNT, SQUARE_COUNT
from syclone.graph.builder import GraphBuilder
from syclone.graph.dense_weights import pad_groups
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.parameters import LayerNorm, Linear, Vector
from syclone.kernels.attention.bidirectional import get_padded_head_dim
from syclone.kernels.float_buffer import Tensor2D


class _LinearWithNorm:
    """Computes `norm(activation(alpha * layer(x) + residual))`.

    The outputs consist of `group_count` groups, each of which is padded separately.
    """

    def __init__(
        self,
        memory: DeviceMemoryPlan,
        layer: layers.Dense,
        norm: layers.LayerNorm,
        alpha: float = 1,
        group_count: int = 1,
    ) -> None:
        fill = -1e4 if layer.activation == "sigmoid" else 0  # Padding must activate to zero.
        self._linear = memory.preload_linear(pad_groups(layer.weights * alpha, 0, group_count))
        self._bias = Vector(pad_groups(layer.bias * alpha, 0, group_count, fill=fill))
        self._activation = layer.activation
        gamma, beta = (Vector(pad_groups(x, 0, group_count)) for x in (norm.gammas, norm.betas))
        self._norm = LayerNorm(gamma, beta, norm.epsilon, layer.output_size)

    def build_graph(
        self, graph: GraphBuilder, x: Tensor2D, key: Lc0Scratch, residual: Tensor2D | None = None
    ) -> Tensor2D:
        out = graph.apply_dense_linear(x, self._linear, key)
        return graph.apply_layer_norm(out, self._norm, self._bias, self._activation, residual)


class _PostNormFeedForward:
    def __init__(self, memory: DeviceMemoryPlan, layer: layers.FeedForward) -> None:
        self._up = memory.preload_linear(layer.first.weights, layer.first.bias)
        self._activation = layer.first.activation
        self._down = _LinearWithNorm(memory, layer.second, layer.norm, layer.alpha)

    def build_graph(self, graph: GraphBuilder, x: Tensor2D, key: Lc0Scratch) -> Tensor2D:
        hidden = graph.apply_dense_linear(x, self._up, Lc0Scratch.FFN_HIDDEN, self._activation)
        return self._down.build_graph(graph, hidden, key, residual=x)


class _Smolgen:
    """lc0's bias on the attention scores, which it computes from the whole board.

    `generator` is the final projection to 64 * 64 scores, which all layers share.
    """

    def __init__(
        self, memory: DeviceMemoryPlan, layer: layers.Smolgen, head_count: int, generator: Linear
    ) -> None:
        self.compress = memory.preload_linear(layer.compress.weights)
        self._head_count, self._generator = head_count, generator
        first = replace(layer.first, weights=pad_groups(layer.first.weights, 1, SQUARE_COUNT))
        self._first = _LinearWithNorm(memory, first, layer.first_norm)
        self._second = _LinearWithNorm(
            memory, layer.second, layer.second_norm, group_count=head_count
        )

    def build_graph(self, graph: GraphBuilder, compressed: Tensor2D) -> Tensor2D:
        """Map the output of `compress` to score biases [batch_size * head_count, 64 * 64]."""
        boards = compressed.reshape_rows(graph.batch_size)
        hidden = self._first.build_graph(graph, boards, Lc0Scratch.SMOLGEN_HIDDEN)
        per_head = self._second.build_graph(graph, hidden, Lc0Scratch.SMOLGEN_PER_HEAD)
        per_head = per_head.reshape_rows(graph.batch_size * self._head_count)
        return graph.apply_dense_linear(per_head, self._generator, Lc0Scratch.SMOLGEN_SCORES)


class EncoderLayer:
    """Self-attention and a feed-forward layer, each followed by a residual add and a LayerNorm."""

    def __init__(
        self, memory: DeviceMemoryPlan, layer: layers.Encoder, smolgen_generator: Linear | None
    ) -> None:
        self._head_count = head_count = layer.head_count
        head_dim = layer.queries.output_size // head_count
        padded_head_dim = get_padded_head_dim(memory.device, memory.dense_fp16, head_dim)
        qkv = layer.queries.weights / head_dim**0.5, layer.keys.weights, layer.values.weights
        self._qkv = memory.preload_linear(
            np.concatenate([pad_groups(weights, 0, head_count, padded_head_dim) for weights in qkv])
        )
        query_bias = layer.queries.bias / head_dim**0.5
        self._query_bias = Vector(pad_groups(query_bias, 0, head_count, padded_head_dim))
        # Softmax is invariant to the key bias, and the value bias passes through it unchanged.
        output = layers.Dense(
            pad_groups(layer.output.weights, 1, head_count, padded_head_dim),
            layer.output.bias + layer.output.weights @ layer.values.bias,
        )
        self._output = _LinearWithNorm(memory, output, layer.norm, layer.alpha)
        self._feed_forward = _PostNormFeedForward(memory, layer.feed_forward)
        self._smolgen = None
        if layer.smolgen and smolgen_generator:
            self._smolgen = _Smolgen(memory, layer.smolgen, head_count, smolgen_generator)

    def build_graph(self, graph: GraphBuilder, x: Tensor2D, key: Lc0Scratch) -> Tensor2D:
        """Return the layer's output in the scratch buffer `key`, which may be that of `x`."""
        if self._smolgen:
            qkv, compressed = graph.apply_dense_linears(
                x,
                {Lc0Scratch.QKV: self._qkv, Lc0Scratch.SMOLGEN_COMPRESSED: self._smolgen.compress},
            )
            score_bias = self._smolgen.build_graph(graph, compressed)
        else:
            qkv, score_bias = graph.apply_dense_linear(x, self._qkv, Lc0Scratch.QKV), None
        attention = graph.apply_bidirectional_attention(
            qkv, self._head_count, self._query_bias, Lc0Scratch.ATTENTION_OUTPUT, score_bias
        )
        x = self._output.build_graph(graph, attention, Lc0Scratch.FFN_INPUT, residual=x)
        return self._feed_forward.build_graph(graph, x, key)


class InputEmbedding:
    """Position-independent terms become a per-square bias, and the gates fold into the norm."""

    def __init__(
        self, memory: DeviceMemoryPlan, layer: layers.Embedding, follows_tower: bool
    ) -> None:
        weights, bias = layer.dense.weights, np.tile(layer.dense.bias, (SQUARE_COUNT, 1))
        self._feature_linears: tuple[Linear, Linear] | None = None
        """Of a dense embedding: piece planes to features, and features to channels."""
        if not follows_tower:
            feature_weights = weights[:, INPUT_PLANE_COUNT:]
            weights = weights[:, :INPUT_PLANE_COUNT]
            if layer.features:
                constant_features = layer.features.bias.reshape(SQUARE_COUNT, -1)
                self._feature_linears = (
                    memory.preload_linear(pad_groups(layer.features.weights, 0, SQUARE_COUNT)),
                    memory.preload_linear(feature_weights),
                )
            else:
                constant_features = build_position_map()
            bias += constant_features @ feature_weights.T
        self._linear, self._bias = memory.preload_linear(weights), Vector(bias)
        self._activation = layer.dense.activation
        gamma, beta = layer.gates or (np.ones_like(bias), np.zeros_like(bias))
        if layer.norm:
            gamma, beta = layer.norm.gammas * gamma, layer.norm.betas * gamma + beta
        epsilon = layer.norm.epsilon if layer.norm else None
        self._norm = LayerNorm(Vector(gamma), Vector(beta), epsilon, layer.dense.output_size)
        self._feed_forward = layer.feed_forward and _PostNormFeedForward(memory, layer.feed_forward)

    @property
    def reads_piece_planes(self) -> bool:
        return self._feature_linears is not None

    def build_graph(
        self, graph: GraphBuilder, x: Tensor2D, pieces: Tensor2D | None, key: Lc0Scratch
    ) -> Tensor2D:
        """`pieces` is [batch_size, 64 * 12], and is required if `reads_piece_planes`."""
        features = None
        if self._feature_linears and pieces:
            extract, project = self._feature_linears
            features = graph.apply_dense_linear(pieces, extract, Lc0Scratch.ATTENTION_OUTPUT)
            features = graph.apply_dense_linear(features.reshape_rows(x.row_count), project, key)
        output_key = Lc0Scratch.FFN_INPUT if self._feed_forward else key
        x = graph.apply_dense_linear(x, self._linear, output_key)
        x = graph.apply_layer_norm(x, self._norm, self._bias, self._activation, features)
        return self._feed_forward.build_graph(graph, x, key) if self._feed_forward else x
