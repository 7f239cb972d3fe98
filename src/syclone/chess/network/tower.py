"""A residual tower of 3 x 3 convolutions, computed with Winograd's F(4 x 4, 3 x 3).

Spatial activations are [64 * batch_size, channels]. In the Winograd domain they are
[36 * 4 * batch_size, channels]: 36 coefficients for each of a board's 4 tiles.
"""

import numpy as np

from syclone.chess.network.scratch import Lc0Scratch
from syclone.formats.lc0 import layers
from syclone.formats.lc0.layers import SQUARE_COUNT
from syclone.graph.builder import GraphBuilder
from syclone.graph.dense_weights import pad_groups
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.parameters import Vector
from syclone.kernels import winograd
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.float_buffer import FloatBuffer, Tensor2D
from syclone.kernels.winograd import COEFFICIENT_COUNT, TILES_PER_BOARD, ConvolutionOutput
from syclone.utils.math import round_up


def transform_to_winograd(graph: GraphBuilder, spatial: Tensor2D) -> Tensor2D:
    row_count = COEFFICIENT_COUNT * TILES_PER_BOARD * graph.batch_size
    transformed = graph.get_scratch_tensor(Lc0Scratch.WINOGRAD_INPUT, row_count, spatial.width)
    graph.nodes.append(winograd.launch_transform(graph.device, transformed, spatial, None))
    return transformed


class _SqueezeExcitation:
    """Pools in the Winograd domain, so that the inverse transform runs only once."""

    def __init__(self, memory: DeviceMemoryPlan, block: layers.ResidualBlock) -> None:
        assert block.excitation
        squeeze, excite = block.excitation
        bias = squeeze.bias + squeeze.weights @ block.second.bias
        tile_weights = np.tile(
            pad_groups(squeeze.weights, 1) / np.float32(TILES_PER_BOARD), TILES_PER_BOARD
        )
        self._squeeze = memory.preload_linear(tile_weights, bias)
        self._activation = squeeze.activation
        self._excite = memory.preload_linear(
            pad_groups(excite.weights, 0, 2), pad_groups(excite.bias, 0, 2)
        )

    def build_graph(self, graph: GraphBuilder, gemm_output: Tensor2D) -> FloatBuffer:
        """Return each board's gate logits followed by its shifts: [batch_size, 2 * channels]."""
        width = TILES_PER_BOARD * gemm_output.width
        means = graph.get_scratch_tensor(Lc0Scratch.SE_TILE_MEANS, graph.batch_size, width)
        graph.nodes.append(winograd.launch_average_pool(graph.device, means, gemm_output))
        x = graph.apply_dense_linear(means, self._squeeze, Lc0Scratch.SE_HIDDEN, self._activation)
        return graph.apply_dense_linear(x, self._excite, Lc0Scratch.SE_GATES).buffer


class Convolution:
    """If it is the last layer of `block`, it also applies that block's SE and residual add."""

    def __init__(
        self,
        memory: DeviceMemoryPlan,
        layer: layers.Dense,
        block: layers.ResidualBlock | None = None,
    ) -> None:
        self._linear = memory.preload_linear(winograd.transform_weights(layer.weights))
        self._bias, self._activation = Vector(layer.bias), layer.activation
        self._adds_residual = block is not None
        self._excitation = _SqueezeExcitation(memory, block) if block and block.excitation else None

    def get_spatial_output(self, graph: GraphBuilder, key: Lc0Scratch) -> Tensor2D:
        """Return scratch for the `spatial` argument of `build_graph`."""
        width = round_up(self._linear.rows, VECTOR_WIDTH)
        return graph.get_scratch_tensor(key, SQUARE_COUNT * graph.batch_size, width)

    def build_graph(
        self,
        graph: GraphBuilder,
        transformed: Tensor2D,
        spatial: Tensor2D | None = None,
        is_last: bool = False,
    ) -> Tensor2D:
        """Convolve `transformed`, and return the next convolution's Winograd-domain input.

        The result is also stored in `spatial`, which holds the residual beforehand. If `is_last`,
        only `spatial` is written.
        """
        out = graph.apply_dense_linear(transformed, self._linear, Lc0Scratch.WINOGRAD_OUTPUT)
        gates = self._excitation.build_graph(graph, out) if self._excitation else None
        bias = graph.memory.get_dense_vector(self._bias).buffer
        source = ConvolutionOutput(out.buffer, bias, self._activation, self._adds_residual, gates)
        transformed = graph.get_scratch_tensor(Lc0Scratch.WINOGRAD_INPUT, out.row_count, out.width)
        destination = None if is_last else transformed
        graph.nodes.append(winograd.launch_transform(graph.device, destination, spatial, source))
        return transformed


class ResidualTower:
    def __init__(self, memory: DeviceMemoryPlan, tower: layers.Tower) -> None:
        self._input_convolution = Convolution(memory, tower.input_conv)
        self._blocks = [
            (Convolution(memory, block.first), Convolution(memory, block.second, block))
            for block in tower.blocks
        ]

    def build_graph(self, graph: GraphBuilder, planes: Tensor2D) -> tuple[Tensor2D, Tensor2D]:
        """Return the tower's output, in the spatial and in the Winograd domain."""
        spatial = self._input_convolution.get_spatial_output(graph, Lc0Scratch.TOWER)
        transformed = transform_to_winograd(graph, planes)
        transformed = self._input_convolution.build_graph(graph, transformed, spatial)
        for first, second in self._blocks:
            transformed = second.build_graph(graph, first.build_graph(graph, transformed), spatial)
        return spatial, transformed
