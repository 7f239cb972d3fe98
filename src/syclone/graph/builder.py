"""Builds a graph: the flat list of kernel launches and BLAS calls for batches of one shape."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from syclone.devices import GraphNode
from syclone.graph.matmul_dispatch import MatmulDispatcher
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.parameters import KVCacheSpec, LayerNorm, Linear, RmsNorm, RopeConfig, Vector
from syclone.graph.scratch import Scratch, ScratchKey
from syclone.kernels.attention.bidirectional import launch_bidirectional_attention
from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.attention.decode.launch import (
    get_split_kv_scratch_size,
    launch_decode_attention,
)
from syclone.kernels.attention.output import AttentionOutput
from syclone.kernels.attention.prefill.launch import launch_prefill_attention
from syclone.kernels.attention.qkv import QKVProjections
from syclone.kernels.attention.rope import RotaryEmbedding, compute_cos_sin_table
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import (
    BiasEpilogue,
    Epilogue,
    GatherPrologue,
    Prologue,
    ResidualAddEpilogue,
    ResidualAddPrologue,
    RowBuffer,
    get_row_group_size,
    materialize_rows,
)
from syclone.kernels.elementwise.gating import GateActivation, GateEpilogue, make_gate_prologue
from syclone.kernels.elementwise.layer_norm import LayerNormEpilogue, launch_layer_norm
from syclone.kernels.elementwise.rms_norm import MatmulInput, RmsNormParameters, launch_rms_norm
from syclone.kernels.float_buffer import Tensor2D
from syclone.kernels.quant.dequantize import gather_embeddings
from syclone.lang import Buffer, f32, i32, u32
from syclone.utils.math import ceil_div


@dataclass(frozen=True)
class BatchMetadata:
    """The device-side description of a batch of tokens from sequences that have a cache."""

    batch: BatchBuffers
    token_count: int
    query_tiles: Buffer[i32] | None
    """None for a decode batch, in which each row is the one new token of its sequence."""
    split_kv: bool
    """Whether a sequence of a decode batch exceeds the tuning's `max_unsplit_context`."""
    window_page_table: Buffer[i32] | None = None
    """Replaces the page table of `batch` in sliding-window layers."""
    state_table: Buffer[i32] | None = None
    """Replaces the page table of `batch` in recurrent layers."""
    chunks: Buffer[i32] | None = None
    """The recurrent layers' counterpart of `query_tiles`."""
    cache_written_in_graph: bool = False
    """Whether earlier nodes of the same graph cached the tokens that precede these rows."""


