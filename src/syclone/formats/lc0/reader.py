"""Reads the layers of a Leela Chess Zero network, and validates their shapes."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from syclone.errors import ModelError
from syclone.formats.lc0 import net_file
from syclone.formats.lc0.layers import (
    INPUT_PLANE_COUNT,
    PIECE_PLANE_COUNT,
    POLICY_SIZE,
    SQUARE_COUNT,
    AttentionPolicy,
    BoardHead,
    ConvolutionPolicy,
    Dense,
    Embedding,
    Encoder,
    FeedForward,
    LayerNorm,
    Lc0Weights,
    ResidualBlock,
    Smolgen,
    Tower,
)
from syclone.formats.lc0.net_file import FloatArray, decode_tensor

INPUT_FORMATS = (1, 2, 3, 4, 5, 132, 133)
MAX_LAYER_COUNT = 256
MAX_HEAD_DIM = 256
_ACTIVATIONS = {1: "mish", 2: "relu", 3: "none", 4: "tanh", 5: "sigmoid", 6: "selu", 7: "swish"}
_ACTIVATIONS |= {8: "squared_relu"}
_HAS_ATTENTION_BODY = {3: False, 4: False, 6: True, 7: True}
"""By the header's `network` field."""
_POLICY_TYPES = {1: "classical", 2: "convolution", 3: "attention"}
_POLICY_PLANE_COUNT = 80
_LARGE_EPSILON, _SMALL_EPSILON = 1e-3, 1e-6
"""The two LayerNorm epsilons that lc0 uses."""


def read_lc0_weights(
    path: str | os.PathLike[str], policy_head: str = "vanilla", value_head: str = "winner"
) -> Lc0Weights:
    """Parse the network at `path`. `policy_head` and `value_head` select among multiple heads."""
    try:
        return _NetParser(net_file.read_net(Path(path))).read_network(policy_head, value_head)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


