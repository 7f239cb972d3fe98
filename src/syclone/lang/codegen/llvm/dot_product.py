"""Dot products and table lookups, with the best SIMD instructions that the CPU has."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from syclone.lang.codegen.llvm.ir_builder import Register, concatenate_vectors

Words = Sequence[Register]
_MULTIPLY_ADD_INTRINSICS = {
    "avx512bw": (16, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    "avx2": (8, "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    "ssse3": (4, "llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd"),
}
"""Per x86 feature: words per register, and the multiply-adds of byte pairs and of i16 pairs."""
_LOOKUP_INTRINSICS = {
    "avx512bw": (16, "llvm.x86.avx512.pshuf.b.512"),
    "avx2": (8, "llvm.x86.avx2.pshuf.b"),
    "ssse3": (4, "llvm.x86.ssse3.pshuf.b.128"),
    "neon": (4, "llvm.aarch64.neon.tbl1.v16i8"),
}


class _DotStrategy(NamedTuple):
    """An instruction sequence that multiplies the bytes of `width` lanes."""

    width: int
    add_product: Callable[[Register | None, Register, Register], Register]
    """Adds the product of two registers to a narrow accumulator, which is None at first."""
    widen_accumulator: Callable[[Register], Register] = lambda x: x
    """Converts a narrow accumulator to one i32 per lane."""
    capacity: int = 1 << 15
    """The number of word products that a narrow accumulator holds without overflow."""
    add_accumulators: Callable[[Register, Register], Register] = Register.__add__


def has_mixed_sign_dot(features: Collection[str]) -> bool:
    """Whether the CPU multiplies 8-bit unsigned bytes by signed bytes without saturation."""
    return "avx512vnni" in features or "avxvnni" in features


def has_lookup(features: Collection[str]) -> bool:
    return any(feature in features for feature in _LOOKUP_INTRINSICS)


def emit_byte_lookup(
    features: Collection[str], table: Sequence[int], indices: Register
) -> Register:
    """Compute `table[byte]` for each byte of `indices`, which must be below 16."""
    code = indices.builder
    width, name = next(
        x for key, x in _LOOKUP_INTRINSICS.items() if key in features and x[0] <= indices.count
    )
    # 8-bit values have their sign bit flipped before a dot product. LLVM cancels the two flips.
    flip = 0x80 if max(table) > 127 and not has_mixed_sign_dot(features) else 0
    entries = code.make_constant_vector("i8", [x ^ flip for x in table] * (width // 4))
    results = [
        code.emit_call(name, "i8", 4 * width, entries, x) for x in _split_registers(indices, width)
    ]
    return concatenate_vectors(results).emit_bitcast("i32") ^ flip * 0x01010101


def emit_dot_bytes(
    features: Collection[str], lanes: int, steps: Iterable[tuple[Words, Words]], bits: int
) -> list[Register]:
    """Compute the dot product of each right vector with each left vector, in right-major order.

    Each of `steps` holds the next word of every vector, so a word is used for all its products at
    once. The left vectors hold unsigned values of `bits` bits. Without a mixed-sign instruction,
    128 is first subtracted from 8-bit values.
    """
    strategy = _select_strategy(features, lanes, bits)
    flip = bits == 8 and not has_mixed_sign_dot(features)
    narrow: dict[tuple[int, int], Register] = {}
    wide: dict[tuple[int, int], Register] = {}

    def flush_accumulator(key: tuple[int, int]) -> None:
        total = strategy.widen_accumulator(narrow.pop(key))
        wide[key] = strategy.add_accumulators(wide[key], total) if key in wide else total

    for step, (left, right) in enumerate(steps, 1):
        left_vectors = [
            _split_registers(word ^ 0x80808080 if flip else word, strategy.width) for word in left
        ]
        right_vectors = [_split_registers(word, strategy.width) for word in right]
        for i, left_registers in enumerate(left_vectors):
            for j, right_registers in enumerate(right_vectors):
                for register_index, pair in enumerate(
                    zip(left_registers, right_registers, strict=True)
                ):
                    key = j * len(left) + i, register_index
                    narrow[key] = strategy.add_product(narrow.get(key), *pair)
                    if step % strategy.capacity == 0:
                        flush_accumulator(key)
    for key in list(narrow):
        flush_accumulator(key)
    register_count = lanes // strategy.width
    return [
        concatenate_vectors([wide[i, register_index] for register_index in range(register_count)])
        for i in range(len(wide) // register_count)
    ]


def emit_dot_f16_f32(words: Words, values: Words) -> Register:
    """Compute an fp16 by f32 dot product. The halves stay interleaved, which saves shuffles."""
    lanes, sums = words[0].count, []
    for word, low, high in zip(words, values[::2], values[1::2], strict=True):
        if low.count or high.count:
            indices = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
            pairs = low.broadcast_to(lanes).shuffle_vector(indices, high.broadcast_to(lanes))
        else:
            pairs = word.builder.build_vector([low, high]).shuffle_vector([0, 1] * lanes)
        sums.append(word.emit_bitcast("half").emit_cast("fpext", "float") * pairs)
    return _add_pairs(
        reduce(add, [reduce(add, chain) for chain in (sums[::2], sums[1::2]) if chain])
    )


def _split_registers(word: Register, width: int) -> list[Register]:
    """Split `word` into byte vectors of `width` lanes each."""
    return [
        word.shuffle_vector(range(i, i + width)).emit_bitcast("i8")
        for i in range(0, word.count, width)
    ]


def _select_strategy(features: Collection[str], lanes: int, bits: int) -> _DotStrategy:
    if has_mixed_sign_dot(features):
        width = min(lanes, 16 if "avx512vnni" in features else 8)
        return _make_dot_instruction_strategy(width, f"llvm.x86.avx512.vpdpbusd.{32 * width}")
    if "dotprod" in features:
        return _make_dot_instruction_strategy(4, "llvm.aarch64.neon.sdot.v4i32.v16i8")
    capacity = 32767 // (min(2**bits - 1, 128) * 127)
    for feature, (width, *names) in _MULTIPLY_ADD_INTRINSICS.items():
        if feature in features and width <= lanes:
            return _make_multiply_add_strategy(width, names, bits, capacity // 2)
    return _make_portable_strategy(capacity)


def _make_dot_instruction_strategy(width: int, name: str) -> _DotStrategy:
    def add_product(total: Register | None, a: Register, b: Register) -> Register:
        return a.builder.emit_call(
            name, "i32", width, total or a.builder.make_constant_vector("i32", [0] * width), a, b
        )

    return _DotStrategy(width, add_product)


def _make_multiply_add_strategy(
    width: int, names: Sequence[str], bits: int, capacity: int
) -> _DotStrategy:
    def add_product(total: Register | None, a: Register, b: Register) -> Register:
        if bits == 8:  # The first operand must be unsigned, so move its signs to the second.
            a, b = _apply_sign(a, a), _apply_sign(b, a)
        product = a.builder.emit_call(names[0], "i16", 2 * width, a, b)
        return _add_eagerly(total, product) if total else product

    def widen_accumulator(x: Register) -> Register:
        return x.builder.emit_call(
            names[1], "i32", width, x, x.builder.make_constant_vector("i16", [1] * x.count)
        )

    return _DotStrategy(width, add_product, widen_accumulator, capacity, _add_eagerly)


def _add_eagerly(a: Register, b: Register) -> Register:
    """Add behind an empty asm statement, or LLVM would defer additions and spill registers."""
    total = a + b
    return a.builder.emit_instruction(
        a.element, a.count, f'call {a.type} asm "", "=v,0"({total}) memory(none)'
    )


def _apply_sign(x: Register, sign: Register) -> Register:
    name = {16: "llvm.x86.ssse3.psign.b.128", 32: "llvm.x86.avx2.psign.b"}.get(x.count)
    if name:
        return x.builder.emit_call(name, "i8", x.count, x, sign)
    return sign.emit_compare("slt", 0).emit_select(x.coerce_operand(0) - x, x)


def _make_portable_strategy(capacity: int) -> _DotStrategy:
    def add_product(total: Register | None, a: Register, b: Register) -> Register:
        product = a.emit_cast("sext", "i16") * b.emit_cast("sext", "i16")
        return total + product if total else product

    return _DotStrategy(
        4, add_product, lambda x: _add_pairs(_add_pairs(x.emit_cast("sext", "i32"))), capacity
    )


def _add_pairs(x: Register) -> Register:
    return x.shuffle_vector(range(0, x.count, 2)) + x.shuffle_vector(range(1, x.count, 2))
