"""File listing and copying for bundles."""

import os
import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

type FileMap = dict[Path, Path]
"""Maps each relative destination path to its source file."""


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def walk_files(directory: Path, exclude: Sequence[str] = ()) -> Iterator[Path]:
    """Yield the files under `directory`, skipping bytecode and names that match `exclude`."""
    for entry in os.scandir(directory):
        if not matches_any(entry.name, ("__pycache__", *exclude)):
            yield from walk_files(Path(entry), exclude) if entry.is_dir() else [Path(entry)]


def copy_files(files: FileMap, directory: Path) -> int:
    """Copy the contents of `files` into `directory`. Return the number of bytes written."""
    sources = {Path(os.path.normpath(directory / path)): source for path, source in files.items()}
    for parent in {destination.parent for destination in sources}:
        parent.mkdir(parents=True, exist_ok=True)
    byte_count = 0
    for destination, source in sources.items():
        with source.open("rb") as reader, destination.open("wb") as writer:
            shutil.copyfileobj(reader, writer)
            byte_count += writer.tell()
    return byte_count


def get_directory_bytes(directory: Path | str) -> int:
    return sum(
        get_directory_bytes(entry.path) if entry.is_dir() else entry.stat().st_size
        for entry in os.scandir(directory)
    )
