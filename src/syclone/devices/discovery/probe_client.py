"""Run driver code in a child process, so that a crash or a hang does not reach the user's process.

The child is the program `syclone.probe`. It uses the packages above this one, so it is only ever
run from here, never imported.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from syclone.devices.discovery.progress import show_progress
from syclone.errors import InputError

_REPORT_PREFIX = "syclone-probe: "
"""Distinguishes the child's reports from whatever a driver prints."""
_DEFAULT_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 60, 3600
_COMPILE_TIMEOUT_FACTOR = 10
"""A stage that only compiles gets this many timeouts: a slow compiler is not a faulty device."""
_POLL_SECONDS = 1
_EXIT_SECONDS = 2


def run_probe(*arguments: str, title: str) -> dict[str, Any]:
    """Run the probe with `arguments`, showing its progress under `title`. Merge its reports.

    In the result, `error` is None if the child finished, and `timed_out` is set if it was killed.
    The timeout applies to each stage that the child reports, not to their sum.
    """
    timeout = _get_timeout()
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "syclone.probe", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_forward_lines, args=(child.stdout, lines), daemon=True).start()
    try:
        with show_progress(title) as set_stage:
            return _collect_reports(child, lines, timeout, set_stage)
    finally:
        child.kill()
        # A process that is stuck inside a kernel driver outlives even this.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_SECONDS)


def report_result(**fields: Any) -> None:
    """In the child: report to the parent at once. `error=None` says that the job is done."""
    os.write(1, f"{_REPORT_PREFIX}{json.dumps(fields)}\n".encode())


def report_stage(stage: str, is_compiling: bool = False) -> None:
    """In the child: name the stage that starts now, and restart the parent's timeout."""
    report_result(stage=stage, is_compiling=is_compiling)


def _forward_lines(stream: Any, lines: queue.SimpleQueue[bytes]) -> None:
    """Copy each line of `stream` to `lines`, and then b"" for its end."""
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _collect_reports(
    child: subprocess.Popen[bytes],
    lines: queue.SimpleQueue[bytes],
    timeout: float,
    set_stage: Callable[[str], None],
) -> dict[str, Any]:
    result: dict[str, Any] = {"stage": "starting", "is_compiling": False, "timed_out": False}
    last_line, stage_start, is_output_open = "", time.monotonic(), True
    while "error" not in result:
        set_stage(result["stage"])
        limit = timeout * (_COMPILE_TIMEOUT_FACTOR if result["is_compiling"] else 1)
        if (remaining := stage_start + limit - time.monotonic()) <= 0:
            cause = f"it hung while {result['stage']}: no answer in {limit:g} s"
            return result | {"error": _quote_last_line(cause, last_line), "timed_out": True}
        with contextlib.suppress(queue.Empty, subprocess.TimeoutExpired):
            wait_seconds = min(remaining, _POLL_SECONDS)
            if not is_output_open:
                cause = f"it crashed with {_format_status(child.wait(wait_seconds))}"
                return result | {"error": _quote_last_line(cause, last_line)}
            is_output_open = bool(line := lines.get(timeout=wait_seconds))
            printed, prefix, report = line.decode(errors="replace").partition(_REPORT_PREFIX)
            if prefix:
                result |= json.loads(report)
                stage_start = time.monotonic()
            elif printed.strip():
                last_line = printed.strip()
    return result


def _quote_last_line(cause: str, line: str) -> str:
    return f'{cause}, after printing "{line[:200]}"' if line else cause


def _get_timeout() -> float:
    text = os.environ.get("SYCLONE_PROBE_SECONDS") or _DEFAULT_TIMEOUT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MAX_TIMEOUT_SECONDS:
            return float(text)
    raise InputError(
        f"SYCLONE_PROBE_SECONDS must be from 0 to {_MAX_TIMEOUT_SECONDS}, not {text!r}"
    )


def _format_status(code: int) -> str:
    if code < 0:
        return f"signal {-code} ({signal.strsignal(-code)})"
    return f"status {code:#x}" if code > 255 else f"status {code}"
