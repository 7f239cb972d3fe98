"""MoE routing, and expert matmuls of several tensor types at boundary batch sizes."""

import numpy as np
import pytest
from support.numpy_reference import compute_relative_error, compute_rms_norm, compute_swiglu
from support.tiny_models import dequantize_rows, make_random_rows

from syclone.formats.gguf.file import Tensor
from syclone.graph.builder import BatchMetadata, GraphBuilder
from syclone.graph.memory_plan import DeviceMemoryPlan, KVCacheConfig
from syclone.graph.parameters import Linear, RmsNorm, Vector
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.moe import RoutingResult, select_experts
from syclone.lang import f32, i32
from syclone.models.layers import Experts

EXPERT_COUNT, TOP_K, HIDDEN_SIZE, INTERMEDIATE_SIZE = 11, 3, 256, 96


def make_stacked_experts(rng, tensor_type, row_count, column_count):
    blocks = make_random_rows(rng, tensor_type, EXPERT_COUNT * row_count, column_count)
    tensor = Tensor(
        f"{rng.random()}", tensor_type, (EXPERT_COUNT, row_count, column_count), blocks.ravel()
    )
    return tensor, dequantize_rows(blocks, tensor_type).reshape(tensor.shape)


def test_routing_matches_a_stable_sort_of_the_logits(device, rng):
    row_count, expert_count, top_k = 4, 261, 9
    logits = rng.integers(-40, 40, (row_count, 264)).astype("f4") / 8
    logits[:, expert_count:] = 99
    logits[1, :expert_count] -= 6
    logits[2, 3:expert_count], logits[3, :200] = -np.inf, np.nan
    routing = RoutingResult(
        device.alloc(i32, row_count * top_k), device.alloc(f32, row_count * top_k), top_k
    )
    launch = select_experts.over(row_count, device.tuning.subgroup)
    device.run(
        launch(routing, RowBuffer(device.put(f32, logits), expert_count, 264), expert_count, None)
    )
    top_experts = np.argsort(-logits[:, :expert_count], kind="stable")[:, :top_k]
    weights = np.exp(np.take_along_axis(logits, top_experts, 1))
    np.testing.assert_array_equal(device.download(routing.expert_ids), top_experts.ravel())
    weights /= weights.sum(1, keepdims=True)
    np.testing.assert_allclose(device.download(routing.weights), weights.ravel(), rtol=1e-5)


@pytest.mark.parametrize(
    ("tensor_types", "batch_sizes"),
    [(("Q4_K", "Q4_K"), (1, 2, 7, 33, 513)), (("Q6_K", "F16"), (1, 7))],
)
def test_each_token_uses_its_own_experts_at_any_batch_size(device, rng, tensor_types, batch_sizes):
    (gate, gate_weights), (up, up_weights) = (
        make_stacked_experts(rng, tensor_type, INTERMEDIATE_SIZE, HIDDEN_SIZE)
        for tensor_type in tensor_types
    )
    down, down_weights = make_stacked_experts(rng, "Q5_0", HIDDEN_SIZE, INTERMEDIATE_SIZE)
    norm_weight, expert_scales = (
        rng.uniform(0.5, 1.5, n).astype("f4") for n in (HIDDEN_SIZE, EXPERT_COUNT)
    )
    experts = Experts(
        RmsNorm(Vector(norm_weight), 1e-5),
        Linear((gate, up), None, tensor_types[0] == tensor_types[1], EXPERT_COUNT, TOP_K),
        Linear((down,), None, False, EXPERT_COUNT, TOP_K),
        expert_scales=Vector(expert_scales),
    )
    x, logits = rng.standard_normal((513, HIDDEN_SIZE), "f4"), rng.standard_normal((513, 16), "f4")
    # Expert 4 gets no token, and expert 7 nearly all.
    logits[:, 4], logits[:, 7] = -9, logits[:, 7] + 3
    logits[0, :3], logits[1] = 5, 0  # Ties go to the lowest expert ids.
    top_experts = np.argsort(-logits[:, :EXPERT_COUNT], kind="stable")[:, :TOP_K]
    weights = np.exp(np.take_along_axis(logits, top_experts, 1))
    weights *= expert_scales[top_experts] / weights.sum(1, keepdims=True)
    normalized = compute_rms_norm(x, norm_weight, 1e-5)
    expert_outputs = (
        compute_swiglu(normalized @ gate_weights.mT, normalized @ up_weights.mT) @ down_weights.mT
    )
    expected = (expert_outputs[top_experts, np.arange(513)[:, None]] * weights[..., None]).sum(1)

    memory_plan = DeviceMemoryPlan(device, KVCacheConfig(1, 1))
    router_logits = RowBuffer(device.put(f32, logits), EXPERT_COUNT, 16)

    def build_graph(batch_size):
        graph = GraphBuilder(
            memory_plan,
            BatchMetadata(BatchBuffers(None, None, None), batch_size, None, False),
            HIDDEN_SIZE,
        )
        graph.store_rows(
            graph.residual, experts.apply_experts(graph, router_logits, allow_residual_add=False)
        )
        return graph

    for batch_size in batch_sizes:
        build_graph(batch_size)
    memory_plan.allocate_and_upload(lambda _: None)
    for batch_size in batch_sizes:
        graph = build_graph(batch_size)
        device.upload_async(graph.residual.values, x[:batch_size])
        device.run(*graph.nodes)
        actual = device.download(graph.residual.values).reshape(-1, HIDDEN_SIZE)
        # Activations are quantized to int8 twice.
        assert compute_relative_error(actual[:batch_size], expected[:batch_size]) < 3e-2
        assert max(map(compute_relative_error, actual, expected[:batch_size])) < 0.1
