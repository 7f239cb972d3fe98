"""Typed buffers: kernel arguments on the host, and indexable memory in a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from syclone.errors import KernelError
from syclone.lang.ir.builder import get_builder
from syclone.lang.ir.nodes import Array
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import I32, DType, Value, coerce_value, emit_op, unify_values

MAX_ACCESS_WIDTH = 4
"""Elements per vector load or store."""


class Buffer[T]:
    """`size` elements that start `offset` bytes into `memory`.

    On the host, `memory` is a device allocation. In a kernel it is an `Array`, and the size is
    unknown. Indices are i32. An access to 2 elements must start at a multiple of 2, and an access
    to 4 or more at a multiple of 4.
    """

    __slots__ = ("_index_offset", "dtype", "memory", "offset", "size")

    def __init__(self, dtype: Any, memory: Any, size: int = 0, offset: int = 0) -> None:
        self.dtype: DType = dtype
        self.memory, self.size, self.offset = memory, size, offset
        self._index_offset: Any = 0

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def slice(self, start: int, size: int | None = None) -> Buffer[T]:
        """On the host: return `size` elements from index `start`, by default up to the end."""
        size = self.size - start if size is None else size
        if not 0 <= start <= start + size <= self.size:
            raise IndexError(f"range [{start}, {start + size}) exceeds buffer size {self.size}")
        return Buffer(self.dtype, self.memory, size, self.offset + start * self.dtype.size)

    def shifted(self, count: int) -> Buffer[T]:
        """In a kernel: return the elements from index `count` on. The caller ensures alignment."""
        other: Buffer[T] = Buffer(self.dtype, self.memory)
        other._index_offset = self._index_offset + count
        return other

    def view[U](self, dtype: type[U]) -> Buffer[U]:
        """Reinterpret the same bytes as elements of `dtype`."""
        other: Buffer[U] = Buffer(dtype, self.memory, offset=self.offset)
        other.size = self.nbytes // other.dtype.size
        other._index_offset = self._index_offset * self.dtype.size // other.dtype.size
        return other

    def __getitem__(self, index: int) -> T:
        return self.load(index, 1)[0]

    def __setitem__(self, index: int, value: T) -> None:
        self.store(index, [value])

    def load(self, index: int, count: int) -> list[T]:
        """Load `count` consecutive elements with the widest vector loads."""
        return self._emit_loads(Opcode.LOAD, index, count)

    def stream(self, index: int, count: int) -> list[T]:
        """Like `load`, for data that is read once and that no kernel of the same graph writes."""
        is_native = "stream" in get_builder().function.target.native
        return self._emit_loads(Opcode.LOAD_STREAMING if is_native else Opcode.LOAD, index, count)

    def store(self, index: int, values: Sequence[T]) -> None:
        """Store consecutive elements with the widest vector stores."""
        for start, width in self._split_access(len(values)):
            self._emit_write(Opcode.STORE, index + start, values[start : start + width])

    def atomic_add(self, index: int, value: T) -> None:
        """Atomically add `value` to an i32 element."""
        if self.dtype is not I32:
            raise KernelError(f"atomic_add requires a buffer of i32, not {self.dtype}")
        self._emit_write(Opcode.ATOMIC_ADD, index, [value])

    def accumulate(self, index: int, value: Any) -> None:
        """Add `value` to an f32 that no other thread accesses, without stalling on a load."""
        if "accumulate" in get_builder().function.target.native:
            self._emit_write(Opcode.ACCUMULATE, index, [value])
        else:
            self[index] += value

    def prefetch(self, index: int) -> None:
        """Prefetch the cache line of element `index`. This is only a performance hint."""
        if "prefetch" in get_builder().function.target.native:
            self.emit_access(Opcode.PREFETCH, index)

    def _split_access(self, count: int) -> list[tuple[int, int]]:
        """Split an access to `count` elements into vectors, as (start, width) pairs."""
        width = min(count, MAX_ACCESS_WIDTH)
        if count < 1 or width == 3 or count % width or (count > 1 and self.dtype.size != 4):
            raise KernelError(f"cannot load or store {count} elements of {self.dtype} as a vector")
        if count > 1 and isinstance(self.memory, Array) and self.memory.private:
            width = 1
        return [(start, width) for start in range(0, count, width)]

    def _emit_loads(self, opcode: Opcode, index: int, count: int) -> list[Any]:
        vectors = [
            self.emit_access(opcode, index + start, width)
            for start, width in self._split_access(count)
        ]
        return [value for vector in vectors for value in vector]

    def _emit_write(self, opcode: Opcode, index: int, values: Sequence[T]) -> None:
        args = [coerce_value(value, self.dtype.value_type) for value in values]
        self.emit_access(opcode, index, args=args)
        self.memory.written = True

    def emit_access(
        self,
        opcode: Opcode,
        index: int,
        width: int = 0,
        args: Sequence[Value] = (),
    ) -> tuple[Value, ...]:
        """For intrinsics: record an access to element `index` that has `width` results."""
        if not isinstance(self.memory, Array):
            raise KernelError("a kernel can index only its arguments and its local memory")
        types = [self.dtype.value_type] * width
        args = [coerce_value(index, I32) + self._index_offset, *args]
        return emit_op(opcode, types, args, array=self.memory, element=self.dtype)


def local[T](dtype: type[T], size: int) -> Buffer[T]:
    """Allocate `size` uninitialized elements that the threads of a work-group share."""
    buffer: Buffer[T] = Buffer(dtype, None)
    buffer.memory = Array("", buffer.dtype, max(1, size.__index__()))
    get_builder().function.locals.append(buffer.memory)
    return buffer


def private[T](values: Sequence[T]) -> Buffer[T]:
    """Copy `values` to a per-thread array, which can be indexed by a run-time value.

    On a GPU it is slower than a list.
    """
    buffer: Buffer[T] = Buffer(unify_values(*values)[0].dtype, None)
    buffer.memory = Array("", buffer.dtype, len(values), private=True)
    get_builder().function.privates.append(buffer.memory)
    for index, value in enumerate(values):
        buffer[index] = value
    return buffer
