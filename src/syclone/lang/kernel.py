"""Kernels, and the launches that bind them to arguments.

A `Buffer` and an argument annotated `i32`, `u32` or `f32` are passed at run time. Everything else
is a compile-time parameter. Buffers may be nested in tuples and dataclasses.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from syclone.lang.frontend.buffer import Buffer
from syclone.lang.frontend.tracer import inline
from syclone.lang.intrinsics.core import release_next, subgroup_id, wait_for_previous
from syclone.lang.ir.builder import Builder
from syclone.lang.ir.nodes import Array, Function, remove_dead_code
from syclone.lang.ir.target import Target
from syclone.lang.ir.values import DType, Value
from syclone.lang.specialization import Argument, Scalar, Specialization, get_fields


class Kernel[**P]:
    """A function that runs once in each thread of a grid of work-groups."""

    def __init__(self, function: Callable[P, None]) -> None:
        self.function = function
        self.name = function.__name__

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def over(
        self, groups: int | tuple[int, ...], threads: int, resident: int = 1
    ) -> Callable[P, "Launch"]:
        """Set a grid of `groups` on up to three axes. Call the result with the kernel's arguments.

        `threads` is the work-group size. `resident` is the number of work-groups that should fit on
        one compute unit, which limits the registers per thread.
        """
        x, y, z = (*(groups if isinstance(groups, tuple) else (groups,)), 1, 1)[:3]

        def bind_arguments(*args: P.args, **kwargs: P.kwargs) -> Launch:
            arguments = self._signature.bind(*args, **kwargs).arguments
            for name, value in arguments.items():
                if isinstance(dtype := self._signature.parameters[name].annotation, DType):
                    arguments[name] = Scalar(dtype, value)
            return Launch(self, (x, y, z), threads, resident, arguments)

        return bind_arguments


def kernel[**P](function: Callable[P, None]) -> Kernel[P]:
    return Kernel(function)


class Launch:
    """A kernel with its grid and arguments. Equal `specialization_key`s share compiled code."""

    def __init__(
        self,
        kernel: Kernel[Any],
        groups: tuple[int, int, int],
        threads: int,
        resident: int,
        arguments: dict[str, Any],
    ) -> None:
        self.kernel, self.groups, self.threads, self.resident = kernel, groups, threads, resident
        self._arguments_by_name = arguments

    @property
    def arguments(self) -> list[Argument]:
        """The run-time arguments, in the order of the IR function's parameters."""
        return self._specialization.arguments

    @property
    def specialization_key(self) -> str:
        return self._specialization.key

    @property
    def is_persistent(self) -> bool:
        """Whether `specialization_key` depends only on the package source, and may be cached."""
        return self._specialization.is_persistent

    @functools.cached_property
    def _specialization(self) -> Specialization:
        attributes = f"{self.threads},{self.resident},{list(self._arguments_by_name)}"
        return Specialization(
            self.kernel.function, attributes, tuple(self._arguments_by_name.values())
        )

    def build_ir(self, target: Target) -> Function:
        """Trace the kernel with this launch's compile-time arguments, and return its IR."""
        function = Function(self.kernel.name, target, self.threads, self.resident)
        builder = Builder(function)
        with builder.record_operations():
            arguments = {
                k: _declare_parameters(v, k, function) for k, v in self._arguments_by_name.items()
            }
            subgroup: Any = subgroup_id()  # Computed before any lanes diverge.
            subgroup.name = "subgroup"
            with builder.open_block() as body:
                inline(self.kernel.function)(**arguments)
            if not builder.has_release:
                release_next()
            if not builder.has_wait:
                wait_for_previous()
        function.body.body += body.body
        remove_dead_code(function.body, set())
        return function


def _declare_parameters(x: Any, name: str, function: Function) -> Any:
    """Return `x` with each run-time argument in it replaced by a new parameter of `function`."""
    if isinstance(x, Buffer):
        function.params.append(Array(name, x.dtype))
        return Buffer(x.dtype, function.params[-1])
    if isinstance(x, Scalar):
        function.params.append(Value(x.dtype, name))
        return function.params[-1]
    if isinstance(x, tuple):
        return tuple(_declare_parameters(item, name, function) for item in x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        fields = {
            k: _declare_parameters(v, f"{name}_{k}", function) for k, v in get_fields(x).items()
        }
        return dataclasses.replace(x, **fields)
    return x