class _NetParser:
    """Builds layers from a `Net` message."""

    def __init__(self, net: Any) -> None:
        self.header, self.weights = header, weights = net.format.network_format, net.weights
        self.has_attention_body = _decode_enum(header, "network", _HAS_ATTENTION_BODY)
        self.activation = _decode_enum(header, "default_activation", {0: "relu", 1: "mish"})
        activations = _ACTIVATIONS | {0: self.activation}
        self.ffn_activation = _decode_enum(header, "ffn_activation", activations)
        self.smolgen_activation = _decode_enum(header, "smolgen_activation", activations)
        self.smolgen = None
        if weights.smolgen_w.params:
            matrix = _read_tensor(weights, "smolgen_w", SQUARE_COUNT * SQUARE_COUNT, -1)
            self.smolgen = _make_bias_free_dense(matrix)

    def read_network(self, policy_head: str, value_head: str) -> Lc0Weights:
        header, weights = self.header, self.weights
        input_format = _decode_enum(header, "input", {code: code for code in INPUT_FORMATS})
        if self.has_attention_body:
            tower = self._read_tower() if weights.residual else None
            embedding, encoders = self._read_attention_body(tower)
            hidden_size = embedding.dense.output_size
        else:
            tower, embedding, encoders = self._read_tower(), None, []
            hidden_size = tower.input_conv.output_size
        head = self._select_head("policy", policy_head, "vanilla")
        policy = self._read_policy_head(head, hidden_size)
        output_size = _decode_enum(header, "value", {1: 1, 2: 3})
        head = self._select_head("value", value_head, "winner")
        value = self._read_board_head(head, "value", "val", hidden_size, output_size, "none")
        moves_left = None
        if _decode_enum(header, "moves_left", {0: False, 1: True}):
            moves_left = self._read_board_head(weights, "moves_left", "mov", hidden_size, 1, "relu")
        return Lc0Weights(
            input_format, tower, embedding, encoders, self.smolgen, policy, value, moves_left
        )

    def _select_head(self, head_type: str, name: str, default: str) -> Any:
        heads = {default: self.weights}
        if net_file.has_multiple_heads(self.weights):
            fields = getattr(self.weights, f"{head_type}_heads").ListFields()
            heads = {field.name: head for field, head in fields if not field.name.startswith("ip_")}
        if name not in heads:
            raise ModelError(
                f"the network has no {head_type} head '{name}', only: {', '.join(heads)}"
            )
        return heads[name]

    def _read_tower(self) -> Tower:
        entry = _read_convolution(self.weights, "input", INPUT_PLANE_COUNT, 9, self.activation)
        hidden_size, blocks = entry.output_size, []
        for block in _check_layer_count(self.weights.residual):
            first = _read_convolution(block, "conv1", hidden_size, 9, self.activation, hidden_size)
            second = _read_convolution(block, "conv2", hidden_size, 9, self.activation, hidden_size)
            excitation = None
            if block.HasField("se"):
                squeeze = _read_dense(block.se, "w1", hidden_size, self.activation, bias="b1")
                excite = _read_dense(
                    block.se, "w2", squeeze.output_size, output_size=2 * hidden_size, bias="b2"
                )
                excitation = squeeze, excite
            blocks.append(ResidualBlock(first, second, excitation))
        return Tower(entry, blocks)

    def _read_attention_body(self, tower: Tower | None) -> tuple[Embedding, list[Encoder]]:
        weights, features, norm, gates, feed_forward = self.weights, None, None, None, None
        is_dense = _decode_enum(self.header, "input_embedding", {0: False, 1: False, 2: True})
        input_size = tower.input_conv.output_size if tower else INPUT_PLANE_COUNT + SQUARE_COUNT
        if is_dense and not tower:
            features = _read_dense(weights, "ip_emb_preproc_w", SQUARE_COUNT * PIECE_PLANE_COUNT)
            input_size = INPUT_PLANE_COUNT + _divide_channels(
                features.output_size, SQUARE_COUNT, "squares"
            )
        dense = _read_dense(weights, "ip_emb_w", input_size, self.activation)
        hidden_size, alpha = dense.output_size, (2 * max(1, len(weights.encoder))) ** -0.25
        if weights.ip_mult_gate.params or weights.ip_add_gate.params:
            scales = _read_tensor(weights, "ip_mult_gate", hidden_size, SQUARE_COUNT)
            gates = scales.T, _read_tensor(weights, "ip_add_gate", hidden_size, SQUARE_COUNT).T
        if is_dense:
            norm = _read_layer_norm(weights, "ip_emb_ln", hidden_size, _LARGE_EPSILON)
            ffn_norm = _read_layer_norm(weights, "ip_emb_ffn_ln", hidden_size, _LARGE_EPSILON)
            feed_forward = _read_feed_forward(
                weights.ip_emb_ffn, self.ffn_activation, alpha, ffn_norm
            )
        epsilon = _LARGE_EPSILON if is_dense else _SMALL_EPSILON
        encoder_options = weights.headcount, hidden_size, alpha, epsilon, self.ffn_activation
        encoders = [
            self._read_encoder(layer, *encoder_options)
            for layer in _check_layer_count(weights.encoder)
        ]
        return Embedding(dense, features, norm, gates, feed_forward), encoders

    def _read_encoder(
        self,
        layer: Any,
        head_count: int,
        hidden_size: int,
        alpha: float,
        epsilon: float,
        activation: str,
    ) -> Encoder:
        mha = layer.mha
        if any(mha.HasField(f"rpe_{part}") for part in "qkv"):
            raise ModelError("relative position encoding is not supported")
        queries = _read_dense(mha, "q_w", hidden_size)
        keys, values = (
            _read_dense(mha, name, hidden_size, "none", queries.output_size)
            for name in ("k_w", "v_w")
        )
        if _divide_channels(queries.output_size, head_count, "heads") > MAX_HEAD_DIM:
            raise ModelError(f"a head size above {MAX_HEAD_DIM} is not supported")
        smolgen = None
        if mha.HasField("smolgen"):
            smolgen = self._read_smolgen(mha.smolgen, head_count, hidden_size)
        output = _read_dense(mha, "dense_w", queries.output_size, output_size=hidden_size)
        first, second = (
            _read_layer_norm(layer, name, hidden_size, epsilon) for name in ("ln1", "ln2")
        )
        feed_forward = _read_feed_forward(layer.ffn, activation, alpha, second)
        return Encoder(
            head_count, queries, keys, values, smolgen, output, alpha, first, feed_forward
        )

    def _read_smolgen(self, message: Any, head_count: int, hidden_size: int) -> Smolgen:
        if not self.smolgen:
            raise ModelError("smolgen_w is missing")
        generated_size = head_count * self.smolgen.weights.shape[1]
        compress = _make_bias_free_dense(_read_tensor(message, "compress", -1, hidden_size))
        activation = self.smolgen_activation
        first = _read_dense(message, "dense1_w", SQUARE_COUNT * compress.output_size, activation)
        second = _read_dense(message, "dense2_w", first.output_size, activation, generated_size)
        first_norm = _read_layer_norm(message, "ln1", first.output_size, _LARGE_EPSILON)
        second_norm = _read_layer_norm(message, "ln2", generated_size, _LARGE_EPSILON)
        return Smolgen(compress, first, first_norm, second, second_norm)

    def _read_policy_head(
        self, head: Any, hidden_size: int
    ) -> BoardHead | ConvolutionPolicy | AttentionPolicy:
        head_type = _decode_enum(self.header, "policy", _POLICY_TYPES)
        if head_type == "convolution":
            first = _read_convolution(head, "policy1", hidden_size, 9, self.activation)
            second = _read_convolution(
                head, "policy", first.output_size, 9, "none", _POLICY_PLANE_COUNT
            )
            return ConvolutionPolicy(first, second)
        owners = head, self.weights.policy_heads, self.weights
        owner = next((message for message in owners if message.ip_pol_w.params), head)
        if head_type == "classical":
            squares = _read_convolution(head, "policy", hidden_size, 1, self.activation)
            board = _read_dense(
                owner, "ip_pol_w", SQUARE_COUNT * squares.output_size, output_size=POLICY_SIZE
            )
            return BoardHead(squares, [_to_square_major(board)])
        activation = ffn_activation = "selu"
        if self.has_attention_body:
            activation, ffn_activation = self.activation, self.ffn_activation
        embedding = _read_dense(owner, "ip_pol_w", hidden_size, activation)
        hidden_size = embedding.output_size
        encoder_options = head.pol_headcount, hidden_size, 1.0, _SMALL_EPSILON, ffn_activation
        encoders = [
            self._read_encoder(layer, *encoder_options)
            for layer in _check_layer_count(head.pol_encoder)
        ]
        queries = _read_dense(head, "ip2_pol_w", hidden_size)
        keys = _read_dense(head, "ip3_pol_w", hidden_size, output_size=queries.output_size)
        promotions = _read_tensor(head, "ip4_pol_w", 4, keys.output_size)
        return AttentionPolicy(embedding, encoders, queries, keys, promotions)

    def _read_board_head(
        self,
        head: Any,
        name: str,
        abbreviation: str,
        hidden_size: int,
        output_size: int,
        activation: str,
    ) -> BoardHead:
        """Read a value or moves-left head from the fields `name` and `ip*_<abbreviation>_*`."""
        if self.has_attention_body:
            squares = _read_dense(head, f"ip_{abbreviation}_w", hidden_size, self.activation)
        else:
            squares = _read_convolution(head, name, hidden_size, 1, self.activation)
        first = _read_dense(
            head, f"ip1_{abbreviation}_w", SQUARE_COUNT * squares.output_size, self.activation
        )
        second = _read_dense(
            head, f"ip2_{abbreviation}_w", first.output_size, activation, output_size
        )
        return BoardHead(
            squares, [first if self.has_attention_body else _to_square_major(first), second]
        )


