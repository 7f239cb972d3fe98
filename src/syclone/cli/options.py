"""Arguments and options that several commands share."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import syclone
from syclone.engine.sampling_params import Sampling
from syclone.errors import InputError
from syclone.utils.text_io import read_text

MODEL_HELP = "A .gguf file, a directory of safetensors, or a Hugging Face name."


def decode_argument(argument: str | None) -> str | None:
    """Decode as UTF-8 any bytes of `argument` that the locale's encoding could not decode."""
    try:
        return argument and argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise typer.BadParameter("it is neither UTF-8 nor in the locale's encoding") from None


Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Device = Annotated[
    str | None,
    typer.Option(
        help="auto, a backend such as cuda, a device id, or a list a,b to split the model. "
        "[default: SYCLONE_DEVICE or auto]"
    ),
]
Matmul = Annotated[
    str | None,
    typer.Option(
        help="Matmul library for prefill: auto, onednn, onemkl, cublas, hipblas or builtin. "
        "[default: SYCLONE_MATMUL or auto]"
    ),
]
GpuLayers = Annotated[
    int | None,
    typer.Option(
        "--gpu-layers", "-ngl", min=0, help="Layers to place on GPUs; the rest run on the CPU."
    ),
]
Threads = Annotated[int | None, typer.Option("--threads", "-t", min=1, help="CPU thread count.")]
ContextSize = Annotated[
    int | None,
    typer.Option("--ctx-size", "-c", help="Maximum tokens per sequence. [default: up to 8192]"),
]
CacheType = Annotated[str, typer.Option(help="f16, or q8_0 for a KV cache of about half the size.")]
BatchSize = Annotated[
    int | None, typer.Option("--batch-size", "-b", help="Maximum tokens per step.")
]
MaxTokens = Annotated[
    int | None, typer.Option("--max-tokens", "-n", min=0, help="Stop after this many tokens.")
]
System = Annotated[str | None, typer.Option(help="A system message.", callback=decode_argument)]
Repetitions = Annotated[int, typer.Option("--repetitions", "-r", min=1)]


@dataclass(frozen=True)
class LoadOptions:
    """An option group: where and how a model is loaded. The fields are arguments of `load`."""

    device: Device = None
    gpu_layers: GpuLayers = None
    threads: Threads = None
    matmul: Matmul = None
    cache_type: CacheType = "f16"

    def load_model(self, model: str, ctx_size: int | None) -> "syclone.Model":
        """Load `model` for one sequence at a time."""
        return syclone.load(model, ctx_size=ctx_size, sequences=1, **asdict(self))


def _create_sampling_option(description: str, fallback: float) -> Any:
    """Return an option whose default is the model's own value, or `fallback` if it has none."""
    return typer.Option(help=f"{description} [default: the model's, or {fallback}]")


@dataclass(frozen=True)
class GenerationOptions:
    """An option group: structured output and sampling."""

    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON schema for the output.")
    ] = None
    grammar: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A GBNF grammar for the output.")
    ] = None
    temperature: Annotated[
        float | None, _create_sampling_option("0 selects greedy decoding.", Sampling.temperature)
    ] = None
    top_k: Annotated[int | None, _create_sampling_option("0 keeps all tokens.", Sampling.top_k)] = (
        None
    )
    top_p: Annotated[
        float | None,
        _create_sampling_option(
            "Keep tokens up to this cumulative probability; 1 keeps all.", Sampling.top_p
        ),
    ] = None
    min_p: Annotated[
        float | None,
        _create_sampling_option(
            "Drop tokens below this fraction of the top probability.", Sampling.min_p
        ),
    ] = None
    repeat_penalty: Annotated[
        float | None,
        _create_sampling_option(
            "Above 1, recent tokens become less likely.", Sampling.repeat_penalty
        ),
    ] = None
    frequency_penalty: Annotated[
        float, typer.Option(help="Subtracted from a token's logit for each time it was generated.")
    ] = Sampling.frequency_penalty
    presence_penalty: Annotated[
        float, typer.Option(help="Subtracted from the logit of each token that was generated.")
    ] = Sampling.presence_penalty
    seed: Annotated[
        int | None,
        typer.Option(
            help="Makes the output reproducible. -1, like the default, picks a random seed.",
            callback=lambda seed: None if seed == -1 else seed,
        ),
    ] = None

    def build_arguments(self) -> dict[str, Any]:
        """Return keyword arguments of `generate`, validated now because loading is slow."""
        from syclone.structured_output.grammar import build_grammar_spec

        options = asdict(self)
        del options["json_schema"], options["grammar"]
        sampling = {name: value for name, value in options.items() if value is not None}
        Sampling(**sampling)
        json_schema = _read_json_schema(self.json_schema) if self.json_schema else None
        grammar = read_text(self.grammar) if self.grammar else None
        build_grammar_spec(json_schema, grammar)
        return sampling | {"json_schema": json_schema, "grammar": grammar}


def _read_json_schema(path: Path) -> Any:
    try:
        schema = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: invalid JSON ({error})") from error
    if schema is None:
        raise InputError(f"{path}: the JSON schema must be an object")
    return schema
