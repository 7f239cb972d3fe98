"""The destination of causal attention, and its final softmax normalization."""

from dataclasses import dataclass

from syclone.kernels.common import LOG2_E
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.lang import Buffer, exp2, f32, i32, inline


@dataclass(frozen=True)
class AttentionOutput:
    rows: RowBuffer
    """Shape [batch row, query_head_count * head_dim]."""
    sinks: Buffer[f32] | None = None
    """One attention sink per head: a logit that joins the softmax denominator and has no value."""

    @inline
    def compute_normalizer(self, head: i32, row_max: f32, row_sum: f32) -> f32:
        """The factor that turns accumulators into outputs. `row_max` is an exponent of 2."""
        if self.sinks:
            row_sum += exp2(self.sinks[head] * LOG2_E - row_max)
        return 1.0 / max(row_sum, 1.0)  # `row_sum` is 0 in a padding row.
