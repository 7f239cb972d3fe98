"""Selects the implementation of each matmul, and appends its nodes to a graph.

There are two kernel families, and the input's type selects one. The quantized family reads weights
of any GGUF type and fp32 activations, with a fused prologue and epilogue. The dense family reads
weights and activations (`Tensor2D`) that are both fp32 or both fp16.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property

from syclone.devices import Gemm, GraphNode
from syclone.devices.tuning import MmaGemmShape
from syclone.graph.blas_matmul import build_blas_matmul, get_blas_operand
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.parameters import Linear
from syclone.graph.scratch import Scratch, ScratchKey
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import (
    Epilogue,
    ResidualAddPrologue,
    RowBuffer,
    get_row_group_size,
)
from syclone.kernels.elementwise.layer_norm import LayerNormEpilogue, launch_layer_norm
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.float_buffer import Tensor2D
from syclone.kernels.matmul import dense
from syclone.kernels.matmul.gemv import can_fuse_prologue, launch_gemv
from syclone.kernels.matmul.mma_gemm.b_tile import create_b_tile
from syclone.kernels.matmul.mma_gemm.heuristics import (
    estimate_expert_tokens,
    get_split_k_scratch_size,
    list_tile_shapes,
    select_tile_shape,
)
from syclone.kernels.matmul.mma_gemm.kernel import launch_mma_gemm
from syclone.kernels.matmul.simd_gemm import launch_simd_gemm
from syclone.kernels.moe import ExpertTokenLists
from syclone.kernels.quant.activations import (
    Activations,
    PreparedActivations,
    create_activations,
    get_activation_row_words,
    prepare_activations,
    skip_residual_update,
    uses_int8_activations,
)
from syclone.kernels.quant.repack import WeightParts, WeightView
from syclone.lang import f32, u32
from syclone.utils.math import ceil_div, round_up

_MAX_DENSE_MMA_WEIGHT_READS = 1 << 23
"""The dense MMA kernel reads all weights once per 16 rows. Above this many reads, BLAS is used."""


class _Implementation(Enum):
    BLAS = auto()
    """A vendor library."""
    MMA = auto()
    """A tiled GEMM, on the MMA units where the device has them."""
    SIMD = auto()
    """A GEMV or GEMM in ordinary vector code."""


class MatmulDispatcher:
    """Appends the nodes of matmuls to `nodes`."""

    def __init__(self, memory: DeviceMemoryPlan, nodes: list[GraphNode]) -> None:
        self._memory, self._device, self._nodes = memory, memory.device, nodes

    def add_matmul(
        self,
        key: ScratchKey,
        input: MatmulInput,
        linear: Linear,
        token_count: int,
        allow_split_k: bool,
    ) -> RowBuffer:
        """Multiply `input` by `linear`, without its bias, into scratch [token_count, linear.rows].

        With `allow_split_k`, the result may be stored as partial sums that its reader adds.
        """
        memory = self._memory
        if self._select_quantized(token_count) is _Implementation.BLAS:
            out = memory.get_scratch_rows(key, token_count, linear.rows)
            operand = get_blas_operand(memory, Scratch.FLOAT_ACTIVATIONS, linear, token_count)
            activations = self._convert_activations(operand, input, token_count, key)
            self._nodes += build_blas_matmul(memory, out, operand.data, linear, token_count)
            return replace(out, scale=activations.row_scales)
        split_count = 1
        if allow_split_k:
            # Split-K memory does not grow with the batch, so the largest one does not bound it.
            memory.get_scratch(key, f32, self._split_k_floats)
            split_count = self._choose_split_count(linear, token_count)
        out = memory.get_scratch_rows(key, token_count, linear.rows, split_count)
        self.add_matmul_into(out, input, memory.get_weight_shards(linear), token_count)
        return out

    def add_matmul_into(
        self,
        epilogue: Epilogue,
        input: MatmulInput,
        shards: WeightParts,
        token_count: int,
        token_lists: ExpertTokenLists | None = None,
    ) -> None:
        """Multiply `input` by `shards` with a built-in kernel that stores through `epilogue`.

        With `token_lists`, each shard is a stack of experts.
        """
        input_rows = token_count
        if token_lists:
            input_rows = token_count * token_lists.top_k // token_lists.assignments_per_row
        add_nodes = self._add_mma_gemm if self.uses_mma_gemm(token_count) else self._add_simd_matmul
        add_nodes(epilogue, input, shards, token_count, input_rows, token_lists)

    def add_dense_matmul(
        self, x: Tensor2D, outputs: Sequence[tuple[Tensor2D, dense.DenseLinear]]
    ) -> None:
        """Compute `out = activation(x @ weights.T + bias)` for each (out, weights) in `outputs`.

        Small matmuls share one launch.
        """
        implementation = self._select_dense(x, [weights for _, weights in outputs])
        if implementation is _Implementation.MMA:
            self._nodes.append(dense.launch_dense_mma_gemm(self._device, x, outputs))
        elif len(outputs) > 1:
            for output in outputs:
                self.add_dense_matmul(x, [output])
        elif implementation is _Implementation.BLAS:
            self._add_dense_blas_gemm(x, *outputs[0])
        else:
            out, weights = outputs[0]
            self._nodes.append(dense.launch_dense_simt_gemm(self._device, out, x, weights))

    def can_fuse_epilogue(self, linear: Linear, token_count: int) -> bool:
        """Return whether `add_matmul_into` is optimal: neither BLAS nor split-K is selected."""
        return (
            self._select_quantized(token_count) is not _Implementation.BLAS
            and self._choose_split_count(linear, token_count) == 1
        )

    def uses_mma_gemm(self, token_count: int) -> bool:
        """Return whether `add_matmul_into` uses the tiled GEMM for `token_count` rows."""
        return token_count >= self._device.tuning.gemm.min_tokens and bool(self._tile_shapes)

    def _select_quantized(self, token_count: int) -> _Implementation:
        if (
            self._device.blas_library is not None
            and token_count >= self._device.tuning.gemm.blas_min_tokens
        ):
            return _Implementation.BLAS
        return _Implementation.MMA if self.uses_mma_gemm(token_count) else _Implementation.SIMD

    def _select_dense(self, x: Tensor2D, layers: list[dense.DenseLinear]) -> _Implementation:
        layout, matrix_count = self._memory.dense_layout, layers[0].batch_count
        row_tiles = ceil_div(x.row_count // matrix_count, dense.MMA_M)
        weight_count = (
            matrix_count * x.width * sum(round_up(layer.output_size, 32) for layer in layers)
        )
        is_small = row_tiles == 1 or row_tiles * weight_count <= _MAX_DENSE_MMA_WEIGHT_READS
        if layout.has_mma and (is_small or not layout.has_blas):
            return _Implementation.MMA
        return _Implementation.BLAS if layout.has_blas else _Implementation.SIMD

    def _add_mma_gemm(
        self,
        epilogue: Epilogue,
        input: MatmulInput,
        shards: WeightParts,
        token_count: int,
        input_rows: int,
        token_lists: ExpertTokenLists | None,
    ) -> None:
        device, matrix = self._device, shards[0][1]
        block_tokens = (
            estimate_expert_tokens(token_lists, token_count) if token_lists else token_count
        )
        split_count = epilogue.split_count if isinstance(epilogue, RowBuffer) else 1
        shape, _ = select_tile_shape(device, shards, block_tokens, split_count)
        width = matrix.layout.get_padded_width(matrix.column_count)
        padded_rows = round_up(input_rows, self._tile_shapes[-1].tokens)
        data = self._memory.get_scratch(Scratch.FLOAT_ACTIVATIONS, u32, padded_rows * width // 2)
        operand = create_b_tile(device, shape).create_activations(data, width)
        activations = self._convert_activations(operand, input, input_rows)
        self._nodes.append(
            launch_mma_gemm(device, epilogue, shards, activations, token_count, shape, token_lists)
        )

    def _add_simd_matmul(
        self,
        epilogue: Epilogue,
        input: MatmulInput,
        shards: WeightParts,
        token_count: int,
        input_rows: int,
        token_lists: ExpertTokenLists | None,
    ) -> None:
        device, tuning = self._device, self._device.tuning
        shards_by_int8: dict[bool, list[tuple[int, WeightView]]] = {}
        for shard in shards:
            shards_by_int8.setdefault(uses_int8_activations(shard[1].format), []).append(shard)
        # Each work-group evaluates a fused prologue, so the prologue must have no side effects.
        is_fusable_input = (
            tuning.gemv.fuse_prologue
            and token_count == 1
            and not isinstance(input.prologue, ResidualAddPrologue)
        )
        is_gemm = tuning.gemm.simd_shape and token_count >= tuning.gemm.min_tokens
        launches = []
        for is_int8, group in shards_by_int8.items():
            matrix = group[0][1]
            source: MatmulInput | PreparedActivations = input
            if not (is_fusable_input and can_fuse_prologue(device, matrix)):
                key = Scratch.INT8_ACTIVATIONS if is_int8 else Scratch.FLOAT_ACTIVATIONS
                data = self._memory.get_scratch(
                    key, u32, input_rows * get_activation_row_words(matrix)
                )
                operand = create_activations(matrix, data)
                source = self._convert_activations(operand, input, input_rows, key)
                input = skip_residual_update(input)
            if is_gemm and isinstance(source, PreparedActivations):
                launches += [
                    launch_simd_gemm(device, epilogue, *shard, source, token_count, token_lists)
                    for shard in group
                ]
            else:
                launches.append(
                    launch_gemv(device, epilogue, group, source, token_count, token_lists)
                )
        self._nodes += launches

    def _add_dense_blas_gemm(self, x: Tensor2D, out: Tensor2D, weights: dense.DenseLinear) -> None:
        buffers = out.buffer.words, x.buffer.words, weights.weights.words
        shape = x.row_count // weights.batch_count, out.width, x.width, out.width
        fp16 = self._memory.dense_fp16
        self._nodes.append(Gemm(*buffers, *shape, fp16, half_out=fp16, batch=weights.batch_count))
        if weights.bias:
            epilogue = LayerNormEpilogue(Tensor2D(weights.bias, 1, out.width), weights.activation)
            self._nodes.append(launch_layer_norm(self._device, out, epilogue))

    def _convert_activations(
        self,
        operand: Activations,
        input: MatmulInput,
        row_count: int,
        scales_key: ScratchKey = Scratch.FLOAT_ACTIVATIONS,
    ) -> PreparedActivations:
        """Store `input` in `operand`. The row scales stay valid as long as `scales_key` does."""
        scales = self._memory.get_scratch(Scratch.ROW_SCALES, f32, row_count, scales_key)
        thread_count = get_row_group_size(self._device, operand.width)
        launch = prepare_activations.over(
            row_count, thread_count, self._device.tuning.threads // thread_count
        )
        self._nodes.append(launch(operand, scales, input))
        return PreparedActivations(operand, scales)

    def _choose_split_count(self, linear: Linear, token_count: int) -> int:
        if not self.uses_mma_gemm(token_count):
            return 1
        max_splits = self._split_k_floats // (token_count * round_up(linear.rows, VECTOR_WIDTH))
        shards = self._memory.get_weight_shards(linear)
        return select_tile_shape(self._device, shards, token_count, max_splits)[1]

    @cached_property
    def _split_k_floats(self) -> int:
        return min(get_split_k_scratch_size(self._device), self._memory.max_buffer_bytes // 4)

    @cached_property
    def _tile_shapes(self) -> list[MmaGemmShape]:
        return list_tile_shapes(self._device)
