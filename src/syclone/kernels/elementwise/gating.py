"""Gated activations (SwiGLU, GeGLU and others) as prologues and as an epilogue."""

from dataclasses import dataclass
from typing import Literal

from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.activation import apply_activation
from syclone.kernels.elementwise.fusion import Prologue, RowBuffer
from syclone.lang import f32, i32, inline

GateActivation = Literal["silu", "gelu", "sigmoid", "clamped"]
"""A name for `apply_activation`, or "clamped" for the clamped SwiGLU of gpt-oss."""
_SWIGLU_LIMIT = 7.0
"""The clamp of gpt-oss, which its model files do not store."""


@inline
def apply_gate(activation: GateActivation, gates: list[f32], ups: list[f32]) -> list[f32]:
    """`activation(gates) * ups`, elementwise."""
    if activation == "clamped":
        gates = [
            apply_activation("quick_gelu", min(x, _SWIGLU_LIMIT), guard_overflow=False)
            for x in gates
        ]
        ups = [max(min(x, _SWIGLU_LIMIT), -_SWIGLU_LIMIT) + 1.0 for x in ups]
    else:
        gates = [apply_activation(activation, x, guard_overflow=False) for x in gates]
    return [gate * up for gate, up in zip(gates, ups, strict=True)]


@dataclass(frozen=True)
class GatePrologue:
    """Loads `activation(gates) * ups`."""

    activation: GateActivation
    gates: Prologue
    ups: Prologue

    @property
    def width(self) -> int:
        return self.ups.width

    def load_values(self, row: i32, index: i32) -> list[f32]:
        return apply_gate(
            self.activation, self.gates.load_values(row, index), self.ups.load_values(row, index)
        )


@dataclass(frozen=True)
class InterleavedGatePrologue:
    """A `GatePrologue` for `rows` with gates in the even columns and ups in the odd ones."""

    activation: GateActivation
    rows: RowBuffer

    @property
    def width(self) -> int:
        return self.rows.width // 2

    def load_values(self, row: i32, index: i32) -> list[f32]:
        interleaved = self.rows.load_values(row, 2 * index, 2 * VECTOR_WIDTH)
        return apply_gate(self.activation, interleaved[::2], interleaved[1::2])


@dataclass(frozen=True)
class GateEpilogue:
    """Takes interleaved gates and ups, and stores `activation(gates) * ups` in `rows`."""

    activation: GateActivation
    rows: RowBuffer
    min_store_width = 2

    def store_values(self, row: i32, index: i32, values: list[f32]) -> None:
        self.rows.store_values(
            row, index // 2, apply_gate(self.activation, values[::2], values[1::2])
        )


def make_gate_prologue(activation: GateActivation, rows: RowBuffer, interleaved: bool) -> Prologue:
    """The gated activation of `rows`, whose gates and ups are `interleaved` or concatenated."""
    if interleaved:
        return InterleavedGatePrologue(activation, rows)
    width = rows.width // 2
    return GatePrologue(activation, rows.slice_columns(0, width), rows.slice_columns(width, width))


@dataclass(frozen=True)
class OddSegmentsPrologue:
    """Loads segments 1, 3, 5 and so on of each row, such as the gate that follows each query."""

    rows: RowBuffer
    segment_size: int

    @property
    def width(self) -> int:
        return self.rows.width // 2

    def load_values(self, row: i32, index: i32) -> list[f32]:
        return self.rows.load_values(
            row, index + (index // self.segment_size + 1) * self.segment_size
        )


@dataclass(frozen=True)
class BroadcastPrologue:
    """Broadcasts one `column` of `rows` to `width` columns."""

    rows: RowBuffer
    column: int
    width: int

    def load_values(self, row: i32, index: i32) -> list[f32]:
        return self.rows.load_values(row, self.column, 1) * VECTOR_WIDTH
