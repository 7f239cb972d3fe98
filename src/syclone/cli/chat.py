"""`syclone chat`."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import syclone
from syclone.cli import options, output
from syclone.cli.option_groups import expand_option_groups
from syclone.utils.text_io import read_lines

_HELP = "Ctrl-C stops a reply, /clear resets the history, /exit quits. A final \\ continues a line."


@expand_option_groups
def chat(
    model: options.Model,
    *,
    load_options: options.LoadOptions,
    ctx_size: options.ContextSize = None,
    max_tokens: options.MaxTokens = None,
    system: options.System = None,
    generation_options: options.GenerationOptions,
) -> None:
    """Chat with a model in the terminal."""
    arguments = generation_options.build_arguments()
    initial_history: list[dict[str, Any]] = []
    if system is not None:
        initial_history.append({"role": "system", "content": system})
    history = initial_history
    with load_options.load_model(model, ctx_size) as loaded:
        if loaded.device.is_gpu:
            loaded.warm_up()
        print(*output.format_devices(loaded), _HELP, sep="\n", file=sys.stderr)
        for text in _read_messages():
            if text.strip() == "/clear":
                history = initial_history
                continue
            messages = [*history, {"role": "user", "content": text}]
            start_time = time.perf_counter()
            try:
                generation = loaded.chat(messages, stream=True, max_tokens=max_tokens, **arguments)
                with _cancel_on_interrupt(generation):
                    reply, summary = output.print_generation(generation, start_time, max_tokens)
            except syclone.InputError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"error: {error}", file=sys.stderr)
                continue
            history = [*messages, reply.message]
            if reply.finish_reason == "cancelled":
                summary.append("stopped")
            print(f"[{', '.join(summary)}]", file=sys.stderr, flush=True)


def _read_messages() -> Iterator[str]:
    """Yield the user's messages. Ctrl-C discards a partial multi-line message, and else quits."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):  # The Windows console has its own line editing.
            import readline  # noqa: F401
    piped_lines = read_lines(sys.stdin.buffer, "standard input")
    lines: list[str] = []
    while True:
        try:
            line = input(". " if lines else "> ") if is_interactive else next(piped_lines)
        except (EOFError, StopIteration, KeyboardInterrupt) as exception:
            print(file=sys.stderr)
            if not (is_interactive and lines and isinstance(exception, KeyboardInterrupt)):
                return
            lines = []
            continue
        if not lines and line.strip() == "/exit":
            return
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, lines = "\n".join(lines), []
            if text.strip():
                yield text


@contextlib.contextmanager
def _cancel_on_interrupt(generation: "syclone.Generation") -> Iterator[None]:
    """Make SIGINT close `generation`. A `KeyboardInterrupt` could abort an engine step midway."""
    previous_handler = signal.signal(signal.SIGINT, lambda *_: generation.close())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
