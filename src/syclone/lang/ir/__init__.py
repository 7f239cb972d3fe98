"""The intermediate representation: typed SSA scalars under structured control flow."""

from syclone.lang.ir.nodes import Function, Op, walk_statements
from syclone.lang.ir.ops import Opcode

__all__ = ["Function", "Op", "Opcode", "walk_statements"]
