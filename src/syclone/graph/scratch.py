"""Typed keys of scratch buffers.

Operations that pass the same key share one buffer, so a result is valid only until the next write
under its key. Keys compare by identity: members of different enums never alias, whatever their
names.
"""

from enum import Enum, auto


class ScratchKey(Enum):
    """Base class of scratch keys. A module that needs buffers of its own declares a subclass."""


class Scratch(ScratchKey):
    """Buffers of the graph builder and the matmul dispatcher, which all layers share."""

    RESIDUAL = auto()
    """The residual stream, each row followed by its per-layer inputs."""
    SELECTED_RESIDUAL = auto()
    """The rows of the residual stream that `select_output_rows` keeps."""
    RESIDUAL_UPDATE = auto()
    """A layer's output, until it is added to the residual stream."""
    PROJECTION = auto()
    """The default destination of a linear layer."""
    ATTENTION_OUTPUT = auto()
    """The output of causal or linear attention, before the output projection."""
    ROUTER_LOGITS = auto()
    COS_SIN_TABLE = auto()
    """One variant per RoPE configuration."""
    PREFILL_QUERIES = auto()
    SPLIT_KV_PARTIALS = auto()
    FLOAT_ACTIVATIONS = auto()
    """A matmul's input, converted to the floating-point layout of its kernel or BLAS library."""
    INT8_ACTIVATIONS = auto()
    """A matmul's input, quantized to int8."""
    ROW_SCALES = auto()
    """The per-row scales of converted activations. One variant per buffer that they apply to."""
    DEQUANT_CHUNK = auto()
    """Weight rows, dequantized for a BLAS library."""
