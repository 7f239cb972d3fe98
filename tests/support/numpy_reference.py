"""NumPy references for the Llama architecture and its operations, and error metrics."""

import gguf
import numpy as np


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_log_softmax(x):
    x = x.astype(np.float64) - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def compute_kl_divergence(expected_logits, actual_logits):
    """Return KL(expected || actual) in nats, averaged over the rows of two arrays of logits."""
    log_p, log_q = compute_log_softmax(expected_logits), compute_log_softmax(actual_logits)
    return (np.exp(log_p) * (log_p - log_q)).sum(-1).mean()


def compute_rms_norm(x, weight, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def compute_swiglu(gate, up):
    return gate * (1 + np.tanh(gate / 2)) / 2 * up


def compute_rope(x, positions, frequencies, scale=1.0):
    """Apply interleaved RoPE to `x`, [token, head, element]: adjacent elements form a pair."""
    rotary_dim = 2 * len(frequencies)
    rotations = scale * np.exp(1j * np.outer(positions, frequencies))[:, None]
    rotated, out = (x[..., 0:rotary_dim:2] + 1j * x[..., 1:rotary_dim:2]) * rotations, x.copy()
    out[..., 0:rotary_dim:2], out[..., 1:rotary_dim:2] = rotated.real, rotated.imag
    return out


def compute_causal_attention(q, k, v, scale, sliding_window=0, softcap=0.0, sinks=None):
    """Return the causal attention of the last `len(q)` tokens, as [token, head * element].

    `q`, `k` and `v` are [token, head, element]. A `sliding_window` or `softcap` of 0 is disabled.
    `sinks` holds one additional softmax logit per head.
    """
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1).transpose(1, 0, 2) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(0, 2, 1) * scale
    mask = np.tri(len(q), k.shape[1], k.shape[1] - len(q), dtype=bool)
    if sliding_window:
        mask &= ~np.tri(len(q), k.shape[1], k.shape[1] - len(q) - sliding_window, dtype=bool)
    scores = np.where(mask, softcap * np.tanh(scores / softcap) if softcap else scores, -np.inf)
    sink_logits = np.full(len(scores), -np.inf) if sinks is None else sinks
    scores = np.dstack([scores, np.broadcast_to(sink_logits[:, None], scores.shape[:2])])
    probabilities = np.exp(compute_log_softmax(scores))[..., :-1].astype(q.dtype)
    return (probabilities @ v).transpose(1, 0, 2).reshape(len(q), -1)


def compute_llama_logits(path, token_ids, dtype=np.float64):
    """Return logits, [token, vocab_size], from weights that the `gguf` package dequantizes."""
    file = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in file.tensors}

    def read_key(key, default=None):
        field = file.get_field(f"llama.{key}")
        return field.contents() if field else default

    def read_tensor(name):
        return gguf.dequantize(tensors[name].data, tensors[name].tensor_type).astype(dtype)

    def apply_linear(x, name):
        return x @ read_tensor(f"{name}.weight").T + (
            read_tensor(f"{name}.bias") if f"{name}.bias" in tensors else 0
        )

    def apply_norm(x, name):
        return compute_rms_norm(
            x, read_tensor(f"{name}.weight"), read_key("attention.layer_norm_rms_epsilon")
        )

    head_dim = read_key(
        "attention.key_length", read_key("embedding_length") // read_key("attention.head_count")
    )
    rotary_dim = read_key("rope.dimension_count", head_dim)
    frequencies = read_key("rope.freq_base", 10000.0) ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    x, positions = read_tensor("token_embd.weight")[token_ids], np.arange(len(token_ids))
    for block in (f"blk.{i}" for i in range(read_key("block_count"))):
        normalized = apply_norm(x, f"{block}.attn_norm")
        q, k, v = (
            apply_linear(normalized, f"{block}.attn_{part}").reshape(len(token_ids), -1, head_dim)
            for part in "qkv"
        )
        q, k = compute_rope(q, positions, frequencies), compute_rope(k, positions, frequencies)
        x = x + apply_linear(
            compute_causal_attention(q, k, v, head_dim**-0.5), f"{block}.attn_output"
        )
        normalized = apply_norm(x, f"{block}.ffn_norm")
        activations = compute_swiglu(
            apply_linear(normalized, f"{block}.ffn_gate"),
            apply_linear(normalized, f"{block}.ffn_up"),
        )
        x = x + apply_linear(activations, f"{block}.ffn_down")
    return apply_linear(
        apply_norm(x, "output_norm"), "output" if "output.weight" in tensors else "token_embd"
    )
