"""Specializes shaders on which of their buffer arguments share an allocation."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, override

from syclone.devices.compilers.program_cache import ProgramCache
from syclone.devices.info import DeviceInfo
from syclone.lang import Buffer, Launch, Target
from syclone.lang.codegen.wgsl.writer import write_wgsl
from syclone.lang.ir import Function


class AliasingProgramCache(ProgramCache):
    @override
    def load_programs(
        self, launches: Sequence[Launch], target: Target, info: DeviceInfo
    ) -> list[Any]:
        return super().load_programs([_AliasedLaunch(x) for x in launches], target, info)


def compile_shader(function: Function) -> bytes:
    """Return the WGSL `Shader` of `function`, serialized as JSON."""
    alias_indices = function.alias_indices if isinstance(function, _AliasedFunction) else ()
    return json.dumps(asdict(write_wgsl(function, alias_indices))).encode()


@dataclass(eq=False)
class _AliasedFunction(Function):
    alias_indices: Sequence[int] = ()
    """For each parameter, the index of the first parameter in the same allocation."""


class _AliasedLaunch(Launch):
    """A launch whose specialization includes the aliasing of its buffers."""

    def __init__(self, launch: Launch) -> None:
        vars(self).update(vars(launch))
        owners = [id(x.memory if isinstance(x, Buffer) else x) for x in self.arguments]
        self._alias_indices = [owners.index(owner) for owner in owners]

    @property
    def specialization_key(self) -> str:
        return f"{super().specialization_key}{self._alias_indices}"

    def build_ir(self, target: Target) -> Function:
        function = super().build_ir(target)
        return _AliasedFunction(**vars(function), alias_indices=self._alias_indices)
