"""The command line. Commands import their dependencies lazily, so that `--help` is instant."""

import logging
import os
import sys
from typing import Annotated

import typer

from syclone.cli.bench import bench
from syclone.cli.bundle import bundle
from syclone.cli.chat import chat
from syclone.cli.chess import chess
from syclone.cli.compile import compile
from syclone.cli.convert import convert
from syclone.cli.devices import devices
from syclone.cli.inspect import inspect
from syclone.cli.perplexity import perplexity
from syclone.cli.run import run
from syclone.cli.serve import serve
from syclone.cli.tune import tune
from syclone.errors import Error

_COMMANDS = run, chat, serve, bench, perplexity, convert, inspect, devices, tune, compile, bundle

app = typer.Typer(
    help="Run GGUF language models and Leela Chess networks on any GPU or CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich would parse text in square brackets as markup.
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in _COMMANDS:
    app.command()(command)
app.add_typer(chess, name="chess")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"syclone {version('syclone')}")
        raise typer.Exit


@app.callback()
def _apply_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    logging.basicConfig(format="%(message)s")


def _configure_streams() -> None:
    """Write UTF-8, except to a terminal. Replace closed standard streams with `os.devnull`."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        encoding = None if stream.isatty() else "utf-8"
        # Line buffering reports a full disk while the command is still running.
        stream.reconfigure(encoding=encoding, errors="replace", line_buffering=True)  # type: ignore[union-attr]


def main() -> None:
    _configure_streams()
    try:
        # On Windows, Click would otherwise expand *, ~ and %NAME% in a prompt.
        app(prog_name="syclone", windows_expand_args=False)
    except Error as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        # Otherwise Python would retry flushing the buffered output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(f"error: {error}")
