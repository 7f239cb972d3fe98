"""Mixture-of-experts layers. Routing runs on the device, so the host never waits for it."""

from dataclasses import dataclass, replace
from enum import auto
from typing import Self

from syclone.graph.builder import GraphBuilder
from syclone.graph.parameters import Linear, RmsNorm, Vector
from syclone.graph.scratch import Scratch, ScratchKey
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import (
    Epilogue,
    Prologue,
    ResidualAddEpilogue,
    RowBuffer,
    get_row_group_size,
)
from syclone.kernels.elementwise.gating import (
    BroadcastPrologue,
    GateActivation,
    GateEpilogue,
    GatePrologue,
    make_gate_prologue,
)
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.moe import (
    ColumnConcatExperts,
    ConcatExpertsPrologue,
    ExpertBiasEpilogue,
    ExpertTokenLists,
    ExpertWeights,
    RoutingResult,
    RoutingWeightPrologue,
    RowConcatExperts,
    SplitExpertsEpilogue,
    build_expert_token_lists,
    select_experts,
)
from syclone.lang import f32, i32
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers.feed_forward import read_gated_linears
from syclone.models.layers.resources import LayerResources
from syclone.utils.math import round_up

MAX_EXPERTS = 4096
MAX_TOP_K = 32


class _MoEScratch(ScratchKey):
    """An assignment is a pair of a token and one of its `top_k` experts."""

    EXPERT_IDS = auto()
    ROUTING_WEIGHTS = auto()
    TOKEN_COUNTS = auto()
    SORTED_ASSIGNMENTS = auto()
    INTERMEDIATE = auto()
    OUTPUT = auto()


@dataclass(frozen=True)
class Experts:
    """Gated feed-forward layers, of which each token uses the `top_k` with the highest logits."""

    norm: RmsNorm
    gate_up: Linear
    down: Linear
    activation: GateActivation = "silu"
    expert_scales: Vector | None = None
    """A factor for each expert's output."""

    @classmethod
    def from_gguf(
        cls,
        reader: GGUFModelReader,
        prefix: str,
        hidden_size: int,
        norm_name: str,
        activation: GateActivation = "silu",
    ) -> Self:
        expert_count, top_k = reader.get_int("expert_count"), reader.get_int("expert_used_count")
        if not top_k <= min(expert_count, MAX_TOP_K) or not 1 < expert_count <= MAX_EXPERTS:
            reader.raise_error(
                f"cannot choose {top_k} of {expert_count} experts: expert_count must be from 2 to "
                f"{MAX_EXPERTS}, and expert_used_count at most expert_count and {MAX_TOP_K}"
            )
        intermediate_size = reader.get_int("expert_feed_forward_length")
        linears = read_gated_linears(
            reader, prefix, hidden_size, intermediate_size, "_exps", (expert_count, top_k)
        )
        return cls(reader.read_rms_norm(f"{prefix}.{norm_name}", hidden_size), *linears, activation)

    def apply_experts(
        self, graph: GraphBuilder, router_logits: RowBuffer, allow_residual_add: bool
    ) -> RowBuffer | None:
        """Return the weighted sum of each token's `top_k` experts, [batch_size, hidden_size].

        With `allow_residual_add`, the sum may instead be added to the residual stream, and the
        result is then None.
        """
        memory, expert_count, top_k = graph.memory, self.down.expert_count, self.down.top_k
        assignment_count = graph.batch_size * top_k
        padded_count = round_up(assignment_count, VECTOR_WIDTH)
        routing = RoutingResult(
            memory.get_scratch(_MoEScratch.EXPERT_IDS, i32, padded_count),
            memory.get_scratch(_MoEScratch.ROUTING_WEIGHTS, f32, padded_count),
            top_k,
        )
        launch = select_experts.over(graph.batch_size, graph.device.tuning.subgroup)
        scales = graph.bind_vector(self.expert_scales)
        graph.nodes.append(launch(routing, router_logits, expert_count, scales))

        # Interleaved weights allow gating in the epilogue. Otherwise the next matmul does it.
        interleaved = self.gate_up.interleaved
        width = self.down.cols if interleaved else 2 * self.down.cols
        rows = memory.get_scratch_rows(_MoEScratch.INTERMEDIATE, assignment_count, width)
        epilogue: Epilogue = GateEpilogue(self.activation, rows) if interleaved else rows
        activations = RoutingWeightPrologue(
            rows if interleaved else make_gate_prologue(self.activation, rows, False), routing
        )
        if bias := graph.bind_vector(self.gate_up.bias):
            epilogue = ExpertBiasEpilogue(epilogue, bias, self.gate_up.rows, routing)
        if graph.batch_size == 1:
            return self._build_single_token(
                graph, routing, epilogue, activations, allow_residual_add
            )
        return self._build_grouped_gemms(graph, routing, epilogue, activations)

    def _build_single_token(
        self,
        graph: GraphBuilder,
        routing: RoutingResult,
        gate_up_epilogue: Epilogue,
        activations: Prologue,
        add_to_residual: bool,
    ) -> RowBuffer | None:
        """Multiply by the selected experts as if they were one matrix."""
        expert_count, top_k = self.down.expert_count, self.down.top_k
        for first_row, stack in graph.memory.get_weight_shards(self.gate_up):
            epilogue: Epilogue = SplitExpertsEpilogue(
                gate_up_epilogue, stack.row_count // expert_count, first_row
            )
            shards = [(0, RowConcatExperts(stack, expert_count, routing))]
            graph.dispatcher.add_matmul_into(epilogue, graph.read_residual(self.norm), shards, 1)
        ((_, stack),) = graph.memory.get_weight_shards(self.down)
        out = (
            None if add_to_residual else graph.get_scratch_rows(_MoEScratch.OUTPUT, self.down.rows)
        )
        epilogue = self._add_down_bias(
            graph, out or ResidualAddEpilogue(graph.residual), routing, top_k
        )
        input = MatmulInput(
            ConcatExpertsPrologue(
                activations, stack.layout.get_padded_width(stack.column_count), top_k
            )
        )
        weights = ColumnConcatExperts(stack, expert_count, routing)
        graph.dispatcher.add_matmul_into(epilogue, input, [(0, weights)], 1)
        return out

    def _build_grouped_gemms(
        self,
        graph: GraphBuilder,
        routing: RoutingResult,
        gate_up_epilogue: Epilogue,
        activations: Prologue,
    ) -> RowBuffer:
        """Sort the assignments by expert, and serve all experts with one launch per projection."""
        memory, token_count = graph.memory, graph.batch_size
        expert_count, top_k = self.down.expert_count, self.down.top_k
        expert_tokens = ExpertTokenLists(
            memory.get_scratch(_MoEScratch.TOKEN_COUNTS, i32, expert_count).slice(0, expert_count),
            memory.get_scratch(_MoEScratch.SORTED_ASSIGNMENTS, i32, expert_count * token_count),
            top_k,
        )
        launch = build_expert_token_lists.over(
            expert_count, get_row_group_size(graph.device, token_count * top_k)
        )
        graph.nodes.append(launch(expert_tokens, routing, token_count))
        out = memory.get_scratch_rows(_MoEScratch.OUTPUT, token_count * top_k, self.down.rows)
        for linear, epilogue, input, assignments_per_row in (
            (self.gate_up, gate_up_epilogue, graph.read_residual(self.norm), top_k),
            (self.down, self._add_down_bias(graph, out, routing, 1), MatmulInput(activations), 1),
        ):
            shards = [
                (first_row, ExpertWeights(stack, expert_count))
                for first_row, stack in memory.get_weight_shards(linear)
            ]
            token_lists = replace(expert_tokens, assignments_per_row=assignments_per_row)
            graph.dispatcher.add_matmul_into(epilogue, input, shards, token_count, token_lists)
        return replace(out, stride=out.stride * top_k, split_count=top_k)

    def _add_down_bias(
        self,
        graph: GraphBuilder,
        epilogue: Epilogue,
        routing: RoutingResult,
        assignments_per_row: int,
    ) -> Epilogue:
        if bias := graph.bind_vector(self.down.bias):
            return ExpertBiasEpilogue(
                epilogue, bias, self.down.rows, routing, assignments_per_row, True
            )
        return epilogue


