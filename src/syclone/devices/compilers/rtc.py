"""The calling convention that the bindings of NVRTC and hipRTC share."""

from typing import Any

from syclone.errors import DeviceError


def check_result(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the values that follow the status in `result`. Raise if the status is an error."""
    if result[0]:
        raise DeviceError(f"the run-time compiler failed with {result[0].name}")
    return result[1:]


def read_output(program: Any, get_size: Any, get_content: Any) -> bytes:
    content = bytearray(*check_result(get_size(program)))
    check_result(get_content(program, content))
    return bytes(content)


def read_log(program: Any, get_size: Any, get_content: Any) -> str:
    return read_output(program, get_size, get_content).rstrip(b"\0").decode(errors="replace")
