"""Run a small attention layer on a device as a model would, and compare it with NumPy.

All matmuls use one matrix, so that few kernels have to be compiled.
"""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device, GraphNode
from syclone.engine.sampling_params import Sampling
from syclone.errors import DeviceError
from syclone.formats.gguf.file import Tensor
from syclone.graph.builder import BatchMetadata, GraphBuilder
from syclone.graph.memory_plan import DeviceMemoryPlan, KVCacheConfig
from syclone.graph.parameters import KVCacheSpec, Linear, RmsNorm, RopeConfig, Vector
from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.attention.prefill.launch import get_query_tile_size
from syclone.kernels.attention.qkv import QKVProjections
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.constants import PAGE_SIZE
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.matmul.mma_gemm.heuristics import list_tile_shapes
from syclone.kernels.sampling.logits_processors import (
    SAMPLE_DTYPE,
    SAMPLING_RECORD_DTYPE,
    SamplerInputs,
)
from syclone.kernels.sampling.sampler import SamplerWorkspace, launch_sampler
from syclone.lang import f32, i32
from syclone.probe.check import Check
from syclone.utils.math import ceil_div, next_power_of_two

_ATTENTION = AttentionConfig(query_head_count=2, kv_head_count=1, head_dim=64, scale=0.125)
_HIDDEN_SIZE = 256
"""Also the combined size of a token's queries, key and value."""
_EPSILON = 1e-5
_TOLERANCE = 0.05
"""Relative error per row. Quantizing activations to int8 contributes about a fifth of it."""

Array = NDArray[Any]


def build_model_checks(device: Device) -> list[Check]:
    """Prefill, decode one token and sample the next."""
    rng = np.random.default_rng(0)
    # One batch per matmul path: the BLAS library, the largest MMA tiles, and the GEMV.
    blas_min_tokens, shapes = device.tuning.gemm.blas_min_tokens, list_tile_shapes(device)
    sizes = (
        [next_power_of_two(max(2 * PAGE_SIZE, blas_min_tokens))]
        if device.blas_library and blas_min_tokens <= _HIDDEN_SIZE
        else []
    )
    sizes += [shape.tokens for shape in shapes[-1:] if shape.tokens < blas_min_tokens]
    sizes += [4 if sizes else PAGE_SIZE]
    batches = [range(*ends) for ends in pairwise(accumulate([*sizes, 1], initial=0))]
    layer = _AttentionLayer(device, rng, batches)
    x = rng.standard_normal((batches[-1].stop, _HIDDEN_SIZE), np.float32)
    projected = layer.compute_projection(x)
    attended = layer.compute_attention(projected)

    def build_batch_check(rows: range) -> Check:
        name = "prefill" if len(rows) > 1 else "decoding"
        steps, residual, out = layer.build_steps(rows)

        def verify_batch() -> None:
            _compare_rows(device, name, out, attended[rows])
            if len(rows) == 1:
                _compare_rows(
                    device, "a matmul", residual, x[rows] + projected[rows] @ layer.weights.T
                )

        upload_input = partial(device.upload_async, residual.values, x[rows])
        return Check(name, device, steps, verify_batch, upload_input)

    return [*map(build_batch_check, batches), _build_sampling_check(device, x[0])]


def _build_sampling_check(device: Device, logits: Array) -> Check:
    request = np.array([Sampling(temperature=0).build_record(0, 0, 0)], SAMPLING_RECORD_DTYPE)
    results, indices = device.alloc(i32, 2), device.alloc(i32, PAGE_SIZE)
    workspace = device.alloc(f32, SamplerWorkspace.get_row_size(device, _HIDDEN_SIZE))
    rows = RowBuffer(device.put(f32, logits), _HIDDEN_SIZE, _HIDDEN_SIZE)
    requests = SamplerInputs(device.put(i32, request))
    steps = launch_sampler(
        device, results, workspace, rows, requests, BatchBuffers(indices, indices, indices), 1
    )

    def verify_sample() -> None:
        ((token, logprob),) = device.download(results).view(SAMPLE_DTYPE)
        expected = logits.max() - np.log(np.exp(logits).sum())
        if token != logits.argmax() or not abs(logprob - expected) < _TOLERANCE:
            raise DeviceError("it gave wrong results in sampling")

    return Check("sampling", device, steps, verify_sample)


