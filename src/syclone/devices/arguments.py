"""Converts launch arguments to ctypes values."""

import ctypes
from typing import Any

from syclone.lang import Buffer
from syclone.lang.specialization import Argument

_SCALARS: dict[str, Any] = {"i32": ctypes.c_int32, "u32": ctypes.c_uint32, "f32": ctypes.c_float}


def get_address(buffer: Buffer[Any]) -> int:
    """Return the start address of `buffer`, on a backend whose allocations have an `address`."""
    return int(buffer.memory.address + buffer.offset)


def to_c_value(argument: Argument) -> Any:
    if isinstance(argument, Buffer):
        return ctypes.c_void_p(get_address(argument))
    return _SCALARS[argument.dtype.name](argument.value)
