"""`syclone convert`."""

from pathlib import Path
from typing import Annotated

import typer

from syclone.cli import options


def convert(
    model: options.Model,
    out: Annotated[Path, typer.Argument(metavar="OUT.gguf")],
    type: Annotated[str, typer.Option(help="f16, bf16, f32, q8_0 or q4_0.")] = "f16",
) -> None:
    """Write a model as a GGUF file."""
    from syclone.loader.convert import convert_model

    convert_model(model, out, type)
