"""Every IR operation, declared once with its signature.

The builder checks each operation against its signature, and the code generators key their
lowering tables by `Opcode`. The intrinsic that emits an operation documents its semantics.
"""

# Signatures compare by identity, so opcodes with equal declarations are not aliases.
# ruff: noqa: PIE796

from dataclasses import dataclass
from enum import Enum, auto


class TypeCode(Enum):
    """Identifies a `DType` in signatures."""

    BOOL = auto()
    U8 = auto()
    U16 = auto()
    U32 = auto()
    I32 = auto()
    F32 = auto()
    COMPOSITE = auto()
    """A WGSL vector or atomic type."""


class Effect(Enum):
    """The transformations that an operation allows."""

    PURE = auto()
    """May be moved, merged with an equal operation, or removed if its results are unused."""
    ORDERED = auto()
    """Keeps its position, but is removed if its results are unused."""
    SIDE_EFFECT = auto()
    """Keeps its position, and is never removed."""


type TypeSet = tuple[TypeCode, ...]

_BOOL, _U32, _I32, _F32 = (TypeCode.BOOL,), (TypeCode.U32,), (TypeCode.I32,), (TypeCode.F32,)
_COMPOSITE = (TypeCode.COMPOSITE,)
_INTEGER = _I32 + _U32
_NUMBER = _INTEGER + _F32
_BITS = _INTEGER + _BOOL
_SCALAR = _NUMBER + _BOOL
_ADDRESS = _INTEGER
_ELEMENT = _U32 + _COMPOSITE


@dataclass(frozen=True, eq=False)
class Signature:
    """The allowed types of each operand and result, and the names of the attributes."""

    effect: Effect
    operands: tuple[TypeSet, ...] = ()
    results: tuple[TypeSet, ...] = ()
    attributes: tuple[str, ...] = ()
    variadic_operands: TypeSet = ()
    """The allowed types of any number of operands after `operands`."""
    variadic_results: TypeSet = ()


def _declare_pure(result: TypeSet, *operands: TypeSet, attribute: str = "") -> Signature:
    return Signature(Effect.PURE, operands, (result,), (attribute,) if attribute else ())


def _declare_binary(types: TypeSet) -> Signature:
    return _declare_pure(types, types, types)


def _declare_ordered(result: TypeSet, *operands: TypeSet, attribute: str = "") -> Signature:
    return Signature(Effect.ORDERED, operands, (result,), (attribute,) if attribute else ())


def _declare_statement(*operands: TypeSet, attribute: str = "") -> Signature:
    return Signature(Effect.SIDE_EFFECT, operands, (), (attribute,) if attribute else ())


def _declare_access(
    effect: Effect, *operands: TypeSet, stored: TypeSet = (), loaded: TypeSet = ()
) -> Signature:
    """Declare an access to `array`, viewed as type `element`. The first operand is the index."""
    return Signature(effect, (_I32, *operands), (), ("array", "element"), stored, loaded)


def _declare_mma(word_count: int, accumulator_count: int) -> Signature:
    """Declare a sub-group MMA whose A and B fragments total `word_count` words per lane."""
    accumulators = (_F32,) * accumulator_count
    return Signature(Effect.ORDERED, (_U32,) * word_count + accumulators, accumulators)


