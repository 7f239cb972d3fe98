"""Write an IR function as source code in a C-like dialect."""

import itertools
import math
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from syclone.lang.ir.nodes import (
    Array,
    Block,
    For,
    Function,
    If,
    Op,
    Statement,
    While,
    get_blocks,
    get_operands,
)
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import BOOL, F32, I32, U8, U16, U32, DType, Value

type LoweringKey = Opcode | tuple[Opcode, DType | int] | tuple[Opcode, DType, int]
type Lowerings = dict[LoweringKey, str]

_INFIX_OPERATORS = {
    Opcode.ADD: "+",
    Opcode.SUB: "-",
    Opcode.MUL: "*",
    Opcode.DIV: "/",
    Opcode.AND: "&",
    Opcode.OR: "|",
    Opcode.XOR: "^",
    Opcode.SHL: "<<",
    Opcode.SHR: ">>",
    Opcode.LT: "<",
    Opcode.LE: "<=",
    Opcode.GT: ">",
    Opcode.GE: ">=",
    Opcode.EQ: "==",
    Opcode.NE: "!=",
}
_COMMON_LOWERINGS: Lowerings = {
    **{opcode: f"({{0}} {symbol} {{1}})" for opcode, symbol in _INFIX_OPERATORS.items()},
    Opcode.FLOOR_DIV: "({type})((unsigned){0} / (unsigned){1})",
    Opcode.MOD: "({type})((unsigned){0} % (unsigned){1})",
    Opcode.NEG: "(-{0})",
    Opcode.NOT: "(!{0})",
    Opcode.SELECT: "({0} ? {1} : {2})",
    Opcode.CAST: "({type}){0}",
    Opcode.COPY: "{0}",
    Opcode.MIN: "min({0}, {1})",
    Opcode.MAX: "max({0}, {1})",
}
_TYPE_NAMES = {BOOL: "bool", U8: "uchar", U16: "ushort", U32: "uint", I32: "int", F32: "float"}
_VECTOR_ACCESSES = (Opcode.LOAD, Opcode.STORE, Opcode.LOAD_STREAMING)
_INLINE_LENGTH_LIMIT = 100
"""An unnamed single-use expression is inlined only if it has fewer characters than this."""


@dataclass(frozen=True)
class Dialect:
    """The syntax of one C-like language, as format strings.

    An operation's lowering is looked up by `(opcode, dtype)`, then `(opcode, count)`, then
    `opcode`; a streaming load's by `(opcode, dtype, count)`. In a lowering, {0}, {1}, ... are the
    operands and {type} is the result type. A memory access also has {pointer}, {space} and {count}.
    A lowering that ends in ";" is a statement that assigns to {r0}, {r1}, ...
    """

    prelude: str
    header: str
    local: str
    address_spaces: tuple[str, str]
    """The address space qualifiers of global and of local memory."""
    vector: str
    lowerings: Lowerings


def get_entry_point_name(kernel: str) -> str:
    return f"syclone_{kernel}"


def format_vector_call(call: str, result_type: str, *operands: tuple[str, int]) -> str:
    """Return the lowering of a `call` with vector operands and a result of `result_type`.

    Each operand is a template and a scalar count. In the templates and in `call`, {} stands for the
    argument list. The result has as many components as the last operand.
    """
    placeholders = (f"{{{i}}}" for i in itertools.count())
    vectors = [
        template.replace("{}", ", ".join(itertools.islice(placeholders, n)))
        for template, n in operands
    ]
    assignments = " ".join(f"{{r{i}}} = sums.s{i};" for i in range(operands[-1][1]))
    expression = call.replace("{}", ", ".join(vectors))
    return f"do {{{{ {result_type} sums = {expression}; {assignments} }}}} while (0);"


def write_c(function: Function, dialect: Dialect) -> str:
    return Writer(function, dialect).write_source()


