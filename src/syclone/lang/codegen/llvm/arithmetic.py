"""Arithmetic in LLVM IR. Nothing lowers to a library call, so compiled code needs no libm."""

import math
from collections.abc import Callable, Sequence

from syclone.lang.codegen.llvm.ir_builder import Register
from syclone.lang.ir.nodes import Op
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import BOOL, F32, I32, U8, U16, U32, DType

ELEMENT_TYPES = {BOOL: "i1", U8: "i8", U16: "i16", U32: "i32", I32: "i32", F32: "float"}
_ROUNDING_BIAS = 1.5 * 2**23
"""Adding this to a float leaves the nearest integer in the low mantissa bits."""
_ORDERED_PREDICATES = {Opcode.LT: "lt", Opcode.LE: "le", Opcode.GT: "gt", Opcode.GE: "ge"}
_NO_WRAP_INSTRUCTIONS = {Opcode.ADD: "add nsw", Opcode.SUB: "sub nsw", Opcode.MUL: "mul nsw"}


def emit_arithmetic(op: Op, args: Sequence[Register]) -> Register:
    """Lower an elementwise operation that has one result."""
    opcode, source, result, x = op.opcode, op.args[-1].dtype, op.results[0].dtype, args[0]
    prefix = "o" if source is F32 else "s" if source is I32 else "u"
    if opcode in _ORDERED_PREDICATES:
        return x.emit_compare(prefix + _ORDERED_PREDICATES[opcode], args[1])
    if opcode in _NO_WRAP_INSTRUCTIONS and source is I32 and not any(arg.count for arg in args):
        # `nsw` lets LLVM fold constants into addresses. In a vector, inactive lanes may overflow.
        return x.emit_binary_op(_NO_WRAP_INSTRUCTIONS[opcode], args[1])
    match opcode:
        case Opcode.EQ:
            return x.emit_compare("oeq" if x.is_float else "eq", args[1])
        case Opcode.NE:
            return x.emit_compare("une" if x.is_float else "ne", args[1])
        case Opcode.MIN:
            return x.call_intrinsic("minnum" if x.is_float else f"{prefix}min", args[1])
        case Opcode.MAX:
            return x.call_intrinsic("maxnum" if x.is_float else f"{prefix}max", args[1])
        case Opcode.SHL:
            return x << (args[1] & 31)
        case Opcode.SHR:
            return x.emit_binary_op("ashr" if source is I32 else "lshr", args[1] & 31)
        case Opcode.SELECT:
            return x.emit_select(args[1], args[2])
        case Opcode.CAST:
            return _emit_cast(x, source, result)
        case Opcode.BITCAST:
            return x.emit_bitcast(ELEMENT_TYPES[result])
    return _UNARY_LOWERINGS[opcode](x) if len(args) == 1 else _BINARY_LOWERINGS[opcode](x, args[1])


def _emit_cast(x: Register, source: DType, result: DType) -> Register:
    if result is F32:
        return x.emit_cast("sitofp" if source is I32 else "uitofp", "float")
    if source is F32:
        integer_part = x.emit_cast("fptosi" if result is I32 else "fptoui", "i32")
        return x.builder.emit_instruction("i32", x.count, f"freeze {integer_part}")
    return x.emit_cast("zext", "i32") if source is BOOL else x


