"""Detects damage to a cached file, without reading the file while its timestamps are unchanged."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

_BACKDATE_SECONDS = 4
"""Exceeds any file system's timestamp resolution, so a later write always changes the time."""


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_checksum(path: Path) -> None:
    """Store the checksum of the newly written file at `path` beside it, for `is_intact`."""
    seconds = int(path.stat().st_mtime) - _BACKDATE_SECONDS
    with suppress(OSError):
        os.utime(path, (seconds, seconds))
    _write_record(path, compute_sha256(path), _get_signature(path))


def is_intact(path: Path) -> bool:
    """Return whether `path` has its recorded checksum. Reads it only if its status has changed."""
    try:
        record_path, signature = _get_record_path(path), _get_signature(path)
        checksum, (size, modified_time, changed_time) = json.loads(record_path.read_bytes())
        # A copy has a new ctime, which cannot be recorded in a read-only cache.
        if signature[:2] == (size, modified_time) and (
            signature[2] == changed_time or not os.access(record_path, os.W_OK)
        ):
            return True
        if signature[0] != size or compute_sha256(path) != checksum:
            return False
    except (OSError, ValueError, TypeError):
        return False
    with suppress(OSError):
        _write_record(path, checksum, signature)
    return True


def _get_signature(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _get_record_path(path: Path) -> Path:
    return path.with_suffix(".checksum")


def _write_record(path: Path, checksum: str, signature: tuple[int, int, int]) -> None:
    """Replace the record atomically, as other processes read it without a lock."""
    from syclone.utils.temporary_directory import create_temporary_directory

    with create_temporary_directory(path.parent) as directory:
        (temporary_path := directory / "record").write_text(json.dumps([checksum, signature]))
        temporary_path.replace(_get_record_path(path))
