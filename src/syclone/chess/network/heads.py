"""The policy, value and moves-left heads. Their input is [64 * batch_size, channels]."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from syclone.chess.network.encoders import EncoderLayer
from syclone.chess.network.io_kernels import BilinearPolicy, IndexedPolicy
from syclone.chess.network.policy_map import build_classical_indices, build_convolution_indices
from syclone.chess.network.scratch import Lc0Scratch
from syclone.chess.network.tower import Convolution, transform_to_winograd
from syclone.formats.lc0 import layers
from syclone.formats.lc0.layers import SQUARE_COUNT
from syclone.graph.builder import GraphBuilder
from syclone.graph.dense_weights import pad_groups
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.parameters import Linear, Vector
from syclone.kernels.float_buffer import Tensor2D


class DenseHead:
    """A linear layer on each square, then linear layers on the flattened board.

    `keys` names the scratch buffer of each layer's output.
    """

    def __init__(
        self, memory: DeviceMemoryPlan, head: layers.BoardHead, keys: Sequence[Lc0Scratch]
    ) -> None:
        self.output_count = head.board[-1].output_size
        self._layers: list[tuple[Linear, Lc0Scratch, str]] = []
        for i, (layer, key) in enumerate(zip([head.squares, *head.board], keys, strict=True)):
            weights = pad_groups(layer.weights, 1, SQUARE_COUNT if i == 1 else 1)
            self._layers.append((memory.preload_linear(weights, layer.bias), key, layer.activation))

    def build_graph(self, graph: GraphBuilder, x: Tensor2D) -> Tensor2D:
        """Return [batch_size, output_count], padded."""
        for linear, key, activation in self._layers:
            x = graph.apply_dense_linear(x, linear, key, activation).reshape_rows(graph.batch_size)
        return x


class PolicyHead(Protocol):
    def build_graph(
        self, graph: GraphBuilder, x: Tensor2D, transformed: Tensor2D | None
    ) -> tuple[IndexedPolicy | BilinearPolicy, int]:
        """Return the source of the move logits, and the width of its rows.

        `transformed` is `x` in the Winograd domain, if the body has computed that.
        """


def load_policy_head(
    memory: DeviceMemoryPlan,
    head: layers.BoardHead | layers.ConvolutionPolicy | layers.AttentionPolicy,
    smolgen_generator: Linear | None,
) -> PolicyHead:
    match head:
        case layers.BoardHead():
            return _ClassicalPolicyHead(memory, head)
        case layers.ConvolutionPolicy():
            return _ConvolutionPolicyHead(memory, head)
        case layers.AttentionPolicy():
            return _AttentionPolicyHead(memory, head, smolgen_generator)


class _ClassicalPolicyHead:
    def __init__(self, memory: DeviceMemoryPlan, head: layers.BoardHead) -> None:
        self._head = DenseHead(memory, head, (Lc0Scratch.POLICY_SQUARES, Lc0Scratch.POLICY_OUTPUT))
        self._logit_indices = Vector(build_classical_indices())

    def build_graph(
        self, graph: GraphBuilder, x: Tensor2D, transformed: Tensor2D | None
    ) -> tuple[IndexedPolicy, int]:
        logits = self._head.build_graph(graph, x)
        indices = graph.memory.get_index_table(self._logit_indices)
        return IndexedPolicy(logits.buffer, indices), logits.width


class _ConvolutionPolicyHead:
    def __init__(self, memory: DeviceMemoryPlan, head: layers.ConvolutionPolicy) -> None:
        self._first, self._second = (Convolution(memory, x) for x in (head.first, head.second))
        self._logit_indices = Vector(build_convolution_indices(head.second.output_size))

    def build_graph(
        self, graph: GraphBuilder, x: Tensor2D, transformed: Tensor2D | None
    ) -> tuple[IndexedPolicy, int]:
        logits = self._second.get_spatial_output(graph, Lc0Scratch.POLICY_OUTPUT)
        hidden = self._first.build_graph(graph, transformed or transform_to_winograd(graph, x))
        self._second.build_graph(graph, hidden, logits, is_last=True)
        indices = graph.memory.get_index_table(self._logit_indices)
        return IndexedPolicy(logits.buffer, indices), SQUARE_COUNT * logits.width


class _AttentionPolicyHead:
    """A logit is bilinear in its two squares, so the query and key projections fold into one."""

    def __init__(
        self,
        memory: DeviceMemoryPlan,
        head: layers.AttentionPolicy,
        smolgen_generator: Linear | None,
    ) -> None:
        self._embedding = memory.preload_linear(head.embedding.weights, head.embedding.bias)
        self._activation = head.embedding.activation
        self._encoders = [EncoderLayer(memory, x, smolgen_generator) for x in head.encoders]
        # Homogeneous coordinates: the bias is the last column, and multiplies a constant 1.
        queries, keys = (np.column_stack([x.weights, x.bias]) for x in (head.queries, head.keys))
        bilinear = queries.T @ keys / len(keys) ** 0.5
        promotions = (head.promotions[[2, 1, 0]] + head.promotions[3]) @ keys
        from_square_bias = np.append(bilinear[:-1, -1], np.float32(0))
        biases = np.vstack([from_square_bias, bilinear[-1], promotions])
        self._queries = memory.preload_linear(bilinear[:-1, :-1].T)
        self._biases = memory.preload_linear(biases[:, :-1], biases[:, -1])
        """The terms that depend on one square only: as origin, as target, and for promotions."""

    def build_graph(
        self, graph: GraphBuilder, x: Tensor2D, transformed: Tensor2D | None
    ) -> tuple[BilinearPolicy, int]:
        x = graph.apply_dense_linear(x, self._embedding, Lc0Scratch.POLICY_OUTPUT, self._activation)
        for encoder in self._encoders:
            x = encoder.build_graph(graph, x, Lc0Scratch.POLICY_OUTPUT)
        queries, biases = graph.apply_dense_linears(
            x, {Lc0Scratch.FFN_INPUT: self._queries, Lc0Scratch.POLICY_BIASES: self._biases}
        )
        return BilinearPolicy(queries.buffer, x.buffer, biases.buffer), x.width
