"""Reading valid and corrupt lc0 network files."""

import gzip
import random

import ml_dtypes
import numpy as np
import pytest
from support.lc0 import tiny_networks as tiny_nets

import syclone
from syclone.formats.lc0.reader import read_lc0_weights


def write_and_read(tmp_path, message):
    return read_lc0_weights(tiny_nets.write_net_file(tmp_path / "net.pb", message))


@pytest.mark.parametrize(
    ("encoding", "dtype"), [(2, np.float16), (3, ml_dtypes.bfloat16), (4, "<f4")]
)
def test_float_encodings(tmp_path, rng, encoding, dtype):
    message, bias = tiny_nets.build_tower_net(), rng.standard_normal(20).astype(dtype)
    message[10][1][2] = {3: bias.tobytes(), 4: encoding}
    assert (
        write_and_read(tmp_path, message).tower.input_conv.bias == bias.astype(np.float32)
    ).all()


@pytest.mark.parametrize("network", [1, 2])
def test_old_towers_have_classical_heads(tmp_path, network):
    message = tiny_nets.build_classical_net()
    message[4][2] = {1: 1, 3: network}
    weights = write_and_read(tmp_path, message)
    assert (weights.policy.board[0].output_size, weights.value.board[1].output_size) == (1858, 1)


@pytest.mark.parametrize("header", [{3: 6, 10: 0}, {3: 134}, {3: 4, 10: 0}])
def test_old_attention_bodies_with_multiple_heads_have_a_dense_embedding(tmp_path, header):
    message = tiny_nets.build_attention_net()
    message[4][2] |= header
    weights = write_and_read(tmp_path, message)
    assert weights.embedding.features
    assert weights.encoders[0].norm.epsilon == 1e-3


def edit_attention_net(*path):
    """Return the tiny attention network with one field replaced.

    `path` is the field numbers, followed by the new value or None to delete the field.
    """
    *fields, last, value = path
    message = node = tiny_nets.build_attention_net()
    for field in fields:
        node = node[field]
    node[last] = value
    if value is None:
        del node[last]
    return message


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        ({4: {2: {3: 5}}, 11: {1: b"onnx"}}, "only an ONNX model"),
        ({4: {1: 1}}, "no weights"),
        (edit_attention_net(3, {1: 0, 2: 99}), "requires lc0 0.99"),
        (edit_attention_net(4, 1, 7), "weights encoding 7"),
        (edit_attention_net(4, 2, 1, 6), "input = 6"),
        (edit_attention_net(4, 2, 3, 9), "network = 9"),
        (edit_attention_net(4, 2, 4, 4), "policy = 4"),
        (edit_attention_net(4, 2, 5, 3), "value = 3"),
        (edit_attention_net(4, 2, 9, 9), "ffn_activation = 9"),
        (edit_attention_net(10, 27, 0, 1, 10, {3: b"xx"}), "relative position"),
        (edit_attention_net(10, 28, 3), "20 channels are not divisible among 3 heads"),
        (edit_attention_net(10, 28, None), "among 0 heads"),
        (edit_attention_net(10, 35, None), "smolgen_w is missing"),
        (edit_attention_net(10, 26, None), "ip_emb_b is missing"),
        (edit_attention_net(10, 26, {3: bytes(10)}), "ip_emb_b has 5 values where 20"),
        (edit_attention_net(10, 26, {3: bytes(39)}), "not a multiple of its element size"),
        (edit_attention_net(10, 26, 4, 5), "encoding 5"),
        (edit_attention_net(10, 26, 2, float("inf")), "not finite"),
        (edit_attention_net(10, 27, [{}] * 1000), "1,000 layers"),
    ],
)
def test_unsupported_network_error_names_the_cause(tmp_path, message, expected_error):
    with pytest.raises(syclone.ModelError, match=f"net.pb: .*{expected_error}"):
        write_and_read(tmp_path, message)


def test_corrupt_files_are_rejected(tmp_path):
    path = tiny_nets.write_net_file(tmp_path / "net.pb.gz", tiny_nets.build_tower_net())
    compressed = path.read_bytes()
    magic = gzip.decompress(compressed)[:5]
    for data, expected_error in [
        (b"", "not an lc0 network"),
        (gzip.compress(b"2\n0.1 0.2\n"), "not an lc0 network"),
        (compressed[:-100], "truncated"),
        (compressed[:500] + b"\0\0\0\0" + compressed[504:], "corrupt"),
        (gzip.decompress(compressed)[:-100], "truncated"),
        (gzip.compress(magic) + gzip.compress(bytes(1 << 20)) * 100, "expands to more"),
    ]:
        path.write_bytes(data)
        with pytest.raises(syclone.ModelError, match=expected_error):
            read_lc0_weights(path)
    with pytest.raises(syclone.ModelError, match=r"No such file|cannot find|not found"):
        read_lc0_weights(tmp_path / "absent.pb.gz")
    with pytest.raises(syclone.ModelError):
        read_lc0_weights(tmp_path)


def test_network_missing_any_field_loads_or_is_rejected(tmp_path):
    rng, rejected_count = random.Random(0), 0
    for _ in range(60):
        message = node = rng.choice(
            [
                tiny_nets.build_attention_net,
                tiny_nets.build_hybrid_net,
                tiny_nets.build_attention_policy_net,
            ]
        )()
        while isinstance(node, dict | list) and node and (node is message or rng.random() < 0.8):
            parent, key = node, rng.choice(list(node) if isinstance(node, dict) else [0])
            node = parent[key]
        del parent[key]
        try:
            write_and_read(tmp_path, message)
        except syclone.ModelError:
            rejected_count += 1
    assert 20 < rejected_count < 60
