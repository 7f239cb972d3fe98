"""Generates Leela Chess Zero networks with random weights. Needs only `numpy`.

Weights are scaled by their fan-in, which keeps activations far inside the fp16 range. Only the
heads that lc0 evaluates by default are generated. Field numbers are those of lc0's net.proto.
"""

import gzip
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# A protobuf message by field number: int is a varint, float a 32-bit float, list a repeated field.
Message = dict[int, "int | float | bytes | Message | list[Message]"]

MAGIC = b"\x0d" + struct.pack("<I", 0x1C0)  # Field 1 of Net, a fixed32.
SQUARES = 64
INPUT_PLANES = 112
PIECE_PLANES = 12
CLOCK_PLANE = 109  # The halfmove clock, which runs to 100 where other planes hold 0 or 1.
HEAD_HIDDEN = 128  # The hidden layer of the value and moves-left heads.


@dataclass(frozen=True)
class TransformerShape:
    width: int
    layers: int
    heads: int
    ffn: int
    policy_width: int
    dense_embedding: int = 512
    smolgen_channels: int = 32
    smolgen_hidden: int = 256
    smolgen_per_head: int = 256
    value_channels: int = 128
    moves_left_channels: int = 32


@dataclass(frozen=True)
class ResNetShape:
    blocks: int
    filters: int
    se_channels: int
    value_channels: int = 32
    moves_left_channels: int = 8


def encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def serialize_message(message: Message) -> Iterator[bytes]:
    """Yield the message's wire format in chunks, so that nesting copies no tensor."""
    for number, field in sorted(message.items()):
        for value in field if isinstance(field, list) else [field]:
            if isinstance(value, int):
                yield encode_varint(number << 3) + encode_varint(value)
            elif isinstance(value, float):
                yield encode_varint(number << 3 | 5) + struct.pack("<f", value)
            else:
                chunks = [value] if isinstance(value, bytes) else list(serialize_message(value))
                yield encode_varint(number << 3 | 2) + encode_varint(sum(map(len, chunks)))
                yield from chunks


def encode_tensor(values: np.ndarray) -> Message:
    """A Layer message in the LINEAR16 encoding: 16-bit steps between two bounds."""
    low, high = float(values.min()), float(values.max())
    steps = np.rint((values - low) * (65535 / (high - low or 1.0)))
    return {1: low, 2: high, 3: steps.astype("<u2").tobytes()}


def decode_tensor(layer: Message) -> np.ndarray:
    """The float64 values of a message from `encode_tensor`."""
    steps = np.frombuffer(layer[3], "<u2")
    return layer[1] + (layer[2] - layer[1]) * steps.astype(float) / 65535


class RandomLayers:
    """Generates random layers. Methods that take `field` fill that field number and the next."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def sample_normal(self, shape: tuple[int, ...], std: float) -> np.ndarray:
        return self.rng.standard_normal(shape, dtype=np.float32) * std

    def make_vector(self, size: int, mean: float = 0.0) -> Message:
        return encode_tensor(self.sample_normal((size,), 0.05) + mean)

    def make_matrix(
        self,
        inputs: int,
        outputs: int,
        taps: int = 1,
        scale: float = 1.0,
        reads_planes: bool = False,
    ) -> Message:
        """Weights [outputs, inputs, taps]. With `reads_planes`, input planes come first."""
        weights = self.sample_normal((outputs, inputs, taps), scale / (inputs * taps) ** 0.5)
        if reads_planes:
            weights[:, CLOCK_PLANE] /= 100
        return encode_tensor(weights)

    def make_dense(self, field: int, inputs: int, outputs: int, bias: float = 0.0) -> Message:
        return {
            field: self.make_matrix(inputs, outputs),
            field + 1: self.make_vector(outputs, bias),
        }

    def make_affine(self, field: int, size: int) -> Message:
        return {field: self.make_vector(size, mean=1.0), field + 1: self.make_vector(size)}

    def make_mlp(self, field: int, inputs: int, hidden: int, outputs: int) -> Message:
        """Two dense layers, in four consecutive fields."""
        return self.make_dense(field, inputs, hidden) | self.make_dense(field + 2, hidden, outputs)

    def make_convolution(
        self, inputs: int, outputs: int, size: int, scale: float = 1.0, reads_planes: bool = False
    ) -> Message:
        """A ConvBlock with a bias, as if batch normalization were already folded in."""
        return {
            1: self.make_matrix(inputs, outputs, size * size, scale, reads_planes),
            2: self.make_vector(outputs),
        }

    def make_moves_left_head(self, channels: int) -> Message:
        """The head's dense layers. The last bias keeps the final ReLU from giving zero."""
        hidden = self.make_dense(13, SQUARES * channels, HEAD_HIDDEN)
        return hidden | self.make_dense(15, HEAD_HIDDEN, 1, 40)