class Opcode(Enum):
    # Arithmetic
    ADD = _declare_binary(_NUMBER)
    SUB = _declare_binary(_NUMBER)
    MUL = _declare_binary(_NUMBER)
    MIN = _declare_binary(_NUMBER)
    MAX = _declare_binary(_NUMBER)
    DIV = _declare_binary(_F32)
    FLOOR_DIV = _declare_binary(_INTEGER)
    MOD = _declare_binary(_INTEGER)
    XOR = _declare_binary(_INTEGER)
    SHL = _declare_binary(_INTEGER)
    SHR = _declare_binary(_INTEGER)
    AND = _declare_binary(_BITS)
    OR = _declare_binary(_BITS)
    LT = _declare_pure(_BOOL, _SCALAR, _SCALAR)
    LE = _declare_pure(_BOOL, _SCALAR, _SCALAR)
    GT = _declare_pure(_BOOL, _SCALAR, _SCALAR)
    GE = _declare_pure(_BOOL, _SCALAR, _SCALAR)
    EQ = _declare_pure(_BOOL, _SCALAR, _SCALAR)
    NE = _declare_pure(_BOOL, _SCALAR, _SCALAR)
    NEG = _declare_pure(_I32 + _F32, _I32 + _F32)
    NOT = _declare_pure(_BOOL, _BOOL)
    ABS = _declare_pure(_F32, _F32)
    EXP2 = _declare_pure(_F32, _F32)
    LOG2 = _declare_pure(_F32, _F32)
    RSQRT = _declare_pure(_F32, _F32)
    SIN = _declare_pure(_F32, _F32)
    COS = _declare_pure(_F32, _F32)
    SELECT = _declare_pure(_SCALAR, _BOOL, _SCALAR, _SCALAR)
    CAST = _declare_pure(_SCALAR, _SCALAR)
    BITCAST = _declare_pure(_NUMBER, _NUMBER)
    COPY = _declare_ordered(_SCALAR, _SCALAR)

    # Packed numbers
    PACK_F16X2 = _declare_pure(_U32, _F32, _F32)
    UNPACK_F16X2 = Signature(Effect.PURE, (_U32,), (_F32, _F32))
    FMA_F16X2 = _declare_pure(_U32, _U32, _U32, _U32)
    PICK_BYTES = _declare_pure(_U32, _U32, _U32, attribute="selector")
    PERMUTE_BYTES = _declare_pure(_U32, _U32, _U32, _U32)
    LOOKUP = _declare_pure(_U32, _U32, attribute="table")
    DOT2 = _declare_pure(_F32, _U32, _U32, _F32)
    DOT4 = _declare_pure(_I32, _U32, _U32, _I32)
    SIGNED_DOT4 = _declare_pure(_I32, _U32, _U32, _I32)
    DOT_F16_F32 = Signature(Effect.PURE, results=(_F32,), variadic_operands=_U32 + _F32)
    DOT_BYTES = Signature(
        Effect.PURE, attributes=("bits", "shape"), variadic_operands=_U32, variadic_results=_I32
    )

    # Thread indices
    GROUP_ID = _declare_pure(_I32, attribute="axis")
    GROUP_COUNT = _declare_pure(_I32, attribute="axis")
    THREAD_ID = _declare_pure(_I32)
    SUBGROUP_ID = _declare_pure(_I32)
    LANE_ID = _declare_pure(_I32)

    # Memory
    LOAD = _declare_access(Effect.ORDERED, loaded=_SCALAR)
    LOAD_STREAMING = _declare_access(Effect.ORDERED, loaded=_SCALAR)
    STORE = _declare_access(Effect.SIDE_EFFECT, stored=_SCALAR)
    ATOMIC_ADD = _declare_access(Effect.SIDE_EFFECT, _I32)
    ACCUMULATE = _declare_access(Effect.SIDE_EFFECT, _NUMBER)
    PREFETCH = _declare_access(Effect.SIDE_EFFECT)
    LOCAL_ADDRESS = _declare_access(Effect.ORDERED, loaded=_ADDRESS)

    # Synchronization
    BARRIER = _declare_statement()
    NAMED_BARRIER = _declare_statement()
    WAIT_FOR_PREVIOUS = _declare_statement()
    RELEASE_NEXT = _declare_statement()

    # Sub-group collectives
    SHUFFLE = _declare_ordered(_SCALAR, _SCALAR, _I32)
    SHUFFLE_XOR = _declare_ordered(_SCALAR, _SCALAR, attribute="mask")
    SUBGROUP_MAX_I32 = _declare_ordered(_I32, _I32)
    MMA = _declare_mma(6, 4)
    DPAS = _declare_mma(16, 8)
    MFMA = _declare_mma(4, 4)
    WMMA11 = _declare_mma(16, 8)
    WMMA12 = _declare_mma(8, 8)

    # Asynchronous copies
    COPY_ASYNC = _declare_access(Effect.SIDE_EFFECT, _ADDRESS)
    COMMIT_COPIES = _declare_statement()
    WAIT_COPIES = _declare_statement(attribute="pending")
    COPY_BULK_ASYNC = _declare_access(Effect.SIDE_EFFECT, _ADDRESS, _ADDRESS, _I32)
    INIT_MBARRIER = _declare_statement(_ADDRESS, attribute="arrivals")
    ARRIVE_MBARRIER = _declare_statement(_ADDRESS)
    WAIT_MBARRIER = _declare_statement(_ADDRESS, _I32)

    # Warpgroup MMA
    FENCE_ASYNC_PROXY = _declare_statement()
    FENCE_WGMMA = _declare_statement()
    WGMMA = Signature(
        Effect.ORDERED,
        attributes=("transposed",),
        variadic_operands=_F32 + _U32 + _I32,
        variadic_results=_F32,
    )
    COMMIT_WGMMA = _declare_statement()
    WAIT_WGMMA = _declare_statement()
    PIN_REGISTER = _declare_ordered(_F32 + _U32, _F32 + _U32)

    # Emitted only by WGSL legalization. The first operand of a memory access is the variable.
    ALIAS = _declare_pure(_SCALAR, _SCALAR)
    ROUND = _declare_pure(_F32, _F32)
    DISPATCH_GROUP_ID = _declare_pure(_I32, attribute="axis")
    HARDWARE_LANE_ID = _declare_pure(_I32)
    STORAGE_BARRIER = _declare_statement()
    UNPACK_F16X2_VECTOR = _declare_pure(_COMPOSITE, _U32)
    MAKE_VECTOR2 = _declare_pure(_COMPOSITE, _U32, _U32)
    MAKE_VECTOR4 = _declare_pure(_COMPOSITE, _U32, _U32, _U32, _U32)
    EXTRACT_COMPONENT = _declare_pure(_F32 + _U32, _COMPOSITE, attribute="letter")
    READ_ELEMENT = _declare_ordered(_ELEMENT, _ELEMENT, _I32)
    READ_COMPONENT = _declare_ordered(_U32, _COMPOSITE, _I32, _I32)
    READ_ATOMIC = _declare_ordered(_U32, _COMPOSITE, _I32)
    WRITE_ELEMENT = _declare_statement(_ELEMENT, _I32, _ELEMENT)
    WRITE_COMPONENT = _declare_statement(_COMPOSITE, _I32, _I32, _U32)
    UPDATE_ATOMIC = _declare_statement(_COMPOSITE, _I32, _U32, attribute="function")

    # Translation hashes an opcode for every operation, and `Enum.__hash__` is written in Python.
    __hash__ = object.__hash__

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.is_pure = signature.effect is Effect.PURE
        self.has_side_effect = signature.effect is Effect.SIDE_EFFECT

    def __str__(self) -> str:
        return self.name.lower()