def _decode_enum[T](header: Any, field: str, values: Mapping[int, T]) -> T:
    code = getattr(header, field)
    if code not in values:
        raise ModelError(f"the header has {field} = {code}, which is not supported")
    return values[code]


def _check_layer_count[T](layers: Sequence[T]) -> Sequence[T]:
    if len(layers) > MAX_LAYER_COUNT:
        raise ModelError(f"the network has {len(layers):,} layers; the limit is {MAX_LAYER_COUNT}")
    return layers


def _divide_channels(channel_count: int, count: int, unit: str) -> int:
    if not count or channel_count % count:
        raise ModelError(f"{channel_count} channels are not divisible among {count} {unit}")
    return channel_count // count


def _read_tensor(message: Any, name: str, *shape: int, default: float | None = None) -> FloatArray:
    """Read a tensor of `shape`, where -1 matches any size. `default` fills in a missing one."""
    values, known_size = decode_tensor(message, name), abs(math.prod(shape))
    if not values.size:
        if default is None:
            raise ModelError(f"{name} is missing")
        return np.full(shape, default, np.float32)
    if values.size % known_size if -1 in shape else values.size != known_size:
        expected = f"{'a multiple of ' * (-1 in shape)}{known_size:,}"
        raise ModelError(f"{name} has {values.size:,} values where {expected} are expected")
    return values.reshape(shape)


