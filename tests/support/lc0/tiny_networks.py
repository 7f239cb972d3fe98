"""Tiny lc0 networks with random weights, as protobuf messages keyed by field number."""

import gzip

from support.lc0.generator import (
    MAGIC,
    RandomLayers,
    ResNetShape,
    TransformerShape,
    build_encoder_layer,
    build_resnet,
    build_transformer,
    serialize_message,
)

# Sizes avoid multiples of 8 wherever the format allows, to exercise padding.
TINY_TRANSFORMER = TransformerShape(20, 2, 2, 28, 12, 3, 3, 10, 6, 5, 2)


def build_net_message(network_format, weights):
    return {4: {1: 1} | ({2: network_format} if network_format else {}), 10: weights}


def write_net_file(path, message):
    data = MAGIC + b"".join(serialize_message(message))
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def build_attention_net(shape=TINY_TRANSFORMER):
    """An attention body with a dense embedding, smolgen, and the multi-head format."""
    return build_net_message(*build_transformer(shape, RandomLayers(1)))


def build_tower_net(filters=20):
    """A squeeze-and-excitation tower with a convolution policy head."""
    return build_net_message(*build_resnet(ResNetShape(2, filters, 6, 3, 2), RandomLayers(2)))


def build_classical_net():
    """No NetworkFormat, batch normalization with and without gammas, and a scalar value head."""
    layers, weights = RandomLayers(3), build_tower_net()[10]
    for block in weights[2]:
        del block[3]
        block[1] |= {3: layers.make_vector(20), 4: layers.make_vector(20, 2)}
        block[2] |= {3: layers.make_vector(20), 4: layers.make_vector(20, 1)}
        block[2] |= layers.make_affine(5, 20)
        del block[2][2]
    weights |= {3: layers.make_convolution(20, 2, 1), **layers.make_dense(4, 128, 1858)}
    return build_net_message(None, weights | layers.make_dense(9, 128, 1))


def build_single_head_net():
    """An attention body under a tower's NetworkFormat, with a position map and a policy encoder."""
    layers, message = RandomLayers(4), build_attention_net()
    header, weights = message[4][2], message[10]
    policies, value = weights.pop(45), weights.pop(44)[1]
    weights |= {4: policies[1], 5: policies[2], 22: policies[3][7], 29: value[1], 30: value[2]}
    weights |= {17 + i: policies[3][3 + i] for i in range(4)}
    weights |= {7 + i: value[3 + i] for i in range(4)}
    encoder = build_encoder_layer(TransformerShape(12, 1, 3, 9, 0), layers)
    del encoder[1][9]
    weights |= {21: [encoder], 24: 3, 25: layers.make_matrix(176, 20, reads_planes=True)}
    network_format = {field: header[field] for field in (1, 2, 4, 5, 6, 7)} | {3: 4}
    return build_net_message(network_format, weights)


def build_hybrid_net():
    """A tower followed by an attention body, with canonical input and the rarer activations."""
    message, tower_weights = build_single_head_net(), build_tower_net()[10]
    message[4][2] |= {1: 133, 3: 6, 7: 0, 8: 5, 9: 4}
    message[10] |= {field: tower_weights[field] for field in (1, 2)}
    message[10][25] = RandomLayers(5).make_matrix(20, 20)
    return message


def build_attention_policy_net():
    """A tower with an attention policy head."""
    message, policy_weights = build_tower_net(), build_single_head_net()[10]
    message[4][2] |= {1: 3, 4: 3}
    message[10] |= {field: policy_weights[field] for field in (4, 5, 17, 18, 19, 20, 21, 22, 24)}
    return message
