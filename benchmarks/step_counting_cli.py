"""The command line, which also prints how many engine steps each probe request takes."""

from collections import deque

import syclone.cli
from syclone.engine.core import EngineCore
from syclone.engine.request import Request

PROBE_PROMPT = [5]


def count_probe_steps() -> None:
    """Count the steps that start after a probe's submission, until the one that finishes it."""
    submit_request, run_step = EngineCore.submit_request, EngineCore.run_step
    probes: deque[Request] = deque()
    step_count = 0

    def submit_and_track(engine: EngineCore, request: Request) -> None:
        is_probe = request.tokens.tolist() == PROBE_PROMPT
        submit_request(engine, request)
        if is_probe:
            probes.append(request)

    def run_counted_step(engine: EngineCore) -> bool:
        nonlocal step_count
        step_count += bool(probes)
        made_progress = run_step(engine)
        if probes and probes[0].finish_reason:
            probes.popleft()
            print(step_count, flush=True)
            step_count = 0
        return made_progress

    EngineCore.submit_request = submit_and_track  # type: ignore[assignment]
    EngineCore.run_step = run_counted_step  # type: ignore[assignment]


if __name__ == "__main__":
    count_probe_steps()
    syclone.cli.main()
