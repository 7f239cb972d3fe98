"""`syclone inspect`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from syclone.cli import options

if TYPE_CHECKING:
    from syclone.tools.inspect import MemoryEstimate, ModelReport


def inspect(
    model: options.Model,
    device: options.Device = None,
    ctx_size: options.ContextSize = None,
    batch_size: options.BatchSize = None,
    cache_type: options.CacheType = options.LoadOptions.cache_type,
    sequences: Annotated[int, typer.Option(help="Maximum sequences per step.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object.")] = False,
) -> None:
    """Show a model's metadata, support and memory use. Reads no weights."""
    from syclone.engine.config import LoadConfig
    from syclone.tools.inspect import inspect_model

    config = LoadConfig(
        device=device,
        ctx_size=ctx_size,
        batch_size=batch_size,
        sequences=sequences,
        cache_type=cache_type,
    )
    report = inspect_model(model, config)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
        return
    fields = _format_metadata(report) | (_format_memory(report.memory) if report.memory else {})
    for label, value in fields.items():
        if value:
            print(f"{label:<14}{_escape_unprintable(str(value))}")


def _format_metadata(report: "ModelReport") -> dict[str, object]:
    return {
        "path": report.path,
        "name": report.name,
        "architecture": report.architecture,
        "layers": report.layers,
        "context": report.context and f"{report.context:,} tokens",
        "parameters": report.parameters and f"{report.parameters:,}",
        "size": report.file_bytes and _format_size(report.file_bytes),
        "types": ", ".join(f"{stats.type} {stats.share:.1%}" for stats in report.types),
        "supported": "yes" if report.supported else f"no: {report.reason}",
    }


def _format_memory(estimate: "MemoryEstimate") -> dict[str, object]:
    total = _format_size(sum(estimate.bytes.values()))
    breakdown = ", ".join(
        f"{_format_size(size)} of {name}" for name, size in estimate.bytes.items()
    )
    devices = ", ".join(estimate.devices)
    return {
        "memory": f"{total} for {estimate.context:,} tokens: {breakdown}",
        "fits": f"no: {estimate.shortage}" if estimate.shortage else f"yes, on {devices}",
    }


def _format_size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def _escape_unprintable(text: str) -> str:
    """Keep metadata from injecting terminal escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
