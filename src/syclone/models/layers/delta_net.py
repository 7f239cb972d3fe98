"""The Gated DeltaNet layer: linear attention, with a fixed-size state per sequence."""

from dataclasses import dataclass, replace
from enum import auto
from typing import Self

import numpy as np

from syclone.graph.builder import GraphBuilder
from syclone.graph.parameters import Linear, RecurrentStateSpec, RmsNorm, Vector
from syclone.graph.scratch import Scratch, ScratchKey
from syclone.kernels.constants import DELTA_CHUNK_SIZE
from syclone.kernels.delta_net.launch import get_delta_net_scratch_words, launch_delta_net
from syclone.kernels.delta_net.operands import DeltaNetConfig, DeltaNetInputs, RecurrentStateCache
from syclone.kernels.elementwise.gating import GatePrologue
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.lang import u32
from syclone.models.gguf_reader import GGUFModelReader
from syclone.models.layers.resources import LayerResources

_MAX_HEAD_DIM = 256
_MAX_CONV_KERNEL = 8


class _DeltaNetScratch(ScratchKey):
    CONV_OUTPUT = auto()
    CHUNK_WORKSPACE = auto()


@dataclass(frozen=True)
class DeltaNet:
    norm: RmsNorm
    projection: Linear
    """Projects to queries, keys, values, the output gate, beta and alpha."""
    conv_weights: Vector
    decay_parameters: Vector
    """`ssm_a` and `ssm_dt.bias`, interleaved by value head."""
    state: RecurrentStateSpec
    head_norm: RmsNorm
    output: Linear

    @classmethod
    def from_gguf(cls, reader: GGUFModelReader, prefix: str, hidden_size: int) -> Self:
        key_head_count, value_head_count, head_dim, conv_kernel = (
            reader.get_int(f"ssm.{key}")
            for key in ("group_count", "time_step_rank", "state_size", "conv_kernel")
        )
        inner_size = value_head_count * head_dim
        reader.require_value("ssm.inner_size", inner_size)
        if (
            head_dim % DELTA_CHUNK_SIZE
            or head_dim > _MAX_HEAD_DIM
            or not 1 < conv_kernel <= _MAX_CONV_KERNEL
            or value_head_count % key_head_count
        ):
            reader.raise_error(
                f"{value_head_count} value heads and {key_head_count} key heads of size "
                f"{head_dim}, with ssm.conv_kernel = {conv_kernel}, are not supported"
            )
        norm = reader.read_rms_norm(f"{prefix}.attn_norm", hidden_size)
        config = DeltaNetConfig(
            key_head_count, value_head_count, head_dim, conv_kernel, norm.epsilon
        )
        projections = [
            (f"{prefix}.attn_qkv", config.conv_channel_count),
            (f"{prefix}.attn_gate", inner_size),
            (f"{prefix}.ssm_beta", value_head_count),
            (f"{prefix}.ssm_alpha", value_head_count),
        ]
        decay_parameters = [
            reader.read_vector(f"{prefix}.{name}", value_head_count).values
            for name in ("ssm_a", "ssm_dt.bias")
        ]
        return cls(
            norm,
            reader.read_linear(hidden_size, *projections),
            reader.read_vector(
                f"{prefix}.ssm_conv1d.weight", config.conv_channel_count, conv_kernel
            ),
            Vector(np.stack(decay_parameters, 1).ravel()),
            RecurrentStateSpec(config),
            reader.read_rms_norm(f"{prefix}.ssm_norm", head_dim),
            reader.read_linear(inner_size, (f"{prefix}.ssm_out", hidden_size)),
        )

    def get_resources(self) -> LayerResources:
        return LayerResources((self.projection, self.output), recurrent_state=self.state)

    def build_graph(self, graph: GraphBuilder) -> None:
        config, metadata, memory = self.state.config, graph.metadata, graph.memory
        assert metadata.state_table
        batch = replace(metadata.batch, page_table=metadata.state_table)
        states = RecurrentStateCache(
            memory.get_recurrent_states(self.state), config, batch, metadata.chunks
        )
        projected = graph.apply_linear(graph.read_residual(self.norm), self.projection)
        conv_output = graph.get_scratch_rows(
            _DeltaNetScratch.CONV_OUTPUT, config.conv_channel_count
        )
        inputs = DeltaNetInputs(
            config, projected, conv_output, memory.get_vector(self.decay_parameters)
        )
        out = graph.get_scratch_rows(Scratch.ATTENTION_OUTPUT, self.output.cols)
        word_count = get_delta_net_scratch_words(graph.device, states)
        workspace = memory.get_scratch(_DeltaNetScratch.CHUNK_WORKSPACE, u32, word_count)
        weights = memory.get_vector(self.conv_weights)
        graph.nodes += launch_delta_net(
            graph.device, out, workspace, inputs, weights, states, graph.batch_size
        )
        graph.apply_rms_norm(out, out, self.head_norm)
        gates = projected.slice_columns(config.conv_channel_count, out.width)
        graph.add_linear_to_residual(MatmulInput(GatePrologue("silu", gates, out)), self.output)
