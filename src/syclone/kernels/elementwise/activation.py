"""The activation functions of all models."""

import math

from syclone.kernels.common import LOG2_E, compute_sigmoid
from syclone.lang import exp2, f32, inline


@inline
def clamped_sigmoid(x: f32) -> f32:
    """The logistic function, with its exponent clamped so that `exp2` cannot overflow."""
    return 1.0 / (1.0 + exp2(min(x * -LOG2_E, 100.0)))


@inline
def apply_activation(name: str, x: f32, guard_overflow: bool = True) -> f32:
    """Apply the activation function `name`.

    `guard_overflow` is for networks with fp16 activations, where `x` may have overflowed. It
    selects `clamped_sigmoid`, and makes sigmoid and tanh return NaN for a non-finite `x`. So an
    overflow reaches the network's outputs, where the host detects it.
    """
    logistic = clamped_sigmoid if guard_overflow else compute_sigmoid
    if name == "none":
        return x
    if name in ("silu", "swish"):
        return x * logistic(x)
    if name == "gelu":  # The tanh approximation, which models are trained with.
        return x * compute_sigmoid(x + 0.044715 * x * x * x, math.sqrt(8 / math.pi))
    if name == "quick_gelu":
        return x * compute_sigmoid(x, 1.702)
    if name == "mish":
        exp_x = exp2(min(x * LOG2_E, 30.0))
        numerator = exp_x * (exp_x + 2.0)
        return x * (numerator / (numerator + 2.0))
    if name == "selu":
        return 1.05070098 * (x if x > 0.0 else 1.67326324 * (exp2(x * LOG2_E) - 1.0))
    if name in ("relu", "squared_relu"):
        positive = 0.0 if x < 0.0 else x
        return positive if name == "relu" else positive * positive
    assert name in ("sigmoid", "tanh"), f"unknown activation {name!r}"
    bounded = logistic(x) if name == "sigmoid" else 2.0 * logistic(2.0 * x) - 1.0
    return bounded + 0.0 * x if guard_overflow else bounded
