"""Run-time scalars, their types, and the operators that record operations on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from syclone.errors import KernelError
from syclone.lang.ir.ops import Opcode, TypeCode


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A scalar type of `size` bytes. Calling it casts a number; floats truncate toward zero."""

    name: str
    size: int
    numpy: str
    code: TypeCode

    def __repr__(self) -> str:
        return self.name

    def __call__(self, x: Any) -> Value:
        if self in (U8, U16):
            raise KernelError(f"{self} is a storage type; values must be i32, u32 or f32")
        if isinstance(x, Value):
            return x if x.dtype is self else emit_value(Opcode.CAST, self, x)
        return make_constant(x if self is F32 else int(x), self)

    @property
    def value_type(self) -> DType:
        """The type of a value loaded from memory of this type."""
        return U32 if self in (U8, U16) else self


BOOL = DType("bool", 1, "bool", TypeCode.BOOL)
U8 = DType("u8", 1, "uint8", TypeCode.U8)
U16 = DType("u16", 2, "uint16", TypeCode.U16)
U32 = DType("u32", 4, "uint32", TypeCode.U32)
I32 = DType("i32", 4, "int32", TypeCode.I32)
F32 = DType("f32", 4, "float32", TypeCode.F32)
NUMBERS = (I32, U32, F32)
_RANGES = {I32: range(-(2**31), 2**31), U32: range(2**32), BOOL: range(2)}

Operator = Callable[["Value", Any], "Value"]


def _make_operators(opcode: Opcode) -> tuple[Operator, Operator]:
    """Return the operator method for `opcode`, and its reflected form."""
    return lambda a, b: emit_binary(opcode, a, b), lambda a, b: emit_binary(opcode, b, a)


def _make_comparison(opcode: Opcode) -> Any:
    return lambda a, b: emit_value(opcode, BOOL, *unify_values(a, b))


class Value:
    """A run-time scalar, or a typed constant."""

    __slots__ = ("base_and_offset", "constant", "dtype", "name")

    def __init__(self, dtype: DType, name: str = "", constant: float | None = None) -> None:
        self.dtype, self.name, self.constant = dtype, name, constant
        self.base_and_offset: tuple[Value, int] | None = None
        """Set if this is an i32 that equals another value plus a constant."""

    __add__, __radd__ = _make_operators(Opcode.ADD)
    __sub__, __rsub__ = _make_operators(Opcode.SUB)
    __mul__, __rmul__ = _make_operators(Opcode.MUL)
    __truediv__, __rtruediv__ = _make_operators(Opcode.DIV)
    __floordiv__, __rfloordiv__ = _make_operators(Opcode.FLOOR_DIV)
    __mod__, __rmod__ = _make_operators(Opcode.MOD)
    __and__, __rand__ = _make_operators(Opcode.AND)
    __or__, __ror__ = _make_operators(Opcode.OR)
    __xor__, __rxor__ = _make_operators(Opcode.XOR)
    __lshift__, __rlshift__ = _make_operators(Opcode.SHL)
    __rshift__, __rrshift__ = _make_operators(Opcode.SHR)
    __lt__, __le__, __gt__, __ge__ = map(
        _make_comparison, (Opcode.LT, Opcode.LE, Opcode.GT, Opcode.GE)
    )
    __eq__, __ne__ = _make_comparison(Opcode.EQ), _make_comparison(Opcode.NE)

    def __neg__(self) -> Value:
        return emit_value(Opcode.NEG, self.dtype, self)

    def __abs__(self) -> Value:
        return emit_value(Opcode.ABS, self.dtype, self)

    def __bool__(self) -> NoReturn:
        raise KernelError("a run-time value is used where a compile-time condition is needed")

    def __index__(self) -> NoReturn:
        raise KernelError("a run-time value is used where a compile-time integer is needed")


def make_constant(x: Any, dtype: DType) -> Value:
    if not isinstance(x, int | float):
        raise KernelError(f"expected a number, not {type(x).__name__}")
    if dtype is F32:
        return Value(F32, constant=float(x))
    if isinstance(x, float) or x not in _RANGES[dtype]:
        raise KernelError(f"{x!r} is not a valid {dtype}")
    return Value(dtype, constant=int(x))


def coerce_value(x: Any, dtype: DType) -> Value:
    """Return `x` as a value of `dtype`. Python numbers are converted; values must match."""
    if not isinstance(x, Value):
        return make_constant(x, dtype)
    if x.dtype is not dtype:
        raise KernelError(f"expected {dtype}, not {x.dtype}: convert with {dtype}(...)")
    return x


def unify_values(*items: Any) -> list[Value]:
    """Coerce Python numbers and values to one common type."""
    dtype = next((x.dtype for x in items if isinstance(x, Value)), None)
    if dtype is None:
        python_types = {type(x) for x in items}
        dtype = F32 if float in python_types else BOOL if python_types == {bool} else I32
    return [coerce_value(x, dtype) for x in items]


