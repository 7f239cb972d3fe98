"""The key under which a kernel's compiled code is shared, in memory and on disk."""

import dataclasses
import functools
import hashlib
import itertools
import sys
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np

from syclone.lang.frontend.buffer import Buffer
from syclone.lang.ir.values import DType

_PACKAGE_PREFIX = "syclone."
_serial_numbers: dict[tuple[Any, Any], tuple[int, Any]] = {}
"""Each entry holds its object, so that the object's `id` is never reused."""
_counter = itertools.count()


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A number that is passed at run time."""

    dtype: DType
    value: float


type Argument = Buffer[Any] | Scalar


class Specialization:
    """Splits a launch's arguments into the run-time part and a key for the compile-time part.

    Two launches have equal keys only if they generate the same code.
    """

    def __init__(self, function: Any, attributes: str, arguments: tuple[Any, ...]) -> None:
        """`attributes` holds all else that the code depends on, such as the work-group size."""
        self.arguments: list[Argument] = []
        """The run-time arguments, in the order of the translated function's parameters."""
        self.is_persistent = True
        """Whether `key` means the same in another process, given the same package source."""
        self.key = f"{self._identify_object(function)}<{attributes}>{self._encode_value(arguments)}"

    def _encode_value(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if isinstance(value, Buffer | Scalar):
            self.arguments.append(value)
            return f"{type(value).__name__}[{value.dtype}]"
        if type(value) is tuple:
            return f"({','.join([self._encode_value(item) for item in value])})"
        if isinstance(value, DType):
            return repr(value)
        if isinstance(value, type | FunctionType):
            return self._identify_object(value)
        kind: Any = type(value)
        if isinstance(value, tuple):
            return self._identify_object(kind) + self._encode_value(tuple(value))
        if dataclasses.is_dataclass(value):
            fields = tuple(get_fields(value).values())
            return self._identify_object(kind) + self._encode_value(fields)
        if isinstance(value, Enum):
            return self._identify_object(kind) + repr(value)
        if isinstance(value, list | dict):
            return self._encode_container(value)
        if isinstance(value, np.ndarray | np.generic):
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if _get_package_name(kind) and kind.__repr__ is not object.__repr__:
            return repr(value)
        # The attributes of a mutable object may differ between two launches.
        attributes = getattr(value, "__dict__", {})
        components = value, *attributes, *attributes.values()
        return "".join([self._identify_instance(x) + repr(x) for x in components])

    def _encode_container(self, container: list[Any] | dict[Any, Any]) -> str:
        """Encode a list or dictionary by value. Its items never become run-time arguments."""
        argument_count = len(self.arguments)
        items = container.items() if isinstance(container, dict) else container
        encoded = self._encode_value(tuple(items))
        del self.arguments[argument_count:]
        kind = type(container)
        return (kind.__name__ if kind in (list, dict) else self._identify_object(kind)) + encoded

    def _identify_object(self, definition: Any) -> str:
        """Identify a function or class. Only the package's top-level ones have unique names."""
        return _get_package_name(definition) or self._identify_instance(definition)

    def _identify_instance(self, value: Any) -> str:
        self.is_persistent = False
        try:
            hash(key := (type(value), value))
        except TypeError:
            key = (type(value), id(value))
        return f"#{_serial_numbers.setdefault(key, (next(_counter), value))[0]}"


def get_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of a dataclass instance, without copying their values."""
    return {name: getattr(instance, name) for name in instance.__dataclass_fields__}


@functools.cache
def _get_package_name(definition: Any) -> str | None:
    """Return the qualified name of a function or class, if the package defines it at top level."""
    module, name = definition.__module__ or "", definition.__qualname__
    exported = getattr(sys.modules.get(module), name, None)
    is_exported = exported is definition or getattr(exported, "function", None) is definition
    return f"{module}.{name}" if is_exported and module.startswith(_PACKAGE_PREFIX) else None