def build_encoder_layer(shape: TransformerShape, layers: RandomLayers) -> Message:
    width = shape.width
    generated = shape.heads * shape.smolgen_per_head
    smolgen: Message = {
        1: layers.make_matrix(width, shape.smolgen_channels),
        **layers.make_dense(2, SQUARES * shape.smolgen_channels, shape.smolgen_hidden),
        **layers.make_affine(4, shape.smolgen_hidden),
        **layers.make_dense(6, shape.smolgen_hidden, generated),
        **layers.make_affine(8, generated),
    }
    attention: Message = {
        **layers.make_dense(1, width, width),  # Queries.
        **layers.make_dense(3, width, width),  # Keys.
        **layers.make_dense(5, width, width),  # Values.
        **layers.make_dense(7, width, width),  # Output.
        9: smolgen,
    }
    return {
        1: attention,
        **layers.make_affine(2, width),
        4: layers.make_mlp(1, width, shape.ffn, width),
        **layers.make_affine(5, width),
    }


def build_transformer(shape: TransformerShape, layers: RandomLayers) -> tuple[Message, Message]:
    """The NetworkFormat and Weights messages of an attention body."""
    width, policy_width = shape.width, shape.policy_width
    network_format: Message = {
        1: 1,  # Classical input planes.
        2: 2,  # WDL output.
        3: 7,  # Attention body with several heads.
        4: 3,  # Attention policy.
        5: 2,  # WDL value.
        6: 1,  # Moves left.
        7: 1,  # Mish by default.
        8: 7,  # Swish in smolgen.
        10: 2,  # Dense embedding.
    }
    embedding: Message = {
        **layers.make_dense(37, SQUARES * PIECE_PLANES, SQUARES * shape.dense_embedding),
        25: layers.make_matrix(INPUT_PLANES + shape.dense_embedding, width, reads_planes=True),
        26: layers.make_vector(width),
        **layers.make_affine(39, width),
        **layers.make_affine(33, width * SQUARES),  # The gates.
        41: layers.make_mlp(1, width, shape.ffn, width),
        **layers.make_affine(42, width),
    }
    body: Message = {
        27: [build_encoder_layer(shape, layers) for _ in range(shape.layers)],
        28: shape.heads,
        35: layers.make_matrix(shape.smolgen_per_head, SQUARES * SQUARES),
    }
    policy: Message = {
        **layers.make_dense(3, policy_width, policy_width),  # Queries.
        **layers.make_dense(5, policy_width, policy_width),  # Keys.
        7: layers.make_matrix(policy_width, 4),  # Promotions.
    }
    value: Message = {
        **layers.make_dense(1, width, shape.value_channels),
        **layers.make_mlp(3, SQUARES * shape.value_channels, HEAD_HIDDEN, 3),
    }
    heads: Message = {
        45: {**layers.make_dense(1, width, policy_width), 3: policy},  # The "vanilla" head.
        44: {1: value},  # The "winner" head.
        **layers.make_dense(31, width, shape.moves_left_channels),
        **layers.make_moves_left_head(shape.moves_left_channels),
    }
    return network_format, embedding | body | heads


def build_residual_block(shape: ResNetShape, layers: RandomLayers) -> Message:
    filters = shape.filters
    # Nothing normalizes the tower, so each block adds only a little to it.
    scale = shape.blocks**-0.5
    return {
        1: layers.make_convolution(filters, filters, 3),
        2: layers.make_convolution(filters, filters, 3, scale),
        3: {
            **layers.make_dense(1, filters, shape.se_channels),
            3: layers.make_matrix(shape.se_channels, 2 * filters, scale=scale),
            4: layers.make_vector(2 * filters),
        },
    }


def build_resnet(shape: ResNetShape, layers: RandomLayers) -> tuple[Message, Message]:
    """The NetworkFormat and Weights messages of a squeeze-and-excitation tower."""
    filters = shape.filters
    network_format: Message = {
        1: 1,  # Classical input planes.
        2: 2,  # WDL output.
        3: 4,  # SE tower.
        4: 2,  # Convolution policy.
        5: 2,  # WDL value.
        6: 1,  # Moves left.
    }
    tower: Message = {
        # Sparse inputs.
        1: layers.make_convolution(INPUT_PLANES, filters, 3, scale=3.0, reads_planes=True),
        2: [build_residual_block(shape, layers) for _ in range(shape.blocks)],
    }
    heads: Message = {
        11: layers.make_convolution(filters, filters, 3),  # Policy, first layer.
        3: layers.make_convolution(filters, 80, 3),  # Policy, one plane per kind of move.
        6: layers.make_convolution(filters, shape.value_channels, 1),
        **layers.make_mlp(7, SQUARES * shape.value_channels, HEAD_HIDDEN, 3),
        12: layers.make_convolution(filters, shape.moves_left_channels, 1),
        **layers.make_moves_left_head(shape.moves_left_channels),
    }
    return network_format, tower | heads


def write_network(shape: TransformerShape | ResNetShape, path: Path, seed: int) -> None:
    layers = RandomLayers(seed)
    if isinstance(shape, TransformerShape):
        network_format, weights = build_transformer(shape, layers)
    else:
        network_format, weights = build_resnet(shape, layers)
    net: Message = {
        3: {1: 0, 2: 31, 3: 0},  # Needs lc0 v0.31.0.
        4: {1: 1, 2: network_format},  # LINEAR16 tensors.
        10: weights,
    }
    with gzip.GzipFile(path, "wb", compresslevel=1, mtime=0) as file:
        file.write(MAGIC)
        file.writelines(serialize_message(net))
