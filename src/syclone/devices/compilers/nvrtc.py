"""Compile CUDA C with NVRTC. This needs no GPU and no driver."""

from collections.abc import Sequence

from cuda.bindings import nvrtc

from syclone.devices.compilers.rtc import check_result, read_log, read_output
from syclone.errors import DeviceError
from syclone.lang.codegen.c.cuda import write_cuda
from syclone.lang.ir import Function


def get_version() -> str:
    return "{}.{}".format(*check_result(nvrtc.nvrtcVersion()))


def compile_cubin(function: Function) -> bytes:
    return compile_source(write_cuda(function), function.name, function.target.arch)[0]


def compile_source(
    source: str, name: str, architecture: str, extra_options: Sequence[str] = ()
) -> tuple[bytes, str]:
    """Return the cubin and the compiler log."""
    (program,) = check_result(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))
    try:
        options = [f"--gpu-architecture={architecture}", "--prec-div=false", *extra_options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = read_log(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        if status:
            raise DeviceError(f"NVRTC cannot compile {name}: {log}")
        return read_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
