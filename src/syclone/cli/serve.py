"""`syclone serve`."""

import importlib.util
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from syclone.cli import options
from syclone.cli.option_groups import expand_option_groups
from syclone.errors import InputError
from syclone.utils.extras import get_install_hint

if TYPE_CHECKING:
    from syclone.server.workers.protocol import ModelWorker


@expand_option_groups
def serve(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=options.MODEL_HELP)] = None,
    host: Annotated[
        str, typer.Option(help="A non-loopback address requires --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 3928,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="SYCLONE_API_KEY", help="The bearer token that clients must send."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="An allowed CORS origin. May be repeated.")
    ] = None,
    *,
    load_options: options.LoadOptions,
    ctx_size: options.ContextSize = None,
    batch_size: options.BatchSize = None,
    parallel: Annotated[
        int | None,
        typer.Option(min=1, help="Maximum sequences per step. [default: up to 64]"),
    ] = None,
    cache_size: Annotated[
        int | None,
        typer.Option(help="Tokens in the shared KV cache. [default: as memory allows]"),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Maximum queued sequences; further requests get 429.")
    ] = 256,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run replicas on this Ray cluster, or on 'auto'."),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Replica count, with --ray. [default: one per GPU]")
    ] = None,
) -> None:
    """Serve OpenAI's and Nitro's APIs, and a chat page."""
    if ray is None and replicas is not None:
        raise InputError("--replicas needs --ray")
    if ray is not None and model is None:
        raise InputError("--ray needs a MODEL")
    if ray is not None and not importlib.util.find_spec("ray"):
        raise InputError(f"--ray needs Ray: {get_install_hint('ray')}")
    from syclone.server import launch
    from syclone.server.auth import AccessPolicy

    load_arguments = asdict(load_options) | {
        "ctx_size": ctx_size,
        "batch_size": batch_size,
        "sequences": parallel or "auto",
        "cache_size": "auto" if cache_size is None else cache_size,
    }

    def create_worker() -> "ModelWorker":
        if ray is not None and model is not None:
            from syclone.server.workers.ray import RayWorker

            return RayWorker(ray, replicas, load_arguments, model)
        from syclone.server.workers.local import LocalWorker

        return LocalWorker(load_arguments, model)

    launch.run_server(
        create_worker, host, port, AccessPolicy(api_key, tuple(allow_origin or ())), max_queue
    )