@dataclass(frozen=True)
class MoELayer:
    """A router and its experts."""

    router: Linear
    experts: Experts
    shared_expert: tuple[Linear, Linear] | None = None
    """The gate/up and down projections of an expert for all tokens, gated by the last logit."""

    @classmethod
    def from_gguf(
        cls,
        reader: GGUFModelReader,
        prefix: str,
        hidden_size: int,
        norm_name: str,
        activation: GateActivation = "silu",
        has_shared_expert: bool = False,
    ) -> Self:
        reader.ignore_keys("feed_forward_length")
        experts = Experts.from_gguf(reader, prefix, hidden_size, norm_name, activation)
        router_tensor = f"{prefix}.ffn_gate_inp", experts.down.expert_count
        if not has_shared_expert:
            reader.require_value("expert_shared_feed_forward_length", 0)
            return cls(reader.read_linear(hidden_size, router_tensor), experts)
        router = reader.read_linear(hidden_size, router_tensor, (f"{prefix}.ffn_gate_inp_shexp", 1))
        intermediate_size = reader.get_int("expert_shared_feed_forward_length")
        linears = read_gated_linears(reader, prefix, hidden_size, intermediate_size, "_shexp")
        return cls(router, experts, linears)

    def get_resources(self) -> LayerResources:
        routed = self.router, self.experts.gate_up, self.experts.down
        return LayerResources((*routed, *(self.shared_expert or ())))

    def build_graph(self, graph: GraphBuilder) -> None:
        experts, shared_expert = self.experts, self.shared_expert
        logits = graph.apply_linear(
            graph.read_residual(experts.norm), self.router, Scratch.ROUTER_LOGITS
        )
        if shared_expert:
            input = graph.read_residual(experts.norm)
            activations = graph.apply_gated_linear(input, shared_expert[0], experts.activation)
        if routed_output := experts.apply_experts(graph, logits, allow_residual_add=True):
            graph.add_to_residual(routed_output)
        if shared_expert:
            gates = BroadcastPrologue(logits, logits.width - 1, activations.width)
            graph.add_linear_to_residual(
                MatmulInput(GatePrologue("sigmoid", gates, activations)), shared_expert[1]
            )
