"""Math functions that WGSL lacks or specifies too inaccurately, written as kernel code.

A shader compiler may reassociate float additions, so exact steps use integer arithmetic.
"""

import math
from collections.abc import Sequence
from typing import cast

from syclone.lang.frontend.dtypes import f32, i32, u32
from syclone.lang.frontend.tracer import inline
from syclone.lang.intrinsics.core import bitcast
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import F32, emit_value

_INVERSE_TAU_DIGITS = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
"""The digits of 1 / (2 pi) in base 2**32. The first is the integer part."""
_SINE_SERIES = [(-1) ** i / math.factorial(2 * i + 1) for i in range(5)]
_COSINE_SERIES = [(-1) ** i / math.factorial(2 * i) for i in range(6)]
_LOG2_SERIES = [2 / math.log(2) / (2 * i + 1) for i in range(5)]


def _evaluate_polynomial(x: f32, coefficients: Sequence[float]) -> f32:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def _get_biased_exponent(x: f32) -> u32:
    """Return the stored exponent of `x`, which is biased by 127."""
    return bitcast(x, u32) >> 23 & 0xFF


@inline
def _reduce_angle(x: f32) -> u32:
    """Return the fractional part of `abs(x) / (2 pi)` in units of 2**-32, for `abs(x) >= 0.5`.

    Only the 64 bits of 1 / (2 pi) that the exponent of `x` shifts next to the binary point matter.
    """
    first = max(_get_biased_exponent(x), 118) - 118
    digits = [u32(digit) for digit in _INVERSE_TAU_DIGITS[:3]]
    for start in range(1, len(_INVERSE_TAU_DIGITS) - 2):
        window = _INVERSE_TAU_DIGITS[start : start + 3]
        digits = [b if first // 32 == start else a for a, b in zip(digits, window, strict=True)]
    high, low = [digits[i] << first % 32 | digits[i + 1] >> 1 >> 31 - first % 32 for i in (0, 1)]
    mantissa = bitcast(x, u32) & 0x7FFFFF | 0x800000
    carry = ((mantissa >> 12) * (low >> 12) >> 8) + ((mantissa & 0xFFF) * (low >> 12) >> 20)
    return mantissa * high + carry


@inline
def _compute_shifted_sine(x: f32, quadrant_offset: int) -> f32:
    """Return `sin(abs(x) + quadrant_offset * pi / 2)`."""
    fraction = _reduce_angle(x)
    quadrant = fraction + (1 << 29) >> 30
    remainder = f32(i32(fraction - (quadrant << 30))) * (math.tau / 2**32)
    if abs(x) < 0.5:
        quadrant, remainder = u32(0), abs(x)
    quadrant += quadrant_offset
    sine = remainder * _evaluate_polynomial(remainder * remainder, _SINE_SERIES)
    cosine = _evaluate_polynomial(remainder * remainder, _COSINE_SERIES)
    result = sine if quadrant % 2 == 0 else cosine
    return math.nan if _get_biased_exponent(x) == 0xFF else result if quadrant & 2 == 0 else -result


def sin(x: f32) -> f32:
    return bitcast(bitcast(_compute_shifted_sine(x, 0), u32) ^ bitcast(x, u32) & 1 << 31, f32)


def cos(x: f32) -> f32:
    return _compute_shifted_sine(x, 1)


@inline
def log2(x: f32) -> f32:
    """Near 1, the built-in `log2` may have the wrong sign, making sampling noise infinite."""
    s = (x - 1) / (x + 1)
    series = s * _evaluate_polynomial(s * s, _LOG2_SERIES)
    builtin = cast(f32, emit_value(Opcode.LOG2, F32, F32(x)))
    return series if 0.71 < x < 1.41 else builtin


@inline
def round_to_f16(x: f32) -> f32:
    """Round `x` to the nearest fp16 value. `pack2x16float` alone may round toward zero."""
    exponent = min(max(_get_biased_exponent(x), 127 - 14), 127 + 16)
    ulp, inverse = bitcast(exponent - 10 << 23, f32), bitcast(264 - exponent << 23, f32)
    return cast(f32, emit_value(Opcode.ROUND, F32, F32(x * inverse))) * ulp
