"""Compile HIP C++ with hipRTC. This needs no GPU."""

from rocm.bindings import hiprtc

from syclone.devices.compilers.rtc import check_result, read_log, read_output
from syclone.errors import DeviceError
from syclone.lang.codegen.c.hip import get_compiler_options, write_hip
from syclone.lang.ir import Function


def compile_code_object(function: Function) -> bytes:
    source, name = write_hip(function).encode(), function.name.encode()
    (program,) = check_result(hiprtc.hiprtcCreateProgram(source, name, 0, [], []))
    try:
        options = [option.encode() for option in get_compiler_options(function.target)]
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), options)
        if status:
            log = read_log(program, hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
            raise DeviceError(f"hipRTC cannot compile {function.name}: {log}")
        return read_output(program, hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode)
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())
