"""Memory accesses in WGSL, where an array has one element type of at least 32 bits.

Each array is declared as words or vectors of words, and every typed view is derived from those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from syclone.lang.intrinsics.core import bitcast
from syclone.lang.ir.nodes import Array, Block, If, Op, get_blocks, walk_statements
from syclone.lang.ir.ops import Opcode, TypeCode
from syclone.lang.ir.values import I32, U32, DType, Value, emit_op, emit_value

_ELEMENTS = {
    1: U32,
    2: DType("vec2<u32>", 8, "", TypeCode.COMPOSITE),
    4: DType("vec4<u32>", 16, "", TypeCode.COMPOSITE),
}
_VECTOR_CONSTRUCTORS = {2: Opcode.MAKE_VECTOR2, 4: Opcode.MAKE_VECTOR4}
_ATOMIC = DType("atomic<u32>", 4, "", TypeCode.COMPOSITE)
_WRITE_OPCODES = (Opcode.STORE, Opcode.ATOMIC_ADD)


@dataclass(eq=False)
class Storage:
    """A shader variable that holds one array, or all the arrays in one allocation."""

    first_array: Array
    accesses: list[Op] = field(default_factory=list)
    variable: Value = field(init=False)
    """The operand that represents the variable. Its type is the element type."""

    def choose_element_type(self, component_stores: bool) -> None:
        """Choose the widest element type. `component_stores` allows stores to part of a vector."""
        writes = [op for op in self.accesses if op.opcode in _WRITE_OPCODES]
        needs_atomics = any(
            op.opcode is not Opcode.STORE or op.attrs["element"].size < 4 for op in writes
        )
        width = max(map(_get_access_width, self.accesses))
        if not component_stores:
            width = min([width, *map(_get_access_width, writes)])
        element = _ATOMIC if needs_atomics and not self.first_array.private else _ELEMENTS[width]
        self.variable = Value(element, self.first_array.name)

    @property
    def written(self) -> bool:
        return any(op.opcode in _WRITE_OPCODES for op in self.accesses)

    @property
    def width(self) -> int:
        """The number of words per element."""
        return self.variable.dtype.size // 4

    def legalize_access(self, op: Op, byte_offset: Value | None) -> list[Any]:
        """Legalize the access `op` to an array at `byte_offset` and return its results."""
        dtype, (index, *values) = op.attrs["element"], op.args
        index = index if byte_offset is None else byte_offset // dtype.size + index
        words: list[Any] = [bitcast(value, U32) for value in values]  # type: ignore[arg-type]
        if dtype.size < 4:
            return self._access_subword(dtype, index, words)
        if op.opcode is Opcode.ATOMIC_ADD:
            emit_op(Opcode.UPDATE_ATOMIC, [], [self.variable, index, *words], function="atomicAdd")
        elif op.opcode is Opcode.STORE:
            self._store_words(index, words)
        else:
            return [bitcast(word, dtype) for word in self._load_words(index, len(op.results))]
        return []

    def _access_subword(self, dtype: DType, index: Value, stored: list[Value]) -> list[Value]:
        word_index, subword_index = _divide_index(index, 4 // dtype.size)
        shift, mask = U32(subword_index) * (8 * dtype.size), U32(256**dtype.size - 1)
        if not stored:
            return [self._load_words(word_index, 1)[0] >> shift & mask]
        keep_mask, new_bits = mask << shift ^ 0xFFFFFFFF, (stored[0] & mask) << shift
        if self.first_array.private:
            self._store_words(
                word_index, [self._load_words(word_index, 1)[0] & keep_mask | new_bits]
            )
        else:  # Other threads may store the rest of the word.
            for function, word in (("atomicAnd", keep_mask), ("atomicOr", new_bits)):
                emit_op(
                    Opcode.UPDATE_ATOMIC, [], [self.variable, word_index, word], function=function
                )
        return []

    def _load_words(self, index: Value, count: int) -> list[Value]:
        addresses = self._get_addresses(index, count)
        if count < self.width:
            return [emit_op(Opcode.READ_COMPONENT, [U32], address)[0] for address in addresses]
        if self.width == 1:
            opcode = Opcode.READ_ATOMIC if self.variable.dtype is _ATOMIC else Opcode.READ_ELEMENT
            return [emit_op(opcode, [U32], address)[0] for address in addresses]
        vectors = [
            emit_op(Opcode.READ_ELEMENT, [self.variable.dtype], address)[0] for address in addresses
        ]
        return [
            emit_value(Opcode.EXTRACT_COMPONENT, U32, x, letter=c)
            for x in vectors
            for c in "xyzw"[: self.width]
        ]

    def _store_words(self, index: Value, words: Sequence[Value]) -> None:
        element, width = self.variable.dtype, self.width
        opcode = Opcode.WRITE_COMPONENT if len(words) < width else Opcode.WRITE_ELEMENT
        if 1 < width <= len(words):
            chunks = [words[i : i + width] for i in range(0, len(words), width)]
            values = [emit_value(_VECTOR_CONSTRUCTORS[width], element, *chunk) for chunk in chunks]
        else:
            values = list(words)
        for address, value in zip(self._get_addresses(index, len(words)), values, strict=True):
            if element is _ATOMIC:
                emit_op(Opcode.UPDATE_ATOMIC, [], [*address, value], function="atomicStore")
            else:
                emit_op(opcode, [], [*address, value])

    def _get_addresses(self, index: Value, count: int) -> list[list[Value]]:
        """Return the operands that address `count` words: elements, or vector components."""
        if count < self.width:
            element, component = _divide_index(index, self.width)
            return [[self.variable, element, component + i] for i in range(count)]
        first = _divide_index(index, self.width)[0]
        if count > self.width and index.constant is None:
            # Expose the joint alignment of the elements, so the driver can merge the accesses.
            first = _divide_index(index, count)[0] * (count // self.width)
        return [[self.variable, first + i] for i in range(count // self.width)]


def _get_access_width(op: Op) -> int:
    return len(op.results) or len(op.args) - 1


def _divide_index(index: Value, size: int) -> tuple[Value, Value]:
    """`divmod` by a power of two. Constants are added last, so unrolled accesses share a base."""
    if index.constant is not None:
        return I32(index.constant // size), I32(index.constant % size)
    base, step = (
        index.base_and_offset
        if index.base_and_offset and index.base_and_offset[1] > 0
        else (index, 0)
    )
    base += step % size
    return base // size + step // size, base % size


def find_fenced_barriers(body: Block, storages: Sequence[Storage]) -> set[Op]:
    """Return the barriers between two accesses to a buffer that the kernel writes.

    Only these must also order global memory, which is much slower on a GPU.
    """
    ops, barriers = list(_walk_execution_order(body)), set()
    for storage in storages:
        if storage.written and not storage.first_array.is_local:
            accesses = set(storage.accesses)
            positions = [i for i, op in enumerate(ops) if op in accesses]
            barriers |= {
                op for op in ops[positions[0] : positions[-1]] if op.opcode is Opcode.BARRIER
            }
    return barriers


def _walk_execution_order(block: Block) -> Iterator[Op]:
    """Yield the operations in execution order, with two iterations of each loop."""
    for statement in block.body:
        if isinstance(statement, Op):
            yield statement
        elif isinstance(statement, If):
            yield from (
                op for inner in get_blocks(statement) for op in _walk_execution_order(inner)
            )
        else:
            yield from 2 * [op for op in walk_statements(Block([statement])) if isinstance(op, Op)]
