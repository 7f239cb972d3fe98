"""The gated feed-forward layer."""

from dataclasses import dataclass
from typing import Self

from syclone.graph.builder import GraphBuilder
from syclone.graph.parameters import Linear, RmsNorm, Vector
from syclone.kernels.elementwise.gating import GateActivation
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers.resources import LayerResources


def read_gated_linears(
    reader: GGUFModelReader,
    prefix: str,
    hidden_size: int,
    intermediate_size: int,
    suffix: str = "",
    experts: tuple[int, int] | None = None,
) -> tuple[Linear, Linear]:
    """Read the fused gate and up projection, and the down projection.

    A file may store gate and up as the halves of one tensor. `experts` is (expert_count, top_k).
    """
    gate_name, up_name, gate_up_name, down_name = (
        f"{prefix}.ffn_{name}{suffix}" for name in ("gate", "up", "gate_up", "down")
    )
    tensors = [(gate_name, intermediate_size), (up_name, intermediate_size)]
    if not reader.has_tensor(f"{gate_name}.weight"):
        fused_name = gate_up_name if reader.has_tensor(f"{gate_up_name}.weight") else up_name
        tensors = [(fused_name, 2 * intermediate_size)]
    down = reader.read_linear(intermediate_size, (down_name, hidden_size), experts=experts)
    return reader.read_linear(hidden_size, *tensors, paired=True, experts=experts), down


@dataclass(frozen=True)
class FeedForward:
    norm: RmsNorm
    gate_up: Linear
    down: Linear
    activation: GateActivation = "silu"
    post_norm: RmsNorm | None = None
    output_scale: Vector | None = None
    """Multiplies the residual stream after this layer's add. It requires `post_norm`."""

    @classmethod
    def from_gguf(
        cls,
        reader: GGUFModelReader,
        prefix: str,
        hidden_size: int,
        intermediate_size: int | None = None,
        activation: GateActivation = "silu",
        *,
        norm_name: str = "ffn_norm",
        post_norm: bool = False,
    ) -> Self:
        intermediate_size = intermediate_size or reader.get_int("feed_forward_length")
        linears = read_gated_linears(reader, prefix, hidden_size, intermediate_size)
        output_norm = (
            reader.read_rms_norm(f"{prefix}.post_ffw_norm", hidden_size) if post_norm else None
        )
        return cls(
            reader.read_rms_norm(f"{prefix}.{norm_name}", hidden_size),
            *linears,
            activation,
            output_norm,
        )

    def get_resources(self) -> LayerResources:
        return LayerResources((self.gate_up, self.down))

    def build_activations(self, graph: GraphBuilder) -> MatmulInput:
        """Append the gate and up projection, and return the input of the down projection."""
        input = graph.read_residual(self.norm)
        return MatmulInput(graph.apply_gated_linear(input, self.gate_up, self.activation))

    def build_graph(self, graph: GraphBuilder) -> None:
        graph.add_linear_to_residual(
            self.build_activations(graph), self.down, self.post_norm, self.output_scale
        )
