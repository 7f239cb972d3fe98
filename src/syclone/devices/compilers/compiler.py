"""The interface of a compiler for one kind of target."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from syclone.devices.kernel_cache import Binary
from syclone.lang.ir import Function


class Compiler(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes whenever the same kernel and target may compile to a different binary."""

    def compile_functions(self, functions: Iterable[Function]) -> list[Binary]:
        """Return the binary of each of `functions`."""


@dataclass(frozen=True)
class PerKernelCompiler:
    """Compiles each kernel separately with `compile_function`, in parallel."""

    fingerprint: str
    compile_function: Callable[[Function], bytes]

    def compile_functions(self, functions: Iterable[Function]) -> list[Binary]:
        def build_binary(function: Function) -> Binary:
            code = self.compile_function(function)
            return Binary(function.name, function.get_local_offsets()[1], code)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(build_binary, functions))
