"""A whole lc0 network on a device: from a packed request, through body and heads, to results."""

from collections.abc import Callable

from syclone.chess.network.encoders import EncoderLayer, InputEmbedding
from syclone.chess.network.heads import DenseHead, load_policy_head
from syclone.chess.network.io_kernels import (
    POSITION_RECORD_WORDS,
    VALUE_OUTPUT_COUNT,
    launch_expand_planes,
    launch_gather_results,
)
from syclone.chess.network.scratch import Lc0Scratch
from syclone.chess.network.tower import ResidualTower
from syclone.devices import Device, GraphNode
from syclone.formats.lc0.layers import (
    INPUT_PLANE_COUNT,
    PIECE_PLANE_COUNT,
    POLICY_SIZE,
    SQUARE_COUNT,
    Lc0Weights,
)
from syclone.graph.builder import GraphBuilder
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.lang import Buffer, f32, u32

_VALUE_KEYS = Lc0Scratch.VALUE_SQUARES, Lc0Scratch.VALUE_HIDDEN, Lc0Scratch.VALUE_OUTPUT
_MOVES_LEFT_KEYS = (
    Lc0Scratch.MOVES_LEFT_SQUARES,
    Lc0Scratch.MOVES_LEFT_HIDDEN,
    Lc0Scratch.MOVES_LEFT_OUTPUT,
)


class Lc0Model:
    """Owns the device memory for batches of up to `max_batch_size`, and their recorded graphs.

    It keeps no reference to the weight matrices of `weights`.
    """

    def __init__(
        self, weights: Lc0Weights, device: Device, fp16: bool, max_batch_size: int
    ) -> None:
        self.device, self._max_batch_size = device, max_batch_size
        self._memory = memory = DeviceMemoryPlan(device, dense_fp16=fp16)
        smolgen = memory.preload_linear(weights.smolgen.weights) if weights.smolgen else None
        self._tower = weights.tower and ResidualTower(memory, weights.tower)
        self._embedding = weights.embedding and InputEmbedding(
            memory, weights.embedding, follows_tower=bool(weights.tower)
        )
        self._encoders = [EncoderLayer(memory, layer, smolgen) for layer in weights.encoders]
        self._value_head = DenseHead(memory, weights.value, _VALUE_KEYS)
        self._moves_left_head = weights.moves_left and DenseHead(
            memory, weights.moves_left, _MOVES_LEFT_KEYS
        )
        self._policy_head = load_policy_head(memory, weights.policy, smolgen)
        self._recorded_graphs: dict[int, Callable[[], None]] = {}
        self.build_graph(max_batch_size)  # Sizes every buffer.
        memory.allocate_and_upload()
        self.request, self.results = self._get_io_buffers()

    def get_recorded_graph(self, batch_size: int) -> Callable[[], None]:
        """Return a function that enqueues the evaluation of `request` into `results`."""
        if batch_size not in self._recorded_graphs:
            self._recorded_graphs[batch_size] = self.device.record(self.build_graph(batch_size))
        return self._recorded_graphs[batch_size]

    def build_graph(self, batch_size: int) -> list[GraphNode]:
        graph, (request, results) = GraphBuilder(self._memory, batch_size), self._get_io_buffers()
        x = graph.get_scratch_tensor(
            Lc0Scratch.INPUT_PLANES, SQUARE_COUNT * batch_size, INPUT_PLANE_COUNT
        )
        pieces = transformed = None
        if self._embedding and self._embedding.reads_piece_planes:
            width = SQUARE_COUNT * PIECE_PLANE_COUNT
            pieces = graph.get_scratch_tensor(Lc0Scratch.PIECE_PLANES, batch_size, width)
        graph.nodes.append(launch_expand_planes(self.device, x, pieces, request))
        if self._tower:
            x, transformed = self._tower.build_graph(graph, x)
        if self._embedding:
            x, transformed = self._embedding.build_graph(graph, x, pieces, Lc0Scratch.BODY), None
        for encoder in self._encoders:
            x = encoder.build_graph(graph, x, Lc0Scratch.BODY)
        value = self._value_head.build_graph(graph, x), self._value_head.output_count
        moves_left = self._moves_left_head.build_graph(graph, x) if self._moves_left_head else None
        policy = self._policy_head.build_graph(graph, x, transformed)
        graph.nodes.append(
            launch_gather_results(self.device, results, request, policy, value, moves_left)
        )
        return graph.nodes

    def _get_io_buffers(self) -> tuple[Buffer[u32], Buffer[f32]]:
        """Return the request (records, move offsets, move codes) and results (values, logits)."""
        request_size = self._max_batch_size * (POSITION_RECORD_WORDS + 1 + POLICY_SIZE) + 1
        results_size = self._max_batch_size * (VALUE_OUTPUT_COUNT + POLICY_SIZE)
        return (
            self._memory.get_scratch(Lc0Scratch.REQUEST, u32, request_size),
            self._memory.get_scratch(Lc0Scratch.RESULTS, f32, results_size),
        )
