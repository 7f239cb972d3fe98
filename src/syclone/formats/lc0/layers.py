"""The layers of a Leela Chess Zero network, independent of the file format's version."""

from dataclasses import dataclass

from syclone.formats.lc0.net_file import FloatArray

SQUARE_COUNT = 64
INPUT_PLANE_COUNT = 112
PIECE_PLANE_COUNT = 12
POLICY_SIZE = 1858


@dataclass(frozen=True)
class Dense:
    """`activation(x @ weights.T + bias)`.

    `weights` is `[output_size, input_size]`, or `[output_size, input_size, 9]` for a 3 x 3
    convolution. The inputs of a layer over the entire board are in square-major order.
    """

    weights: FloatArray
    bias: FloatArray
    activation: str = "none"

    @property
    def output_size(self) -> int:
        return len(self.weights)


@dataclass(frozen=True)
class LayerNorm:
    gammas: FloatArray
    betas: FloatArray
    epsilon: float


@dataclass(frozen=True)
class ResidualBlock:
    """A residual block. The activation of `second` follows the residual add."""

    first: Dense
    second: Dense
    excitation: tuple[Dense, Dense] | None
    """The two layers of the squeeze-and-excitation unit."""


@dataclass(frozen=True)
class Tower:
    input_conv: Dense
    blocks: list[ResidualBlock]


@dataclass(frozen=True)
class FeedForward:
    """`norm(x + alpha * second(first(x)))`."""

    first: Dense
    second: Dense
    alpha: float
    norm: LayerNorm


@dataclass(frozen=True)
class Smolgen:
    """Computes the per-head vectors that `Lc0Weights.smolgen` projects to attention biases."""

    compress: Dense
    first: Dense
    first_norm: LayerNorm
    second: Dense
    second_norm: LayerNorm


@dataclass(frozen=True)
class Encoder:
    head_count: int
    queries: Dense
    keys: Dense
    values: Dense
    smolgen: Smolgen | None
    output: Dense
    alpha: float
    norm: LayerNorm
    feed_forward: FeedForward


@dataclass(frozen=True)
class Embedding:
    dense: Dense
    """Its input is the tower's channels, or else the input planes and per-square features."""
    features: Dense | None
    """Computes those features from the piece planes. If None, they are the position encoding."""
    norm: LayerNorm | None
    gates: tuple[FloatArray, FloatArray] | None
    """Multiplicative and additive gates, each `[SQUARE_COUNT, hidden_size]`."""
    feed_forward: FeedForward | None


@dataclass(frozen=True)
class BoardHead:
    """A per-square layer, followed by layers over the entire board."""

    squares: Dense
    board: list[Dense]


@dataclass(frozen=True)
class ConvolutionPolicy:
    first: Dense
    second: Dense


@dataclass(frozen=True)
class AttentionPolicy:
    embedding: Dense
    encoders: list[Encoder]
    queries: Dense
    keys: Dense
    promotions: FloatArray


@dataclass(frozen=True)
class Lc0Weights:
    """A parsed network: a residual tower, a transformer body or both, and the output heads."""

    input_format: int
    tower: Tower | None
    embedding: Embedding | None
    encoders: list[Encoder]
    smolgen: Dense | None
    policy: BoardHead | ConvolutionPolicy | AttentionPolicy
    value: BoardHead
    """Has one output, or three for win, draw and loss."""
    moves_left: BoardHead | None
