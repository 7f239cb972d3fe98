"""A builder of textual LLVM IR, driven by Python expressions on registers."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

ELEMENT_BITS = {
    "i1": 1,
    "i8": 8,
    "i16": 16,
    "i32": 32,
    "i64": 64,
    "half": 16,
    "float": 32,
    "double": 64,
}
_FLOATS = ("half", "float", "double")
_ATTRIBUTES = 'nounwind "no-builtins" alignstack(64)'
"""Without these, loops become C library calls, and spilled vectors straddle cache lines."""


def format_type(element: str, count: int) -> str:
    return f"<{count} x {element}>" if count else element


def _make_operator(
    integer_instruction: str, float_instruction: str = ""
) -> Callable[[Register, Register | float], Register]:
    return lambda a, b: a.emit_binary_op(
        f"{float_instruction} contract" if a.is_float else integer_instruction, b
    )


@dataclass(frozen=True, eq=False)
class Register:
    """An SSA value: a vector of `count` elements, or a scalar if `count` is 0.

    Operators broadcast scalars and Python numbers to the size of a vector operand.
    """

    builder: ModuleBuilder
    element: str
    count: int
    name: str

    __add__, __sub__ = _make_operator("add", "fadd"), _make_operator("sub", "fsub")
    __mul__, __truediv__ = _make_operator("mul", "fmul"), _make_operator("udiv", "fdiv")
    __and__, __or__, __xor__ = _make_operator("and"), _make_operator("or"), _make_operator("xor")
    __lshift__, __rshift__ = _make_operator("shl"), _make_operator("lshr")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return format_type(self.element, self.count)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def mangled_type(self) -> str:
        """The type as it appears in the name of an overloaded intrinsic."""
        element = f"f{ELEMENT_BITS[self.element]}" if self.is_float else self.element
        return f"v{self.count}{element}" if self.count else element

    def coerce_operand(self, x: Register | float) -> Register:
        """Return `x` as a register. A number becomes a scalar constant of this element type."""
        return x if isinstance(x, Register) else self.builder.make_constant(self.element, x)

    def emit_binary_op(
        self, instruction: str, other: Register | float, element: str = ""
    ) -> Register:
        a, b = _broadcast_all(self, self.coerce_operand(other))
        return self.builder.emit_instruction(
            element or a.element, a.count, f"{instruction} {a}, {b.name}"
        )

    def emit_compare(self, predicate: str, other: Register | float) -> Register:
        return self.emit_binary_op(
            f"{'fcmp' if self.is_float else 'icmp'} {predicate}", other, "i1"
        )

    def emit_select(self, then: Register, otherwise: Register | float) -> Register:
        _, a, b = _broadcast_all(self, then, then.coerce_operand(otherwise))
        return self.builder.emit_instruction(a.element, a.count, f"select {self}, {a}, {b}")

    def call_intrinsic(self, name: str, *others: Register | float) -> Register:
        """Call an intrinsic whose arguments and result all have one type."""
        args = _broadcast_all(self, *map(self.coerce_operand, others))
        return self.builder.emit_call(
            f"llvm.{name}.{args[0].mangled_type}", self.element, args[0].count, *args
        )

    def emit_cast(self, instruction: str, element: str, count: int | None = None) -> Register:
        count = self.count if count is None else count
        if (element, count) == (self.element, self.count):
            return self
        return self.builder.emit_instruction(
            element, count, f"{instruction} {self} to {format_type(element, count)}"
        )

    def emit_bitcast(self, element: str) -> Register:
        """Reinterpret the bits as elements of type `element`."""
        count = max(1, self.count) * ELEMENT_BITS[self.element] // ELEMENT_BITS[element]
        return self.emit_cast("bitcast", element, count if self.count or count > 1 else 0)

    def broadcast_to(self, count: int) -> Register:
        if self.count or not count:
            return self
        return self.builder.build_vector([self]).shuffle_vector([0] * count)

    def shuffle_vector(self, indices: Sequence[int], other: Register | None = None) -> Register:
        """Return the elements at `indices` of this vector concatenated with `other`."""
        second = other or f"{self.type} poison"
        mask = self.builder.make_constant_vector("i32", indices)
        return self.builder.emit_instruction(
            self.element, len(indices), f"shufflevector {self}, {second}, {mask}"
        )

    def extract_element(self, lane_index: Register | int) -> Register:
        index = lane_index if isinstance(lane_index, Register) else f"i32 {lane_index}"
        return self.builder.emit_instruction(self.element, 0, f"extractelement {self}, {index}")

    def reduce_vector(self, name: str) -> Register:
        return self.builder.emit_call(
            f"llvm.vector.reduce.{name}.{self.mangled_type}", self.element, 0, self
        )

    def offset_pointer(self, element: str, index: Register | int) -> Register:
        """Return this pointer advanced by `index` elements."""
        step = index if isinstance(index, Register) else f"i64 {index}"
        return self.builder.emit_instruction("ptr", 0, f"getelementptr {element}, {self}, {step}")

    def emit_load(self, element: str, count: int = 0) -> Register:
        return self.builder.emit_instruction(
            element, count, f"load {format_type(element, count)}, {self}, align 1"
        )

    def emit_store(self, value: Register) -> None:
        self.builder.append_line(f"store {value}, {self}, align 1")


def _broadcast_all(*registers: Register) -> list[Register]:
    count = max(register.count for register in registers)
    return [register.broadcast_to(count) for register in registers]


def concatenate_vectors(vectors: Sequence[Register]) -> Register:
    """Concatenate `vectors`, whose count must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low = concatenate_vectors(vectors[: len(vectors) // 2])
    high = concatenate_vectors(vectors[len(vectors) // 2 :])
    return low.shuffle_vector(range(2 * low.count), high)


@dataclass(frozen=True)
class Variable:
    """A mutable stack slot, which LLVM promotes to registers."""

    pointer: Register
    element: str
    count: int

    def load_value(self) -> Register:
        return self.pointer.emit_load(self.element, self.count)

    def store_value(self, value: Register) -> None:
        self.pointer.emit_store(value)


class ModuleBuilder:
    """An LLVM module, written one function at a time."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._allocas: list[str] = []
        self._name_count = 0

    def __str__(self) -> str:
        return "\n".join([*self._declarations.values(), *self._lines])

    @contextmanager
    def define_function(self, name: str, returns: str, *params: str) -> Iterator[list[Register]]:
        """Define a function, whose body must end with `ret`.

        Each of `params` is a type with optional attributes.
        """
        joined_text = ", ".join(f"{param} %p{i}" for i, param in enumerate(params))
        self._lines.append(f"define {returns} @{name}({joined_text}) {_ATTRIBUTES} {{")
        start, self._allocas = len(self._lines), []
        yield [Register(self, param.split()[0], 0, f"%p{i}") for i, param in enumerate(params)]
        self._lines[start:start] = self._allocas
        self._lines.append("}")

    def append_line(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def emit_instruction(self, element: str, count: int, text: str) -> Register:
        register = Register(self, element, count, f"%{self._make_name()}")
        self.append_line(text if element == "void" else f"{register.name} = {text}")
        return register

    def emit_call(self, name: str, element: str, count: int, *args: Register) -> Register:
        returns = format_type(element, count)
        self._declarations[name] = f"declare {returns} @{name}({', '.join(x.type for x in args)})"
        return self.emit_instruction(
            element, count, f"call {returns} @{name}({', '.join(map(str, args))})"
        )

    def make_constant(self, element: str, x: float) -> Register:
        if element not in _FLOATS:
            return Register(self, element, 0, str(int(x)))
        if element == "float":  # LLVM writes a float as the double with the same value.
            x = ctypes.c_float(x).value
        return Register(self, element, 0, "0x" + struct.pack(">d", x).hex())

    def make_constant_vector(self, element: str, values: Sequence[int]) -> Register:
        joined_text = ", ".join(f"{element} {x}" for x in values)
        return Register(self, element, len(values), f"<{joined_text}>")

    def build_vector(self, scalars: Sequence[Register]) -> Register:
        result = Register(self, scalars[0].element, len(scalars), "poison")
        for i, scalar in enumerate(scalars):
            result = self.emit_instruction(
                scalar.element, len(scalars), f"insertelement {result}, {scalar}, i32 {i}"
            )
        return result

    def allocate_variable(self, element: str, count: int = 0) -> Variable:
        return Variable(self._emit_alloca(format_type(element, count)), element, count)

    def allocate_words(self, words: int) -> Register:
        return self._emit_alloca(f"[{words} x i32], align 64")

    @contextmanager
    def emit_if(self, condition: Register) -> Iterator[None]:
        then, end = self._make_name(), self._make_name()
        self._emit_branch(condition, then, end)
        yield
        self._emit_jump(end, end)

    def emit_if_else(
        self, condition: Register, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        first, second, end = self._make_name(), self._make_name(), self._make_name()
        self._emit_branch(condition, first, second)
        then()
        self._emit_jump(end, second)
        otherwise()
        self._emit_jump(end, end)

    @contextmanager
    def emit_loop(self) -> Iterator[Callable[[Register], None]]:
        """Repeat the body. Yields a function that exits the loop unless its condition is true."""
        head, end = self._make_name(), self._make_name()
        self._emit_jump(head, head)
        yield lambda condition: self._emit_branch(condition, self._make_name(), end)
        self._emit_jump(head, end)

    def _emit_alloca(self, type_name: str) -> Register:
        pointer = Register(self, "ptr", 0, f"%{self._make_name()}")
        self._allocas.append(f"  {pointer.name} = alloca {type_name}")
        return pointer

    def _emit_branch(self, condition: Register, then: str, otherwise: str) -> None:
        self._lines += [f"  br {condition}, label %{then}, label %{otherwise}", f"{then}:"]

    def _emit_jump(self, target: str, next_label: str) -> None:
        self._lines += [f"  br label %{target}", f"{next_label}:"]

    def _make_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"
