"""Launch and layout parameters: their definition, the values for each GPU, and tuned overrides."""

from syclone.devices.tuning.config import (
    DEFAULT_BATCH_TOKENS,
    MAX_LANES_PER_ROW,
    MmaGemmShape,
    SimdGemmShape,
    Tuning,
)

__all__ = ["DEFAULT_BATCH_TOKENS", "MAX_LANES_PER_ROW", "MmaGemmShape", "SimdGemmShape", "Tuning"]