def _compare_rows(device: Device, name: str, rows: RowBuffer, expected: Array) -> None:
    actual = device.download(rows.values.slice(0, expected.size)).reshape(expected.shape)
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if not errors.max() < _TOLERANCE:
        raise DeviceError(f"it gave wrong results in {name} (off by {errors.max():.0%})")


class _AttentionLayer:
    """Random parameters, on the device and on the host."""

    def __init__(self, device: Device, rng: np.random.Generator, batches: list[range]) -> None:
        tensor, self.weights = _create_random_q4_0(rng)
        self._linear, self._kv_cache = Linear((tensor,)), KVCacheSpec(_ATTENTION)
        self._norm = RmsNorm(
            Vector(rng.uniform(0.5, 1.5, _HIDDEN_SIZE).astype(np.float32)), _EPSILON
        )
        self._rope = RopeConfig(Vector(np.geomspace(1, 1e-4, _ATTENTION.head_dim // 2, dtype="f4")))
        tokens = batches[-1].stop
        self._memory_plan = DeviceMemoryPlan(
            device, KVCacheConfig(tokens, ceil_div(tokens, PAGE_SIZE))
        )
        self._pages = device.put(
            i32, np.arange(self._memory_plan.cache_config.page_count, dtype="i4")[::-1]
        )
        for rows in batches:
            self.build_steps(rows)
        self._memory_plan.allocate_and_upload(lambda _: None)

    def build_steps(self, rows: range) -> tuple[list[GraphNode], RowBuffer, RowBuffer]:
        """Return the steps for the positions `rows`, their residual, and the attention output."""
        device = self._memory_plan.device
        tile_rows, query_tiles = get_query_tile_size(device.tuning), None
        if len(rows) > 1:
            spans = [
                (first, min(tile_rows, len(rows) - first))
                for first in range(0, len(rows), tile_rows)
            ]
            query_tiles = device.put(i32, np.array(spans, "i4"))
        indices = device.put(i32, np.array([(0, position) for position in rows], "i4"))
        batch = BatchBuffers(device.alloc(i32, 1), self._pages, indices)
        builder = GraphBuilder(
            self._memory_plan,
            BatchMetadata(batch, len(rows), query_tiles, split_kv=False),
            _HIDDEN_SIZE,
        )
        rope = builder.get_rope_table(self._rope, _ATTENTION)
        qkv = builder.apply_linear(builder.read_residual(self._norm), self._linear)
        out = builder.apply_causal_attention(
            QKVProjections.from_packed_qkv(qkv, _ATTENTION, rope), self._kv_cache
        )
        if len(rows) == 1:
            builder.add_linear_to_residual(MatmulInput(qkv), self._linear)
            builder.flush_residual()
        return builder.nodes, builder.residual, out

    def compute_projection(self, x: Array) -> Array:
        normed = x / np.sqrt((x * x).mean(1, keepdims=True) + _EPSILON) * self._norm.weight.values
        return np.asarray(normed @ self.weights.T)

    def compute_attention(self, projected: Array) -> Array:
        count = len(projected)
        heads = (
            projected.astype(np.float64).reshape(count, -1, _ATTENTION.head_dim).transpose(1, 0, 2)
        )
        rotations = np.exp(1j * np.outer(range(count), self._rope.frequencies.values))
        rotated = (heads[:-1].copy().view(np.complex128) * rotations).view(np.float64)
        weights = np.tril(np.exp(rotated[:-1] @ rotated[-1].T * _ATTENTION.scale))
        out = weights / weights.sum(-1, keepdims=True) @ heads[-1]
        return np.asarray(out.transpose(1, 0, 2).reshape(count, -1))


def _create_random_q4_0(rng: np.random.Generator) -> tuple[Tensor, Array]:
    """Return a square matrix in its GGUF encoding, and its dequantized values."""
    quants = rng.integers(0, 16, (_HIDDEN_SIZE * _HIDDEN_SIZE // 32, 32), np.uint8)
    scales = rng.uniform(-0.02, 0.02, (len(quants), 1)).astype("<f2")
    blocks = np.hstack([scales.view(np.uint8), quants[:, :16] | quants[:, 16:] << 4])
    values = (quants - 8.0) * scales
    shape = _HIDDEN_SIZE, _HIDDEN_SIZE
    return Tensor("probe", "Q4_0", shape, blocks.ravel()), values.reshape(shape)
