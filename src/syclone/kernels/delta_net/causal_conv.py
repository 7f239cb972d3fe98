"""The depthwise causal convolution, with SiLU, that precedes the recurrence."""

from syclone.kernels.common import dot_vectors, make_zeros
from syclone.kernels.delta_net.operands import RecurrentStateCache
from syclone.kernels.elementwise.activation import apply_activation
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.lang import Buffer, f32, group_id, group_size, kernel, thread_id

_PREFILL_UNROLL = 8
"""The number of tokens that a thread loads before it uses any."""


@kernel
def apply_causal_conv(
    out: RowBuffer, projected: RowBuffer, weights: Buffer[f32], states: RecurrentStateCache
) -> None:
    """The grid is (channel blocks, chunks), and `weights` is [channel, conv_kernel_size].

    Only a sequence's first chunk reads and updates the convolution state.
    """
    config, channel = states.config, group_id(0) * group_size() + thread_id()
    first_row, row_count, sequence_rows = states.load_chunk(group_id(1))
    kernel_size, history_size = config.conv_kernel_size, config.conv_kernel_size - 1
    state_indices = [
        config.conv_state_offset + i * config.conv_channel_count + channel
        for i in range(history_size)
    ]
    if channel < config.conv_channel_count and row_count > 0:
        taps = [weights[channel * kernel_size + i] for i in range(kernel_size)]
        history = make_zeros(history_size)
        if sequence_rows > 0:
            history = [states.load_state(first_row, index, 1)[0] for index in state_indices]
            new_state = history
            for row in range(
                first_row + max(0, sequence_rows - history_size), first_row + sequence_rows
            ):
                new_state = new_state[1:] + projected.load_values(row, channel, 1)
            for index, x in zip(state_indices, new_state, strict=True):
                states.store_state(first_row + sequence_rows - 1, index, [x])
        else:
            history = [
                projected.load_values(first_row + i, channel, 1)[0] for i in range(-history_size, 0)
            ]
        unroll, stop = _PREFILL_UNROLL if states.chunks else 1, first_row + row_count
        for row in range(first_row, stop, unroll):
            inputs = [
                projected.load_values(min(row + i, stop - 1), channel, 1)[0] for i in range(unroll)
            ]
            for i in range(unroll):
                convolved = dot_vectors(taps, (history + inputs)[i : i + kernel_size])
                if row + i < stop:
                    out.store_values(
                        row + i,
                        channel,
                        [apply_activation("silu", convolved, guard_overflow=False)],
                    )
            history = (history + inputs)[unroll:]
