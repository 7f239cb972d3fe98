"""The scalar types under the names that kernels use.

To a type checker they are `int` and `float`, so kernels type-check as ordinary Python.
"""

from typing import TYPE_CHECKING

from syclone.lang.ir import values

if TYPE_CHECKING:
    u8 = int
    u16 = int
    u32 = int
    i32 = int
    f32 = float
else:
    u8, u16, u32, i32, f32 = values.U8, values.U16, values.U32, values.I32, values.F32
