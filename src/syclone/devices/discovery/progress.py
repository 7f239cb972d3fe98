"""Progress of a probe on standard error, so that a first start does not look like a hang."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

_LOG_INTERVAL_SECONDS = 5

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def show_progress(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that takes the current stage. Call it at least once a second.

    A terminal gets a status line that is erased at the end. Elsewhere, a probe that takes longer
    than `_LOG_INTERVAL_SECONDS` logs a line at that interval.
    """
    from rich import console, progress

    terminal = console.Console(stderr=True)
    if not terminal.is_interactive:
        yield _create_stage_logger(title)
        return
    columns = progress.TextColumn("{task.description}", markup=False), progress.TimeElapsedColumn()
    with progress.Progress(
        *columns, console=terminal, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as display:
        task = display.add_task(title)
        yield lambda stage: display.update(task, description=f"{title}: {stage}")


def _create_stage_logger(title: str) -> Callable[[str], None]:
    start = last_logged = time.monotonic()

    def log_stage(stage: str) -> None:
        nonlocal last_logged
        if (now := time.monotonic()) - last_logged >= _LOG_INTERVAL_SECONDS:
            last_logged = now
            _log.warning("%s: %s (%.0f s)", title, stage, now - start)

    return log_stage
