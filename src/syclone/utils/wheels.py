"""Locates the files of installed wheels, inside or outside a virtual environment."""

import csv
from importlib import metadata
from pathlib import Path


def list_recorded_files(distribution: metadata.Distribution) -> list[str]:
    """Return the paths in RECORD. Unlike `Distribution.files`, this does not stat each one."""
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return [row[0] for row in rows if row]


def find_wheel_file(distribution: str, name: str) -> Path | None:
    try:
        wheel = metadata.distribution(distribution)
    except metadata.PackageNotFoundError:
        return None
    entries = (entry for entry in list_recorded_files(wheel) if entry.endswith(f"/{name}"))
    files = (Path(str(wheel.locate_file(entry))).resolve() for entry in entries)
    return next(filter(Path.exists, files), None)
