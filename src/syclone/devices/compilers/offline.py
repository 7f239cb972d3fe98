"""Offline toolchains: generate kernel source and compile it with no device present."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from syclone.errors import DeviceError
from syclone.lang import Target
from syclone.lang.codegen.c import hip
from syclone.lang.codegen.c.cuda import write_cuda
from syclone.lang.codegen.c.opencl import get_build_options, write_opencl
from syclone.lang.ir import Function
from syclone.utils.extras import get_install_hint

_CLANG_NAMES = ("amdclang", *(f"clang-{version}" for version in range(30, 18, -1)), "clang")


class NoCompilerError(DeviceError):
    """No compiler is installed for the target."""


@dataclass(frozen=True)
class Toolchain:
    generate_source: Callable[[Function], str]
    source_suffix: str
    binary_suffix: str
    compile_file: Callable[[Path, Path, Target, tuple[str, ...]], str]
    """Takes the source path, binary path, target and extra options. Returns the compiler log."""
    get_build_options: Callable[[Function], str] = lambda _: ""
    """Returns the space-separated options that `compile_file` must be given for a kernel."""


def _run_ocloc(source: Path, binary: Path, target: Target, options: tuple[str, ...]) -> str:
    program = _find_program("ocloc", "ocloc")
    if "Unknown" in _run_command(program, "ids", target.arch, check=False):
        raise NoCompilerError(f"this ocloc is too old for {target.arch}")
    flags = " ".join(options)
    paths = "-file", source, "-out_dir", binary.parent, "-output", binary.name
    return _run_command(
        program, *paths, "-output_no_suffix", "-device", target.arch, "-options", flags
    )


def _run_clang(source: Path, binary: Path, target: Target, options: tuple[str, ...]) -> str:
    device_only = "-nogpulib", "-nogpuinc", "--cuda-device-only", "--no-gpu-bundle-output"
    flags = "-x", "hip", *device_only, *hip.get_compiler_options(target), *options
    return _run_command(_find_program("clang", *_CLANG_NAMES), *flags, "-c", source, "-o", binary)


def _run_nvrtc(source: Path, binary: Path, target: Target, options: tuple[str, ...]) -> str:
    try:
        from syclone.devices.compilers.nvrtc import compile_source
    except ImportError as error:
        raise NoCompilerError(f"NVRTC is not installed: {get_install_hint('cuda')}") from error
    code, messages = compile_source(source.read_text(), source.stem, target.arch, options)
    binary.write_bytes(code)
    return messages


OCLOC = Toolchain(write_opencl, ".cl", ".bin", _run_ocloc, get_build_options)
NVRTC = Toolchain(write_cuda, ".cu", ".cubin", _run_nvrtc)
CLANG = Toolchain(hip.write_hip, ".hip", ".hsaco", _run_clang)


def _find_program(title: str, *names: str) -> str:
    if program := next(filter(None, map(shutil.which, names)), None):
        return program
    raise NoCompilerError(f"{title} is not installed")


def _run_command(*command: str | Path, check: bool = True) -> str:
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    messages = process.stdout.decode(errors="replace")
    if check and process.returncode:
        raise DeviceError(f"{Path(command[0]).name} failed: {messages.strip()[:2000]}")
    return messages
