"""Bidirectional attention, dense matmul and LayerNorm, at sizes that tiny networks do not reach."""

import numpy as np
import pytest
from support.lc0 import reference

from syclone.devices import Device
from syclone.graph.builder import GraphBuilder
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.scratch import Scratch
from syclone.kernels.attention.bidirectional import launch_bidirectional_attention
from syclone.kernels.elementwise.layer_norm import LayerNormEpilogue, launch_layer_norm
from syclone.kernels.float_buffer import FloatBuffer, Tensor2D
from syclone.lang import u32


def make_random_fp16(rng, *shape, std=1):
    """Normally distributed fp32 values that fp16 represents exactly."""
    return (std * rng.standard_normal(shape)).astype(np.float16).astype(np.float32)


def upload_fp16(device: Device, values) -> Tensor2D:
    return Tensor2D(
        FloatBuffer(device.put(u32, values.astype("f2")), True), *np.atleast_2d(values).shape
    )


def download_fp16(device: Device, tensor: Tensor2D):
    words = device.download(tensor.buffer.words)
    return words.view(np.float16).reshape(-1, tensor.width).astype(float)


def check_bidirectional_attention(device: Device, rng, length):
    """Two sequences of `length` positions, with two heads of 32 elements."""
    qkv = make_random_fp16(rng, 2 * length, 3 * 64, std=0.5)
    query_bias = make_random_fp16(rng, 64, std=0.5)
    score_bias = make_random_fp16(rng, 4, length * length)
    out = upload_fp16(device, np.zeros((2 * length, 64)))
    biases = upload_fp16(device, query_bias).buffer, upload_fp16(device, score_bias)
    device.run(
        launch_bidirectional_attention(device, out, upload_fp16(device, qkv), *biases, 2, length)
    )
    q, k, v = qkv.reshape(2, length, 3, 2, 32).transpose(2, 0, 3, 1, 4)
    scores = (q + query_bias.reshape(2, 1, 32)) @ k.transpose(0, 1, 3, 2)
    scores += score_bias.reshape(2, 2, length, length)
    expected = (reference.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(2 * length, 64)
    np.testing.assert_allclose(download_fp16(device, out), expected, atol=3e-3)


def test_bidirectional_attention_on_each_mma_unit(table_row: Device, rng):
    if not table_row.tuning.mma_intrinsic:
        pytest.skip("this architecture has no MMA unit")
    check_bidirectional_attention(table_row, rng, 64)


def test_bidirectional_attention_supports_another_sequence_length(real_device, rng):
    check_bidirectional_attention(real_device, rng, 128)


def test_matmul_of_many_tiles_writes_only_its_rows(device, rng):
    memory = DeviceMemoryPlan(device, dense_fp16=True)
    x = make_random_fp16(rng, 37, 1096)
    weights, bias = make_random_fp16(rng, 200, 1096, std=0.03), make_random_fp16(rng, 200)
    linear = memory.preload_linear(weights, bias)
    large_input = upload_fp16(device, np.zeros((40, 1096)))
    GraphBuilder(memory, 40).apply_dense_linear(large_input, linear, Scratch.PROJECTION)
    memory.allocate_and_upload()
    builder: GraphBuilder = GraphBuilder(memory, 37)
    out = builder.apply_dense_linear(upload_fp16(device, x), linear, Scratch.PROJECTION, "relu")
    device.run(*builder.nodes)
    actual = download_fp16(device, out)
    np.testing.assert_allclose(actual[:37], np.maximum(x @ weights.T + bias, 0), atol=4e-3)
    assert not actual[37:].any()


@pytest.mark.parametrize("width", [520, 2056])
def test_layer_norm_of_wide_rows(device, rng, width):
    x, residual = make_random_fp16(rng, 7, width), make_random_fp16(rng, 5, width)
    bias, gamma, beta = make_random_fp16(rng, 3, width)
    affine = upload_fp16(device, gamma).buffer, upload_fp16(device, beta).buffer
    epilogue = LayerNormEpilogue(upload_fp16(device, bias), "none", affine, 1e-3, width)
    out = Tensor2D(upload_fp16(device, x).buffer, 5, width)
    device.run(launch_layer_norm(device, out, epilogue, upload_fp16(device, residual)))
    actual = download_fp16(device, out)
    y = x[:5] + residual + bias
    y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-3)
    np.testing.assert_allclose(actual[:5], y * gamma + beta, atol=4e-3, rtol=2e-3)
    assert (actual[5:] == x[5:]).all()
