"""The scratch buffers of an lc0 network."""

from enum import auto

from syclone.graph.scratch import ScratchKey


class Lc0Scratch(ScratchKey):
    REQUEST = auto()
    RESULTS = auto()
    INPUT_PLANES = auto()
    PIECE_PLANES = auto()

    TOWER = auto()
    """The residual stream of a convolutional tower."""
    WINOGRAD_INPUT = auto()
    WINOGRAD_OUTPUT = auto()
    SE_TILE_MEANS = auto()
    SE_HIDDEN = auto()
    SE_GATES = auto()

    BODY = auto()
    """The residual stream of an attention body."""
    QKV = auto()
    ATTENTION_OUTPUT = auto()
    """Also holds the dense embedding's features, before the first encoder layer runs."""
    FFN_INPUT = auto()
    """Also holds the attention policy's queries, after the last encoder layer has run."""
    FFN_HIDDEN = auto()
    SMOLGEN_COMPRESSED = auto()
    SMOLGEN_HIDDEN = auto()
    SMOLGEN_PER_HEAD = auto()
    SMOLGEN_SCORES = auto()

    POLICY_SQUARES = auto()
    POLICY_OUTPUT = auto()
    POLICY_BIASES = auto()
    VALUE_SQUARES = auto()
    VALUE_HIDDEN = auto()
    VALUE_OUTPUT = auto()
    MOVES_LEFT_SQUARES = auto()
    MOVES_LEFT_HIDDEN = auto()
    MOVES_LEFT_OUTPUT = auto()
