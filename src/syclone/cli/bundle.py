"""`syclone bundle`."""

from pathlib import Path
from typing import Annotated

import typer

_BACKENDS_HELP = (
    "Comma-separated backends: sycl, sycl:cpu, cuda, hip, vulkan. cpu is always included. "
    "Default: every installed backend, without sycl:cpu."
)


def bundle(
    output_directory: Annotated[
        Path, typer.Argument(metavar="OUT", help="A new or empty directory.")
    ],
    backends: Annotated[str | None, typer.Option("--layers", help=_BACKENDS_HELP)] = None,
) -> None:
    """Create a directory that runs syclone without Python."""
    from syclone.bundle import write_bundle

    backend_names = None if backends is None else backends.replace(",", " ").split()
    byte_counts = write_bundle(output_directory, backend_names)
    for name, byte_count in (byte_counts | {"total": sum(byte_counts.values())}).items():
        print(f"{name:<10}{byte_count / 1e6:>6.0f} MB")
