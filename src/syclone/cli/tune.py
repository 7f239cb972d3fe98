"""`syclone tune`."""

import sys
from typing import Annotated

import typer

from syclone.cli import options
from syclone.errors import InputError


def tune(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)] = None,
    device: Annotated[str | None, typer.Option(help="auto, a backend or a device id.")] = None,
    parameters: Annotated[
        list[str] | None, typer.Option("--parameter", help="Tune only this one. May be repeated.")
    ] = None,
    repetitions: options.Repetitions = 5,
    threads: options.Threads = None,
    reset: Annotated[bool, typer.Option("--reset", help="Restore the defaults.")] = False,
) -> None:
    """Autotune launch parameters for this device. Each candidate's logits are validated."""
    from syclone.devices import open_device
    from syclone.devices.tuning import store
    from syclone.tools import autotune

    if not (model or reset):
        raise InputError("give a MODEL to tune with, or --reset")
    opened_device = open_device(device, threads)
    if reset or not model:
        store.save_overrides(opened_device.info, opened_device.default_tuning, {})
        return
    for trial in autotune.tune_parameters(model, opened_device, parameters or [], repetitions):
        prefix = (
            f"{trial.speed:,.1f} tokens/s in {trial.case.name}, " if trial.speed else "rejected: "
        )
        print(f"{trial.parameter} = {trial.value}: {prefix}{trial.outcome}", file=sys.stderr)
    overrides = autotune.load_saved_overrides(opened_device)
    summary = ", ".join(f"{name} = {value}" for name, value in overrides.items())
    print(f"{opened_device.info.id} now runs with {summary or 'its defaults'}")