def _make_bias_free_dense(weights: FloatArray) -> Dense:
    return Dense(weights, np.zeros(len(weights), np.float32))


def _read_dense(
    message: Any,
    name: str,
    input_size: int,
    activation: str = "none",
    output_size: int = -1,
    bias: str = "",
) -> Dense:
    """Read the matrix `name`. The field `bias` defaults to `name` with "b" as its last letter."""
    weights = _read_tensor(message, name, output_size, input_size)
    return Dense(weights, _read_tensor(message, bias or f"{name[:-1]}b", len(weights)), activation)


def _to_square_major(dense: Dense) -> Dense:
    """Permute a layer's input features from channel-major to square-major order."""
    weights = dense.weights.reshape(dense.output_size, -1, SQUARE_COUNT).transpose(0, 2, 1)
    return replace(dense, weights=weights.reshape(dense.output_size, -1))


def _read_convolution(
    message: Any,
    name: str,
    input_size: int,
    kernel_area: int,
    activation: str,
    output_size: int = -1,
) -> Dense:
    """Read a `ConvBlock` with its batch norm folded in. `kernel_area` is 1, or 9 for 3 x 3."""
    block = getattr(message, name)
    try:
        weights = _read_tensor(block, "weights", output_size, input_size, kernel_area)
        output_size = len(weights)
        bias = _read_tensor(block, "biases", output_size, default=0)
        if block.bn_means.params:
            variances = _read_tensor(block, "bn_stddivs", output_size) + 1e-5
            if variances.min() <= 0:
                raise ModelError("bn_stddivs has a negative variance")
            gammas = _read_tensor(block, "bn_gammas", output_size) if block.bn_betas.params else 1
            scales = gammas / np.sqrt(variances)
            weights = weights * scales[:, None, None]
            bias = (bias - _read_tensor(block, "bn_means", output_size)) * scales
            bias += _read_tensor(block, "bn_betas", output_size, default=0)
    except ModelError as error:
        raise ModelError(f"{name}.{error}") from error
    return Dense(weights if kernel_area > 1 else weights[:, :, 0], bias, activation)


def _read_layer_norm(message: Any, name: str, hidden_size: int, epsilon: float) -> LayerNorm:
    gammas, betas = (
        _read_tensor(message, f"{name}_{part}", hidden_size) for part in ("gammas", "betas")
    )
    return LayerNorm(gammas, betas, epsilon)


def _read_feed_forward(message: Any, activation: str, alpha: float, norm: LayerNorm) -> FeedForward:
    hidden_size = len(norm.gammas)
    first = _read_dense(message, "dense1_w", hidden_size, activation)
    return FeedForward(
        first,
        _read_dense(message, "dense2_w", first.output_size, output_size=hidden_size),
        alpha,
        norm,
    )
