"""The disk cache of compiled kernels, probe results and tunings.

Entries are checksummed, so a damaged one is a miss. Keys include a hash of the package's source.
"""

import contextlib
import functools
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from syclone.lang import Launch
from syclone.utils.paths import get_cache_directory

MAX_DIRECTORY_BYTES = 512 << 20
"""Past this size, the least recently used entries of a directory are evicted."""
_EVICTION_SLACK = 8
"""Eviction frees 1/8 of the limit, and runs again when this process has written that much."""
_BLOCK_BYTES = 4096
"""The least disk space that an entry takes."""
_PACKAGE = Path(__file__).parent.parent
_DIGEST_BYTES = hashlib.sha256().digest_size
_remaining_bytes: dict[Path, int] = {}
"""For each directory, the bytes that may be written before its size is measured again."""


@dataclass(frozen=True)
class Binary:
    """A compiled kernel."""

    name: str
    local_bytes: int
    code: bytes
    """Kernels that were compiled as one program share it."""


def read_binaries(launches: Iterable[Launch], environment: str) -> Iterator[tuple[Launch, Binary]]:
    """Yield the launches that have a cached binary for `environment` (the target and compiler)."""
    read_code = functools.cache(functools.partial(read_entry, "kernels"))
    for launch in launches:
        if launch.is_persistent and (
            entry := read_entry("kernels", f"{environment} {launch.specialization_key}")
        ):
            name, local_bytes, code_key = json.loads(entry)
            if code := read_code(code_key):
                yield launch, Binary(name, local_bytes, code)


def write_binaries(binaries: Iterable[tuple[Launch, Binary]], environment: str) -> None:
    """Store each launch's binary. Shared code is stored once, under its hash."""

    @functools.cache
    def write_code(code: bytes) -> str:
        write_entry("kernels", code_key := _compute_digest(code).hex(), code)
        return code_key

    for launch, binary in binaries:
        if launch.is_persistent:
            entry = json.dumps([binary.name, binary.local_bytes, write_code(binary.code)])
            write_entry("kernels", f"{environment} {launch.specialization_key}", entry.encode())


def read_entry(directory: str, key: str) -> bytes | None:
    """Return the payload that this version of the source wrote under `key`, if it is intact."""
    path = _get_path(directory, key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if checksum != _compute_digest(path.name.encode() + payload):
        return None
    with contextlib.suppress(OSError):  # Many file systems do not update access times themselves.
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return payload


def write_entry(directory: str, key: str, payload: bytes) -> None:
    """Store `payload` atomically. Does nothing if the cache is not writable."""
    path = _get_path(directory, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(uuid.uuid4().hex)
        try:
            temporary_path.write_bytes(_compute_digest(path.name.encode() + payload) + payload)
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
        remaining = _remaining_bytes.get(path.parent, 0) - max(len(payload), _BLOCK_BYTES)
        _remaining_bytes[path.parent] = remaining if remaining > 0 else _evict_entries(path.parent)


def _evict_entries(directory: Path) -> int:
    """Delete the least recently used entries. Return the bytes to write before the next call."""
    entries = []
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            status = entry.stat()
            entries.append((status.st_atime_ns, max(status.st_size, _BLOCK_BYTES), entry.path))
    slack = MAX_DIRECTORY_BYTES // _EVICTION_SLACK
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_DIRECTORY_BYTES - slack:
            with contextlib.suppress(OSError):
                os.unlink(path)
    return slack


def _get_path(directory: str, key: str) -> Path:
    return (
        get_cache_directory()
        / directory
        / _compute_digest(f"{hash_sources()} {key}".encode()).hex()
    )


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


@functools.cache
def hash_sources(package: Path = _PACKAGE) -> str:
    """Hash the path and content of every module in `package`, as any may define a kernel."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(os.fsencode(path.relative_to(package)) + _compute_digest(path.read_bytes()))
    return digest.hexdigest()