class Writer:
    """Writes one function. A language whose declarations differ from C's subclasses this."""

    def __init__(self, function: Function, dialect: Dialect) -> None:
        self.function, self.dialect = function, dialect
        self.lowerings = _COMMON_LOWERINGS | dialect.lowerings
        self.lines: list[str] = []
        self.depth = 1
        self.expressions: dict[int, str] = {}
        self.name_counts: Counter[str] = Counter()
        self.use_counts: Counter[int] = Counter()

    def write_source(self) -> str:
        function = self.function
        params = ",\n    ".join(map(self._format_parameter, function.params))
        for array, offset in function.get_local_offsets()[0].items():
            fields = {"type": self._format_type(array.dtype), "size": array.size, "offset": offset}
            self._write_line(self.dialect.local.format(name=self._assign_name(array), **fields))
        for array in function.privates:
            self._write_line(
                f"{self._format_type(array.dtype)} {self._assign_name(array)}[{array.size}];"
            )
        self._count_uses(function.body)
        self._write_block(function.body)
        header = self.dialect.header.format(
            name=get_entry_point_name(function.name),
            threads=function.threads,
            resident=function.resident,
            subgroup=function.target.subgroup,
        )
        return "\n".join([self.dialect.prelude, f"{header}(\n    {params}) {{", *self.lines, "}\n"])

    def _format_type(self, dtype: DType) -> str:
        return _TYPE_NAMES[dtype]

    def _format_parameter(self, param: Array | Value) -> str:
        if isinstance(param, Value):
            return f"{self._format_type(param.dtype)} {self._assign_name(param)}"
        const = "" if param.written else "const "
        space = self.dialect.address_spaces[0]
        return f"{space}{const}{self._format_type(param.dtype)}* {self._assign_name(param)}"

    def _count_uses(self, block: Block) -> None:
        for statement in block.body:
            self.use_counts.update(map(id, get_operands(statement)))
            for inner in get_blocks(statement):
                self._count_uses(inner)
                # Count yields twice, so they are named before a variable they read is overwritten.
                self.use_counts.update(map(id, inner.yields * 2))

    def _assign_name(self, item: Array | Value) -> str:
        """Assign `item` an identifier. Its numeric suffix avoids name and keyword clashes."""
        stem = item.name if item.name.isascii() and item.name.strip("_") else "t"
        self.expressions[id(item)] = f"{stem}_{self.name_counts[stem]}"
        self.name_counts[stem] += 1
        return self.expressions[id(item)]

    def _format_value(self, value: Value) -> str:
        x = value.constant
        if x is None:
            return self.expressions[id(value)]
        if value.dtype is BOOL:
            return "true" if x else "false"
        if value.dtype is U32:
            return f"{int(x):#x}u" if x > 32 else f"{x}u"
        if value.dtype is F32 and not math.isfinite(x):
            bits = struct.unpack("I", struct.pack("f", x))[0]
            return self.lowerings[Opcode.BITCAST, F32].format(f"{bits:#x}u")
        text = f"{x!r}f" if value.dtype is F32 else "-2147483647 - 1" if x == -(2**31) else str(x)
        return f"({text})" if text.startswith("-") else text

    def _write_line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def _declare_variables(
        self, values: Iterable[Value], initial: Iterable[str] | None = None
    ) -> None:
        initializers = iter(initial or ())
        for value in values:
            initializer = f" = {next(initializers)}" if initial else ""
            self._write_line(
                f"{self._format_type(value.dtype)} {self._assign_name(value)}{initializer};"
            )

    def _define_value(self, value: Value, expression: str) -> None:
        """Declare an immutable value."""
        self._declare_variables([value], [expression])

    def _format_loop_counter(self, name: str) -> str:
        return f"int {name}"

    def _write_block(self, block: Block, results: Iterable[Value] = ()) -> None:
        for statement in block.body:
            self._write_statement(statement)
        for result, value in zip(results, block.yields, strict=False):
            if result is not value:
                self._write_line(f"{self._format_value(result)} = {self._format_value(value)};")

    def _write_nested_block(self, opening: str, block: Block, results: Iterable[Value]) -> None:
        self._write_line(opening + " {")
        self.depth += 1
        self._write_block(block, results)
        self.depth -= 1
        self._write_line("}")

    def _write_statement(self, statement: Statement) -> None:
        match statement:
            case Op():
                self._write_op(statement)
            case If(condition, then, otherwise, results):
                self._declare_variables(results)
                self._write_nested_block(f"if ({self._format_value(condition)})", then, results)
                if otherwise.body or results:
                    self._write_nested_block("else", otherwise, results)
            case For(index, start, stop, step, body, initial, results):
                self._declare_variables(results, [self._format_value(x) for x in initial])
                i = self._assign_name(index)
                a, b, c = map(self._format_value, (start, stop, step))
                # As in Python, the bounds are fixed on entry: they read no loop-carried variable.
                opening = f"for ({self._format_loop_counter(i)} = {a}; {i} < {b}; {i} += {c})"
                self._write_nested_block(opening, body, results)
            case While(test, body, initial, results):
                self._declare_variables(results, [self._format_value(x) for x in initial])
                self._write_line("while (true) {")
                self.depth += 1
                self._write_block(test)
                self._write_line(f"if (!{self._format_value(test.yields[0])}) {{ break; }}")
                self._write_block(body, results)
                self.depth -= 1
                self._write_line("}")

    def _write_op(self, op: Op) -> None:
        args = [self._format_value(arg) for arg in op.args]
        fields = dict(op.attrs)
        dtype = fields.get("element") or next((x.dtype for x in op.results), BOOL)
        count = len(op.results) or len(args) - 1
        fields |= {"type": self._format_type(dtype), "count": count}
        if "axis" in fields:
            fields["letter"] = "xyz"[fields["axis"]]
        if array := fields.get("array"):
            fields["space"] = self.dialect.address_spaces[array.is_local]
            base = self.expressions[id(array)]
            if dtype is not array.dtype:
                base = f"(({fields['space']}{self._format_type(dtype)}*){base})"
            fields["pointer"] = f"({base} + {args[0]})"
            if op.opcode in _VECTOR_ACCESSES:
                return self._write_load_or_store(op, f"{base}[{args[0]}]", args[1:], fields)
        lowering = self._get_lowering(op.opcode, dtype, count)
        if lowering.endswith(";"):
            self._declare_variables(op.results)
            fields |= {f"r{i}": self._format_value(result) for i, result in enumerate(op.results)}
            return self._write_line(lowering.format(*args, **fields))
        (result,) = op.results
        expression = lowering.format(*args, **fields)
        is_temporary = op.opcode.is_pure and not result.name and self.use_counts[id(result)] == 1
        if is_temporary and len(expression) < _INLINE_LENGTH_LIMIT:
            self.expressions[id(result)] = expression
        else:
            self._define_value(result, expression)

    def _write_load_or_store(
        self, op: Op, element: str, values: list[str], fields: dict[str, object]
    ) -> None:
        if op.opcode is Opcode.LOAD_STREAMING:
            self._declare_variables(op.results)
            fields |= {f"r{i}": self._format_value(result) for i, result in enumerate(op.results)}
            key = op.opcode, op.attrs["element"], len(op.results)
            return self._write_line(self.lowerings[key].format(**fields))
        if fields["count"] != 1:
            element = "*({space}{type}{count}*){pointer}".format(**fields)
            values = [self.dialect.vector.format(", ".join(values), **fields)]
        if op.opcode is Opcode.STORE:
            return self._write_line(f"{element} = {values[0]};")
        if fields["count"] == 1:
            return self._declare_variables(op.results, [element])
        name = self._assign_name(op.results[0])
        self._write_line(f"{fields['type']}{fields['count']} {name} = {element};")
        for result, letter in zip(op.results, "xyzw", strict=False):
            self.expressions[id(result)] = f"{name}.{letter}"

    def _get_lowering(self, opcode: Opcode, dtype: DType, count: int) -> str:
        table = self.lowerings
        return table.get((opcode, dtype)) or table.get((opcode, count)) or table[opcode]
