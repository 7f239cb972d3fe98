"""The built-in functions of the kernel language.

Every backend lowers a `@primitive`. The body of an `@intrinsic` is its portable definition, which a
faster native lowering replaces on targets that have the feature.
"""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

from syclone.lang.frontend.dtypes import f32, i32, u32
from syclone.lang.frontend.tracer import inline
from syclone.lang.ir.builder import get_builder
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import (
    F32,
    I32,
    NUMBERS,
    U32,
    coerce_value,
    emit_op,
    emit_value,
    unify_values,
)


def primitive[**P, R](opcode: Opcode) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Record each call as `opcode`. Arguments are coerced to their annotated types."""

    def decorate_function(function: Callable[P, R]) -> Callable[P, R]:
        get_signature = functools.cache(lambda: inspect.signature(function))

        @functools.wraps(function)
        def record_call(*args: P.args, **kwargs: P.kwargs) -> Any:
            signature = get_signature()
            values: list[Any] = []
            for name, x in signature.bind(*args, **kwargs).arguments.items():
                annotation = signature.parameters[name].annotation
                types = typing.get_args(annotation)
                values += map(coerce_value, x, types) if types else [coerce_value(x, annotation)]
            types = typing.get_args(signature.return_annotation)
            results = emit_op(opcode, types or [signature.return_annotation], values)
            return results if types else results[0]

        return record_call

    return decorate_function


def intrinsic[**P, R](opcode: Opcode, feature: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Record each call as `opcode` if the target has `feature`. Otherwise inline the body."""

    def decorate_function(function: Callable[P, R]) -> Callable[P, R]:
        native, portable = primitive(opcode)(function), inline(function)

        @functools.wraps(function)
        def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (native if is_native(feature) else portable)(*args, **kwargs)

        return dispatch_call

    return decorate_function


def is_native(name: str) -> bool:
    """Whether the target has the feature `name`, such as a native intrinsic. Compile-time."""
    return name in get_builder().function.target.native


def is_cpu_target() -> bool:
    """Whether lanes are CPU SIMD lanes, so registers are scarce. Compile-time."""
    target = get_builder().function.target
    return target.dialect == "llvm" or target.arch == "cpu"


# Thread indices


def group_size() -> int:
    """Return the number of threads in a work-group. Compile-time."""
    return get_builder().function.threads


def subgroup_size() -> int:
    """Return the number of lanes in a sub-group. Compile-time."""
    return get_builder().function.target.subgroup


def subgroup_count() -> int:
    """Return the number of sub-groups in a work-group. Compile-time."""
    return group_size() // subgroup_size()


def group_id(axis: int = 0) -> i32:
    """Return this work-group's index in the grid along `axis`."""
    return typing.cast(i32, emit_value(Opcode.GROUP_ID, I32, axis=axis))


def group_count(axis: int = 0) -> i32:
    """Return the number of work-groups in the grid along `axis`."""
    return typing.cast(i32, emit_value(Opcode.GROUP_COUNT, I32, axis=axis))


def lane_id() -> i32:
    """Return this thread's index in its sub-group."""
    return typing.cast(i32, emit_value(Opcode.LANE_ID, I32))


def subgroup_id() -> i32:
    """Return this sub-group's index in its work-group."""
    return typing.cast(i32, emit_value(Opcode.SUBGROUP_ID, I32) if subgroup_count() > 1 else I32(0))


def thread_id() -> i32:
    """Return this thread's index in its work-group."""
    return (
        typing.cast(i32, emit_value(Opcode.THREAD_ID, I32)) if subgroup_count() > 1 else lane_id()
    )


# Synchronization


def barrier() -> None:
    """Synchronize the work-group and make its writes visible. Every thread must call this."""
    emit_op(Opcode.BARRIER, [], [])


def wait_for_previous() -> None:
    """Wait until the earlier kernels of the graph have finished. Every thread must call this.

    A kernel that never calls it waits on entry. Before the call, a kernel may read only memory that
    no earlier kernel of the graph writes, and may write only local memory.
    """
    get_builder().has_wait = True
    if is_native("wait_for_previous"):
        emit_op(Opcode.WAIT_FOR_PREVIOUS, [], [])


def release_next() -> None:
    """Let the next kernel run up to its wait. A kernel that never calls this does so on entry.

    If the call follows `wait_for_previous`, later kernels can read the output of the kernels before
    this one without waiting.
    """
    get_builder().has_release = True
    if is_native("wait_for_previous"):
        emit_op(Opcode.RELEASE_NEXT, [], [])