class GraphBuilder:
    """Collects the `nodes` of a graph over the buffers of `memory`.

    `batch` is the metadata of a decoder batch or, for a model without a cache, the batch size.
    A decoder's residual stream is fp32 [batch_size, hidden_size]. Each of its rows is followed by
    `per_layer_input_size` values, which are only carried along with it.

    Operations on a `RowBuffer` are fp32 and fuse into adjacent quantized matmuls. Operations on a
    `Tensor2D` use the dense precision of `memory`. A result that is returned in scratch memory is
    valid until the next write under the same key.
    """

    def __init__(
        self,
        memory: DeviceMemoryPlan,
        batch: BatchMetadata | int,
        hidden_size: int = 0,
        per_layer_input_size: int = 0,
    ) -> None:
        self.nodes: list[GraphNode] = []
        self.memory, self.device = memory, memory.device
        self.dispatcher = MatmulDispatcher(memory, self.nodes)
        self.batch_size = batch if isinstance(batch, int) else batch.token_count
        """Tokens of a decoder batch, or the items (such as boards) of any other."""
        self._metadata = None if isinstance(batch, int) else batch
        self._hidden_size, self._per_layer_input_size = hidden_size, per_layer_input_size
        self._pending_residual: Prologue | None = None
        """What the next reader of the residual stream reads instead: a deferred add or a gather."""
        self._rope_tables: dict[RopeConfig, RotaryEmbedding] = {}

    @property
    def metadata(self) -> BatchMetadata:
        assert self._metadata, "this operation requires BatchMetadata"
        return self._metadata

    # Buffers and parameters.

    def get_scratch_rows(self, key: ScratchKey, width: int) -> RowBuffer:
        """Return fp32 scratch [batch_size, width]."""
        return self.memory.get_scratch_rows(key, self.batch_size, width)

    def get_scratch_tensor(self, key: ScratchKey, row_count: int, width: int) -> Tensor2D:
        """Return dense scratch [row_count, width]. `row_count` is a multiple of `batch_size`.

        Tensors with the same `key` alias only if they have the same size.
        """
        size_per_item = row_count // self.batch_size * width
        return self.memory.get_scratch_tensor(key, row_count, width, size_per_item)

    def bind_vector(self, vector: Vector | None) -> Buffer[f32] | None:
        return self.memory.get_vector(vector) if vector else None

    def bind_rms_norm(self, norm: RmsNorm | None) -> RmsNormParameters | None:
        return (
            RmsNormParameters(self.memory.get_vector(norm.weight), norm.epsilon) if norm else None
        )

    # Linear layers.

    def embed_tokens(self, out: RowBuffer, table: Linear, scale: float) -> None:
        """Store each token's row of `table`, times `scale`, in `out`."""
        launch = gather_embeddings.over(
            self.batch_size, get_row_group_size(self.device, table.cols)
        )
        for first_row, matrix in self.memory.get_weight_shards(table):
            self.nodes.append(launch(out, matrix, first_row, self.metadata.batch, scale))

    def apply_linear(
        self,
        input: MatmulInput,
        linear: Linear,
        key: ScratchKey = Scratch.PROJECTION,
        disable_split_k: bool = False,
    ) -> RowBuffer:
        """Apply `linear` to `input`, and return scratch [batch_size, linear.rows].

        The bias is added when the result is read. `disable_split_k` ensures that the result is
        stored as complete sums.
        """
        out = self.dispatcher.add_matmul(key, input, linear, self.batch_size, not disable_split_k)
        return replace(out, bias=self.bind_vector(linear.bias))

    def apply_gated_linear(
        self, input: MatmulInput, gate_up: Linear, activation: GateActivation
    ) -> Prologue:
        """Return `activation(gate) * up`, [batch_size, gate_up.rows / 2]."""
        if gate_up.interleaved and self.dispatcher.can_fuse_epilogue(gate_up, self.batch_size):
            out = self.get_scratch_rows(Scratch.PROJECTION, gate_up.rows // 2)
            self._apply_linear_into(GateEpilogue(activation, out), input, gate_up)
            return out
        return make_gate_prologue(
            activation, self.apply_linear(input, gate_up), gate_up.interleaved
        )

    def apply_dense_linear(
        self, x: Tensor2D, linear: Linear, key: ScratchKey, activation: str = "none"
    ) -> Tensor2D:
        """Return `activation(x @ weights.T + bias)`. An `activation` requires a bias.

        If `linear` stacks several matrices, each multiplies an equal share of the rows of `x`.
        """
        assert linear.bias or activation == "none", f"activation={activation!r} requires a bias"
        return self.apply_dense_linears(x, {key: linear}, activation)[0]

    def apply_dense_linears(
        self, x: Tensor2D, linears: Mapping[ScratchKey, Linear], activation: str = "none"
    ) -> list[Tensor2D]:
        """Like `apply_dense_linear` for each of `linears`, in one launch where that is faster."""
        outputs = []
        for key, linear in linears.items():
            weights = self.memory.get_dense_weights(linear, activation)
            outputs.append(
                (self.get_scratch_tensor(key, x.row_count, weights.output_size), weights)
            )
        self.dispatcher.add_dense_matmul(x, outputs)
        return [out for out, _ in outputs]

    def _apply_linear_into(self, epilogue: Epilogue, input: MatmulInput, linear: Linear) -> None:
        if bias := self.bind_vector(linear.bias):
            epilogue = BiasEpilogue(epilogue, bias)
        shards = self.memory.get_weight_shards(linear)
        self.dispatcher.add_matmul_into(epilogue, input, shards, self.batch_size)

    # Elementwise operations and norms.

    def store_rows(self, out: Epilogue | None, source: Prologue) -> None:
        """Evaluate `source` into `out`, or only for its side effects if `out` is None."""
        thread_count = min(256, get_row_group_size(self.device, source.width))
        grid = ceil_div(source.width, VECTOR_WIDTH * thread_count), self.batch_size
        self.nodes.append(materialize_rows.over(grid, thread_count)(out, source))

    def apply_rms_norm(self, out: Epilogue, source: Prologue, norm: RmsNorm) -> None:
        """Apply `norm` to each group of `len(norm.weight.values)` columns of `source`."""
        group_size, bound_norm = len(norm.weight.values), self.bind_rms_norm(norm)
        assert bound_norm
        self.nodes.append(
            launch_rms_norm(self.device, out, source, bound_norm, group_size, self.batch_size)
        )

    def apply_layer_norm(
        self,
        x: Tensor2D,
        norm: LayerNorm,
        input_bias: Vector,
        activation: str = "none",
        residual: Tensor2D | None = None,
    ) -> Tensor2D:
        """Replace `x` in place by `norm(activation(x + input_bias + residual))`, and return it."""
        bias, gamma, beta = map(self.memory.get_dense_vector, (input_bias, norm.weight, norm.bias))
        affine = gamma.buffer, beta.buffer
        epilogue = LayerNormEpilogue(bias, activation, affine, norm.epsilon, norm.channel_count)
        self.nodes.append(launch_layer_norm(self.device, x, epilogue, residual))
        return x

    # Attention.

    def get_rope_table(self, rope: RopeConfig, config: AttentionConfig) -> RotaryEmbedding:
        """Return the cos/sin table of the batch's positions. It is computed once per `rope`."""
        if rope not in self._rope_tables:
            frequencies = rope.frequencies
            if rope.long_context and self.memory.cache_config.context_length > rope.long_context[0]:
                frequencies = rope.long_context[1]
            rotary_dim = 2 * len(frequencies.values)
            table = self.memory.get_scratch_rows(
                Scratch.COS_SIN_TABLE,
                self.batch_size,
                2 * config.head_words,
                variant=len(self._rope_tables),
            )
            thread_count = get_row_group_size(self.device, VECTOR_WIDTH * config.head_words)
            launch = compute_cos_sin_table.over(self.batch_size, thread_count)
            arguments = self.memory.get_vector(frequencies), rotary_dim, rope.scale
            self.nodes.append(launch(table, *arguments, self.metadata.batch))
            self._rope_tables[rope] = RotaryEmbedding(
                table, config.head_dim, rotary_dim, rope.neox_style
            )
        return self._rope_tables[rope]

    def apply_causal_attention(
        self, qkv: QKVProjections, kv_cache: KVCacheSpec, sinks: Vector | None = None
    ) -> RowBuffer:
        """Append the keys and values of `qkv` to `kv_cache`, and attend over it.

        Returns [batch_size, query heads * head size]. `sinks` holds a logit per query head.
        """
        memory, device, metadata = self.memory, self.device, self.metadata
        cache, batch, config = memory.get_kv_cache(kv_cache), metadata.batch, kv_cache.config
        if cache.config.sliding_window and metadata.window_page_table:
            batch = replace(batch, page_table=metadata.window_page_table)
        rows = self.get_scratch_rows(
            Scratch.ATTENTION_OUTPUT, config.query_head_count * config.head_dim
        )
        out = AttentionOutput(rows, self.bind_vector(sinks))
        arguments = cache, qkv, batch, self.batch_size
        if metadata.query_tiles is None:
            partials = memory.get_scratch(
                Scratch.SPLIT_KV_PARTIALS, f32, get_split_kv_scratch_size(device, config)
            )
            flags = metadata.split_kv, metadata.cache_written_in_graph
            self.nodes += launch_decode_attention(device, out, partials, *arguments, *flags)
        else:
            word_count = self.batch_size * config.query_head_count * config.head_words
            queries = memory.get_scratch(Scratch.PREFILL_QUERIES, u32, word_count)
            self.nodes += launch_prefill_attention(
                device, out, queries, *arguments, metadata.query_tiles
            )
        return rows

    def apply_bidirectional_attention(
        self,
        qkv: Tensor2D,
        head_count: int,
        query_bias: Vector,
        key: ScratchKey,
        score_bias: Tensor2D | None = None,
    ) -> Tensor2D:
        """Attend within each of `batch_size` sequences of equal length, with no mask or cache.

        A row of `qkv` holds all queries (already scaled), then all keys, then all values.
        `score_bias` is [batch_size * head_count, length * length]. Returns a third of the width.
        """
        out = self.get_scratch_tensor(key, qkv.row_count, qkv.width // 3)
        bias = self.memory.get_dense_vector(query_bias).buffer
        length = qkv.row_count // self.batch_size
        self.nodes.append(
            launch_bidirectional_attention(
                self.device, out, qkv, bias, score_bias, head_count, length
            )
        )
        return out

    # The residual stream.

    @cached_property
    def _residual_buffer(self) -> RowBuffer:
        return self.get_scratch_rows(
            Scratch.RESIDUAL, self._hidden_size + self._per_layer_input_size
        )

    @property
    def residual(self) -> RowBuffer:
        """The stored residual stream. It lacks a deferred add until `flush_residual`."""
        return replace(self._residual_buffer, width=self._hidden_size)

    @property
    def per_layer_inputs(self) -> RowBuffer:
        return self._residual_buffer.slice_columns(self._hidden_size, self._per_layer_input_size)

    def read_residual(self, norm: RmsNorm | None) -> MatmulInput:
        """Return the residual stream under `norm`, as the input of exactly one matmul.

        That matmul also stores a deferred add.
        """
        source, self._pending_residual = self._pending_residual or self.residual, None
        return MatmulInput(source, self.bind_rms_norm(norm))

    def flush_residual(self) -> None:
        """Store a deferred add, if there is one."""
        if isinstance(self._pending_residual, ResidualAddPrologue):
            self.store_rows(None, self._pending_residual)
            self._pending_residual = None

    def add_to_residual(
        self, source: Prologue, norm: RmsNorm | None = None, scale: Vector | None = None
    ) -> None:
        """Set the residual stream to `(residual + norm(source)) * scale`.

        `scale` requires `norm`. Without `norm`, the add is deferred to the stream's next reader.
        """
        self.flush_residual()
        if norm:
            self.apply_rms_norm(
                ResidualAddEpilogue(self.residual, self.bind_vector(scale)), source, norm
            )
        else:
            self._pending_residual = ResidualAddPrologue(self.residual, source)

    def add_linear_to_residual(
        self,
        input: MatmulInput,
        linear: Linear,
        norm: RmsNorm | None = None,
        scale: Vector | None = None,
    ) -> None:
        """Like `add_to_residual` for `linear(input)`. A GEMV performs the add in its epilogue."""
        self.flush_residual()
        if (
            not norm
            and self.dispatcher.can_fuse_epilogue(linear, self.batch_size)
            and not self.dispatcher.uses_mma_gemm(self.batch_size)
        ):
            self._apply_linear_into(ResidualAddEpilogue(self.residual), input, linear)
        else:
            self.add_to_residual(
                self.apply_linear(input, linear, Scratch.RESIDUAL_UPDATE), norm, scale
            )

    def gather_logit_rows(self, row_indices: Buffer[i32]) -> None:
        """Make the next matmul, which must be the last, read only the rows `row_indices`."""
        self.flush_residual()
        self._pending_residual = GatherPrologue(self.residual, row_indices)
        self.batch_size = row_indices.size

    def select_output_rows(self, row_indices: Buffer[i32], row_metadata: Buffer[i32]) -> None:
        """Continue as a decode batch over a copy of the rows `row_indices`.

        Each must be the last row of its sequence, and later layers must not write to a cache.
        `row_metadata` holds the sequence offset and the position of each selected row.
        """
        self.flush_residual()
        selected = GatherPrologue(self._residual_buffer, row_indices)
        self.batch_size = row_indices.size
        self._residual_buffer = self.get_scratch_rows(Scratch.SELECTED_RESIDUAL, selected.width)
        self.store_rows(self._residual_buffer, selected)
        batch = replace(self.metadata.batch, row_positions=row_metadata)
        page_table = self.metadata.window_page_table
        self._metadata = BatchMetadata(
            batch, self.batch_size, None, True, page_table, cache_written_in_graph=True
        )
        self._pending_residual, self._rope_tables = None, {}
