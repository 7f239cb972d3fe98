"""Temporary directories that a later process deletes if their owner was killed.

The owner holds a file lock, which the operating system releases when the process ends.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".syclone-"
_NAME_PATTERN = re.compile(re.escape(_PREFIX) + r"\w{8}")
_LOCK_NAME, _CONTENTS_NAME = "lock", "contents"
_UNLOCKED_FILE_NAME = "output.gguf"
"""Earlier versions wrote only this file, without a lock."""
_MAX_IDLE_SECONDS = 3600
"""A directory without a lock is abandoned if it has not been written for this long."""
LOCK_ERRORS = OSError, NotImplementedError
"""Raised for a lock that is held (`TimeoutError`), or that the file system does not support."""


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory under `parent`, after deleting the abandoned ones there."""
    delete_abandoned_directories(parent)
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    lock = FileLock(directory / _LOCK_NAME, thread_local=False)
    try:
        with suppress(*LOCK_ERRORS):
            lock.acquire()
        # Its existence tells other processes that the lock has been acquired.
        (contents := directory / _CONTENTS_NAME).mkdir()
        yield contents
    finally:
        lock.release()
        shutil.rmtree(directory, ignore_errors=True)


def delete_abandoned_directories(parent: Path) -> None:
    """Delete the temporary directories in `parent` whose owner is no longer running."""
    for directory in parent.glob(f"{_PREFIX}*"):
        with suppress(*LOCK_ERRORS):
            if _is_abandoned(directory):
                shutil.rmtree(directory, ignore_errors=True)


def _is_abandoned(directory: Path) -> bool:
    if not _NAME_PATTERN.fullmatch(directory.name) or directory.is_symlink():
        return False
    names = set(os.listdir(directory))
    if not names <= {_LOCK_NAME, _CONTENTS_NAME, _UNLOCKED_FILE_NAME}:
        return False
    if _CONTENTS_NAME in names:
        with FileLock(directory / _LOCK_NAME, timeout=0):
            return True
    modified_time = max(path.stat().st_mtime for path in (directory, *directory.iterdir()))
    return time.time() - modified_time > _MAX_IDLE_SECONDS