# Sub-group collectives


def shuffle[T: (int, float)](x: T, lane: i32) -> T:
    """Return the value of `x` in lane `lane`. Every lane must call this."""
    (value,) = unify_values(x)
    return typing.cast(
        T, emit_op(Opcode.SHUFFLE, [value.dtype], [value, coerce_value(lane, I32)])[0]
    )


def shuffle_xor[T: (int, float)](x: T, mask: int) -> T:
    """Return `x` of lane `lane_id() ^ mask`, for a constant `mask`. Every lane must call this."""
    (value,) = unify_values(x)
    return typing.cast(T, emit_op(Opcode.SHUFFLE_XOR, [value.dtype], [value], mask=mask)[0])


@inline
def reduce_lanes[T: (int, float)](
    x: T, combine: Callable[[T, T], T], lanes: int | None, stride: int
) -> T:
    """All-reduce `x` with `combine` over each set of `lanes` lanes that are `stride` apart."""
    for level in range((lanes or subgroup_size()).bit_length() - 1):
        x = combine(x, shuffle_xor(x, stride << level))
    return x


@inline
def subgroup_sum[T: (int, float)](x: T, lanes: int | None = None, stride: int = 1) -> T:
    """Sum `x` over the sub-group, or over each set of `lanes` lanes that are `stride` apart."""
    return reduce_lanes(x, lambda a, b: a + b, lanes, stride)


@inline
def subgroup_max[T: (int, float)](x: T, lanes: int | None = None, stride: int = 1) -> T:
    """Like `subgroup_sum`, for the maximum."""
    (value,) = unify_values(x)
    if is_native("largest_integer") and value.dtype is I32 and lanes is None:
        return typing.cast(T, emit_op(Opcode.SUBGROUP_MAX_I32, [I32], [value])[0])
    return reduce_lanes(x, max, lanes, stride)


# Arithmetic


@primitive(Opcode.EXP2)
def exp2(x: f32) -> f32:
    """Return `2 ** x`, which is 0 for negative infinity."""
    raise NotImplementedError


@primitive(Opcode.LOG2)
def log2(x: f32) -> f32:
    """Return the base-2 logarithm of `x`."""
    raise NotImplementedError


@primitive(Opcode.RSQRT)
def rsqrt(x: f32) -> f32:
    """Return `1 / sqrt(x)`."""
    raise NotImplementedError


@primitive(Opcode.SIN)
def sin(x: f32) -> f32:
    """Return the sine of `x` radians. Accurate for large arguments."""
    raise NotImplementedError


@primitive(Opcode.COS)
def cos(x: f32) -> f32:
    """Return the cosine of `x` radians. Accurate for large arguments."""
    raise NotImplementedError


# Bits and packed numbers


def bitcast[T: (int, float)](x: Any, dtype: type[T]) -> T:
    """Reinterpret the 32 bits of `x` as `dtype`."""
    (value,) = unify_values(x)
    assert value.dtype in NUMBERS, "bitcast requires an i32, u32 or f32 operand"
    result_type: Any = dtype
    same_kind = (value.dtype is F32) == (result_type is F32)
    return typing.cast(
        T, result_type(value) if same_kind else emit_value(Opcode.BITCAST, result_type, value)
    )


@primitive(Opcode.PACK_F16X2)
def pack_halves(low: f32, high: f32) -> u32:
    """Round `low` and `high` to fp16, and pack them into one word (f16x2)."""
    raise NotImplementedError


@primitive(Opcode.UNPACK_F16X2)
def unpack_halves(word: u32) -> tuple[f32, f32]:
    """Convert an f16x2 word to two f32 values, the low half first."""
    raise NotImplementedError


@inline
def extract_signed_byte(word: u32, index: int) -> i32:
    """Return byte `index` of `word`, sign-extended."""
    return bitcast(word << (24 - 8 * index), i32) >> 24


