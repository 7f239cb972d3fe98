"""The Gated DeltaNet kernels against the token-by-token recurrence in NumPy."""

import numpy as np
import pytest
from support.buffers import GuardedMatrix
from support.numpy_reference import compute_relative_error, compute_swiglu

from syclone.devices import Device
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.constants import DELTA_CHUNK_SIZE, PAGE_SIZE
from syclone.kernels.delta_net.launch import get_delta_net_scratch_words, launch_delta_net
from syclone.kernels.delta_net.operands import DeltaNetConfig, DeltaNetInputs, RecurrentStateCache
from syclone.lang import f32, i32, u32

SEQUENCE_STRIDE = 4 * PAGE_SIZE


def compute_reference(config: DeltaNetConfig, projected, conv_weights, decay_parameters):
    key_heads, value_heads = config.key_head_count, config.value_head_count
    token_count, head_dim, kernel_size = len(projected), config.head_dim, config.conv_kernel_size
    padded = np.pad(projected[:, : config.conv_channel_count], ((kernel_size - 1, 0), (0, 0)))
    convolved = sum(padded[i : i + token_count] * conv_weights[:, i] for i in range(kernel_size))
    convolved = compute_swiglu(convolved, 1).reshape(token_count, -1, head_dim)
    q, k, v = np.split(convolved, [key_heads, 2 * key_heads], axis=1)
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + config.epsilon) for x in (q, k))
    q, k = (np.tile(x, (1, value_heads // key_heads, 1)) for x in (q, k))
    beta, alpha = np.split(projected[:, -2 * value_heads :], 2, axis=1)
    decay = np.exp(decay_parameters[:, 0] * np.logaddexp(0, alpha + decay_parameters[:, 1]))
    state, outputs = np.zeros((value_heads, head_dim, head_dim)), []
    for t in range(token_count):
        state *= decay[t, :, None, None]
        error = v[t] - np.einsum("hvk,hk->hv", state, k[t])
        state += np.einsum("h,hv,hk->hvk", 1 / (1 + np.exp(-beta[t])), error, k[t])
        outputs.append(np.einsum("hvk,hk->hv", state, q[t]).ravel() * head_dim**-0.5)
    return np.array(outputs)


def make_chunk_table(spans):
    """`RecurrentStateCache.chunks` for `(sequence, start, stop)` spans, with one padding chunk."""
    chunks, first_row = [], 0
    for size in (stop - start for _, start, stop in spans):
        for i in range(0, size, DELTA_CHUNK_SIZE):
            chunks.append((first_row + i, min(DELTA_CHUNK_SIZE, size - i), size * (i == 0), 0))
        first_row += size
    return np.array([*chunks, (0,) * 4], "i4")


@pytest.mark.parametrize("config", [DeltaNetConfig(1, 3, 96, 4, 1e-6)], ids=["unaligned"])
def test_prefill_and_decode_share_one_state(device: Device, rng, config: DeltaNetConfig):
    width = config.conv_channel_count + config.value_head_count * (config.head_dim + 2)
    projected = rng.standard_normal((2, SEQUENCE_STRIDE, width))
    conv_weights = rng.standard_normal((config.conv_channel_count, 4))
    decay_parameters = np.array([[-30, 2], [-0.1, 0], [-8, -9]])
    expected = [compute_reference(config, x, conv_weights, decay_parameters) for x in projected]
    # The second sequence switches state slots after its first page, as at a checkpoint.
    slots = device.put(i32, np.array([2, 2, 2, 2, 0, 1, 1, 1], "i4"))
    state_data = device.put(f32, np.full(3 * config.state_size, np.nan, "f4"))
    conv_buffer = device.put(f32, conv_weights.astype("f4"))
    decay_buffer = device.put(f32, decay_parameters.astype("f4"))

    def check_batch(*spans):
        tokens = [(s, position) for s, start, stop in spans for position in range(start, stop)]
        row_count = len(tokens) + 1
        rows = [(sequence * SEQUENCE_STRIDE, position) for sequence, position in tokens]
        batch = BatchBuffers(slots, slots, device.put(i32, np.array([*rows, (0, -1)], "i4")))
        chunks = device.put(i32, make_chunk_table(spans)) if len(tokens) > len(spans) else None
        states = RecurrentStateCache(state_data, config, batch, chunks)
        batch_projected = GuardedMatrix(
            device, np.array([projected[token] for token in [*tokens, (0, 0)]])
        )
        convolved = GuardedMatrix.create_unwritten(device, row_count, config.conv_channel_count)
        inputs = DeltaNetInputs(config, batch_projected.rows, convolved.rows, decay_buffer)
        out = GuardedMatrix.create_unwritten(
            device, row_count, config.value_head_count * config.head_dim
        )
        scratch = device.alloc(u32, get_delta_net_scratch_words(device, states))
        device.run(
            *launch_delta_net(device, out.rows, scratch, inputs, conv_buffer, states, row_count)
        )
        for actual, (sequence, position) in zip(out.download_values(), tokens, strict=False):
            assert compute_relative_error(actual, expected[sequence][position]) < 3e-3

    check_batch((0, 0, 1), (1, 0, 1))
    check_batch((0, 1, 71), (1, 1, 3))
    check_batch((1, 3, 32), (0, 71, 72))
    check_batch((1, 32, 33), (0, 72, 73))
    check_batch((1, 33, 97))