class OpRecorder(Protocol):
    """Receives the operations on values. `Builder` implements it."""

    def record_op(
        self,
        opcode: Opcode,
        result_types: Sequence[DType],
        args: Sequence[Value],
        attrs: dict[str, Any],
    ) -> tuple[Value, ...]: ...


active_recorder: ContextVar[OpRecorder] = ContextVar("active_recorder")


def get_recorder() -> OpRecorder:
    try:
        return active_recorder.get()
    except LookupError:
        raise KernelError("this can be used only inside a kernel") from None


def emit_op(
    opcode: Opcode, result_types: Sequence[DType], args: Sequence[Value], **attrs: Any
) -> tuple[Value, ...]:
    """Record an operation, and return its results."""
    return get_recorder().record_op(opcode, result_types, args, attrs)


def emit_value(opcode: Opcode, dtype: DType, *args: Value, **attrs: Any) -> Value:
    """Record an operation that has one result of type `dtype`, and return that result."""
    return get_recorder().record_op(opcode, (dtype,), args, attrs)[0]


_IDENTITY_ELEMENTS = dict.fromkeys(
    (Opcode.ADD, Opcode.SUB, Opcode.OR, Opcode.XOR, Opcode.SHL, Opcode.SHR), 0
)
_IDENTITY_ELEMENTS |= {Opcode.MUL: 1, Opcode.FLOOR_DIV: 1}
_COMMUTATIVE = (Opcode.ADD, Opcode.OR, Opcode.XOR, Opcode.MUL)
_SHIFTS = (Opcode.SHL, Opcode.SHR)
_DIVISIONS = (Opcode.FLOOR_DIV, Opcode.MOD)


def emit_binary(opcode: Opcode, left: Any, right: Any) -> Value:
    """Record a binary operation, after algebraic simplification and strength reduction."""
    if opcode in _SHIFTS and isinstance(left, Value) and isinstance(right, Value):
        _check_operand_type(opcode, right)
        right = left.dtype(right)
    a, b = unify_values(left, right)
    dtype = _check_operand_type(opcode, a)
    if a.constant is not None and opcode in _COMMUTATIVE:
        a, b = b, a
    if dtype is I32 and (reassociated := _reassociate_constant(opcode, a, b)) is not None:
        return reassociated
    if b.constant is not None:
        if b.constant == _IDENTITY_ELEMENTS.get(opcode):
            return a
        if opcode in _DIVISIONS:
            divisor = int(b.constant)
            if divisor <= 0:
                raise KernelError(f"cannot divide by {divisor}")
            if divisor == 1:
                return make_constant(0, dtype)
            if divisor.bit_count() == 1:
                shift = divisor.bit_length() - 1
                return a & (divisor - 1) if opcode is Opcode.MOD else a >> shift
    result = emit_value(opcode, dtype, a, b)
    if dtype is I32 and opcode is Opcode.ADD and b.constant is not None:
        result.base_and_offset = a, int(b.constant)
    return result


def _reassociate_constant(opcode: Opcode, a: Value, b: Value) -> Value | None:
    """Reassociate an i32 expression to add its constant last. Return None if no rule applies.

    Unrolled memory accesses then share one base address and differ only in immediate offsets.
    """
    if opcode is Opcode.ADD and a.constant is not None:
        return make_constant(_wrap_i32(a.constant + (b.constant or 0)), I32)
    if opcode is Opcode.ADD and (a.base_and_offset or b.base_and_offset):
        (x, i), (y, j) = a.base_and_offset or (a, 0), b.base_and_offset or (b, 0)
        if y.constant is not None:
            return x + _wrap_i32(i + y.constant)
        return x + y + _wrap_i32(i + j)
    if opcode is Opcode.MUL and a.base_and_offset and b.constant is not None:
        return a.base_and_offset[0] * b + _wrap_i32(a.base_and_offset[1] * b.constant)
    if (
        opcode is Opcode.SHR
        and a.base_and_offset
        and b.constant
        and a.base_and_offset[1] % (1 << int(b.constant)) == 0
    ):
        return (a.base_and_offset[0] >> b) + (a.base_and_offset[1] >> int(b.constant))
    return None


def _wrap_i32(x: float) -> int:
    return (int(x) + 2**31) % 2**32 - 2**31


def _check_operand_type(opcode: Opcode, x: Value) -> DType:
    """Check an operand's type before constant folding can bypass the builder, and return it."""
    allowed = opcode.signature.operands[0]
    if x.dtype.code not in allowed:
        expected = " or ".join(code.name.lower() for code in allowed)
        raise KernelError(f"'{opcode}' expects {expected}, not {x.dtype}")
    return x.dtype