@inline
def pick_bytes(low: u32, high: u32, picks: tuple[int, int, int, int]) -> u32:
    """Pack the four bytes of `low` (0-3) and `high` (4-7) at the compile-time indices `picks`."""
    if is_native("pick_bytes"):
        selector = sum(pick << 4 * i for i, pick in enumerate(picks))
        return typing.cast(
            u32, emit_value(Opcode.PICK_BYTES, U32, U32(low), U32(high), selector=selector)
        )
    word = u32(0)
    for i, pick in enumerate(picks):
        word |= ((low, high)[pick // 4] >> 8 * (pick % 4) & 0xFF) << 8 * i
    return word


@intrinsic(Opcode.DOT4, "dot4")
def dot4(unsigned: u32, signed: u32, total: i32) -> i32:
    """Return `total` plus the dot product of four unsigned bytes and four signed bytes."""
    return total + sum(
        i32(unsigned >> 8 * i & 0xFF) * extract_signed_byte(signed, i) for i in range(4)
    )


@intrinsic(Opcode.SIGNED_DOT4, "signed_dot4")
def signed_dot4(a: u32, b: u32, total: i32) -> i32:
    """Like `dot4`, with signed bytes in both operands."""
    return total + sum(extract_signed_byte(a, i) * extract_signed_byte(b, i) for i in range(4))


def dot_bytes(unsigned: list[u32], signed: list[u32], bits: int) -> i32:
    """Return the dot product of `unsigned - get_byte_zero_point(bits)` and `signed`, bytewise.

    The bytes of `unsigned` must be below `2**bits`, and those of `signed` in [-127, 127].
    """
    return dot_bytes_batched([unsigned], [signed], bits)[0]


def dot_bytes_batched(unsigned: list[list[u32]], signed: list[list[u32]], bits: int) -> list[i32]:
    """Return `dot_bytes` of all pairs, at index `signed_index * len(unsigned) + unsigned_index`."""
    if has_batched_dot():
        words = [coerce_value(word, U32) for vector in (*unsigned, *signed) for word in vector]
        types, shape = [I32] * (len(unsigned) * len(signed)), (len(unsigned), len(signed))
        sums = emit_op(Opcode.DOT_BYTES, types, words, bits=bits, shape=shape)
        return typing.cast(list[i32], list(sums))
    return [_accumulate_dot4(a, b, bits) for b in signed for a in unsigned]


def has_batched_dot() -> bool:
    """Whether the target has a native `dot_bytes_batched`. Compile-time."""
    return is_native("dot_bytes") or is_native("centered_bytes")


def _accumulate_dot4(unsigned: list[u32], signed: list[u32], bits: int) -> i32:
    total = i32(0)
    for a, b in zip(unsigned, signed, strict=True):
        if is_native("signed_dot4"):
            total = signed_dot4(a ^ get_byte_zero_point(bits) * 0x01010101, b, total)
        else:
            total = dot4(a, b, total)
    return total


def get_byte_zero_point(bits: int) -> int:
    """Return 128 for 8-bit values if the target is fast only for signed bytes, otherwise 0."""
    return 128 if bits == 8 and (is_native("centered_bytes") or is_native("signed_dot4")) else 0


@intrinsic(Opcode.DOT2, "dot2")
def dot2(a: u32, b: u32, total: f32) -> f32:
    """Return `total` plus the dot product of two f16x2 words."""
    (a0, a1), (b0, b1) = unpack_halves(a), unpack_halves(b)
    return total + a0 * b0 + a1 * b1


@intrinsic(Opcode.MMA, "mma")
def mma(
    a: tuple[u32, u32, u32, u32], b: tuple[u32, u32], c: tuple[f32, f32, f32, f32]
) -> tuple[f32, f32, f32, f32]:
    """Return `c + a @ b` for fp16 matrices of 16 x 16 and 16 x 8, distributed over 32 lanes.

    Lane 4g + t holds rows g and g + 8 of `a` in its even and odd words, column g of `b`, and
    columns 2t and 2t + 1 of rows g and g + 8 of `c`. The four lanes with the same g partition the K
    axis. Every lane must call this.
    """
    assert subgroup_size() == 32, "mma requires a sub-group size of 32"
    accumulators = list(c)
    for t in range(i32(4)):
        rows = [unpack_halves(shuffle(word, lane_id() // 4 * 4 + t)) for word in a]
        for column in range(2):
            source_lane = (lane_id() % 4 * 2 + column) * 4 + t
            for k, word in enumerate(b):
                x, y = unpack_halves(shuffle(word, source_lane))
                for row in range(2):
                    accumulators[2 * row + column] += (
                        rows[2 * k + row][0] * x + rows[2 * k + row][1] * y
                    )
    return accumulators[0], accumulators[1], accumulators[2], accumulators[3]