def _evaluate_polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.coerce_operand(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _emit_exp2(x: Register) -> Register:
    # The clamp bounds give the exponents of 0 and infinity. NaN passes through unchanged.
    x = x.emit_compare("olt", -127).emit_select(x.coerce_operand(-127), x)
    x = x.emit_compare("ogt", 128).emit_select(x.coerce_operand(128), x)
    rounded = x + _ROUNDING_BIAS
    series = [math.log(2) ** i / math.factorial(i) for i in range(7)]
    power = (rounded.emit_bitcast("i32") + 127 << 23).emit_bitcast("float")
    return _evaluate_polynomial(x - (rounded - _ROUNDING_BIAS), series) * power


def _emit_log2(x: Register) -> Register:
    is_subnormal = x.emit_compare("olt", 2.0**-126)
    bits = is_subnormal.emit_select(x * 2.0**32, x).emit_bitcast("i32")
    exponent = (bits - 0x3F3504F3).emit_binary_op("ashr", 23)  # Mantissa in [1/√2, √2).
    mantissa = (bits - (exponent << 23)).emit_bitcast("float")
    s = (mantissa - 1) / (mantissa + 1)
    series = [2 / math.log(2) / (2 * i + 1) for i in range(5)]
    integer_part = is_subnormal.emit_select(exponent - 32, exponent).emit_cast("sitofp", "float")
    is_positive_finite = x.emit_compare("ogt", 0) & x.emit_compare("olt", math.inf)
    special = x.emit_compare("oeq", 0).emit_select(
        x.coerce_operand(-math.inf), x.call_intrinsic("sqrt")
    )
    return is_positive_finite.emit_select(
        s * _evaluate_polynomial(s * s, series) + integer_part, special
    )


def _emit_sine(x: Register, phase: float) -> Register:
    """Compute `sin(x + phase * pi)`. Range reduction by multiples of pi is in double precision."""
    rounding_bias = 1.5 * 2**52
    half_periods = x.emit_cast("fpext", "double") * (1 / math.pi) + phase
    rounded = half_periods + rounding_bias
    remainder = (half_periods - (rounded - rounding_bias)).emit_cast("fptrunc", "float")
    series = [(-1) ** i * math.pi ** (2 * i + 1) / math.factorial(2 * i + 1) for i in range(7)]
    sign = rounded.emit_bitcast("i64").emit_cast("trunc", "i32") << 31
    return (
        (remainder * _evaluate_polynomial(remainder * remainder, series)).emit_bitcast("i32") ^ sign
    ).emit_bitcast("float")


def convert_f32_to_f16(x: Register, in_hardware: bool) -> Register:
    """Round `x` to the nearest fp16, and return it in the low bits of a word."""
    if in_hardware:
        return x.emit_cast("fptrunc", "half").emit_bitcast("i16").emit_cast("zext", "i32")
    magnitude = x.call_intrinsic("fabs")
    bits = magnitude.emit_bitcast("i32")
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1) >> 13).call_intrinsic("umin", 0x7C00)
    subnormal = (magnitude + 0.5).emit_bitcast("i32") & 0x7FF
    half = magnitude.emit_compare("olt", 2.0**-14).emit_select(subnormal, normal)
    return x.emit_compare("ord", x).emit_select(half, 0x7E00) | x.emit_bitcast("i32") >> 16 & 0x8000


def convert_f16_to_f32(word: Register, in_hardware: bool) -> Register:
    """Convert the fp16 in the low bits of `word`."""
    if in_hardware:
        return word.emit_cast("trunc", "i16").emit_bitcast("half").emit_cast("fpext", "float")
    bits = (word & 0x7FFF) << 13
    finite = (bits.emit_bitcast("float") * 2.0**112).emit_bitcast("i32")
    magnitude = bits.emit_compare("ult", 0x7C00 << 13).emit_select(finite, bits | 0x7F800000)
    return (magnitude | (word & 0x8000) << 16).emit_bitcast("float")


def convert_f16x2_to_f32(words: Register) -> list[Register]:
    """Convert both halves of a vector of f16x2 words in hardware, sharing the shuffles."""
    count = words.count
    unpacked = words.emit_bitcast("half").shuffle_vector(
        [*range(0, 2 * count, 2), *range(1, 2 * count, 2)]
    )
    unpacked = unpacked.emit_cast("fpext", "float")
    return [unpacked.shuffle_vector(range(first, first + count)) for first in (0, count)]


_BINARY_LOWERINGS: dict[Opcode, Callable[[Register, Register], Register]] = {
    Opcode.ADD: lambda a, b: a + b,
    Opcode.SUB: lambda a, b: a - b,
    Opcode.MUL: lambda a, b: a * b,
    Opcode.DIV: lambda a, b: a / b,
    # An inactive lane may hold a zero divisor, which must not trap.
    Opcode.FLOOR_DIV: lambda a, b: a / b.call_intrinsic("umax", 1),
    Opcode.MOD: lambda a, b: a.emit_binary_op("urem", b.call_intrinsic("umax", 1)),
    Opcode.AND: lambda a, b: a & b,
    Opcode.OR: lambda a, b: a | b,
    Opcode.XOR: lambda a, b: a ^ b,
}
_UNARY_LOWERINGS: dict[Opcode, Callable[[Register], Register]] = {
    Opcode.NOT: lambda x: x ^ 1,
    Opcode.NEG: lambda x: x.coerce_operand(-0.0) - x,
    Opcode.ABS: lambda x: x.call_intrinsic("fabs"),
    Opcode.COPY: lambda x: x,
    Opcode.EXP2: _emit_exp2,
    Opcode.LOG2: _emit_log2,
    Opcode.RSQRT: lambda x: x.coerce_operand(1) / x.call_intrinsic("sqrt"),
    Opcode.SIN: lambda x: _emit_sine(x, 0),
    Opcode.COS: lambda x: _emit_sine(x, 0.5),
}
