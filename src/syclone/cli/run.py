"""`syclone run`."""

import gc
import sys
import time
from typing import Annotated

import typer

import syclone
from syclone.cli import options, output
from syclone.cli.option_groups import expand_option_groups
from syclone.utils.text_io import read_stream

_GC_THRESHOLD = 100_000
"""Startup allocates many objects and almost no garbage, so collecting would only cost time."""


@expand_option_groups
def run(
    model: options.Model,
    prompt: Annotated[
        str,
        typer.Argument(
            metavar="PROMPT",
            help="In quotes, or - for standard input.",
            callback=options.decode_argument,
        ),
    ],
    *,
    load_options: options.LoadOptions,
    ctx_size: options.ContextSize = None,
    max_tokens: options.MaxTokens = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    system: options.System = None,
    generation_options: options.GenerationOptions,
) -> None:
    """Stream one completion of a prompt."""
    gc.set_threshold(_GC_THRESHOLD)
    arguments = generation_options.build_arguments()
    if raw and system is not None:
        raise syclone.InputError("--system needs the chat template, which --raw disables")
    if prompt == "-":
        prompt = read_stream(sys.stdin.buffer, "standard input").removesuffix("\n")
        if not prompt:
            raise syclone.InputError("standard input is empty")
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": prompt})

    with load_options.load_model(model, ctx_size) as loaded:
        start_time = time.perf_counter()
        model_input = prompt if raw else loaded.chat_processor.build_prompt(messages)
        generation = loaded.generate(model_input, max_tokens, **arguments)
        _, summary = output.print_generation(generation, start_time, max_tokens)
    print(", ".join([*output.format_devices(loaded), *summary]), file=sys.stderr)
