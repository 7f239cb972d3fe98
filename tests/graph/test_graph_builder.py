"""The graph builder and the memory plan that language models and chess networks share."""

from enum import auto

import numpy as np
import pytest
from support.devices import require_device
from support.lc0.reference import softmax

from syclone.formats.gguf.file import Tensor
from syclone.graph.builder import GraphBuilder
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.parameters import LayerNorm, Linear, Vector
from syclone.graph.scratch import Scratch, ScratchKey
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.lang import f32


class LocalScratch(ScratchKey):
    RESIDUAL = auto()
    QKV = auto()
    ATTENTION = auto()


def make_f16_linear(weights, bias=None):
    """Return a layer as a GGUF reader would."""
    tensor = Tensor("test", "F16", weights.shape, weights.astype("f2").ravel().view(np.uint8))
    return Linear((tensor,), None if bias is None else Vector(bias))


def sample_fp16_values(rng, *shape, std=1):
    return (std * rng.standard_normal(shape)).astype("f2").astype("f4")


def test_scratch_buffers_alias_only_under_the_same_key_and_variant():
    memory = DeviceMemoryPlan(require_device("cpu"))
    keys = [(Scratch.RESIDUAL, 0), (Scratch.RESIDUAL, 1), (LocalScratch.RESIDUAL, 0)]
    for key, variant in keys:
        memory.get_scratch(key, f32, 8, variant)
    memory.get_scratch(Scratch.RESIDUAL, f32, 32)
    assert memory.get_required_bytes() == {"weights": 0, "cache": 0, "scratch": 4 * (32 + 8 + 8)}
    memory.allocate_and_upload()
    assert len({id(memory.get_scratch(key, f32, 8, variant).memory) for key, variant in keys}) == 3
    with pytest.raises(AssertionError, match="lacks 33 elements"):
        memory.get_scratch(Scratch.RESIDUAL, f32, 33)


def test_both_matmul_families_accept_the_same_linear(device, rng):
    x, weights = sample_fp16_values(rng, 2, 64), sample_fp16_values(rng, 24, 64, std=0.1)
    bias = sample_fp16_values(rng, 24)
    linear, memory = make_f16_linear(weights, bias), DeviceMemoryPlan(device)

    def build_graph():
        graph = GraphBuilder(memory, 2, 64)
        rows = graph.apply_linear(MatmulInput(graph.residual), linear, disable_split_k=True)
        graph.store_rows(rows, rows)  # Adds the bias.
        dense_x = graph.get_scratch_tensor(LocalScratch.RESIDUAL, 2, 64)
        dense_out = graph.apply_dense_linear(dense_x, linear, LocalScratch.QKV)
        return graph, dense_x.buffer.words, (rows.values, dense_out.buffer.words)

    build_graph()
    memory.allocate_and_upload()
    graph, dense_x, outputs = build_graph()
    device.upload_async(graph.residual.values, x)
    device.upload_async(dense_x, x)
    device.run(*graph.nodes)
    for output in outputs:
        actual = device.download(output).view("f4")[: 2 * 24].reshape(2, 24)
        np.testing.assert_allclose(actual, x @ weights.T + bias, atol=1e-2)


def test_encoder_block_is_sized_before_allocation_and_matches_reference(device, rng):
    x, weights = sample_fp16_values(rng, 64, 64), sample_fp16_values(rng, 192, 64, std=0.05)
    query_bias, input_bias, gamma, beta = sample_fp16_values(rng, 4, 64, std=0.5)
    linear, norm = make_f16_linear(weights), LayerNorm(Vector(gamma), Vector(beta), 1e-3, 64)
    biases, memory = (
        (Vector(query_bias), Vector(input_bias)),
        DeviceMemoryPlan(device, dense_fp16=True),
    )

    def build_graph():
        graph = GraphBuilder(memory, 1)
        residual = graph.get_scratch_tensor(LocalScratch.RESIDUAL, 64, 64)
        qkv = graph.apply_dense_linear(residual, linear, LocalScratch.QKV)
        out = graph.apply_bidirectional_attention(qkv, 2, biases[0], LocalScratch.ATTENTION)
        graph.apply_layer_norm(out, norm, biases[1], residual=residual)
        return graph, residual.buffer.words, out.buffer.words

    build_graph()
    assert memory.get_required_bytes()["scratch"] == 2 * 64 * (64 + 192 + 64)
    assert memory.get_required_bytes()["weights"] >= 2 * (weights.size + 4 * 64)
    memory.allocate_and_upload()
    graph, residual, out = build_graph()
    device.upload_async(residual, x.astype("f2"))
    device.run(*graph.nodes)

    q, k, v = (x @ weights.T).reshape(64, 3, 2, 32).transpose(1, 2, 0, 3)
    y = x + input_bias + np.hstack(softmax((q + query_bias.reshape(2, 1, 32)) @ k.mT) @ v)
    y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-3)
    actual = device.download(out).view("f2").reshape(64, 64)
    np.testing.assert_allclose(actual, y * gamma + beta, atol=1e-2)
