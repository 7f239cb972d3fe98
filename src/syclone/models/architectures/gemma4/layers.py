"""The layers that only Gemma 4 has."""

from dataclasses import dataclass, replace
from enum import auto
from typing import Self

from syclone.graph.builder import GraphBuilder
from syclone.graph.parameters import Linear, RmsNorm, Vector
from syclone.graph.scratch import Scratch, ScratchKey
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import ResidualAddEpilogue
from syclone.kernels.elementwise.gating import GatePrologue
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.models.decoder import DecoderModel
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers import Experts, FeedForward, LayerResources


class _Gemma4Scratch(ScratchKey):
    DENSE_MOE_SUM = auto()


@dataclass(frozen=True)
class DenseMoEBlock:
    """A dense FFN and experts in parallel. Their outputs are normalized separately and summed."""

    dense: FeedForward
    dense_norm: RmsNorm
    router_norm: RmsNorm
    router: Linear
    experts: Experts
    experts_norm: RmsNorm

    @classmethod
    def from_gguf(cls, reader: GGUFModelReader, prefix: str, dense: FeedForward) -> Self:
        hidden_size = dense.down.rows
        experts = Experts.from_gguf(reader, prefix, hidden_size, "pre_ffw_norm_2", "gelu")
        expert_count = experts.down.expert_count
        router_scale = reader.read_vector(f"{prefix}.ffn_gate_inp.scale", hidden_size)
        return cls(
            dense,
            reader.read_rms_norm(f"{prefix}.post_ffw_norm_1", hidden_size),
            replace(dense.norm, weight=Vector(router_scale.values * hidden_size**-0.5)),
            reader.read_linear(hidden_size, (f"{prefix}.ffn_gate_inp", expert_count)),
            replace(
                experts,
                expert_scales=reader.read_vector(f"{prefix}.ffn_down_exps.scale", expert_count),
            ),
            reader.read_rms_norm(f"{prefix}.post_ffw_norm_2", hidden_size),
        )

    def get_resources(self) -> LayerResources:
        experts = self.experts.gate_up, self.experts.down
        return LayerResources((*self.dense.get_resources().linears, self.router, *experts))

    def build_graph(self, graph: GraphBuilder) -> None:
        dense = self.dense
        total = graph.get_scratch_rows(_Gemma4Scratch.DENSE_MOE_SUM, self.router.cols)
        dense_output = graph.apply_linear(
            dense.build_activations(graph), dense.down, Scratch.RESIDUAL_UPDATE
        )
        graph.apply_rms_norm(total, dense_output, self.dense_norm)
        router_logits = graph.apply_linear(
            graph.read_residual(self.router_norm), self.router, Scratch.ROUTER_LOGITS
        )
        experts_output = self.experts.apply_experts(graph, router_logits, allow_residual_add=False)
        assert experts_output
        graph.apply_rms_norm(ResidualAddEpilogue(total), experts_output, self.experts_norm)
        graph.add_to_residual(total, dense.post_norm, dense.output_scale)


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Computes the per-layer inputs, `[token_count, layer_count * input_size]`.

    They are the sum of a table lookup and a normalized projection of the token embedding, divided
    by sqrt(2).
    """

    table: Linear
    projection: Linear
    norm: RmsNorm

    @classmethod
    def from_gguf(cls, reader: GGUFModelReader, model: DecoderModel, input_size: int) -> Self:
        if input_size % VECTOR_WIDTH:
            reader.raise_error(
                f"the per-layer embedding size {input_size} is not a multiple of {VECTOR_WIDTH}"
            )
        table = reader.read_linear(
            model.per_layer_input_size, ("per_layer_token_embd", model.vocab_size)
        )
        projection = reader.read_linear(
            model.hidden_size, ("per_layer_model_proj", model.per_layer_input_size)
        )
        norm = reader.read_rms_norm("per_layer_proj_norm", input_size)
        # The projection is scaled by 1 / sqrt(hidden_size), which the norm cancels except in its
        # epsilon.
        norm = RmsNorm(Vector(norm.weight.values * 0.5**0.5), norm.epsilon * model.hidden_size)
        return cls(replace(table, top_k=0), projection, norm)

    def get_resources(self) -> LayerResources:
        return LayerResources((self.table, self.projection))

    def build_graph(self, graph: GraphBuilder) -> None:
        graph.embed_tokens(
            graph.per_layer_inputs, self.table, (len(self.norm.weight.values) / 2) ** 0.5
        )
        projected = graph.apply_linear(graph.read_residual(None), self.projection)
        graph.apply_rms_norm(ResidualAddEpilogue(graph.per_layer_inputs), projected, self.norm)


@dataclass(frozen=True)
class PerLayerInputGate:
    """Gates one layer's `columns` of the per-layer inputs by the residual, and adds the result."""

    columns: range
    gate: Linear
    output: Linear
    post_norm: RmsNorm
    output_scale: Vector | None

    @classmethod
    def from_gguf(
        cls,
        reader: GGUFModelReader,
        prefix: str,
        hidden_size: int,
        columns: range,
        output_scale: Vector | None,
    ) -> Self:
        gate = reader.read_linear(hidden_size, (f"{prefix}.inp_gate", len(columns)))
        output = reader.read_linear(len(columns), (f"{prefix}.proj", hidden_size))
        post_norm = reader.read_rms_norm(f"{prefix}.post_norm", hidden_size)
        return cls(columns, gate, output, post_norm, output_scale)

    def get_resources(self) -> LayerResources:
        return LayerResources((self.gate, self.output))

    def build_graph(self, graph: GraphBuilder) -> None:
        gates = graph.apply_linear(graph.read_residual(None), self.gate)
        layer_input = graph.per_layer_inputs.slice_columns(self.columns.start, len(self.columns))
        gated = MatmulInput(GatePrologue("gelu", gates, layer_input))
        graph.add_linear_to_residual(gated, self.output, self.post_norm, self.output_scale)
