"""`syclone perplexity`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import syclone
from syclone.cli import options
from syclone.cli.option_groups import expand_option_groups
from syclone.utils.text_io import read_text


@expand_option_groups
def perplexity(
    model: options.Model,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A text file.")],
    load_options: options.LoadOptions,
    ctx_size: Annotated[
        int, typer.Option("--ctx-size", "-c", min=4, help="Tokens per chunk.")
    ] = 512,
    chunks: Annotated[int | None, typer.Option(min=1, help="Score only this many chunks.")] = None,
) -> None:
    """Score a model on a text, as llama-perplexity does."""
    from syclone.tools.perplexity import compute_running_perplexity

    text = read_text(file).removesuffix("\n")
    with load_options.load_model(model, ctx_size) as loaded:
        tokens = loaded.tokenize(text)
        if len(tokens) < ctx_size:
            raise syclone.InputError(
                f"{file} has {len(tokens)} tokens, fewer than one chunk of {ctx_size}"
            )
        chunk_count = min(len(tokens) // ctx_size, chunks or len(tokens))
        results = compute_running_perplexity(loaded, tokens[: chunk_count * ctx_size])
        for number, result in enumerate(results, 1):
            print(f"[{number}/{chunk_count}] {result[0]:.4f}", file=sys.stderr)
    print("PPL = {:.4f} +/- {:.5f}".format(*result))
